// Causal attention over paged KV, on tensor cores. Blocks share out the plan's tiles, once for
// each KV head, so a page is read once for all the query heads of a tile.
#pragma once

#include "common.cuh"

constexpr u32 ATTENTION_THREADS = 128;
constexpr u32 WARP_QUERIES = 16;
// After its weighted values, a partial result holds its largest score and its sum of weights.
constexpr u32 TRAILER = 2;
constexpr float LOG2_E = 1.4426950408889634f;

// A warp's running softmax over 16 queries. Of those, a lane has a part in two, 8 apart.
// It sums SQUARES * 16 dimensions of the values if EXACT, and otherwise at most that many. Registers
// hold no more, so a wider head is in PARTS. Each (blockIdx.y) works out all the scores again.
template <u32 SQUARES, bool EXACT, u32 PARTS>
struct Softmax {
    u32 squares, window;
    float scale;
    u32 position[2], offset[2];  // `offset` is the query's, in the queries and in the operand.
    const u16* all_queries;
    u32 queries[SQUARES][4];  // Kept only if EXACT: the widest heads leave no registers over.
    float most[2], sum[2], out[SQUARES][2][4] = {};

    DEVICE bool has(u32 square) const { return EXACT || square < squares; }

    DEVICE u32 skipped_squares() const { return PARTS == 1 ? 0 : blockIdx.y * squares; }

    // It reads the keys' squares and then its own of the values. This is where one is in a page.
    DEVICE u32 in_page(u32 square) const {
        return square < PARTS * squares ? square : square + skipped_squares();
    }

    DEVICE void load_queries(u32 square, u32 (&a)[4]) const {
#pragma unroll
        for (u32 at = 0; at < 4; at++) {
            const u32* pairs = reinterpret_cast<const u32*>(all_queries + offset[at % 2]);
            a[at] = pairs[square * 8 + at / 2 * 4 + threadIdx.x % 4];
        }
    }

    // Where the tile has too few queries, its last one fills in.
    DEVICE void start(const EngineParams& engine, const AttentionOp& op, const Tile& tile, u32 kv_head,
                      u32 first) {
        const u32 lane = threadIdx.x % WARP, group = op.heads / op.kv_heads;
        squares = EXACT ? SQUARES : op.head_dim / 16 / PARTS;
        window = op.window;
        all_queries = engine.queries;
        scale = LOG2_E * op.score_scale;
#pragma unroll
        for (u32 side = 0; side < 2; side++) {
            const u32 query = tile.first_query + min(first + side * 8 + lane / 4, tile.queries - 1);
            const u32 row = query / group, head = kv_head * group + query % group;
            position[side] = plan_of(engine).rows.get(engine, row).position;
            offset[side] = (row * op.heads + head) * op.head_dim;
            most[side] = -1e30f;
            sum[side] = 0;
        }
#pragma unroll
        for (u32 square = 0; EXACT && square < SQUARES; square++)
            load_queries(square, queries[square]);
    }

    // Turns some pages' scores into weights, and brings the running result to the same scale.
    template <u32 PAGES>
    DEVICE void weigh(u32 first_page, float (&scores)[PAGES][2][4], u32 (&weights)[PAGES][4]) {
#pragma unroll
        for (u32 side = 0; side < 2; side++) {
            const u32 ago = position[side] - first_page * PAGE - threadIdx.x % 4 * 2;
            float largest = most[side];
#pragma unroll
            for (u32 at = 0; at < 4 * PAGES; at++) {
                float& score = scores[at / 4][at / 2 % 2][2 * side + at % 2];
                // A later token wraps round to a distance that no window reaches.
                const bool seen = ago - (at / 2 * 8 + at % 2) < window;
                score = seen ? score * scale : __uint_as_float(0xff800000);
                largest = fmaxf(largest, score);
            }
            largest = warp_reduce<4>(largest, Most{});
            const float shrink = power_of_two(most[side] - largest);
            most[side] = largest;
            sum[side] *= shrink;
#pragma unroll
            for (u32 at = 0; at < 2 * PAGES; at++) {
                const float low = power_of_two(scores[at / 2][at % 2][2 * side] - largest);
                const float high = power_of_two(scores[at / 2][at % 2][2 * side + 1] - largest);
                sum[side] += low + high;
                weights[at / 2][at % 2 * 2 + side] = pack_f16(low, high);
            }
            if (shrink == 1) continue;  // Past the first pages, it nearly always is.
#pragma unroll
            for (u32 at = 0; at < 4 * SQUARES; at++)
                out[at / 4][at / 2 % 2][2 * side + at % 2] *= shrink;
        }
    }

