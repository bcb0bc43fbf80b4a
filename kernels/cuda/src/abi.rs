//! What the kernels are given. `device/common.cuh` and `device/sampling.cuh` declare and explain
//! the same structures. A `u64` is a device address.

use bytemuck::{Pod, Zeroable};

pub const NONE: u32 = u32::MAX;
pub const WARP: usize = 32;
pub const ATTENTION_THREADS: usize = 128;
pub const ADAPTER_THREADS: usize = 128;
pub const WARP_QUERIES: usize = 16;
pub const TRAILER: usize = 2;
pub const BUNDLE: usize = 32;
pub const PRODUCT_WARPS: usize = 8;

pub const ROWS: u32 = 0;
pub const OUTPUTS: u32 = 1;
pub const PICKS: u32 = 2;
/// The names of the kernels for `ProductOp::number`.
pub const NUMBERS: [&str; 6] = ["bf16", "q8", "q4", "fp8", "int4", "mxfp4"];

pub const SAVE: u32 = 0;
pub const SCORE: u32 = 1;
pub const CHOOSE: u32 = 2;

macro_rules! plain {
    ($(struct $name:ident { $($($field:ident),+: $type:ty;)+ })+) => {$(
        #[derive(Clone, Copy, Default)]
        #[repr(C)]
        pub struct $name { $($(pub $field: $type,)+)+ }

        const _: () = assert!(size_of::<$name>() == 0 $($(+ {
            let $field = size_of::<$type>();
            $field
        })+)+);
        // SAFETY: every field is a number or another of these.
        unsafe impl Zeroable for $name {}
        // SAFETY: as above, and the assertion shows that there is no padding.
        unsafe impl Pod for $name {}
    )+};
}

plain! {
    struct EngineParams {
        hidden, vocab, rope_pairs, block_halves: u32;
        frequencies, input, residual, operand, product, rope_cos_sin, queries, cache, partials: u64;
        picks, grouped, bundles, picked, logits, saved_logits, values, shortlists, answers: u64;
        adapters, shrunk: u64;
    }
    struct NormOp {
        weight, bias, result_weight, stream_scale: u64;
        epsilon, result_epsilon, result_scale: f32;
        padding: u32;
    }
    struct AttentionOp {
        bias, query_norm_weight, key_norm_weight, sinks: u64;
        heads, kv_heads, head_dim, window, reach, kv_at, rope_at, values_at, qkv_width: u32;
        score_scale, qk_epsilon, value_epsilon: f32;
    }
    struct ProductOp {
        weights, bias, result: u64;
        number, panels, columns, panel_bytes, group_runs, slices, tokens, tokens_per_input: u32;
    }
    struct MlpOp {
        intermediate, experts, active, softmax_of_all, bundles, gate: u32;
        alpha, limit: f32;
    }
    struct AdapterOp {
        balance: u64;
        first, parts, columns, second, third, width: u32;
    }
    struct OpParams {
        norm: NormOp;
        attention: AttentionOp;
        product: ProductOp;
        mlp: MlpOp;
        adapter: AdapterOp;
        logit_scale, logit_cap: f32;
    }
    struct List { at, count: u32; }
    struct Row { token, position, table, last, adapter: u32; }
    struct Tile { first_query, queries, first_page, pages: u32; }
    struct Split { row, first_tile, spans: u32; }
    struct Tiling { prefill, decode, splits: List; }
    struct Plan { rows, outputs, tilings, requests: List; }
    struct Request {
        action, from_saved, source, target, alternatives, answer: u32;
        top_k, fraction_high, fraction_low, masked: u32;
        temperature, top_p, min_p, repetition, presence, frequency: f32;
        counts, biases, mask: List;
    }
}
