// The matrix products that cuBLASLt cannot do: of quantised weights, and of experts.
// kernels/cpu/src/panel.rs says how a panel is laid out.
//
// A code becomes a BF16 exactly, and its scale is applied to the F32 sums. Each token is a column
// of the tensor cores' product, so its result is the same whatever shares its bundle.
#pragma once

#include "common.cuh"

constexpr u32 PANEL = 16, RUN = 32;
constexpr u32 PRODUCT_WARPS = 8;
constexpr u32 TOKEN_TILES = BUNDLE / 8;
constexpr u32 RUNS_IN_FLIGHT = 4;
constexpr u32 BOTH = 0x00010001;  // Times this, a 16-bit number is in each half.

// A lane's share of one run of a panel: 8 columns of two rows.
template <Number NUMBER>
struct Run {
    static constexpr u32 BITS = NUMBER == BF16 ? 16 : NUMBER == Q8 || NUMBER == FP8 ? 8 : 4;
    static constexpr u32 SCALE_BYTES =
        NUMBER == BF16 ? 0 : NUMBER == MXFP4 ? 1 : NUMBER == Q8 || NUMBER == Q4 ? 2 : 4;
    u32 codes[BITS / 2], scales[2];

    // The two are those whose codes share a word.
    static DEVICE u32 row(u32 side) {
        const u32 pair = threadIdx.x % WARP / 4;
        return BITS == 8 ? 2 * pair + side : pair + 8 * side;
    }

    DEVICE void load(const ProductOp& matrix, const u8* panel, u32 run) {
        const u32 quarter = threadIdx.x % 4, pair = threadIdx.x % WARP / 4;
        if constexpr (NUMBER == BF16) {
#pragma unroll
            for (u32 side = 0; side < 2; side++) {
                const u8* from = panel + 2 * (row(side) * matrix.columns + run * RUN);
                const uint4 eight = reinterpret_cast<const uint4*>(from)[quarter];
                codes[side] = eight.x, codes[2 + side] = eight.y;
                codes[4 + side] = eight.z, codes[6 + side] = eight.w;
            }
        } else {
            constexpr u32 RUN_BYTES = PANEL * RUN * BITS / 8, SCALES = PANEL * SCALE_BYTES;
            const u32 group = run / matrix.group_runs;
            const u8* from = panel + group * (SCALES + matrix.group_runs * RUN_BYTES);
#pragma unroll
            for (u32 side = 0; side < 2; side++)
                scales[side] = SCALE_BYTES == 1   ? from[row(side)]
                               : SCALE_BYTES == 2 ? reinterpret_cast<const u16*>(from)[row(side)]
                                                  : reinterpret_cast<const u32*>(from)[row(side)];
            auto words = reinterpret_cast<const u32*>(panel + (group + 1) * SCALES + run * RUN_BYTES);
#pragma unroll
            for (u32 at = 0; at < BITS / 2; at++) codes[at] = words[(quarter * BITS / 2 + at) * 8 + pair];
        }
    }

    DEVICE float scale(u32 side) const {
        if constexpr (NUMBER == BF16) return 1;
        else if constexpr (NUMBER == MXFP4) return __uint_as_float(scales[side] << 23);
        else if constexpr (SCALE_BYTES == 2) return widen_f16(scales[side]);
        else return __uint_as_float(NUMBER == INT4 ? scales[side] & ~15u : scales[side]);
    }

    // Two columns of the row `at % 2`, from column `at / 2 * 2` of the lane's 8, before their scale.
    DEVICE u32 levels(u32 at) const {
        constexpr u32 ONE = 0x3f80 * BOTH, NOTHING = 0x8000 * BOTH;
        // 128, in whose last place the step is 1.
        constexpr u32 BASE = 0x4300 * BOTH, MINUS_BASE = 0xc300 * BOTH;
        if constexpr (NUMBER == BF16) {
            return codes[at];
        } else if constexpr (BITS == 8) {
            const u32 two = codes[at / 2] >> at % 2 * 16, bytes = (two & 0xff) | (two & 0xff00) << 8;
            const u32 sign = bytes & 0x80 * BOTH, rest = bytes & 0x7f * BOTH;
            // A float's bits go to their places, and a power of two makes up for its exponent's bias.
            return NUMBER == FP8 ? fma_bf16(sign << 8 | rest << 4, 0x7b80 * BOTH, NOTHING)
                                 : fma_bf16(BASE | rest, ONE, MINUS_BASE | sign);
        } else {
            const u32 nibbles = codes[at / 4] >> at % 4 * 4 & 15 * BOTH;
            if (NUMBER == MXFP4)
                return fma_bf16((nibbles & 8 * BOTH) << 12 | (nibbles & 7 * BOTH) << 6, 0x7e80 * BOTH, NOTHING);
            return NUMBER == Q4 ? fma_bf16(BASE | (nibbles ^ 8 * BOTH), ONE, MINUS_BASE | 8 * BOTH)
                                : fma_bf16(BASE | nibbles, ONE, MINUS_BASE | (scales[at % 2] & 15) * BOTH);
        }
    }
};

static DEVICE Bundle bundle_of(const EngineParams& engine, const ProductOp& matrix) {
    if (matrix.tokens == PICKS) return engine.bundles[blockIdx.x];
    const Plan& plan = plan_of(engine);
    const u32 count = matrix.tokens == OUTPUTS ? plan.outputs.count : plan.rows.count;
    const u32 first = blockIdx.x * BUNDLE;
    return {0, first, first < count ? min(count - first, BUNDLE) : 0};
}