    // Calls `put(dimension, value, next value)` for this lane's part of one query's output.
    template <class Put>
    DEVICE void each_pair(u32 side, Put put) const {
#pragma unroll
        for (u32 at = 0; at < 2 * SQUARES; at++) {
            const float(&four)[4] = out[at / 2][at % 2];
            const u32 dimension = skipped_squares() * 16 + at * 8 + threadIdx.x % 4 * 2;
            if (has(at / 2)) put(dimension, four[2 * side], four[2 * side + 1]);
        }
    }
};

// Adds some pages to each of a warp's sets of 16 queries, so that one load feeds them all.
// `fetch(page, square)` gives this lane's part of a square: the keys', and then the values'.
template <u32 PAGES, u32 SETS, u32 SQUARES, bool EXACT, u32 PARTS, class Fetch>
static DEVICE void absorb(Softmax<SQUARES, EXACT, PARTS> (&sets)[SETS], u32 first_page, Fetch fetch) {
    float scores[SETS][PAGES][2][4] = {};
#pragma unroll
    for (u32 square = 0; square < PARTS * SQUARES; square++) {
        if (!sets[0].has(square / PARTS)) continue;
#pragma unroll
        for (u32 set = 0; !EXACT && set < SETS; set++) sets[set].load_queries(square, sets[set].queries[square / PARTS]);
#pragma unroll
        for (u32 page = 0; page < PAGES; page++) {
            const uint4 keys = fetch(page, square);
#pragma unroll
            for (u32 set = 0; set < SETS; set++) {
                mma(scores[set][page][0], sets[set].queries[square / PARTS], keys.x, keys.y);
                mma(scores[set][page][1], sets[set].queries[square / PARTS], keys.z, keys.w);
            }
        }
    }
    u32 weights[SETS][PAGES][4];
#pragma unroll
    for (u32 set = 0; set < SETS; set++) sets[set].weigh(first_page, scores[set], weights[set]);
#pragma unroll
    for (u32 page = 0; page < PAGES; page++) {
#pragma unroll
        for (u32 square = 0; square < SQUARES; square++) {
            if (!sets[0].has(square)) continue;
            const uint4 values = fetch(page, PARTS * sets[0].squares + square);
#pragma unroll
            for (u32 set = 0; set < SETS; set++) {
                mma(sets[set].out[square][0], weights[set][page], values.x, values.y);
                mma(sets[set].out[square][1], weights[set][page], values.z, values.w);
            }
        }
    }
}

static DEVICE const Tiling& tiling_of(const EngineParams& engine, const AttentionOp& op) {
    return plan_of(engine).tilings.get(engine, op.reach);
}

// What a head's sink adds to a sum of weights that is relative to the score `most`.
static DEVICE float sink_weight(const AttentionOp& op, u32 head, float most) {
    return op.sinks ? power_of_two(LOG2_E * op.sinks[head] - most) : 0;
}

static DEVICE const u32* table_of(const EngineParams& engine, const AttentionOp& op, const Tile& tile) {
    const u32 row = tile.first_query / (op.heads / op.kv_heads);
    return engine.input + plan_of(engine).rows.get(engine, row).table + tile.first_page;
}

