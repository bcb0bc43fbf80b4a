// Runs a grid on one host thread, with a fiber for each CUDA thread.
#pragma once

#include <cstdint>
#include <functional>

namespace warps {

struct Dim {
    unsigned x, y;
};
extern Dim threadIdx, blockIdx, blockDim, gridDim;

void run(Dim grid, unsigned threads, const std::function<void()>& body);
[[noreturn]] void fail(const char* why);

// These are for a kernel's threads.
void barrier(int line);
uint64_t shuffle(uint64_t bits, unsigned distance);
void multiply(float* sums, const uint32_t* a, const uint32_t* b, bool is_bf16);
void defer_write(void* to, const void* sixteen_bytes);
void finish_writes();

}  // namespace warps
