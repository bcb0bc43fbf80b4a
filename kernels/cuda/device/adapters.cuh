// What adapters add to the last product. kernels/model/src/adapter.rs gives their layout.
// A row's blocks have its blockIdx.x, and no sum depends on another row.
#pragma once

#include "common.cuh"

constexpr u32 MAX_RANK = 256;
constexpr u32 ADAPTER_THREADS = 128;

// What a row's adapter adds to one projection.
struct LowRank {
    u32 rank;  // 0 for nothing.
    float scale;
    const u16* a;
};

static DEVICE LowRank low_rank_of(const EngineParams& engine, const AdapterOp& site, u32 part) {
    const Plan& plan = plan_of(engine);
    if (blockIdx.x >= plan.rows.count) return {};
    const u32 start = plan.rows.get(engine, blockIdx.x).adapter;
    if (start == NONE) return {};
    const u16* adapter = engine.adapters + (u64)start * 16;
    // The entries follow the adapter's length.
    const u32* entry = reinterpret_cast<const u32*>(adapter) + 2 + 3 * (site.first + part);
    return {entry[0], __uint_as_float(entry[2]), adapter + (u64)entry[1] * 16};
}

// A times the operand. A block takes one projection, and two lanes each column of a panel.
KERNEL(shrink, ADAPTER_THREADS) {
    __shared__ float parts[ADAPTER_THREADS / WARP][16];
    const AdapterOp& site = op.adapter;
    const LowRank module = low_rank_of(engine, site, blockIdx.y);
    const u16* operand = engine.operand + blockIdx.x * site.columns;
    const u32 half = threadIdx.x % 2;
    for (u32 panel = 0; panel * 16 < module.rank; panel++) {
        const uint4* columns = reinterpret_cast<const uint4*>(module.a) + (u64)panel * site.columns * 2;
        float sums[8] = {};
        for (u32 column = threadIdx.x / 2; column < site.columns; column += ADAPTER_THREADS / 2) {
            float input = __uint_as_float((u32)operand[column] << 16);
            if (site.balance) input /= site.balance[column];
            const uint4 eight = columns[2 * column + half];
            const u32 pairs[4] = {eight.x, eight.y, eight.z, eight.w};
#pragma unroll
            for (u32 at = 0; at < 8; at++) sums[at] += widen_f16(pairs[at / 2] >> at % 2 * 16) * input;
        }
#pragma unroll
        for (u32 at = 0; at < 8; at++) {
            for (u32 distance = WARP / 2; distance > 1; distance /= 2)
                sums[at] += __shfl_xor_sync(~0u, sums[at], distance);
            if (threadIdx.x % WARP < 2) parts[threadIdx.x / WARP][8 * half + at] = sums[at];
        }
        __syncthreads();  // Every warp's part is written.
        if (threadIdx.x < 16) {
            float sum = 0;
            for (u32 warp = 0; warp < ADAPTER_THREADS / WARP; warp++) sum += parts[warp][threadIdx.x];
            engine.shrunk[(blockIdx.x * 3 + blockIdx.y) * MAX_RANK + panel * 16 + threadIdx.x] =
                sum * module.scale;
        }
        __syncthreads();  // Every part is read.
    }
}

// Adds B times that. A thread takes one column of the product.
KERNEL(expand, ADAPTER_THREADS) {
    const AdapterOp& site = op.adapter;
    const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
    if (column >= site.width) return;
    const u32 part = (column >= site.second) + (column >= site.third);
    const u32 row = column - (part == 0 ? 0 : part == 1 ? site.second : site.third);
    const LowRank module = low_rank_of(engine, site, part);
    if (module.rank == 0) return;
    const u16* b = module.a + (u64)((module.rank + 15) / 16 * site.columns + row / 16 * module.rank) * 16;
    const float* shrunk = engine.shrunk + (blockIdx.x * 3 + part) * MAX_RANK;
    float sum = 0;
    for (u32 at = 0; at < module.rank; at++) sum += widen_f16(b[at * 16 + row % 16]) * shrunk[at];
    engine.product[blockIdx.x * site.width + column] += sum;
}
