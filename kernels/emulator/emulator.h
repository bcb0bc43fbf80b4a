// What the parts of the stand-in driver share.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#define EXPORTED __attribute__((visibility("default")))
#define API extern "C" EXPORTED int

// The numbers are those of cuda.h.
#define EACH_ERROR(_)                                                                       \
    _(INVALID_VALUE, 1) _(OUT_OF_MEMORY, 2) _(NOT_INITIALIZED, 3) _(DEVICE_UNAVAILABLE, 46) \
    _(NO_DEVICE, 100) _(INVALID_DEVICE, 101) _(INVALID_IMAGE, 200) _(INVALID_CONTEXT, 201)  \
    _(NO_BINARY_FOR_GPU, 209) _(OPERATING_SYSTEM, 304) _(INVALID_HANDLE, 400)               \
    _(ILLEGAL_STATE, 401) _(NOT_FOUND, 500) _(ILLEGAL_ADDRESS, 700) _(NOT_SUPPORTED, 801)   \
    _(STREAM_CAPTURE_UNSUPPORTED, 900)
#define ENUMERATE(name, code) name = code,
enum { SUCCESS = 0, EACH_ERROR(ENUMERATE) };

// From emulator.conf, beside the library. docs/gpu-kernels.md lists them.
struct Settings {
    uint64_t memory = 0;
    long contexts = -1, fault_token = -1, fault_launch = -1, hang_token = -1, system_call = -1;
    bool reopen = true;
    int major = 9, minor = 0;
    std::string vmm;
};
extern Settings settings;

// Held for the length of a call, except while a stream runs.
extern std::recursive_mutex lock;
// Once set, every call in the context returns it.
extern std::atomic<int> fault;

// Counts the call, and says why this thread cannot make it.
EXPORTED int emulator_enter(const char* function);
// What the driver asks of the kernel when a graph is first launched.
int emulator_first_launch();
#define REQUIRE(condition, error) \
    if (!(condition)) return error
#define ENTER                          \
    const std::lock_guard guard(lock); \
    if (const int error = emulator_enter(__func__)) return error

// Work waits on its stream until the host does, so that a missing wait shows.
using Work = std::function<void()>;
struct Stream;
EXPORTED int emulator_enqueue(Stream* stream, Work work);
EXPORTED bool emulator_is_capturing();

enum Access { READ = 1, READ_WRITE = 3 };
// Whether the range lies within one allocation or mapping that allows this.
EXPORTED bool emulator_allows(uint64_t address, size_t bytes, Access access);

struct Kernel {
    std::function<Work(void** arguments)> bind;
    size_t argument_bytes;
    unsigned max_threads;
};
std::map<std::string, Kernel>& kernels();
// To run before a step's first kernel. It faults or hangs as the settings say, and faults on a
// plan that is not in device memory.
Work fault_injector(void** arguments);
