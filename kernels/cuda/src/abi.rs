//! What the kernels are given. `device/common.cuh` and `device/sampling.cuh` declare and explain
//! the same structures. A `u64` is a device address.

use bytemuck::{Pod, Zeroable};

pub const NONE: u32 = u32::MAX;
pub const WARP: usize = 32;
pub const ATTENTION_THREADS: usize = 128;
pub const WARP_QUERIES: usize = 16;
pub const BLOCK_QUERIES: usize = WARP_QUERIES * ATTENTION_THREADS / WARP;
pub const TRAILER: usize = 2;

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
        layers, hidden, heads, kv_heads, head_dim, vocab, logit_stride, rope_tables: u32;
        frequencies, embedding, input, residual, operand, product, rope_cos_sin, queries, cache: u64;
        partials, logits, saved_logits, values, shortlists, answers: u64;
    }
    struct OpParams {
        layer, window, rope_table, intermediate: u32;
        epsilon, qk_epsilon: f32;
        norm_weight, bias, query_norm_weight, key_norm_weight: u64;
    }
    struct List { at, count: u32; }
    struct Row { token, position, table, last: u32; }
    struct Tile { first_query, queries, first_page, pages: u32; }
    struct Split { row, first_tile, spans: u32; }
    struct Plan { rows, outputs, prefill, decode, splits, requests: List; }
    struct Request {
        action, from_saved, source, target, alternatives, answer: u32;
        top_k, fraction_high, fraction_low, masked: u32;
        temperature, top_p, min_p, repetition, presence, frequency: f32;
        counts, biases, mask: List;
    }
}
