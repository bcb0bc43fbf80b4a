/* A stand-in for libnvidia-ml. The compiler's command line sets GPUS and the three parts of the state. */
#include <string.h>

struct state { unsigned environment, feature, devtools; };
struct certificates { unsigned size, attestation_size; unsigned char chain[4096], attestation[5120]; };
struct report { unsigned cec_present, size, cec_size; unsigned char nonce[32], report[8192], cec[4096]; };

static unsigned ready;

int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = GPUS; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { *device = &ready; return index < GPUS ? 0 : 2; }
int nvmlSystemSetConfComputeGpusReadyState(unsigned accepting) { ready = accepting; return 0; }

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
