/* A stand-in for libnvidia-ml, with its settings on the compiler's command line. GPU N, counted from
   FIRST, has minor number N and a UUID that ends in N + 1. INSTANCES turns MIG on, and lists pairs of
   digits: a GPU instance and a compute instance, which also end its UUID. 0 is a gap. With
   LOST, the GPU is ready until a file of that name exists. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#ifndef GPUS
#define GPUS 1
#endif
#ifndef FIRST
#define FIRST 0
#endif
#ifndef FEATURE
#define ENVIRONMENT 0
#define FEATURE 0
#define DEVTOOLS 0
#endif

struct state { unsigned environment, feature, devtools; };
struct certificates { unsigned size, attestation_size; unsigned char chain[4096], attestation[5120]; };
struct report { unsigned cec_present, size, cec_size; unsigned char nonce[32], report[8192], cec[4096]; };

enum { INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
/* A handle is this plus a GPU's number, or twice this plus an instance's. */
enum { HANDLE = 100 };

static unsigned ready;

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return 0; }
int nvmlDeviceGetMinorNumber(size_t device, unsigned *minor) { *minor = device - HANDLE; return 0; }
int nvmlSystemSetConfComputeGpusReadyState(unsigned accepting) { ready = accepting; return 0; }

int nvmlSystemGetConfComputeGpusReadyState(unsigned *accepting) {
#ifdef LOST
    ready = access(LOST, F_OK) != 0;
#endif
    *accepting = ready;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *device) {
    *device = HANDLE + FIRST + index;
    return index < GPUS ? 0 : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(size_t device, char *uuid, unsigned size) {
    int whole = device < 2 * HANDLE;
    snprintf(uuid, size, "%s-00000000-0000-0000-0000-%012zu", whole ? "GPU" : "MIG", device % HANDLE + whole);
    return 0;
}

#ifdef INSTANCES
static const unsigned instances[7] = {INSTANCES};

int nvmlDeviceGetMigMode(size_t device, unsigned *now, unsigned *pending) { *now = *pending = 1; return 0; }
int nvmlDeviceGetMaxMigDeviceCount(size_t device, unsigned *count) { *count = 7; return 0; }
int nvmlDeviceGetGpuInstanceId(size_t device, unsigned *id) { *id = device % HANDLE / 10; return 0; }
int nvmlDeviceGetComputeInstanceId(size_t device, unsigned *id) { *id = device % 10; return 0; }

int nvmlDeviceGetMigDeviceHandleByIndex(size_t device, unsigned index, size_t *instance) {
    *instance = 2 * HANDLE + instances[index];
    return instances[index] ? 0 : NOT_FOUND;
}
#else
int nvmlDeviceGetMigMode(size_t device, unsigned *now, unsigned *pending) { return NOT_SUPPORTED; }
#endif

int nvmlSystemGetConfComputeState(struct state *state) {
    *state = (struct state){ENVIRONMENT, FEATURE, DEVTOOLS};
    return 0;
}

int nvmlDeviceGetConfComputeGpuCertificate(void *device, struct certificates *out) {
    *out = (struct certificates){5, 11, "other", "attestation"};
    return 0;
}

/* The report is the nonce and then the ready state. */
int nvmlDeviceGetConfComputeGpuAttestationReport(void *device, struct report *out) {
    memcpy(out->report, out->nonce, 32);
    out->report[32] = ready;
    out->size = 33;
    return 0;
}
