//! The architecture of a model, layer by layer. It says nothing of weights or devices.

use serde::{Deserialize, Serialize};

use crate::Rope;
use crate::format::{PANEL, RUN};

/// Tokens in one KV block.
pub const BLOCK_TOKENS: usize = 16;
pub const MAX_HEAD_DIM: usize = 256;
/// The one larger size that a decoder's heads may have.
pub const WIDE_HEAD_DIM: usize = 512;
pub const MAX_EXPERTS: usize = 512;
pub const MAX_ACTIVE_EXPERTS: usize = 32;

/// A decoder-only transformer with grouped-query attention.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub hidden: usize,
    pub vocab: usize,
    pub context: usize,
    /// Multiplies each token's embedding.
    pub embedding_scale: f32,
    pub layers: Vec<Layer>,
    pub head: Head,
}

/// Attention and then an MLP. Each reads a norm of the residual stream, and adds its result to it.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Layer {
    pub attention_norm: RmsNorm,
    pub attention: Attention,
    pub mlp_norm: RmsNorm,
    pub mlp: Mlp,
    pub gate: Gate,
    /// Of each of the two results, before it is added.
    pub result_norm: Option<RmsNorm>,
    /// Multiplies each result, after that norm.
    pub result_scale: f32,
    /// Whether a learnt number multiplies the residual stream at the layer's end.
    pub scales_stream: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RmsNorm {
    pub epsilon: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub heads: Heads,
    pub kind: AttentionKind,
    /// `None` for a layer without position embeddings.
    pub rope: Option<Rope>,
    /// Multiplies each score. `None` divides it by the root of the head size.
    pub scale: Option<f32>,
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// Of each query and key head, before RoPE.
    pub qk_norm: Option<RmsNorm>,
    /// Of each value head. It has no weights.
    pub value_norm: Option<RmsNorm>,
    /// The keys' projection gives the values too.
    pub keys_as_values: bool,
    /// Each head has a learnt score that takes its share of the softmax, and has no value.
    pub sinks: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum AttentionKind {
    /// A token attends to itself and to all before it.
    Causal,
    /// A token attends to the last `window` tokens, itself included.
    Sliding { window: usize },
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Mlp {
    Dense { intermediate: usize },
    Experts(Experts),
}

/// How an MLP joins its gate and up projections.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Gate {
    /// `silu(gate) * up`.
    Silu,
    /// `gelu(gate) * up`, with the GELU that is approximated by `tanh`.
    GeluTanh,
    /// `gate * sigmoid(alpha * gate) * (up + 1)`, with the gate at most `limit` and up within it.
    Clamped { alpha: f32, limit: f32 },
}

/// A mixture of MLPs. A router picks the `active` best for each token, and their results are
/// weighed by the softmax of their scores.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    pub active: usize,
    pub intermediate: usize,
    /// Whether the softmax runs over all experts, and not only over those that are picked.
    pub softmax_of_all: bool,
    /// On the router and on each projection.
    pub bias: bool,
}

/// Turns the last residual stream into logits.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub norm: RmsNorm,
    /// The embedding doubles as the output matrix.
    pub tied: bool,
    /// Multiplies each logit.
    pub scale: f32,
    /// Each logit then becomes `cap * tanh(logit / cap)`.
    pub cap: Option<f32>,
}

impl Layer {
    /// Llama's: causal attention without bias, and a dense SwiGLU MLP.
    pub fn llama(heads: Heads, rope: Rope, norm: RmsNorm, intermediate: usize) -> Self {
        Self {
            attention_norm: norm,
            attention: Attention {
                heads,
                kind: AttentionKind::Causal,
                rope: Some(rope),
                scale: None,
                qkv_bias: false,
                out_bias: false,
                qk_norm: None,
                value_norm: None,
                keys_as_values: false,
                sinks: false,
            },
            mlp_norm: norm,
            mlp: Mlp::Dense { intermediate },
            gate: Gate::Silu,
            result_norm: None,
            result_scale: 1.0,
            scales_stream: false,
        }
    }
}

impl Heads {
    pub fn query_width(self) -> usize {
        self.query * self.dim
    }

    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    /// Query heads for each KV head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }

    /// A layer's f16 keys and values in one KV block.
    pub fn block_halves(self) -> usize {
        2 * self.kv_width() * BLOCK_TOKENS
    }

    fn check(self) -> Result<(), String> {
        check_size("number of heads", self.query, 1, 256)?;
        check_size("number of KV heads", self.kv, 1, self.query)?;
        if self.dim != WIDE_HEAD_DIM {
            check_size("head size", self.dim, PANEL, MAX_HEAD_DIM)?;
        }
        if !self.query.is_multiple_of(self.kv) {
            return Err("the heads do not divide evenly among the KV heads".into());
        }
        if !self.query_width().is_multiple_of(RUN) {
            return Err(format!("heads times head size is not a multiple of {RUN}"));
        }
        Ok(())
    }
}

