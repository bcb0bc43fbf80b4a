//! The forward pass. It is the same on every device.

use std::io;

use crate::Head;
use crate::adapter::Site;
use crate::layout::{
    AttentionWeights, DenseMlp, ExpertMlp, Join, Layout, Matrix, MlpWeights, Norm,
};

/// What a device must do for one step's batch of tokens. The residual stream, and all that passes
/// from one operation to the next, stays in the device's own buffers.
///
/// Each operation is coarse, so that a device can fuse its parts. It may also be only queued: the
/// CUDA backend records one pass as a graph, and replays that for every step.
///
/// A product with a [`Site`] also adds to each row what that row's adapter has there.
pub trait Operations {
    /// Starts each row's residual stream as its token's scaled embedding, and works out its RoPE angles.
    fn embed(&mut self, embedding: &Matrix, scale: f32) -> io::Result<()>;

    /// Multiplies the norm of each row into its queries, keys and values.
    fn project_qkv(&mut self, norm: Norm, qkv: &Matrix, site: Site) -> io::Result<()>;

    /// Applies bias, norms and RoPE, keeps the queries, and writes keys and values to the cache.
    fn store_kv(&mut self, attention: &AttentionWeights) -> io::Result<()>;

    /// Says that only the rows which get logits matter from here on, so a device may drop the
    /// others. Returns false if that leaves nothing to compute.
    fn keep_output_rows(&mut self) -> bool;

    /// Attends over the cache, and leaves the output projection as each row's result.
    fn attend(&mut self, attention: &AttentionWeights, site: Site) -> io::Result<()>;

    /// Leaves the MLP of each row's norm as its result.
    fn dense_mlp(&mut self, norm: Norm, mlp: &DenseMlp, sites: [Site; 2]) -> io::Result<()>;

    /// As [`Self::dense_mlp`], with the experts that the router picks for each row.
    fn expert_mlp(&mut self, norm: Norm, mlp: &ExpertMlp) -> io::Result<()>;

    /// Adds each row's result to its residual stream.
    fn join(&mut self, join: &Join) -> io::Result<()>;

    /// Multiplies the norm of each output row into its logits.
    fn logits(&mut self, norm: Norm, output: &Matrix, head: &Head) -> io::Result<()>;
}

/// Stores the KV of every row of the device's batch, and leaves the outputs' logits on the device.
pub fn forward(model: &Layout, device: &mut impl Operations) -> io::Result<()> {
    device.embed(&model.embedding, model.description.embedding_scale)?;
    for (index, layer) in model.layers.iter().enumerate() {
        let [qkv, out, gate_up, down] = layer.sites;
        device.project_qkv(layer.attention_norm, &layer.attention.qkv, qkv)?;
        device.store_kv(&layer.attention)?;
        if index + 1 == model.layers.len() && !device.keep_output_rows() {
            return Ok(());
        }
        device.attend(&layer.attention, out)?;
        device.join(&layer.joins[0])?;
        match &layer.mlp {
            MlpWeights::Dense(mlp) => device.dense_mlp(layer.mlp_norm, mlp, [gate_up, down])?,
            MlpWeights::Experts(mlp) => device.expert_mlp(layer.mlp_norm, mlp)?,
        }
        device.join(&layer.joins[1])?;
    }
    device.logits(model.final_norm, &model.output, &model.description.head)
}
