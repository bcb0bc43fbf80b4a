//! The kernels, and the grid that each needs.

use std::{io, sync::Arc};

use anchorite_model::{Heads, MAX_EXPERTS, MAX_HEAD_DIM};

use crate::{
    abi::{
        self, ADAPTER_THREADS, ATTENTION_THREADS, BUNDLE, EngineParams, OpParams, PRODUCT_WARPS,
        ProductOp, WARP,
    },
    module::Module,
    plan::{self, MAX_DECODE_WARPS, MAX_OUTPUTS, Shape},
    stream::Stream,
};

#[derive(Debug, Clone, Copy)]
pub enum Kernel {
    Embed,
    AddNorm,
    OutputNorm,
    StoreKv,
    Prefill,
    Decode,
    MergeSpans,
    Multiply,
    Shrink,
    Expand,
    Route,
    GroupPicks,
    Gate,
    Mix,
    ShapeLogits,
    Sample,
}

pub struct Kernels {
    module: Module,
    multiprocessors: usize,
    engine: EngineParams,
}

impl Kernels {
    pub fn load(stream: Arc<Stream>, engine: EngineParams) -> io::Result<Self> {
        let multiprocessors = stream.gpu.multiprocessors();
        Ok(Self { module: Module::load(stream)?, multiprocessors, engine })
    }

    /// Enough to keep the device's memory busy.
    pub fn decode_warps(&self) -> usize {
        (8 * self.multiprocessors).min(MAX_DECODE_WARPS)
    }

    pub fn launch(&self, kernel: Kernel, shape: Shape, op: OpParams) -> io::Result<()> {
        let (name, blocks, threads) = self.grid(kernel, shape, op);
        self.module.launch(&name, blocks, threads, self.engine, op)
    }

    /// The kernel's name, its blocks, and the threads in each.
    fn grid(&self, kernel: Kernel, shape: Shape, op: OpParams) -> (String, [usize; 2], usize) {
        let [hidden, vocab] = [self.engine.hidden, self.engine.vocab].map(|it| it as usize);
        let [query, kv, dim] = [op.attention.heads, op.attention.kv_heads, op.attention.head_dim]
            .map(|it| it as usize);
        let heads = Heads { query, kv, dim };
        let (rows, outputs) = (shape.rows, shape.outputs());
        let threads = |wanted: usize| wanted.next_multiple_of(WARP).clamp(2 * WARP, 1024);
        let attention = |kind: &str, blocks: usize| {
            let name = match dim {
                64 | 128 | 512 => format!("{kind}_{dim}"),
                _ => format!("{kind}_any"),
            };
            // Beyond this, each block takes several tiles.
            (
                name,
                [blocks.min(16 * self.multiprocessors), dim.div_ceil(MAX_HEAD_DIM)],
                ATTENTION_THREADS,
            )
        };
        match kernel {
            Kernel::Embed => ("embed".into(), [rows, 1], threads(hidden / 4)),
            Kernel::AddNorm => ("add_norm".into(), [rows, 1], threads(hidden / 8)),
            Kernel::OutputNorm => ("output_norm".into(), [outputs, 1], threads(hidden / 8)),
            Kernel::StoreKv => ("store_kv".into(), [rows, (query + 2 * kv).div_ceil(4)], 4 * WARP),
            Kernel::Prefill => attention("prefill", plan::max_prefill_tiles(heads, rows) * kv),
            Kernel::Decode => {
                let warps = plan::max_decode_tiles(heads, outputs, self.decode_warps()) * kv;
                attention("decode", warps.div_ceil(ATTENTION_THREADS / WARP))
            }
            Kernel::MergeSpans => ("merge_spans".into(), [outputs, query], threads(dim / 2)),
            Kernel::Multiply => {
                let ProductOp { number, panels, slices, tokens, .. } = op.product;
                let bundles = match tokens {
                    abi::ROWS => rows.div_ceil(BUNDLE),
                    abi::OUTPUTS => outputs.div_ceil(BUNDLE),
                    _ => op.mlp.bundles as usize,
                };
                let blocks = [bundles, ((panels * slices) as usize).div_ceil(PRODUCT_WARPS)];
                (
                    format!("multiply_{}", abi::NUMBERS[number as usize]),
                    blocks,
                    PRODUCT_WARPS * WARP,
                )
            }
            Kernel::Shrink => ("shrink".into(), [rows, op.adapter.parts as usize], ADAPTER_THREADS),
            Kernel::Expand => {
                let blocks = (op.adapter.width as usize).div_ceil(ADAPTER_THREADS);
                ("expand".into(), [rows, blocks], ADAPTER_THREADS)
            }
            Kernel::Route => ("route".into(), [rows, 1], WARP),
            Kernel::GroupPicks => ("group_picks".into(), [1, 1], MAX_EXPERTS),
            Kernel::Gate => {
                let (intermediate, active) = (op.mlp.intermediate as usize, op.mlp.active as usize);
                let threads = threads(intermediate / 4).min(256);
                ("gate".into(), [rows * active, intermediate.div_ceil(4 * threads)], threads)
            }
            Kernel::Mix => ("mix".into(), [rows, 1], threads(hidden / 4)),
            Kernel::ShapeLogits => ("shape_logits".into(), [outputs, vocab.div_ceil(256)], 256),
            Kernel::Sample => {
                let requests = if rows == 0 { MAX_OUTPUTS } else { outputs };
                ("sample".into(), [requests, 1], threads(vocab / 8))
            }
        }
    }
}
