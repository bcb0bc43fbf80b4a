//! The kernels, and the grid that each needs.

use std::{io, sync::Arc};

use anchorite_model::{Description, MAX_OUTPUTS};

use crate::{
    abi::{ATTENTION_THREADS, EngineParams, OpParams, WARP},
    module::Module,
    plan::{self, MAX_DECODE_WARPS, Shape},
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
    SwiGlu,
    Sample,
}

pub struct Kernels {
    module: Module,
    multiprocessors: usize,
    description: Description,
    engine: EngineParams,
}

impl Kernels {
    pub fn load(
        stream: Arc<Stream>,
        description: Description,
        engine: EngineParams,
    ) -> io::Result<Self> {
        let multiprocessors = stream.gpu.multiprocessors();
        Ok(Self { module: Module::load(stream)?, multiprocessors, description, engine })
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
        let description @ &Description { hidden, heads, kv_heads, head_dim, vocab, .. } =
            &self.description;
        let (rows, outputs) = (shape.rows, shape.outputs());
        let threads = |wanted: usize| wanted.next_multiple_of(WARP).clamp(2 * WARP, 1024);
        let attention = |kind: &str, blocks: usize| {
            let name = match head_dim {
                64 | 128 => format!("{kind}_{head_dim}"),
                _ => format!("{kind}_any"),
            };
            // Beyond this, each block takes several tiles.
            (name, [blocks.min(16 * self.multiprocessors), 1], ATTENTION_THREADS)
        };
        match kernel {
            Kernel::Embed => ("embed".into(), [rows, 1], threads(hidden / 4)),
            Kernel::AddNorm => ("add_norm".into(), [rows, 1], threads(hidden / 8)),
            Kernel::OutputNorm => ("output_norm".into(), [outputs, 1], threads(hidden / 8)),
            Kernel::StoreKv => {
                ("store_kv".into(), [rows, (heads + 2 * kv_heads).div_ceil(4)], 4 * WARP)
            }
            Kernel::Prefill => {
                attention("prefill", plan::max_prefill_tiles(description, rows) * kv_heads)
            }
            Kernel::Decode => {
                let warps =
                    plan::max_decode_tiles(description, outputs, self.decode_warps()) * kv_heads;
                attention("decode", warps.div_ceil(ATTENTION_THREADS / WARP))
            }
            Kernel::MergeSpans => ("merge_spans".into(), [outputs, heads], threads(head_dim / 2)),
            Kernel::SwiGlu => {
                let intermediate = op.intermediate as usize;
                let threads = threads(intermediate / 4).min(256);
                ("swiglu".into(), [rows, intermediate.div_ceil(4 * threads)], threads)
            }
            Kernel::Sample => {
                let requests = if rows == 0 { MAX_OUTPUTS } else { outputs };
                ("sample".into(), [requests, 1], threads(vocab / 8))
            }
        }
    }
}
