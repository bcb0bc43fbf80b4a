// Each warp runs as far as it can before the next starts, and successive blocks take their warps
// and lanes in opposite orders. Code that lacks a barrier thus reads stale values.

#include "warps.h"

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

extern "C" {
// Null without AddressSanitizer.
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** saved, const void* stack, size_t bytes);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* saved, const void** stack, size_t* bytes);
void switch_stacks(void** from, void* to);
}

// Unlike swapcontext, it makes no system call. x86-64 only.
asm(R"(
    .text
    .type switch_stacks, @function
switch_stacks:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    pop %rax
    jmp *%rax
)");

namespace warps {

Dim threadIdx, blockIdx, blockDim, gridDim;

namespace {

constexpr unsigned WARP = 32;
constexpr size_t STACK_BYTES = 128 << 10;

// Why a thread has stopped. A positive number is the line of a barrier.
enum Stop { DONE = 0, SHUFFLE = -1, MULTIPLY = -2, MULTIPLY_BF16 = -3 };

struct Write {
    void* to;
    char bytes[16];
};

struct Fiber {
    char* stack;
    void* top;
    int stop;
    uint64_t bits;
    unsigned distance;
    float* sums;
    const uint32_t *a, *b;
    std::vector<Write> writes;
};

Fiber fibers[1024], *current;
const std::function<void()>* kernel;
void* scheduler_top;
const void* scheduler_stack;
size_t scheduler_bytes;

void arrive(void* saved) {
    if (__sanitizer_finish_switch_fiber)
        __sanitizer_finish_switch_fiber(saved, &scheduler_stack, &scheduler_bytes);
}

void yield(int stop) {
    void* saved = nullptr;
    current->stop = stop;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&saved, scheduler_stack, scheduler_bytes);
    switch_stacks(&current->top, scheduler_top);
    arrive(saved);
}

[[noreturn]] void serve() {
    for (arrive(nullptr);; yield(DONE)) {
        (*kernel)();
        if (!current->writes.empty()) fail("a thread ended with copies in flight");
    }
}

void resume(unsigned thread) {
    current = &fibers[thread];
    threadIdx = {thread, 0};
    if (!current->stack) {
        current->stack = static_cast<char*>(malloc(STACK_BYTES));
        // Staggered, or all stacks would compete for the same cache sets.
        void** top = reinterpret_cast<void**>(current->stack + STACK_BYTES - thread % 64 * 64);
        top[-1] = nullptr;
        top[-2] = reinterpret_cast<void*>(serve);
        current->top = top - 8;
    }
    void* saved = nullptr;
    if (__sanitizer_start_switch_fiber)
        __sanitizer_start_switch_fiber(&saved, current->stack, STACK_BYTES);
    switch_stacks(&scheduler_top, current->top);
    if (__sanitizer_finish_switch_fiber) __sanitizer_finish_switch_fiber(saved, nullptr, nullptr);
}

float half_of(const uint32_t* registers, unsigned index, bool is_bf16) {
    static const std::vector<float> values = [] {
        std::vector<float> all(1 << 16);
        for (unsigned bits = 0; bits < all.size(); bits++)
            all[bits] = std::bit_cast<_Float16>(uint16_t(bits));
        return all;
    }();
    const uint32_t bits = registers[index / 2] >> index % 2 * 16 & 0xffff;
    return is_bf16 ? std::bit_cast<float>(bits << 16) : values[bits];
}

// mma.m16n8k16. The strides are those that NVIDIA's CUTLASS gives for the instruction, as places
// in column-major A (16x16), B transposed (8x16) and C (16x8). They owe nothing to our kernels.
void multiply_warp(Fiber* lanes) {
    float a[16 * 16], b[8 * 16], c[16 * 8] = {};
    const bool is_bf16 = lanes[0].stop == MULTIPLY_BF16;
    for (unsigned lane = 0; lane < WARP; lane++) {
        for (unsigned v = 0; v < 8; v++)
            a[lane % 4 * 32 + lane / 4 + v % 2 * 16 + v / 2 % 2 * 8 + v / 4 * 128] =
                half_of(lanes[lane].a, v, is_bf16);
        for (unsigned v = 0; v < 4; v++)
            b[lane % 4 * 16 + lane / 4 + v % 2 * 8 + v / 2 * 64] =
                half_of(lanes[lane].b, v, is_bf16);
    }
    for (unsigned n = 0; n < 8; n++)
        for (unsigned k = 0; k < 16; k++)
            for (unsigned m = 0; m < 16; m++) c[m + 16 * n] += a[m + 16 * k] * b[n + 8 * k];
    for (unsigned lane = 0; lane < WARP; lane++)
        for (unsigned v = 0; v < 4; v++)
            lanes[lane].sums[v] += c[lane % 4 * 32 + lane / 4 + v % 2 * 16 + v / 2 * 8];
}

// Returns at a barrier, or at the end.
int run_warp(unsigned first, bool backwards) {
    Fiber* lanes = &fibers[first];
    for (;;) {
        for (unsigned lane = 0; lane < WARP; lane++) resume(first + (backwards ? 31 - lane : lane));
        for (unsigned lane = 1; lane < WARP; lane++)
            if (lanes[lane].stop != lanes[0].stop) fail("a warp's lanes wait at different places");
        if (lanes[0].stop == MULTIPLY || lanes[0].stop == MULTIPLY_BF16) {
            multiply_warp(lanes);
        } else if (lanes[0].stop == SHUFFLE) {
            uint64_t given[WARP];
            for (unsigned lane = 0; lane < WARP; lane++) given[lane] = lanes[lane].bits;
            for (unsigned lane = 0; lane < WARP; lane++)
                lanes[lane].bits = given[(lane ^ lanes[lane].distance) % WARP];
        } else {
            return lanes[0].stop;
        }
    }
}

void run_block(bool backwards) {
    const unsigned count = blockDim.x / WARP;
    for (int agreed = 1; agreed != DONE;) {
        for (unsigned warp = 0; warp < count; warp++) {
            const int stop = run_warp((backwards ? count - 1 - warp : warp) * WARP, backwards);
            if (warp > 0 && stop != agreed) fail("a block's warps wait at different barriers");
            agreed = stop;
        }
    }
}

}  // namespace

