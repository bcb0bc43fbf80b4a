//! A model on the device: its weights, buffers and kernels.

use std::{collections::BTreeSet, io, sync::Arc};

use anchorite_model::{
    NumberFormat,
    layout::{Matrix, MlpWeights, Vector},
};

use crate::{
    Room, Weights,
    abi::{EngineParams, OpParams},
    blas::{Blas, Operands},
    buffers::Buffers,
    kernels::{Kernel, Kernels},
    params::Tokens,
    plan::Shape,
    stream::{Buffer, Stream},
};

pub struct DeviceModel {
    pub kernels: Kernels,
    blas: Blas,
    pub buffers: Buffers,
    _allocations: Vec<Buffer>,
    pub weights: Weights,
}

impl DeviceModel {
    pub fn new(stream: &Arc<Stream>, weights: Weights, room: Room) -> io::Result<Self> {
        let (description, mut allocations) = (&weights.layout.description, Vec::new());
        let buffers = Buffers::new(&weights.layout, room, |what, bytes| {
            Ok(allocations.push_mut(Buffer::new(&stream.gpu, what, bytes)?).span)
        })?;
        let engine = EngineParams {
            hidden: description.hidden as u32,
            vocab: description.vocab as u32,
            rope_pairs: weights.layout.frequencies.len as u32,
            block_halves: (description.block_bytes() / 2) as u32,
            frequencies: weights.vector(weights.layout.frequencies),
            input: buffers.input.address,
            residual: buffers.residual.address,
            operand: buffers.operand.address,
            product: buffers.product.address,
            rope_cos_sin: buffers.rope_cos_sin.address,
            queries: buffers.queries.address,
            cache: buffers.cache.address,
            partials: buffers.partials.address,
            picks: buffers.picks.address,
            grouped: buffers.grouped.address,
            bundles: buffers.bundles.address,
            picked: buffers.picked.address,
            logits: buffers.logits.address,
            saved_logits: buffers.saved_logits.address,
            values: buffers.values.address,
            shortlists: buffers.shortlists.address,
            answers: buffers.answers.address,
            adapters: buffers.adapters.address,
            shrunk: buffers.shrunk.address,
        };
        let kernels = Kernels::load(stream.clone(), engine)?;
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
            for matrix in matrices
                .into_iter()
                .filter(|it| sizes.insert((it.rows, it.columns, it.format.number.bits())))
            {
                self.multiply(&matrix, shape, Tokens::Rows)?;
            }
        }
        self.multiply(&layout.output, shape, Tokens::Outputs)
    }

    /// Of the rows into the product, or of the outputs into the logits.
    pub fn multiply(&mut self, matrix: &Matrix, shape: Shape, tokens: Tokens) -> io::Result<()> {
        let (rows, product) = match tokens {
            Tokens::Outputs => (shape.outputs(), self.buffers.logits),
            _ => (shape.rows, self.buffers.product),
        };
        if matrix.format.number != NumberFormat::Bf16 {
            let op = OpParams::product(&self.weights, matrix, Vector::NONE, tokens, product);
            return self.kernels.launch(Kernel::Multiply, shape, op);
        }
        let operands = Operands {
            weights: self.weights.matrix(matrix),
            operand: self.buffers.operand.address,
            product: product.address,
        };
        self.blas.multiply(matrix, rows, operands)
    }
}
