// Answers a request as kernels/cpu/src/sampling.rs does, with a block for each.
//
// Nothing is sorted. Each token has a key that orders it by value, and a search over keys finds
// where a running total passes a target. Weights are summed as integers, so that the order in
// which threads arrive changes no result.
#pragma once

#include "common.cuh"

struct Counted {
    u32 token, count;
};

struct Bias {
    u32 token;
    float bias;
};

enum Action : u32 { SAVE, SCORE, CHOOSE };

struct Request {
    Action action;
    u32 from_saved, source;
    u32 target;        // The slot to save in, or the token to score.
    u32 alternatives;  // NONE for no log probabilities at all.
    // The word of `answers` that gets the token or NONE. Then come its log probability, and each
    // alternative with its own.
    u32 answer;
    u32 top_k, fraction_high, fraction_low, masked;
    float temperature, top_p, min_p, repetition, presence, frequency;
    List<Counted> counts;
    List<Bias> biases;  // Neither list has a token twice.
    List<u32> mask;
};

constexpr float LARGEST = 3.4028234663852886e38f, SMALLEST = 1.1754943508222875e-38f;

// A weight is at most 1, so the sum over 2^20 tokens fits.
static DEVICE u64 mass_of(float weight) { return weight * 0x1p40f; }

// The tokens whose value reaches a floor, in no order.
struct Shortlist {
    const float* values;
    const u32* tokens;
    u32 count;

    template <class Visit>
    DEVICE void each(Visit visit) const {
        each_below(count, [&](u32 at) {
            const float value = values[tokens[at]];
            visit(key_of(value, tokens[at]), value);
        });
    }

    DEVICE u64 mass_from(u64 floor) const {
        u64 mass = 0;
        each([&](u64 key, float weight) { mass += key >= floor ? mass_of(weight) : 0; });
        return block_reduce(mass, 0ull, Sum{});
    }

    // Going down from the largest key, the one at which the tokens' count or mass reaches `target`.
    // `floor` if they run out before.
    DEVICE u64 seek(u64 floor, bool by_mass, u64 target) const {
        for (u64 ceiling = key_of(1, 0); floor < ceiling;) {
            const u64 middle = ceiling - (ceiling - floor) / 2;
            u64 reached = 0, above = ~0ull, below = 0;
            each([&](u64 key, float weight) {
                if (key >= middle) {
                    reached += by_mass ? mass_of(weight) : 1;
                    above = Least{}(above, key);
                } else {
                    below = Most{}(below, key);
                }
            });
            if (block_reduce(reached, 0ull, Sum{}) >= target)
                floor = block_reduce(above, ~0ull, Least{});
            else
                ceiling = block_reduce(below, 0ull, Most{});
        }
        return floor;
    }
};

static DEVICE Shortlist shortlist(const EngineParams& engine, const float* values, float floor) {
    __shared__ u32 count;
    u32* tokens = engine.shortlists + blockIdx.x * engine.vocab;
    if (threadIdx.x == 0) count = 0;
    __syncthreads();
    each_below(engine.vocab, [&](u32 token) {
        if (values[token] >= floor) tokens[atomicAdd(&count, 1u)] = token;
    });
    __syncthreads();
    return {values, tokens, count};
}

// A value that the largest `count` all reach: each thread's largest is a different token.
static DEVICE float floor_for(const EngineParams& engine, const float* values, u32 count) {
    if (count > blockDim.x) return -LARGEST;
    float most = -LARGEST;
    each_below(engine.vocab, [&](u32 token) { most = fmaxf(most, values[token]); });
    return block_reduce(most, LARGEST, Least{});
}

// The token at which the running mass passes `left`. Each round, the warps share the range.
static DEVICE u32 draw_in_order(const float* weights, u32 length, u64 left) {
    __shared__ u64 masses[WARP];
    const u32 warps = blockDim.x / WARP, warp = threadIdx.x / WARP;
    u32 start = 0;
    while (length > 1) {
        const u32 part = (length + warps - 1) / warps, end = min((warp + 1) * part, length);
        u64 mass = 0;
#pragma unroll 4
        for (u32 at = warp * part + threadIdx.x % WARP; at < end; at += WARP)
            mass += mass_of(weights[start + at]);
        mass = warp_reduce(mass, Sum{});
        if (threadIdx.x % WARP == 0) masses[warp] = mass;
        __syncthreads();
        u32 chosen = 0;
        for (; chosen + 1 < warps && left >= masses[chosen]; chosen++) left -= masses[chosen];
        __syncthreads();
        start += chosen * part;
        length = min(part, length - chosen * part);
    }
    return start;
}

