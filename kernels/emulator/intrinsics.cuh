// CUDA's built-ins and the kernels' inline PTX, for g++. It takes the place of
// device/intrinsics.cuh.
#pragma once

#include <math.h>

#include <algorithm>
#include <bit>

#include "warps.h"

#define DEVICE inline
// Blocks run one at a time, and AddressSanitizer guards each static array.
#define __shared__ static
#define __syncthreads() warps::barrier(__LINE__)
#define KERNEL(name, ...)                                         \
    static void name(const EngineParams&, const OpParams&);                \
    static const bool name##_is_known = add_kernel(#name, name);  \
    static void name([[maybe_unused]] const EngineParams& engine, \
                     [[maybe_unused]] const OpParams& op)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using std::min;
using warps::blockDim, warps::blockIdx, warps::gridDim, warps::threadIdx;

struct alignas(8) float2 { float x, y; };
struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(16) uint4 { u32 x, y, z, w; };

struct EngineParams;
struct OpParams;
bool add_kernel(const char* name, void (*body)(const EngineParams&, const OpParams&));

inline float __uint_as_float(u32 bits) { return std::bit_cast<float>(bits); }
inline u32 __float_as_uint(float value) { return std::bit_cast<u32>(value); }
inline u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float power_of_two(float exponent) { return exponent < -126 ? 0 : exp2f(exponent); }
inline u32 atomicAdd(u32* to, u32 added) { return (*to += added) - added; }

inline void sincospif(float half_turns, float* sine, float* cosine) {
    *sine = sin(M_PI * half_turns);
    *cosine = cos(M_PI * half_turns);
}

inline u32 pack_bf16(float low, float high) {
    const auto round = [](float value) {
        const u32 bits = __float_as_uint(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

inline u32 pack_f16(float low, float high) {
    const auto round = [](float value) -> u32 {
        return std::bit_cast<u16>((_Float16)std::clamp(value, -65504.f, 65504.f));
    };
    return round(low) | round(high) << 16;
}

inline float widen_f16(u16 half) { return std::bit_cast<_Float16>(half); }

// The kernels use it only where the result is exact, so rounding twice does no harm.
inline u32 fma_bf16(u32 a, u32 b, u32 c) {
    const auto half = [&](u32 shift) {
        const auto widen = [&](u32 pair) { return __uint_as_float(pair >> shift << 16); };
        return widen(a) * widen(b) + widen(c);
    };
    return pack_bf16(half(0), half(16));
}

template <class T>
T __shfl_xor_sync(u32 lanes, T value, u32 distance) {
    if (lanes != ~0u) warps::fail("a shuffle of part of a warp is not emulated");
    u64 bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    bits = warps::shuffle(bits, distance);
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

inline void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const u32 b[2] = {b0, b1};
    warps::multiply(sums, a, b, false);
}

inline void mma_bf16(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    const u32 b[2] = {b0, b1};
    warps::multiply(sums, a, b, true);
}

// The target is spoilt at once and filled as late as CUDA allows, so that reading it early shows.
inline void start_copy(uint4* to, const uint4* from) {
    *to = {~0u, ~0u, ~0u, ~0u};
    const uint4 bytes = *from;
    warps::defer_write(to, &bytes);
}

inline void finish_copies() { warps::finish_writes(); }
