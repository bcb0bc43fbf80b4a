// What the host passes in, as src/abi.rs declares it too, and reductions.
#pragma once

#include <intrinsics.cuh>

constexpr u32 WARP = 32;
constexpr u32 PAGE = 16;  // Tokens in a KV block.
constexpr u32 NONE = ~0u;
constexpr u32 BUNDLE = 32;

// An expert that a row has chosen.
struct Pick {
    u32 expert;
    float weight;
};

// Up to BUNDLE tokens that one matrix multiplies together.
struct Bundle {
    u32 expert, first, count;
};

// The same for every launch of an engine.
struct EngineParams {
    u32 hidden, vocab, rope_pairs, block_halves;
    const float* frequencies;  // Of each RoPE table in turn.
    const u32* input;          // A Plan, and then the lists that it points to.
    float* residual;
    u16* operand;         // In BF16, what the next matrix product reads.
    float* product;       // What the last one wrote.
    float* rope_cos_sin;  // For each row, the cosines and then the sines.
    u16* queries;
    u16* cache;
    float* partials;
    Pick* picks;
    u32* grouped;     // The picks' numbers, expert by expert.
    Bundle* bundles;  // Of `grouped`.
    float* picked;    // What the experts' last product wrote, for each pick.
    float* logits;
    float* saved_logits;
    float* values;
    u32* shortlists;
    u32* answers;
    const u16* adapters;
    float* shrunk;  // For each row and each of three projections, A times its input.
};

// In these, a vector that the layer lacks is null. kernels/model/src/layout.rs explains the rest.

// A norm, and how the last product joins the residual before it.
struct NormOp {
    const float *weight, *bias, *result_weight, *stream_scale;
    float epsilon, result_epsilon, result_scale;
    u32 padding;
};

struct AttentionOp {
    const float *bias, *query_norm_weight, *key_norm_weight, *sinks;
    u32 heads, kv_heads, head_dim, window;
    u32 reach;  // Which of the plan's tilings is its own.
    u32 kv_at, rope_at, values_at, qkv_width;
    float score_scale, qk_epsilon;
    float value_epsilon;  // 0 for no norm.
};

enum Number : u32 { BF16, Q8, Q4, FP8, INT4, MXFP4 };
enum Tokens : u32 { ROWS, OUTPUTS, PICKS };

// A matrix, or one for each expert in turn.
struct ProductOp {
    const u8* weights;
    const float* bias;
    float* result;
    Number number;
    u32 panels, columns, panel_bytes, group_runs, slices;
    Tokens tokens;
    u32 tokens_per_input;  // How many read one row of the operand.
};

enum Gate : u32 { SILU, GELU_TANH, CLAMPED };

// A dense MLP has no experts, and one that is active.
struct MlpOp {
    u32 intermediate, experts, active, softmax_of_all, bundles;
    Gate gate;
    float alpha, limit;
};

// The projections that the last product joins. `second` and `third` are where those start in a row.
struct AdapterOp {
    const float* balance;
    u32 first, parts, columns, second, third, width;
};

// What differs from one operation to the next. A kernel reads only its own part.
struct OpParams {
    NormOp norm;
    AttentionOp attention;
    ProductOp product;
    MlpOp mlp;
    AdapterOp adapter;
    float logit_scale, logit_cap;  // A cap of 0 is none.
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
    u32 table;    // Where its sequence's blocks start in the input.
    u32 last;     // Whether its sequence has no later row.
    u32 adapter;  // Where it starts among the engine's, in 32 bytes, or NONE.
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

// The work of the layers that have one shape of heads and one window.
struct Tiling {
    List<Tile> prefill, decode;
    List<Split> splits;
};

struct Request;

// Graphs have fixed grids, so kernels read here how much of them to use.
struct Plan {
    List<Row> rows;
    List<u32> outputs;
    List<Tiling> tilings;
    List<Request> requests;
};

static DEVICE const Plan& plan_of(const EngineParams& engine) {
    return *reinterpret_cast<const Plan*>(engine.input);
}

// The logits are padded to whole panels, as the output matrix is.
static DEVICE u32 logit_stride(const EngineParams& engine) { return (engine.vocab + 15) / 16 * 16; }

static DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
static DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
static DEVICE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }

// Larger for a larger value, and among equal values for an earlier index.
static DEVICE u64 key_of(float value, u32 index) {
    const u32 bits = __float_as_uint(value);
    return (u64)(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~index;
}

static DEVICE u32 index_of(u64 key) { return ~(u32)key; }

template <class Visit>
static DEVICE void each_below(u32 count, Visit visit) {
#pragma unroll 4
    for (u32 at = threadIdx.x; at < count; at += blockDim.x) visit(at);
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
static DEVICE u16* keys_of(const EngineParams& engine, const AttentionOp& op, u32 block, u32 kv_head) {
    const u32 within = op.kv_at + kv_head * 2 * PAGE * op.head_dim;
    return engine.cache + (u64)block * engine.block_halves + within;
}

// A page is a 16x16 square for every 16 dimensions, in the order in which `mma` wants its `b`:
// a lane's 16 bytes are its share of two products. Keys have a column for each token, and values
// a row. Attention thus reads pages front to back, and never transposes.
static DEVICE u32 place_in_square(u32 row, u32 column) {
    const u32 lane = column % 8 * 4 + row % 8 / 2;
    return lane * 8 + column / 8 * 4 + row / 8 * 2 + row % 2;
}
