//! All the device memory that an engine uses, other than the weights.

use std::io;

use anchorite_model::{
    Description, MAX_EXPERTS, Mlp, adapter::MAX_RANK, format::PANEL, lane_jobs, layout::Layout,
};

use crate::{
    abi::{TRAILER, WARP_QUERIES},
    blas::WORKSPACE_BYTES,
    params::max_bundles,
    plan::{self, MAX_ANSWER_WORDS, MAX_DECODE_WARPS, MAX_OUTPUTS, MAX_ROWS},
    stream::Span,
    weights::read_layout,
};

/// An allowance for the context, cuBLASLt's kernels and the graphs. It has not been measured.
const CONTEXT_BYTES: u64 = 1 << 30;
/// KV blocks cross the bus in copies of about this size.
const COPY_BYTES: usize = 16 << 20;
const MAX_BLOCKS_IN_A_COPY: usize = 64;
/// More than any device has, and little enough that no size overflows.
const MAX_KV_BYTES: u64 = 1 << 40;
/// A row has 32 bits for where its adapter starts.
const MAX_ADAPTER_BYTES: u64 = 1 << 36;

/// What an engine is to have room for.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub lanes: usize,
    /// Of KV, in each lane.
    pub lane_bytes: u64,
    pub adapter_bytes: u64,
}

impl Room {
    /// With no room for adapters.
    pub fn for_kv(lanes: usize, lane_bytes: u64) -> Self {
        Self { lanes, lane_bytes, adapter_bytes: 0 }
    }
}

/// Bytes of device memory.
#[derive(Debug, Clone, Copy)]
pub struct Footprint {
    pub weights: u64,
    /// The KV pool, working memory, and an allowance for the context.
    pub engine: u64,
}

impl Footprint {
    /// It needs no driver.
    pub fn of(sealed: &[u8], lanes: usize, lane_bytes: u64) -> io::Result<Self> {
        Self::of_layout(&read_layout(sealed)?, lanes, lane_bytes)
    }

    pub(crate) fn of_layout(layout: &Layout, lanes: usize, lane_bytes: u64) -> io::Result<Self> {
        let mut engine = CONTEXT_BYTES;
        Buffers::new(layout, Room::for_kv(lanes, lane_bytes), |_, bytes| {
            // The driver takes no empty allocation.
            engine += bytes.max(1) as u64;
            Ok(Span { address: 0, bytes })
        })?;
        Ok(Self { weights: layout.bytes as u64, engine })
    }
}

/// `device/common.cuh` says what the kernels keep in each.
pub struct Buffers {
    pub cache: Span,
    pub saved_logits: Span,
    pub adapters: Span,
    pub input: Span,
    pub residual: Span,
    pub operand: Span,
    pub product: Span,
    pub rope_cos_sin: Span,
    pub queries: Span,
    pub partials: Span,
    pub picks: Span,
    pub grouped: Span,
    pub bundles: Span,
    pub picked: Span,
    pub logits: Span,
    pub values: Span,
    pub shortlists: Span,
    pub answers: Span,
    pub shrunk: Span,
    pub workspace: Span,
    /// KV blocks, side by side for one copy.
    pub transit: Span,
    /// The same, for blocks that leave beside a step. A wipe may come meanwhile, and must spare it.
    pub leaving: Span,
    /// Every other buffer but the cache, the saved logits and the adapters: nothing in these outlasts a step.
    pub working: Vec<Span>,
}

impl Buffers {
    pub fn new(
        layout: &Layout,
        Room { lanes, lane_bytes, adapter_bytes }: Room,
        mut allocate: impl FnMut(&str, usize) -> io::Result<Span>,
    ) -> io::Result<Self> {
        let description @ &Description { hidden, vocab, .. } = &layout.description;
        let inner = description.most(|it| it.mlp.active() * it.mlp.intermediate());
        let queries = description.most(|it| it.attention.heads.query_width());
        let product = description.most(|it| match it.mlp {
            Mlp::Dense { intermediate } => it.attention.qkv_width().max(2 * intermediate),
            Mlp::Experts(_) => it.attention.qkv_width().max(MAX_EXPERTS),
        });
        let picked = description.most(|it| match it.mlp {
            Mlp::Dense { .. } => 0,
            Mlp::Experts(experts) => experts.active * hidden.max(2 * experts.intermediate),
        });
        let picks = MAX_ROWS * description.most(|it| it.mlp.active());
        let (lanes, block_bytes) = (lanes.max(1), description.block_bytes());
        let lane_blocks = lane_bytes.min(MAX_KV_BYTES / lanes as u64) as usize / block_bytes;
        let cache = allocate("the KV pool", lanes * lane_blocks * block_bytes)?;
        let saved_logits = allocate("logits", lanes * lane_jobs(MAX_OUTPUTS, lanes) * vocab * 4)?;
        let partials = description.most(|layer| {
            let heads = layer.attention.heads;
            let tiles = plan::max_decode_tiles(heads, MAX_OUTPUTS, MAX_DECODE_WARPS);
            tiles * heads.kv * WARP_QUERIES * (heads.dim + TRAILER)
        });
        let copy_bytes = (COPY_BYTES / block_bytes).clamp(1, MAX_BLOCKS_IN_A_COPY) * block_bytes;
        let leaving = allocate("working memory", copy_bytes)?;
        let adapters = allocate("adapters", adapter_bytes.min(MAX_ADAPTER_BYTES) as usize)?;
        let mut working = Vec::new();
        let mut take =
            |bytes| allocate("working memory", bytes).inspect(|&span| working.push(span));
        Ok(Self {
            cache,
            saved_logits,
            adapters,
            input: take(plan::max_input_bytes(layout, lanes, lane_blocks))?,
            residual: take(MAX_ROWS * hidden * 4)?,
            operand: take(MAX_ROWS * hidden.max(inner).max(queries) * 2)?,
            product: take(MAX_ROWS * hidden.max(product) * 4)?,
            rope_cos_sin: take(MAX_ROWS * 2 * layout.frequencies.len * 4)?,
            queries: take(MAX_ROWS * queries * 2)?,
            partials: take(partials * 4)?,
            picks: take(picks * 8)?,
            grouped: take(picks * 4)?,
            bundles: take(max_bundles(MAX_EXPERTS, picks) * 12)?,
            picked: take(MAX_ROWS * picked.max(1) * 4)?,
            logits: take(MAX_OUTPUTS * logit_stride(description) * 4)?,
            values: take(MAX_OUTPUTS * vocab * 4)?,
            shortlists: take(MAX_OUTPUTS * vocab * 4)?,
            answers: take(MAX_ANSWER_WORDS * 4)?,
            shrunk: take(MAX_ROWS * 3 * MAX_RANK * 4)?,
            workspace: take(WORKSPACE_BYTES)?,
            transit: take(copy_bytes)?,
            leaving,
            working,
        })
    }
}

pub fn logit_stride(description: &Description) -> usize {
    description.vocab.next_multiple_of(PANEL)
}
