//! Rotary position embeddings (RoPE).

use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};

/// Rotates dimension `i` of each query and key head against dimension `i + head_dim / 2`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub theta: f32,
    pub scaling: RopeScaling,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum RopeScaling {
    None,
    Linear {
        factor: f32,
    },
    /// Slows the low frequencies by `factor`, leaves the high ones, and blends those between.
    Llama3 {
        factor: f32,
        low_freq_factor: f32,
        high_freq_factor: f32,
        original_context: f32,
    },
}

impl Rope {
    /// Radians per position, for each pair of a head's dimensions.
    pub fn frequencies(self, head_dim: usize) -> impl Iterator<Item = f32> {
        let unscaled = move |pair| 1.0 / self.theta.powf(2.0 * pair as f32 / head_dim as f32);
        (0..head_dim / 2).map(unscaled).map(move |frequency| self.scaling.apply(frequency))
    }

    pub fn is_valid(self, head_dim: usize) -> bool {
        self.frequencies(head_dim).all(|frequency| frequency > 0.0 && frequency <= 1.0)
    }
}

impl RopeScaling {
    fn apply(self, frequency: f32) -> f32 {
        match self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_context,
            } => {
                let rotations = original_context * frequency / TAU;
                let kept = ((rotations - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }
    }
}
