// Routing for a mixture of experts. The host never learns a route, and a grid never depends on one.
// Pick number `row * active + rank` is that row's choice of that rank. No expert has a capacity.
#pragma once

#include "common.cuh"

constexpr u32 MAX_EXPERTS = 512;

// A warp ranks one row's scores, which are the last product. The lane of each rank keeps its pick.
KERNEL(route, WARP) {
    if (blockIdx.x >= plan_of(engine).rows.count) return;
    const u32 experts = op.mlp.experts, active = op.mlp.active, lane = threadIdx.x;
    const float* scores = engine.product + blockIdx.x * ((experts + 15) / 16 * 16);
    u32 mine = 0;
    u64 last = 0;
    for (u32 rank = 0; rank < active; rank++) {
        u64 best = 0;
        each_below(experts, [&](u32 expert) {
            const u64 key = key_of(scores[expert], expert);
            if ((rank == 0 || key < last) && key > best) best = key;
        });
        last = warp_reduce(best, Most{});
        if (rank == 0 || rank == lane) mine = index_of(last);
    }
    const float most = warp_reduce(scores[mine], Most{}), weight = expf(scores[mine] - most);
    float total = !op.mlp.softmax_of_all && lane < active ? weight : 0;
    if (op.mlp.softmax_of_all) each_below(experts, [&](u32 at) { total += expf(scores[at] - most); });
    total = warp_reduce(total, Sum{});
    if (lane < active) engine.picks[blockIdx.x * active + lane] = {mine, weight / total};
}

// One block lists the picks expert by expert, and cuts that list into bundles. A thread looks after
// one expert. The order within an expert's picks changes no result.
KERNEL(group_picks, MAX_EXPERTS) {
    __shared__ u32 counts[MAX_EXPERTS], next[MAX_EXPERTS];
    const u32 expert = threadIdx.x, picks = plan_of(engine).rows.count * op.mlp.active;
    counts[expert] = 0;
    __syncthreads();  // Every count is zero.
    each_below(picks, [&](u32 pick) { atomicAdd(&counts[engine.picks[pick].expert], 1); });
    __syncthreads();  // Every pick is counted.
    u32 first = 0, bundle = 0, used = 0;
    for (u32 other = 0; other < op.mlp.experts; other++) {
        const u32 bundles = (counts[other] + BUNDLE - 1) / BUNDLE;
        if (other < expert) first += counts[other], bundle += bundles;
        used += bundles;
    }
    next[expert] = first;
    for (u32 at = 0; at < counts[expert]; at += BUNDLE)
        engine.bundles[bundle++] = {expert, first + at, min(counts[expert] - at, BUNDLE)};
    each_below(op.mlp.bundles - used, [&](u32 at) { engine.bundles[used + at] = {0, 0, 0}; });
    __syncthreads();  // Every expert has its place.
    each_below(picks, [&](u32 pick) {
        engine.grouped[atomicAdd(&next[engine.picks[pick].expert], 1)] = pick;
    });
}

// Leaves the weighted sum of a row's picks as its product.
KERNEL(mix, 1024) {
    if (blockIdx.x >= plan_of(engine).rows.count) return;
    const u32 width = engine.hidden / 4;
    each_below(width, [&](u32 at) {
        float4 sum = {0, 0, 0, 0};
        for (u32 rank = 0; rank < op.mlp.active; rank++) {
            const u64 pick = blockIdx.x * op.mlp.active + rank;
            sum = sum + reinterpret_cast<float4*>(engine.picked)[pick * width + at] * engine.picks[pick].weight;
        }
        reinterpret_cast<float4*>(engine.product)[blockIdx.x * width + at] = sum;
    });
}