static DEVICE u32 draw(const EngineParams& engine, const Request& request, float* values,
                       float most) {
    const bool limited = request.top_k > 0 && request.top_k < engine.vocab;
    const bool ranked = limited || request.top_p != 1;
    const float scale = fminf(1 / request.temperature, LARGEST);
    const u64 fraction = (u64)request.fraction_high << 32 | request.fraction_low;
    u64 total = 0;
    each_below(engine.vocab, [&](u32 token) {
        const float weight = expf((values[token] - most) * scale);
        values[token] = weight >= (ranked ? 0 : request.min_p) ? weight : 0;
        total += mass_of(values[token]);
    });
    total = block_reduce(total, 0ull, Sum{});
    if (!ranked) return draw_in_order(values, engine.vocab, __umul64hi(fraction, total));

    // Without `top_k`: even all together, the tokens below this weigh less than `top_p` leaves out.
    const float slight = (1 - request.top_p) * total * 0x1p-41f / engine.vocab;
    const float least =
        fmaxf(SMALLEST, limited ? floor_for(engine, values, request.top_k) : slight);
    const Shortlist list = shortlist(engine, values, least);
    u64 floor = key_of(least, NONE);
    if (limited) {
        floor = list.seek(floor, false, request.top_k);
        total = list.mass_from(floor);
    }
    floor = Most{}(floor, key_of(request.min_p, NONE));
    floor = list.seek(floor, true, Most{}(1ull, (u64)ceil((double)request.top_p * total)));
    return index_of(list.seek(floor, true, __umul64hi(fraction, list.mass_from(floor)) + 1));
}

static DEVICE u32 choose(const EngineParams& engine, const Request& request, const float* logits) {
    float* values = engine.values + blockIdx.x * engine.vocab;
    each_below(engine.vocab, [&](u32 token) { values[token] = logits[token]; });
    __syncthreads();
    each_below(request.counts.count, [&](u32 at) {
        const Counted seen = request.counts.get(engine, at);
        float& value = values[seen.token];
        value = value > 0 ? value / request.repetition : value * request.repetition;
        if (seen.count > 0) value -= request.presence + request.frequency * seen.count;
    });
    __syncthreads();
    each_below(request.biases.count, [&](u32 at) {
        values[request.biases.get(engine, at).token] += request.biases.get(engine, at).bias;
    });
    __syncthreads();
    u64 best = 0;
    each_below(engine.vocab, [&](u32 token) {
        const u32 word = token / 32 < request.mask.count ? request.mask.get(engine, token / 32) : 0;
        const bool allowed =
            (!request.masked || word >> token % 32 & 1) && values[token] >= -LARGEST;
        // Adding 0 gives both zeros one key.
        values[token] = allowed ? values[token] + 0.f : __uint_as_float(0xff800000);
        best = Most{}(best, key_of(values[token], token));
    });
    const u32 token = index_of(block_reduce(best, 0ull, Most{}));
    const float most = values[token];
    __syncthreads();  // Every thread has `most` before `draw` overwrites it.
    if (!(fabsf(most) <= LARGEST)) return NONE;
    return request.temperature > 0 ? draw(engine, request, values, most) : token;
}

static DEVICE void report(const EngineParams& engine, const Request& request, const float* logits,
                          u32 token) {
    float most = -LARGEST, sum = 0;
    each_below(engine.vocab, [&](u32 at) { most = fmaxf(most, logits[at]); });
    most = block_reduce(most, -LARGEST, Most{});
    each_below(engine.vocab, [&](u32 at) { sum += expf(logits[at] - most); });
    const float total = most + logf(block_reduce(sum, 0.f, Sum{}));
    u32* answer = engine.answers + request.answer;
    if (threadIdx.x == 0) answer[1] = __float_as_uint(logits[token] - total);
    if (request.alternatives == 0) return;
    const Shortlist list =
        shortlist(engine, logits, floor_for(engine, logits, request.alternatives));
    u64 last = ~0ull;
    for (u32 rank = 0; rank < request.alternatives; rank++) {
        u64 next = 0;
        list.each([&](u64 key, float) { next = key < last ? Most{}(next, key) : next; });
        last = block_reduce(next, 0ull, Most{});
        if (threadIdx.x != 0) continue;
        answer[2 + 2 * rank] = index_of(last);
        answer[3 + 2 * rank] = __float_as_uint(logits[index_of(last)] - total);
    }
}

// Needs two warps at least.
KERNEL(sample, 1024, 1) {
    const List<Request> requests = plan_of(engine).requests;
    if (blockIdx.x >= requests.count) return;
    const Request request = requests.get(engine, blockIdx.x);
    const float* logits = request.from_saved
        ? engine.saved_logits + (u64)request.source * engine.vocab
        : engine.logits + request.source * logit_stride(engine);
    u32 token = NONE;
    if (request.action == SAVE) {
        float* slot = engine.saved_logits + (u64)request.target * engine.vocab;
        each_below(engine.vocab, [&](u32 at) { slot[at] = logits[at]; });
    } else {
        u32 broken = 0;
        each_below(engine.vocab, [&](u32 at) { broken += !(fabsf(logits[at]) <= LARGEST); });
        if (block_reduce(broken, 0u, Sum{}) == 0)
            token = request.action == SCORE ? request.target : choose(engine, request, logits);
    }
    if (threadIdx.x == 0) engine.answers[request.answer] = token;
    if (token != NONE && request.alternatives != NONE) report(engine, request, logits, token);
}
