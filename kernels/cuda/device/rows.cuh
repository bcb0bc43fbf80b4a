// The work between matrix products that each row does alone. A row's blocks have its blockIdx.x.
#pragma once

#include "common.cuh"
#include "products.cuh"

static DEVICE uint2 pack_bf16(float4 four) {
    return {pack_bf16(four.x, four.y), pack_bf16(four.z, four.w)};
}

// Leaves the embedding where `add_norm` adds it to an empty residual.
KERNEL(embed, 1024) {
    const Plan& plan = plan_of(engine);
    if (blockIdx.x >= plan.rows.count) return;
    const Row row = plan.rows.get(engine, blockIdx.x);
    for (u32 column = threadIdx.x; column < engine.hidden; column += blockDim.x) {
        const u32 at = blockIdx.x * engine.hidden + column;
        engine.product[at] = weight_of(op.product, row.token, column);
        engine.residual[at] = 0;
    }
    const u32 pairs = engine.rope_pairs;
    float* rope_cos_sin = engine.rope_cos_sin + blockIdx.x * 2 * pairs;
    for (u32 at = threadIdx.x; at < pairs; at += blockDim.x) {
        // The angle is rounded as transformers rounds it, and then reduced without further loss.
        const float angle = row.position * engine.frequencies[at];
        const double circles = angle * 0.15915494309189533577;
        sincospif(2 * (circles - rint(circles)), &rope_cos_sin[pairs + at], &rope_cos_sin[at]);
    }
}

// What scales a row to a root mean square of 1. `four(at)` gives each four of its columns.
template <class Four>
static DEVICE float norm_scale(const EngineParams& engine, float epsilon, Four four) {
    float squares = 0;
    for (u32 at = threadIdx.x; at < engine.hidden / 4; at += blockDim.x) {
        const float4 it = four(at);
        squares += it.x * it.x + it.y * it.y + it.z * it.z + it.w * it.w;
    }
    return rsqrtf(block_reduce(squares, 0.f, Sum{}) / engine.hidden + epsilon);
}

// Joins the last product to a row of the residual. Its RMS norm is this block's row of the operand.
static DEVICE void add_and_norm(const EngineParams& engine, const NormOp& op, u32 row) {
    const auto four = [](const float* of, u32 at) { return reinterpret_cast<const float4*>(of)[at]; };
    const auto result = [&](u32 at) {
        const float4 product = four(engine.product + row * engine.hidden, at);
        return op.bias ? product + four(op.bias, at) : product;
    };
    float share = op.result_scale;
    if (op.result_weight) share *= norm_scale(engine, op.result_epsilon, result);
    float4* residual = reinterpret_cast<float4*>(engine.residual + row * engine.hidden);
    const float scale = norm_scale(engine, op.epsilon, [&](u32 at) {
        const float4 added = op.result_weight ? result(at) * four(op.result_weight, at) : result(at);
        const float4 sum = residual[at] + added * share;
        return residual[at] = op.stream_scale ? sum * *op.stream_scale : sum;
    });
    uint2* normed = reinterpret_cast<uint2*>(engine.operand + blockIdx.x * engine.hidden);
    for (u32 at = threadIdx.x; at < engine.hidden / 4; at += blockDim.x)
        normed[at] = pack_bf16(residual[at] * scale * four(op.weight, at));
}

KERNEL(add_norm, 1024) {
    if (blockIdx.x < plan_of(engine).rows.count) add_and_norm(engine, op.norm, blockIdx.x);
}

// As `add_norm`, but gathers the rows that get logits.
KERNEL(output_norm, 1024) {
    const List<u32> outputs = plan_of(engine).outputs;
    if (blockIdx.x < outputs.count)
        add_and_norm(engine, op.norm, outputs.get(engine, blockIdx.x));
}