// A block takes a tile of 128 queries if EXACT, and otherwise of 64. It copies the next pages to shared
// memory while its warps work on the present ones.
template <u32 SQUARES, bool EXACT, u32 PARTS>
static DEVICE void prefill(const EngineParams& engine, const AttentionOp& op) {
    constexpr u32 PAGES = 16 / SQUARES, SETS = EXACT ? 2 : 1;
    constexpr u32 TOGETHER = PAGES / SETS;  // The pages whose scores fit in registers.
    __shared__ uint4 staged[2][PAGES][(PARTS + 1) * SQUARES * WARP];
    const List<Tile>& tiles = tiling_of(engine, op).prefill;
    const u32 lane = threadIdx.x % WARP, first = threadIdx.x / WARP * SETS * WARP_QUERIES;
    for (u32 item = blockIdx.x; item < tiles.count * op.kv_heads; item += gridDim.x) {
        const Tile tile = tiles.get(engine, item / op.kv_heads);
        const u32 kv_head = item % op.kv_heads;
        const u32* table = table_of(engine, op, tile);
        Softmax<SQUARES, EXACT, PARTS> sets[SETS];
#pragma unroll
        for (u32 set = 0; set < SETS; set++) sets[set].start(engine, op, tile, kv_head, first + set * WARP_QUERIES);
        const auto start_copies = [&](u32 round) {
#pragma unroll 1
            for (u32 page = 0; page < PAGES; page++) {
                // Past the tile's end, where no query looks, its last page fills in.
                const u32 block = table[min(round * PAGES + page, tile.pages - 1)];
                const auto from = reinterpret_cast<uint4*>(keys_of(engine, op, block, kv_head));
                const u32 count = (PARTS + 1) * sets[0].squares * WARP;
                for (u32 at = threadIdx.x; at < count; at += ATTENTION_THREADS)
                    start_copy(&staged[round % 2][page][at], from + sets[0].in_page(at / WARP) * WARP + lane);
            }
        };
        start_copies(0);
        for (u32 round = 0; round * PAGES < tile.pages; round++) {
            finish_copies();
            __syncthreads();  // This round's pages are in, and the last round's are free.
            if ((round + 1) * PAGES < tile.pages) start_copies(round + 1);
            if (first >= tile.queries) continue;
#pragma unroll 1
            for (u32 part = 0; part < PAGES; part += TOGETHER) {
                absorb<TOGETHER>(sets, tile.first_page + round * PAGES + part, [&](u32 page, u32 square) {
                    return staged[round % 2][part + page][square * WARP + lane];
                });
            }
        }
#pragma unroll
        for (u32 eight = 0; eight < 2 * SETS; eight++) {
            const auto& softmax = sets[eight / 2];
            // Worked out again, which frees the registers of `offset` meanwhile.
            const u32 group = op.heads / op.kv_heads, query = tile.first_query + first + eight * 8 + lane / 4;
            const u32 side = eight % 2, head = kv_head * group + query % group;
            const float sink = sink_weight(op, head, softmax.most[side]);
            const float share = 1 / (warp_reduce<4>(softmax.sum[side], Sum{}) + sink);
            u32* pairs = reinterpret_cast<u32*>(engine.operand + (query / group * op.heads + head) * op.head_dim);
            if (query - tile.first_query >= tile.queries) continue;
            softmax.each_pair(side, [&](u32 at, float low, float high) {
                pairs[at / 2] = pack_bf16(low * share, high * share);
            });
        }
        __syncthreads();  // The next tile's copies overwrite nothing that is still being read.
    }
}

static DEVICE float* partial_of(const EngineParams& engine, const AttentionOp& op, u32 tile, u32 kv_head, u32 query) {
    const u32 index = (tile * op.kv_heads + kv_head) * WARP_QUERIES + query;
    return engine.partials + index * (op.head_dim + TRAILER);
}