impl Attention {
    /// The rows of its projections together.
    pub fn qkv_width(&self) -> usize {
        self.heads.query_width() + if self.keys_as_values { 1 } else { 2 } * self.heads.kv_width()
    }

    /// RoPE's gain is on both the query and the key, so it comes to its square on their score.
    pub fn score_scale(&self) -> f32 {
        let gain = self.rope.map_or(1.0, Rope::gain);
        self.scale.unwrap_or(1.0 / (self.heads.dim as f32).sqrt()) * (gain * gain)
    }
}

impl Mlp {
    /// A dense MLP counts as one expert, which is always active.
    pub fn active(self) -> usize {
        if let Self::Experts(experts) = self { experts.active } else { 1 }
    }

    /// The width of the inner layer, or of each expert's.
    pub fn intermediate(self) -> usize {
        match self {
            Self::Dense { intermediate } | Self::Experts(Experts { intermediate, .. }) => {
                intermediate
            }
        }
    }
}

/// Checks a number of layers before that many are described.
pub fn check_layer_count(layers: usize) -> Result<(), String> {
    check_size("number of layers", layers, 1, 512)
}

pub(crate) fn check_size(name: &str, value: usize, step: usize, most: usize) -> Result<(), String> {
    if !(step..=most).contains(&value) {
        return Err(format!("the {name} is {value}, outside {step} to {most}"));
    }
    if !value.is_multiple_of(step) {
        return Err(format!("the {name} is {value}, not a multiple of {step}"));
    }
    Ok(())
}

impl RmsNorm {
    pub(crate) fn check(self) -> Result<(), String> {
        let is_valid = self.epsilon > 0.0 && self.epsilon < 1.0;
        is_valid.then_some(()).ok_or_else(|| "the norm's epsilon is not between 0 and 1".into())
    }
}

fn check_factor(name: &str, factor: f32) -> Result<(), String> {
    let is_valid = (1e-6..=1e6).contains(&factor);
    is_valid.then_some(()).ok_or_else(|| format!("the {name} is {factor}, outside 1e-6 to 1e6"))
}

impl Description {
    /// Says what the kernels cannot run. The bounds also keep every size from overflowing.
    pub fn check(&self) -> Result<(), String> {
        check_layer_count(self.layers.len())?;
        check_size("hidden size", self.hidden, RUN, 1 << 15)?;
        check_size("vocabulary size", self.vocab, 1, 1 << 20)?;
        check_size("context length", self.context, 1, 1 << 24)?;
        check_factor("embedding's multiplier", self.embedding_scale)?;
        check_factor("logits' multiplier", self.head.scale)?;
        check_factor("logits' cap", self.head.cap.unwrap_or(1.0))?;
        for layer @ Layer { attention, .. } in &self.layers {
            attention.heads.check()?;
            check_size("intermediate size", layer.mlp.intermediate(), RUN, 1 << 17)?;
            check_size("sliding window", self.window(layer), 1, 1 << 24)?;
            check_factor("attention's multiplier", attention.score_scale())?;
            check_factor("residual's multiplier", layer.result_scale)?;
            if let Mlp::Experts(Experts { count, active, .. }) = layer.mlp {
                check_size("number of experts", count, 1, MAX_EXPERTS)?;
                check_size("number of active experts", active, 1, count.min(MAX_ACTIVE_EXPERTS))?;
            }
            if let Gate::Clamped { alpha, limit } = layer.gate {
                check_factor("gate's alpha", alpha).and(check_factor("gate's limit", limit))?;
            }
            let optional = [attention.qk_norm, attention.value_norm, layer.result_norm];
            let norms = [layer.attention_norm, layer.mlp_norm].into_iter();
            norms.chain(optional.into_iter().flatten()).try_for_each(RmsNorm::check)?;
        }
        self.head.norm.check()
    }

    /// The most that any layer needs of something.
    pub fn most(&self, need: impl Fn(&Layer) -> usize) -> usize {
        self.layers.iter().map(need).fold(0, usize::max)
    }

    /// The most tokens that one token attends to in this layer, itself included.
    pub fn window(&self, layer: &Layer) -> usize {
        match layer.attention.kind {
            AttentionKind::Causal => self.context,
            AttentionKind::Sliding { window } => window,
        }
    }

    /// The cost of the token at `position`, where that of the first token is 1. It grows because
    /// attention reads more KV.
    pub fn row_cost(&self, position: usize) -> usize {
        let (mut attention, mut weights) = (0, 0);
        for layer in &self.layers {
            let inner = layer.mlp.active() * layer.mlp.intermediate();
            let queries = layer.attention.heads.query_width();
            attention += 2 * queries * position.min(self.window(layer));
            weights += self.hidden * (layer.attention.qkv_width() + queries + 3 * inner);
        }
        1 + attention / weights
    }

    /// One block holds f16 keys and values for every layer.
    pub fn block_bytes(&self) -> usize {
        self.layers.iter().map(|layer| 2 * layer.attention.heads.block_halves()).sum()
    }
}
