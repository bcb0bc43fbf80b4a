// What the host passes in, as src/abi.rs declares it too, and reductions.
#pragma once

#include <intrinsics.cuh>

constexpr u32 WARP = 32;
constexpr u32 PAGE = 16;  // Tokens in a KV block.
constexpr u32 NONE = ~0u;

// The same for every launch of an engine.
struct EngineParams {
    u32 layers, hidden, heads, kv_heads, head_dim, vocab, logit_stride, rope_tables;
    const float* frequencies;  // Of each RoPE table in turn.
    const u16* embedding;
    const u32* input;  // A Plan, and then the lists that it points to.
    float* residual;
    u16* operand;    // In BF16, what the next matrix product reads.
    float* product;  // What the last one wrote.
    float* rope_cos_sin;  // For each row and RoPE table, the cosines and then the sines.
    u16* queries;
    u16* cache;
    float* partials;
    float* logits;
    float* saved_logits;
    float* values;
    u32* shortlists;
    u32* answers;
};

// What differs from one operation to the next. A vector that the layer lacks is null.
struct OpParams {
    u32 layer, window, rope_table, intermediate;
    float epsilon, qk_epsilon;
    const float *norm_weight, *bias, *query_norm_weight, *key_norm_weight;
};

template <class T>
struct List {
    u32 at, count;  // `at` counts words of the input.
    DEVICE const T& get(const EngineParams& engine, u32 index) const {
        return reinterpret_cast<const T*>(engine.input + at)[index];
    }
};

struct Row {
    u32 token, position;
    u32 table;  // Where its sequence's blocks start in the input.
    u32 last;   // Whether its sequence has no later row.
};

// Queries of one sequence, and pages that they read. Among the heads that share one KV head,
// queries are numbered row * group + head.
struct Tile {
    u32 first_query, queries, first_page, pages;
};

// A decoding row. For each 16 heads of a group, it has `spans` tiles in a row.
struct Split {
    u32 row, first_tile, spans;
};

struct Request;

// Graphs have fixed grids, so kernels read here how much of them to use.
struct Plan {
    List<Row> rows;
    List<u32> outputs;
    List<Tile> prefill, decode;
    List<Split> splits;
    List<Request> requests;
};

static DEVICE const Plan& plan_of(const EngineParams& engine) {
    return *reinterpret_cast<const Plan*>(engine.input);
}

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};
struct Most {
    template <class T> DEVICE T operator()(T a, T b) const { return b > a ? b : a; }
};
struct Least {
    template <class T> DEVICE T operator()(T a, T b) const { return b < a ? b : a; }
};

// Each run of LANES lanes gets its own result.
template <u32 LANES = WARP, class T, class Join>
static DEVICE T warp_reduce(T value, Join join) {
#pragma unroll
    for (u32 distance = LANES / 2; distance > 0; distance /= 2)
        value = join(value, __shfl_xor_sync(~0u, value, distance));
    return value;
}

template <class T, class Join>
static DEVICE T block_reduce(T value, T neutral, Join join) {
    __shared__ T parts[WARP];
    const u32 lane = threadIdx.x % WARP;
    value = warp_reduce(value, join);
    if (lane == 0) parts[threadIdx.x / WARP] = value;
    __syncthreads();  // Every part is written.
    value = lane < blockDim.x / WARP ? parts[lane] : neutral;
    __syncthreads();  // Every part is read.
    return warp_reduce(value, join);
}

// A KV block holds, for each layer and then each KV head, a page of keys and a page of values.
static DEVICE u16* keys_of(const EngineParams& engine, const OpParams& op, u32 block, u32 kv_head) {
    const u64 page = ((u64)block * engine.layers + op.layer) * engine.kv_heads + kv_head;
    return engine.cache + page * 2 * PAGE * engine.head_dim;
}

// A page is a 16x16 square for every 16 dimensions, in the order in which `mma` wants its `b`:
// a lane's 16 bytes are its share of two products. Keys have a column for each token, and values
// a row. Attention thus reads pages front to back, and never transposes.
static DEVICE u32 place_in_square(u32 row, u32 column) {
    const u32 lane = column % 8 * 4 + row % 8 / 2;
    return lane * 8 + column / 8 * 4 + row / 8 * 2 + row % 2;
}