// A warp takes one span of a decoding row's pages, straight from global memory.
template <u32 SQUARES, bool EXACT, u32 PARTS>
static DEVICE void decode(const EngineParams& engine, const AttentionOp& op) {
    const List<Tile> tiles = tiling_of(engine, op).decode;
    const u32 lane = threadIdx.x % WARP, warps = gridDim.x * blockDim.x / WARP;
    const u32 first_item = (blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    for (u32 item = first_item; item < tiles.count * op.kv_heads; item += warps) {
        const u32 index = item / op.kv_heads, kv_head = item % op.kv_heads;
        const Tile tile = tiles.get(engine, index);
        const u32* table = table_of(engine, op, tile);
        Softmax<SQUARES, EXACT, PARTS> sets[1];
        auto& softmax = sets[0];
        softmax.start(engine, op, tile, kv_head, 0);
        for (u32 page = 0, block = table[0]; page < tile.pages; page++) {
            const uint4* from = reinterpret_cast<uint4*>(keys_of(engine, op, block, kv_head));
            block = table[min(page + 1, tile.pages - 1)];
            // Where registers allow, all of a page's loads are in flight together.
            uint4 loaded[2 * SQUARES];
#pragma unroll
            for (u32 at = 0; EXACT && at < 2 * SQUARES; at++) loaded[at] = from[at * WARP + lane];
            absorb<1>(sets, tile.first_page + page, [&](u32, u32 square) {
                return EXACT ? loaded[square] : from[softmax.in_page(square) * WARP + lane];
            });
        }
#pragma unroll
        for (u32 side = 0; side < 2; side++) {
            const float sum = warp_reduce<4>(softmax.sum[side], Sum{});
            if (side * 8 + lane / 4 >= tile.queries) continue;
            auto pairs =
                reinterpret_cast<float2*>(partial_of(engine, op, index, kv_head, side * 8 + lane / 4));
            softmax.each_pair(side, [&](u32 at, float low, float high) {
                pairs[at / 2] = {low, high};
            });
            if (lane % 4 == 0 && softmax.skipped_squares() == 0) pairs[op.head_dim / 2] = {softmax.most[side], sum};
        }
    }
}

KERNEL(prefill_64, ATTENTION_THREADS) { prefill<4, true, 1>(engine, op.attention); }
KERNEL(prefill_128, ATTENTION_THREADS) { prefill<8, true, 1>(engine, op.attention); }
KERNEL(prefill_any, ATTENTION_THREADS) { prefill<16, false, 1>(engine, op.attention); }
KERNEL(prefill_512, ATTENTION_THREADS) { prefill<16, false, 2>(engine, op.attention); }
KERNEL(decode_64, ATTENTION_THREADS, 4) { decode<4, true, 1>(engine, op.attention); }
KERNEL(decode_128, ATTENTION_THREADS) { decode<8, true, 1>(engine, op.attention); }
KERNEL(decode_any, ATTENTION_THREADS) { decode<16, false, 1>(engine, op.attention); }
KERNEL(decode_512, ATTENTION_THREADS) { decode<16, false, 2>(engine, op.attention); }

// Joins the spans of one decoding row (blockIdx.x) and head (blockIdx.y).
// A thread takes two dimensions.
static DEVICE void merge(const EngineParams& engine, const AttentionOp& op) {
    const List<Split> splits = tiling_of(engine, op).splits;
    if (blockIdx.x >= splits.count) return;
    const Split split = splits.get(engine, blockIdx.x);
    const u32 group = op.heads / op.kv_heads, pairs = op.head_dim / 2;
    const u32 kv_head = blockIdx.y / group, query = blockIdx.y % group;
    const auto partial = [&](u32 span) {
        const u32 tile = split.first_tile + query / WARP_QUERIES * split.spans + span;
        return reinterpret_cast<float2*>(partial_of(engine, op, tile, kv_head, query % WARP_QUERIES));
    };
    float most = -1e30f;
    for (u32 span = threadIdx.x % WARP; span < split.spans; span += WARP)
        most = fmaxf(most, partial(span)[pairs].x);
    most = warp_reduce(most, Most{});
    if (threadIdx.x >= pairs) return;
    float sum = sink_weight(op, blockIdx.y, most), low = 0, high = 0;
#pragma unroll 8
    for (u32 span = 0; span < split.spans; span++) {
        const float2 trailer = partial(span)[pairs], values = partial(span)[threadIdx.x];
        const float weight = power_of_two(trailer.x - most);
        sum += weight * trailer.y;
        low += weight * values.x;
        high += weight * values.y;
    }
    const u32 at = (split.row * op.heads + blockIdx.y) * pairs + threadIdx.x;
    reinterpret_cast<u32*>(engine.operand)[at] = pack_bf16(low / sum, high / sum);
}

KERNEL(merge_spans, 256) { merge(engine, op.attention); }
