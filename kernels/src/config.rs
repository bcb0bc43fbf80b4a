//! The shape of a model.

use serde::{Deserialize, Serialize};

use crate::panel::{GROUP, PANEL};

/// Tokens in one KV block.
pub const BLOCK_TOKENS: usize = 16;
pub(crate) const MAX_HEAD_DIM: usize = 256;

/// How a matrix is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Bf16,
    /// 8 bits a weight, and an f16 scale for every 32.
    Q8,
    /// 4 bits a weight, and an f16 scale for every 32.
    Q4,
    /// One row after another, as a GPU's matrix products want it.
    Bf16Rows,
}

/// A decoder with RMS norm, rotary positions, grouped-query attention and a SwiGLU MLP.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub format: Format,
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    pub context: usize,
    /// A token attends to this many tokens at most, itself included.
    pub window: usize,
    pub norm_epsilon: f32,
    pub qkv_bias: bool,
    pub qk_norm: bool,
    /// The embedding doubles as the output matrix.
    pub tied: bool,
}

impl Config {
    /// Says what the kernels cannot run. The bounds also keep every size from overflowing.
    pub fn check(&self) -> Result<(), String> {
        for (name, value, step, most) in [
            ("number of layers", self.layers, 1, 512),
            ("hidden size", self.hidden, GROUP, 1 << 15),
            ("intermediate size", self.intermediate, GROUP, 1 << 17),
            ("number of heads", self.heads, 1, 256),
            ("number of KV heads", self.kv_heads, 1, self.heads),
            ("head size", self.head_dim, PANEL, MAX_HEAD_DIM),
            ("vocabulary size", self.vocab, 1, 1 << 20),
            ("context length", self.context, 1, 1 << 24),
            ("sliding window", self.window, 1, 1 << 24),
        ] {
            if !(step..=most).contains(&value) {
                return Err(format!("the {name} is {value}, outside {step} to {most}"));
            }
            if !value.is_multiple_of(step) {
                return Err(format!("the {name} is {value}, not a multiple of {step}"));
            }
        }
        if !self.heads.is_multiple_of(self.kv_heads) {
            return Err("the heads do not divide evenly among the KV heads".into());
        }
        if !self.query_width().is_multiple_of(GROUP) {
            return Err(format!("heads times head size is not a multiple of {GROUP}"));
        }
        if !(self.norm_epsilon > 0.0 && self.norm_epsilon < 1.0) {
            return Err("the norm's epsilon is not between 0 and 1".into());
        }
        Ok(())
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

    /// About how many times the arithmetic of a first token the token at `position` takes.
    pub fn row_cost(&self, position: usize) -> usize {
        let weights = self.hidden * (self.qkv_width() + self.query_width() + 3 * self.intermediate);
        1 + 2 * self.query_width() * position.min(self.window) / weights
    }

    /// One block holds f16 keys and values for every layer.
    pub fn block_bytes(&self) -> usize {
        self.layers * 2 * self.kv_width() * BLOCK_TOKENS * 2
    }
}
