// All inline PTX. The emulator has its own file in place of this one.
#pragma once

#define DEVICE __device__ __forceinline__
// After the name: the most threads in a block, and perhaps how many blocks should fit an SM.
#define KERNEL(name, ...)                                     \
    extern "C" __global__ void __launch_bounds__(__VA_ARGS__) \
        name(const __grid_constant__ EngineParams engine, const __grid_constant__ OpParams op)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// Both round to nearest even, and put `low` in the low half.
static DEVICE u32 pack_bf16(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Saturates, since an infinity would turn even a weight of 0 into NaN. A NaN stays one.
static DEVICE u32 pack_f16(float low, float high) {
    u32 pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

static DEVICE float widen_f16(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

// `a * b + c` in each half. It keeps subnormal numbers.
static DEVICE u32 fma_bf16(u32 a, u32 b, u32 c) {
    u32 pair;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
    return pair;
}

static DEVICE float power_of_two(float exponent) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
    return power;
}

// The warp's 16x8 `sums` += its 16x16 `a` times its 16x8 `b`, both in f16.
// With g = lane / 4 and t = 2 * (lane % 4), a lane holds these (row, column)s:
//   a[0] (g, t..)   a[1] (g + 8, t..)   a[2] (g, t + 8..)   a[3] (g + 8, t + 8..)
//   b0 (t.., g)     b1 (t + 8.., g)     sums[0..] (g, t..)  sums[2..] (g + 8, t..)
static DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

static DEVICE void mma_bf16(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// From global to shared memory. The bytes are there only after `finish_copies`.
static DEVICE void start_copy(uint4* to, const uint4* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"((u32)__cvta_generic_to_shared(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

static DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
