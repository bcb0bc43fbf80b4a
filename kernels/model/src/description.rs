//! The architecture of a model, layer by layer. It says nothing of weights or devices.

use serde::{Deserialize, Serialize};

use crate::Rope;
use crate::format::{GROUP, PANEL};

/// Tokens in one KV block.
pub const BLOCK_TOKENS: usize = 16;
pub const MAX_HEAD_DIM: usize = 256;

/// A decoder-only transformer with grouped-query attention.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub hidden: usize,
    pub vocab: usize,
    pub context: usize,
    /// All layers have the same heads, so that each takes the same part of a KV block.
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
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
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct RmsNorm {
    pub epsilon: f32,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    pub kind: AttentionKind,
    /// `None` for a layer without position embeddings.
    pub rope: Option<Rope>,
    pub qkv_bias: bool,
    /// Of each query and key head, before RoPE.
    pub qk_norm: Option<RmsNorm>,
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
    /// SwiGLU.
    Dense {
        intermediate: usize,
    },
    Experts(Experts),
}

/// A mixture of SwiGLU experts. A router picks the `active` best for each token, and their results
/// are weighed by the softmax of their scores.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Experts {
    pub count: usize,
    pub active: usize,
    pub intermediate: usize,
}

/// Turns the last residual stream into logits.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub norm: RmsNorm,
    /// The embedding doubles as the output matrix.
    pub tied: bool,
}

impl Mlp {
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

impl Description {
    /// Says what the kernels cannot run. The bounds also keep every size from overflowing.
    pub fn check(&self) -> Result<(), String> {
        check_layer_count(self.layers.len())?;
        check_size("hidden size", self.hidden, GROUP, 1 << 15)?;
        check_size("number of heads", self.heads, 1, 256)?;
        check_size("number of KV heads", self.kv_heads, 1, self.heads)?;
        check_size("head size", self.head_dim, PANEL, MAX_HEAD_DIM)?;
        check_size("vocabulary size", self.vocab, 1, 1 << 20)?;
        check_size("context length", self.context, 1, 1 << 24)?;
        if !self.heads.is_multiple_of(self.kv_heads) {
            return Err("the heads do not divide evenly among the KV heads".into());
        }
        if !self.query_width().is_multiple_of(GROUP) {
            return Err(format!("heads times head size is not a multiple of {GROUP}"));
        }
        for layer in &self.layers {
            check_size("intermediate size", layer.mlp.intermediate(), GROUP, 1 << 17)?;
            check_size("sliding window", self.window(layer), 1, 1 << 24)?;
            if let Mlp::Experts(Experts { count, active, .. }) = layer.mlp {
                check_size("number of experts", count, 1, 512)?;
                check_size("number of active experts", active, 1, count)?;
            }
            layer.attention_norm.check()?;
            layer.attention.qk_norm.map(RmsNorm::check).transpose()?;
            layer.mlp_norm.check()?;
        }
        self.head.norm.check()
    }

    pub fn query_width(&self) -> usize {
        self.heads * self.head_dim
    }

    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }

    /// Query heads for each KV head.
    pub fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The most tokens that one token attends to in this layer, itself included.
    pub fn window(&self, layer: &Layer) -> usize {
        match layer.attention.kind {
            AttentionKind::Causal => self.context,
            AttentionKind::Sliding { window } => window,
        }
    }

    pub fn widest_window(&self) -> usize {
        self.layers.iter().map(|layer| self.window(layer)).fold(0, usize::max)
    }

    pub fn widest_intermediate(&self) -> usize {
        self.layers.iter().map(|layer| layer.mlp.intermediate()).fold(0, usize::max)
    }

    /// The cost of the token at `position`, where that of the first token is 1. It grows because
    /// attention reads more KV.
    pub fn row_cost(&self, position: usize) -> usize {
        let (mut attention, mut weights) = (0, 0);
        for layer in &self.layers {
            let inner = match layer.mlp {
                Mlp::Dense { intermediate } => intermediate,
                Mlp::Experts(experts) => experts.active * experts.intermediate,
            };
            attention += 2 * self.query_width() * position.min(self.window(layer));
            weights += self.hidden * (self.qkv_width() + self.query_width() + 3 * inner);
        }
        1 + attention / weights
    }

    /// One block holds f16 keys and values for every layer.
    pub fn block_bytes(&self) -> usize {
        self.layers.len() * 2 * self.kv_width() * BLOCK_TOKENS * 2
    }
}
