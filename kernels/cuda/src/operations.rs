//! The operations of the forward pass, as launches on a stream.
//!
//! A matrix product leaves its result in a buffer, and the next norm adds that to the residual
//! stream. Products take all of a graph's rows; those that a step leaves unused affect no other.

use std::io;

use anchorite_model::{
    Operations,
    layout::{AttentionWeights, DenseMlp, ExpertMlp, Matrix, Norm},
};

use crate::{
    abi::OpParams,
    kernels::Kernel,
    model::DeviceModel,
    plan::Shape,
    weights::{Weights, no_experts},
};

/// Launches all that a step of this shape does, from the embedding to sampling.
pub fn launch_step(model: &mut DeviceModel, shape: Shape) -> io::Result<()> {
    let layout = model.weights.layout.clone();
    let mut step = Step { model, shape };
    if shape.rows > 0 {
        anchorite_model::forward(&layout, &mut step)?;
    }
    step.launch(Kernel::Sample, OpParams::default())
}

struct Step<'a> {
    model: &'a mut DeviceModel,
    shape: Shape,
}

impl Step<'_> {
    fn launch(&self, kernel: Kernel, op: OpParams) -> io::Result<()> {
        self.model.kernels.launch(kernel, self.shape, op)
    }

    fn multiply(&mut self, matrix: &Matrix) -> io::Result<()> {
        self.model.multiply(*matrix, self.shape.rows, self.model.buffers.product)
    }
}

impl Operations for Step<'_> {
    fn embed(&mut self, _embedding: &Matrix) -> io::Result<()> {
        self.launch(Kernel::Embed, OpParams::default())
    }

    fn project_qkv(&mut self, norm: Norm, qkv: &Matrix) -> io::Result<()> {
        self.launch(Kernel::AddNorm, OpParams::norm(&self.model.weights, norm))?;
        self.multiply(qkv)
    }

    fn store_kv(&mut self, layer: &AttentionWeights) -> io::Result<()> {
        self.launch(Kernel::StoreKv, OpParams::attention(&self.model.weights, layer))
    }

    /// A graph's sizes are fixed, so the output rows are gathered only by the last norm.
    fn keep_output_rows(&mut self) -> bool {
        true
    }

    fn attend(&mut self, layer: &AttentionWeights) -> io::Result<()> {
        let op = OpParams::attention(&self.model.weights, layer);
        if self.shape.prefill {
            self.launch(Kernel::Prefill, op)?;
        }
        self.launch(Kernel::Decode, op)?;
        self.launch(Kernel::MergeSpans, op)?;
        self.multiply(&layer.out)
    }

    fn dense_mlp(&mut self, norm: Norm, mlp: &DenseMlp) -> io::Result<()> {
        self.launch(Kernel::AddNorm, OpParams::norm(&self.model.weights, norm))?;
        self.multiply(&mlp.gate_up)?;
        self.launch(Kernel::SwiGlu, OpParams::mlp(mlp.down.columns))?;
        self.multiply(&mlp.down)
    }

    fn expert_mlp(&mut self, _norm: Norm, _mlp: &ExpertMlp) -> io::Result<()> {
        Err(no_experts())
    }

    fn logits(&mut self, norm: Norm, output: &Matrix) -> io::Result<()> {
        self.launch(Kernel::OutputNorm, OpParams::norm(&self.model.weights, norm))?;
        self.model.multiply(*output, self.shape.outputs(), self.model.buffers.logits)
    }
}

impl OpParams {
    pub fn norm(weights: &Weights, norm: Norm) -> Self {
        Self { norm_weight: weights.vector(norm.weight), epsilon: norm.epsilon, ..Self::default() }
    }

    pub fn attention(weights: &Weights, layer: &AttentionWeights) -> Self {
        let mut op = Self {
            layer: layer.layer as u32,
            window: layer.window as u32,
            rope_table: layer.rope_table as u32,
            bias: weights.vector(layer.qkv_bias),
            ..Self::default()
        };
        if let Some([query, key]) = layer.qk_norms {
            op.query_norm_weight = weights.vector(query.weight);
            op.key_norm_weight = weights.vector(key.weight);
            op.qk_epsilon = query.epsilon;
        }
        op
    }

    pub fn mlp(intermediate: usize) -> Self {
        Self { intermediate: intermediate as u32, ..Self::default() }
    }
}
