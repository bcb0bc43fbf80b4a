//! The operations of the forward pass, as launches on a stream.
//!
//! A matrix product leaves its result in a buffer, and the next norm adds that to the residual
//! stream. Products take all of a graph's rows; those that a step leaves unused affect no other.

use std::io;

use anchorite_model::{
    Experts, Head, Operations,
    adapter::Site,
    layout::{AttentionWeights, DenseMlp, ExpertMlp, Join, Matrix, Norm, Vector},
};

use crate::{abi::OpParams, kernels::Kernel, model::DeviceModel, params::Tokens, plan::Shape};

/// Launches all that a step of this shape does, from the embedding to sampling.
pub fn launch_step(model: &mut DeviceModel, shape: Shape) -> io::Result<()> {
    let layout = model.weights.layout.clone();
    let mut step = Step { model, shape, join: Join::scaled(1.0) };
    if shape.rows > 0 {
        anchorite_model::forward(&layout, &mut step)?;
    }
    step.launch(Kernel::Sample, OpParams::default())
}

struct Step<'a> {
    model: &'a mut DeviceModel,
    shape: Shape,
    /// How the next norm is to add the last product.
    join: Join,
}

impl Step<'_> {
    fn launch(&self, kernel: Kernel, op: OpParams) -> io::Result<()> {
        self.model.kernels.launch(kernel, self.shape, op)
    }

    /// `balance` is that of the norm which gave the operand.
    fn multiply(&mut self, matrix: &Matrix, site: Site, balance: Vector) -> io::Result<()> {
        self.model.multiply(matrix, self.shape, Tokens::Rows)?;
        if self.shape.adapted {
            let op = OpParams::adapter(&self.model.weights, site, balance);
            self.launch(Kernel::Shrink, op)?;
            self.launch(Kernel::Expand, op)?;
        }
        Ok(())
    }

    fn norm(&self, kernel: Kernel, norm: Norm) -> io::Result<()> {
        self.launch(kernel, OpParams::norm(&self.model.weights, &self.join, norm))
    }
}

impl Operations for Step<'_> {
    fn embed(&mut self, embedding: &Matrix, scale: f32) -> io::Result<()> {
        let DeviceModel { weights, buffers, .. } = &*self.model;
        self.join = Join::scaled(scale);
        self.launch(
            Kernel::Embed,
            OpParams::product(weights, embedding, Vector::NONE, Tokens::Rows, buffers.product),
        )
    }

    fn project_qkv(&mut self, norm: Norm, qkv: &Matrix, site: Site) -> io::Result<()> {
        self.norm(Kernel::AddNorm, norm)?;
        self.multiply(qkv, site, norm.balance)
    }

    fn store_kv(&mut self, layer: &AttentionWeights) -> io::Result<()> {
        self.launch(Kernel::StoreKv, OpParams::attention(&self.model.weights, layer))
    }

    /// A graph's sizes are fixed, so the output rows are gathered only by the last norm.
    fn keep_output_rows(&mut self) -> bool {
        true
    }

    fn attend(&mut self, layer: &AttentionWeights, site: Site) -> io::Result<()> {
        let op = OpParams::attention(&self.model.weights, layer);
        if self.shape.prefill {
            self.launch(Kernel::Prefill, op)?;
        }
        self.launch(Kernel::Decode, op)?;
        self.launch(Kernel::MergeSpans, op)?;
        self.multiply(&layer.out, site, Vector::NONE)
    }

    fn dense_mlp(
        &mut self,
        norm: Norm,
        mlp: &DenseMlp,
        [gate_up, down]: [Site; 2],
    ) -> io::Result<()> {
        self.norm(Kernel::AddNorm, norm)?;
        self.multiply(&mlp.gate_up, gate_up, norm.balance)?;
        self.launch(Kernel::Gate, OpParams::dense(mlp))?;
        self.multiply(&mlp.down, down, Vector::NONE)
    }

    fn expert_mlp(&mut self, norm: Norm, mlp: &ExpertMlp) -> io::Result<()> {
        let DeviceModel { weights, buffers, .. } = &*self.model;
        let (Experts { count: experts, active, .. }, stack) = (mlp.experts, &mlp.stack);
        let op = OpParams::experts(mlp, self.shape.rows);
        let multiply = |matrix, bias, tokens, result| {
            let product = OpParams::product(weights, matrix, bias, tokens, result).product;
            self.launch(Kernel::Multiply, OpParams { product, ..op })
        };
        let picks = |share_input| Tokens::Picks { experts, active, share_input };
        self.norm(Kernel::AddNorm, norm)?;
        multiply(&mlp.router, mlp.router_bias, Tokens::Rows, buffers.product)?;
        self.launch(Kernel::Route, op)?;
        self.launch(Kernel::GroupPicks, op)?;
        multiply(&stack.gate_up, stack.gate_up_bias, picks(true), buffers.picked)?;
        self.launch(Kernel::Gate, op)?;
        multiply(&stack.down, stack.down_bias, picks(false), buffers.picked)?;
        self.launch(Kernel::Mix, op)
    }

    fn join(&mut self, join: &Join) -> io::Result<()> {
        self.join = *join;
        Ok(())
    }

    fn logits(&mut self, norm: Norm, output: &Matrix, head: &Head) -> io::Result<()> {
        self.norm(Kernel::OutputNorm, norm)?;
        self.model.multiply(output, self.shape, Tokens::Outputs)?;
        if head.scale != 1.0 || head.cap.is_some() {
            self.launch(Kernel::ShapeLogits, OpParams::logits(head))?;
        }
        Ok(())
    }
}