// Bias, norms and RoPE. Keeps the queries, and writes keys and values to their page.
// A warp takes one head of queries, keys or values.
KERNEL(store_kv, 128) {
    const Plan& plan = plan_of(engine);
    const AttentionOp& layer = op.attention;
    const u32 dim = layer.head_dim, half = dim / 2, lane = threadIdx.x % WARP;
    const u32 head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    const u32 first_value = layer.heads + layer.kv_heads;
    if (blockIdx.x >= plan.rows.count || head >= first_value + layer.kv_heads) return;
    const Row row = plan.rows.get(engine, blockIdx.x);
    const u32 start = head < first_value ? head * dim : layer.values_at + (head - first_value) * dim;
    const float* projected = engine.product + blockIdx.x * layer.qkv_width + start;
    const auto biased = [&](u32 at) {
        return projected[at] + (layer.bias ? layer.bias[start + at] : 0);
    };
    const auto head_scale = [&](float epsilon) {
        float squares = 0;
        for (u32 at = lane; at < dim; at += WARP) squares += biased(at) * biased(at);
        return rsqrtf(warp_reduce(squares, Sum{}) / dim + epsilon);
    };
    const u32 block = engine.input[row.table + row.position / PAGE], slot = row.position % PAGE;

    if (head >= first_value) {
        const float scale = layer.value_epsilon > 0 ? head_scale(layer.value_epsilon) : 1;
        u16* values = keys_of(engine, layer, block, head - first_value) + PAGE * dim;
        for (u32 at = lane; at < dim; at += WARP) {
            u16* square = values + at / 16 * 256;
            square[place_in_square(slot, at % 16)] = pack_f16(biased(at) * scale, 0);
            // Attention multiplies the unused slots by 0, so they must hold no stale NaN.
            for (u32 unused = slot + 1; row.last && unused < PAGE; unused++)
                square[place_in_square(unused, at % 16)] = 0;
        }
        return;
    }

    const bool is_query = head < layer.heads;
    const float* norm_weight = is_query ? layer.query_norm_weight : layer.key_norm_weight;
    const float scale = norm_weight ? head_scale(layer.qk_epsilon) : 1;
    const auto normed = [&](u32 at) {
        return biased(at) * scale * (norm_weight ? norm_weight[at] : 1);
    };
    u16* to = is_query ? engine.queries + (blockIdx.x * layer.heads + head) * dim
                       : keys_of(engine, layer, block, head - layer.heads);
    const auto place = [&](u32 at) {
        return is_query ? at : at / 16 * 256 + place_in_square(at % 16, slot);
    };
    const float* cosines = engine.rope_cos_sin + blockIdx.x * 2 * engine.rope_pairs + layer.rope_at;
    for (u32 at = lane; at < half; at += WARP) {
        const float low = normed(at), high = normed(half + at);
        const float cosine = cosines[at], sine = cosines[engine.rope_pairs + at];
        const u32 turned = pack_f16(low * cosine - high * sine, high * cosine + low * sine);
        to[place(at)] = turned;
        to[place(half + at)] = turned >> 16;
    }
}

static DEVICE float gated(const MlpOp& mlp, float gate, float up) {
    float steep = gate;
    // `(1 + tanh(x)) / 2` is the sigmoid of `2x`.
    if (mlp.gate == GELU_TANH) steep = 1.5957692f * (gate + 0.044715f * gate * gate * gate);
    if (mlp.gate == CLAMPED) {
        // Unlike fminf, these let a NaN through.
        gate = gate > mlp.limit ? mlp.limit : gate;
        up = (up > mlp.limit ? mlp.limit : up < -mlp.limit ? -mlp.limit : up) + 1;
        steep = mlp.alpha * gate;
    }
    return gate / (1 + expf(-steep)) * up;
}

// For a row, or among experts for a pick. A thread takes four columns.
KERNEL(gate, 256) {
    const MlpOp& mlp = op.mlp;
    const u32 at = blockIdx.y * blockDim.x + threadIdx.x;
    const u64 width = mlp.intermediate / 4;
    if (blockIdx.x >= plan_of(engine).rows.count * mlp.active || at >= width) return;
    const float4* gates = reinterpret_cast<const float4*>(mlp.experts ? engine.picked : engine.product);
    const float4 gate = gates[blockIdx.x * 2 * width + at], up = gates[(blockIdx.x * 2 + 1) * width + at];
    reinterpret_cast<uint2*>(engine.operand)[blockIdx.x * width + at] =
        pack_bf16({gated(mlp, gate.x, up.x), gated(mlp, gate.y, up.y), gated(mlp, gate.z, up.z),
                   gated(mlp, gate.w, up.w)});
}

KERNEL(shape_logits, 256) {
    const u32 token = blockIdx.y * blockDim.x + threadIdx.x;
    if (blockIdx.x >= plan_of(engine).outputs.count || token >= engine.vocab) return;
    float& logit = engine.logits[blockIdx.x * logit_stride(engine) + token];
    logit *= op.logit_scale;
    if (op.logit_cap > 0) logit = op.logit_cap * tanhf(logit / op.logit_cap);
}