void run(Dim grid, unsigned threads, const std::function<void()>& body) {
    if (threads % WARP != 0) fail("a block with part of a warp is not emulated");
    // Launches alternate too, or a grid of one block would only ever see one order.
    static bool flipped;
    flipped = !flipped;
    gridDim = grid, blockDim = {threads, 1}, kernel = &body;
    for (unsigned y = 0; y < grid.y; y++) {
        for (unsigned x = 0; x < grid.x; x++) {
            blockIdx = {flipped ? grid.x - 1 - x : x, y};
            run_block((x + y + flipped) % 2);
        }
    }
}

void fail(const char* why) {
    fprintf(stderr, "emulator: %s\n", why);
    abort();
}

void barrier(int line) { yield(line); }

uint64_t shuffle(uint64_t bits, unsigned distance) {
    current->bits = bits, current->distance = distance;
    yield(SHUFFLE);
    return current->bits;
}

void multiply(float* sums, const uint32_t* a, const uint32_t* b, bool is_bf16) {
    current->sums = sums, current->a = a, current->b = b;
    yield(is_bf16 ? MULTIPLY_BF16 : MULTIPLY);
}

void defer_write(void* to, const void* sixteen_bytes) {
    memcpy(current->writes.emplace_back(Write{to, {}}).bytes, sixteen_bytes, 16);
}

void finish_writes() {
    for (const Write& write : current->writes) memcpy(write.to, write.bytes, 16);
    current->writes.clear();
}

}  // namespace warps
