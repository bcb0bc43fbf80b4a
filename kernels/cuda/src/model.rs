//! A model on the device: its weights, buffers and kernels.

use std::{collections::BTreeSet, io, sync::Arc};

use anchorite_model::layout::{Matrix, MlpWeights};

use crate::{
    Weights,
    abi::EngineParams,
    blas::{Blas, Operands},
    buffers::{Buffers, logit_stride},
    kernels::Kernels,
    plan::Shape,
    stream::{Buffer, Span, Stream},
};

pub struct DeviceModel {
    pub kernels: Kernels,
    blas: Blas,
    pub buffers: Buffers,
    _allocations: Vec<Buffer>,
    pub weights: Weights,
}

impl DeviceModel {
    pub fn new(
        stream: &Arc<Stream>,
        weights: Weights,
        lanes: usize,
        lane_bytes: u64,
    ) -> io::Result<Self> {
        let (description, mut allocations) = (&weights.layout.description, Vec::new());
        let buffers = Buffers::new(&weights.layout, lanes, lane_bytes, |what, bytes| {
            Ok(allocations.push_mut(Buffer::new(&stream.gpu, what, bytes)?).span)
        })?;
        let engine = EngineParams {
            layers: description.layers.len() as u32,
            hidden: description.hidden as u32,
            heads: description.heads as u32,
            kv_heads: description.kv_heads as u32,
            head_dim: description.head_dim as u32,
            vocab: description.vocab as u32,
            logit_stride: logit_stride(description) as u32,
            rope_tables: weights.layout.rope_tables.len() as u32,
            frequencies: weights.vector(weights.layout.frequencies),
            embedding: weights.matrix(&weights.layout.embedding),
            input: buffers.input.address,
            residual: buffers.residual.address,
            operand: buffers.operand.address,
            product: buffers.product.address,
            rope_cos_sin: buffers.rope_cos_sin.address,
            queries: buffers.queries.address,
            cache: buffers.cache.address,
            partials: buffers.partials.address,
            logits: buffers.logits.address,
            saved_logits: buffers.saved_logits.address,
            values: buffers.values.address,
            shortlists: buffers.shortlists.address,
            answers: buffers.answers.address,
        };
        let kernels = Kernels::load(stream.clone(), description.clone(), engine)?;
        let blas = Blas::new(stream.clone(), buffers.workspace)?;
        Ok(Self { kernels, blas, buffers, _allocations: allocations, weights })
    }

    /// Runs a product of each size that a graph will hold. cuBLASLt chooses an algorithm on a size's
    /// first use, and may not do so during capture.
    pub fn select_algorithms(&mut self, shape: Shape) -> io::Result<()> {
        if shape.rows == 0 {
            return Ok(());
        }
        let layout = self.weights.layout.clone();
        let mut sizes = BTreeSet::new();
        for layer in &layout.layers {
            let mut matrices = vec![layer.attention.qkv, layer.attention.out];
            if let MlpWeights::Dense(mlp) = layer.mlp {
                matrices.extend([mlp.gate_up, mlp.down]);
            }
            for matrix in matrices.into_iter().filter(|it| sizes.insert((it.rows, it.columns))) {
                self.multiply(matrix, shape.rows, self.buffers.product)?;
            }
        }
        self.multiply(layout.output, shape.outputs(), self.buffers.logits)
    }

    pub fn multiply(&mut self, matrix: Matrix, rows: usize, product: Span) -> io::Result<()> {
        let operands = Operands {
            weights: self.weights.matrix(&matrix),
            operand: self.buffers.operand.address,
            product: product.address,
        };
        self.blas.multiply(&matrix, rows, operands)
    }
}
