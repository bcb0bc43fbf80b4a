// The work between matrix products that each row does alone. A row's blocks have its blockIdx.x.
#pragma once

#include "common.cuh"

static DEVICE uint2 pack_bf16(float4 four) {
    return {pack_bf16(four.x, four.y), pack_bf16(four.z, four.w)};
}

// Leaves the embedding where `add_norm` adds it to an empty residual.
KERNEL(embed, 1024) {
    const Plan& plan = plan_of(engine);
    if (blockIdx.x >= plan.rows.count) return;
    const Row row = plan.rows.get(engine, blockIdx.x);
    const u16* embedding = engine.embedding + (u64)row.token * engine.hidden;
    for (u32 column = threadIdx.x; column < engine.hidden; column += blockDim.x) {
        const u32 at = blockIdx.x * engine.hidden + column;
        engine.product[at] = __uint_as_float((u32)embedding[column] << 16);
        engine.residual[at] = 0;
    }
    const u32 pairs = engine.head_dim / 2;
    for (u32 at = threadIdx.x; at < engine.rope_tables * pairs; at += blockDim.x) {
        const u32 table = blockIdx.x * engine.rope_tables + at / pairs, pair = at % pairs;
        float* rope_cos_sin = engine.rope_cos_sin + table * engine.head_dim;
        // The angle is rounded as transformers rounds it, and then reduced without further loss.
        const float angle = row.position * engine.frequencies[at];
        const double circles = angle * 0.15915494309189533577;
        sincospif(2 * (circles - rint(circles)), &rope_cos_sin[pairs + pair], &rope_cos_sin[pair]);
    }
}

// Adds the last product to a row of the residual. Its RMS norm is this block's row of the operand.
static DEVICE void add_and_norm(const EngineParams& engine, const OpParams& op, u32 row) {
    float4* residual = reinterpret_cast<float4*>(engine.residual + row * engine.hidden);
    const float4* added = reinterpret_cast<const float4*>(engine.product + row * engine.hidden);
    float squares = 0;
    for (u32 at = threadIdx.x; at < engine.hidden / 4; at += blockDim.x) {
        const float4 a = residual[at], b = added[at];
        const float4 sum = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
        residual[at] = sum;
        squares += sum.x * sum.x + sum.y * sum.y + sum.z * sum.z + sum.w * sum.w;
    }
    const float scale = rsqrtf(block_reduce(squares, 0.f, Sum{}) / engine.hidden + op.epsilon);
    uint2* normed = reinterpret_cast<uint2*>(engine.operand + blockIdx.x * engine.hidden);
    for (u32 at = threadIdx.x; at < engine.hidden / 4; at += blockDim.x) {
        const float4 sum = residual[at];
        const float4 weight = reinterpret_cast<const float4*>(op.norm_weight)[at];
        normed[at] = pack_bf16({sum.x * scale * weight.x, sum.y * scale * weight.y,
                                sum.z * scale * weight.z, sum.w * scale * weight.w});
    }
}

KERNEL(add_norm, 1024) {
    if (blockIdx.x < plan_of(engine).rows.count) add_and_norm(engine, op, blockIdx.x);
}

// As `add_norm`, but gathers the rows that get logits.
KERNEL(output_norm, 1024) {
    const List<u32> outputs = plan_of(engine).outputs;
    if (blockIdx.x < outputs.count)
        add_and_norm(engine, op, outputs.get(engine, blockIdx.x));
}

// Bias, QK norm and RoPE. Keeps the queries, and writes keys and values to their page.
// A warp takes one head of the QKV product.
KERNEL(store_kv, 128) {
    const Plan& plan = plan_of(engine);
    const u32 dim = engine.head_dim, half = dim / 2, lane = threadIdx.x % WARP;
    const u32 head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    const u32 all_heads = engine.heads + 2 * engine.kv_heads;
    if (blockIdx.x >= plan.rows.count || head >= all_heads) return;
    const Row row = plan.rows.get(engine, blockIdx.x);
    const float* projected = engine.product + (blockIdx.x * all_heads + head) * dim;
    const auto biased = [&](u32 at) {
        return projected[at] + (op.bias ? op.bias[head * dim + at] : 0);
    };
    const u32 block = engine.input[row.table + row.position / PAGE], slot = row.position % PAGE;

    if (head >= engine.heads + engine.kv_heads) {
        const u32 kv_head = head - engine.heads - engine.kv_heads;
        u16* values = keys_of(engine, op, block, kv_head) + PAGE * dim;
        for (u32 at = lane; at < dim; at += WARP) {
            u16* square = values + at / 16 * 256;
            square[place_in_square(slot, at % 16)] = pack_f16(biased(at), 0);
            // Attention multiplies the unused slots by 0, so they must hold no stale NaN.
            for (u32 unused = slot + 1; row.last && unused < PAGE; unused++)
                square[place_in_square(unused, at % 16)] = 0;
        }
        return;
    }

    const bool is_query = head < engine.heads;
    const float* norm_weight = is_query ? op.query_norm_weight : op.key_norm_weight;
    float scale = 1;
    if (norm_weight) {
        float squares = 0;
        for (u32 at = lane; at < dim; at += WARP) squares += biased(at) * biased(at);
        scale = rsqrtf(warp_reduce(squares, Sum{}) / dim + op.qk_epsilon);
    }
    const auto normed = [&](u32 at) {
        return biased(at) * scale * (norm_weight ? norm_weight[at] : 1);
    };
    u16* to = is_query ? engine.queries + (blockIdx.x * engine.heads + head) * dim
                       : keys_of(engine, op, block, head - engine.heads);
    const auto place = [&](u32 at) {
        return is_query ? at : at / 16 * 256 + place_in_square(at % 16, slot);
    };
    const u32 table = blockIdx.x * engine.rope_tables + op.rope_table;
    const float* rope_cos_sin = engine.rope_cos_sin + table * dim;
    for (u32 at = lane; at < half; at += WARP) {
        const float low = normed(at), high = normed(half + at);
        const float cosine = rope_cos_sin[at], sine = rope_cos_sin[half + at];
        const u32 turned = pack_f16(low * cosine - high * sine, high * cosine + low * sine);
        to[place(at)] = turned;
        to[place(half + at)] = turned >> 16;
    }
}

static DEVICE float gated(float gate, float up) { return gate / (1 + expf(-gate)) * up; }

// A thread takes four columns.
KERNEL(swiglu, 256) {
    const u32 at = blockIdx.y * blockDim.x + threadIdx.x, width = op.intermediate / 4;
    if (blockIdx.x >= plan_of(engine).rows.count || at >= width) return;
    const float4* gates = reinterpret_cast<const float4*>(engine.product) + blockIdx.x * 2 * width;
    const float4 gate = gates[at], up = gates[width + at];
    reinterpret_cast<uint2*>(engine.operand)[blockIdx.x * width + at] = pack_bf16(
        {gated(gate.x, up.x), gated(gate.y, up.y), gated(gate.z, up.z), gated(gate.w, up.w)});
}