// A block takes one bundle (blockIdx.x) and some panels. `slices` warps share each panel's columns.
template <Number NUMBER>
static DEVICE void multiply(const EngineParams& engine, const ProductOp& matrix) {
    __shared__ float4 parts[PRODUCT_WARPS][TOKEN_TILES][WARP];
    const Bundle bundle = bundle_of(engine, matrix);
    if (bundle.count == 0) return;
    const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP, slice = warp % matrix.slices;
    const u32 index = (blockIdx.y * PRODUCT_WARPS + warp) / matrix.slices;
    const u64 stacked = (u64)bundle.expert * matrix.panels + index;
    const u32 runs = matrix.columns / RUN, share = (runs + matrix.slices - 1) / matrix.slices;
    const u32 end = index < matrix.panels ? min(runs, (slice + 1) * share) : 0;
    // Past the bundle's end, its last token fills in.
    const auto token = [&](u32 at) {
        at = bundle.first + min(at, bundle.count - 1);
        return matrix.tokens == PICKS ? engine.grouped[at] : at;
    };
    const uint4* inputs[TOKEN_TILES];
#pragma unroll
    for (u32 tile = 0; tile < TOKEN_TILES; tile++) {
        const u64 row = token(tile * 8 + lane / 4) / matrix.tokens_per_input;
        inputs[tile] = reinterpret_cast<const uint4*>(engine.operand + row * matrix.columns) + lane % 4;
    }

    float sums[TOKEN_TILES][4] = {};
    for (u32 first = slice * share; first < end; first += RUNS_IN_FLIGHT) {
        Run<NUMBER> loaded[RUNS_IN_FLIGHT];
#pragma unroll
        for (u32 at = 0; at < RUNS_IN_FLIGHT; at++)
            loaded[at].load(matrix, matrix.weights + stacked * matrix.panel_bytes, min(first + at, end - 1));
#pragma unroll
        for (u32 at = 0; at < RUNS_IN_FLIGHT; at++) {
            if (first + at >= end) continue;
            u32 levels[2][4];
#pragma unroll
            for (u32 pair = 0; pair < 8; pair++) levels[pair / 4][pair % 4] = loaded[at].levels(pair);
#pragma unroll
            for (u32 tile = 0; tile < TOKEN_TILES; tile++) {
                if (tile * 8 >= bundle.count) continue;
                const uint4 input = inputs[tile][(first + at) * 4];
                float unscaled[4] = {};
                mma_bf16(unscaled, levels[0], input.x, input.y);
                mma_bf16(unscaled, levels[1], input.z, input.w);
#pragma unroll
                for (u32 sum = 0; sum < 4; sum++) sums[tile][sum] += unscaled[sum] * loaded[at].scale(sum / 2);
            }
        }
    }

#pragma unroll
    for (u32 tile = 0; tile < TOKEN_TILES; tile++)
        parts[warp][tile][lane] = {sums[tile][0], sums[tile][1], sums[tile][2], sums[tile][3]};
    __syncthreads();  // Every slice's sums are written.
    if (index >= matrix.panels) return;
    for (u32 tile = slice; tile * 8 < bundle.count; tile += matrix.slices) {
        float4 total = {0, 0, 0, 0};
        for (u32 other = 0; other < matrix.slices; other++) total = total + parts[warp - slice + other][tile][lane];
        const float four[4] = {total.x, total.y, total.z, total.w};
#pragma unroll
        for (u32 sum = 0; sum < 4; sum++) {
            const u32 at = tile * 8 + lane % 4 * 2 + sum % 2, row = Run<NUMBER>::row(sum / 2);
            if (at >= bundle.count) continue;
            const float bias = matrix.bias ? matrix.bias[stacked * PANEL + row] : 0;
            matrix.result[((u64)token(at) * matrix.panels + index) * PANEL + row] = four[sum] + bias;
        }
    }
}

KERNEL(multiply_bf16, PRODUCT_WARPS * WARP, 2) { multiply<BF16>(engine, op.product); }
KERNEL(multiply_q8, PRODUCT_WARPS * WARP, 2) { multiply<Q8>(engine, op.product); }
KERNEL(multiply_q4, PRODUCT_WARPS * WARP, 2) { multiply<Q4>(engine, op.product); }
KERNEL(multiply_fp8, PRODUCT_WARPS * WARP, 2) { multiply<FP8>(engine, op.product); }
KERNEL(multiply_int4, PRODUCT_WARPS * WARP, 2) { multiply<INT4>(engine, op.product); }
KERNEL(multiply_mxfp4, PRODUCT_WARPS * WARP, 2) { multiply<MXFP4>(engine, op.product); }

// One weight of a matrix in BF16, Q8 or Q4, which are the formats of an embedding.
static DEVICE float weight_of(const ProductOp& matrix, u32 row, u32 column) {
    const u8* panel = matrix.weights + (u64)(row / PANEL) * matrix.panel_bytes;
    row %= PANEL;
    if (matrix.number == BF16)
        return __uint_as_float((u32)reinterpret_cast<const u16*>(panel)[row * matrix.columns + column] << 16);
    const u8* group = panel + column / RUN * PANEL * (2 + (matrix.number == Q8 ? RUN : RUN / 2));
    const u8* codes = group + 2 * PANEL;
    const u32 at = column % RUN / 2 * 2 * PANEL + 2 * row + column % 2, nibble = at % 64 / 16;
    const int level = matrix.number == Q8
        ? (signed char)codes[at]
        : (int)(codes[at / 64 * 32 + at % 16 * 2 + nibble / 2] >> nibble % 2 * 4 & 15 ^ 8) - 8;
    return widen_f16(reinterpret_cast<const u16*>(group)[row]) * level;
}
