//! Rotary position embeddings (RoPE).

use std::f32::consts::TAU;

use serde::{Deserialize, Serialize};

/// Rotates dimension `i` of each query and key head against dimension `i + head_dim / 2`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Rope {
    pub theta: f32,
    pub scaling: RopeScaling,
    /// The share of the pairs that turn: the fastest ones.
    pub turning: f32,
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
    /// Slows by `factor` the pairs that turn fewer than `beta_slow` times in the original context,
    /// leaves those that turn more than `beta_fast` times, and blends those between.
    Yarn {
        factor: f32,
        original_context: f32,
        beta_fast: f32,
        beta_slow: f32,
        /// Whether the blend starts and ends at whole pairs.
        truncate: bool,
        /// Multiplies queries and keys.
        gain: f32,
    },
}

impl Rope {
    pub fn plain(theta: f32) -> Self {
        Self { theta, scaling: RopeScaling::None, turning: 1.0 }
    }

    /// Radians per position, for each pair of a head's dimensions.
    pub fn frequencies(self, head_dim: usize) -> impl Iterator<Item = f32> {
        let turning = self.turning_pairs(head_dim);
        (0..head_dim / 2)
            .map(move |pair| if pair < turning { self.of(pair, head_dim) } else { 0.0 })
    }

    pub fn is_valid(self, head_dim: usize) -> bool {
        let mut turning = self.frequencies(head_dim).take(self.turning_pairs(head_dim));
        (0.0..=1.0).contains(&self.turning) && turning.all(|it| it > 0.0 && it <= 1.0)
    }

    pub fn gain(self) -> f32 {
        if let RopeScaling::Yarn { gain, .. } = self.scaling { gain } else { 1.0 }
    }

    fn turning_pairs(self, head_dim: usize) -> usize {
        (self.turning * head_dim as f32 / 2.0) as usize
    }

    fn of(self, pair: usize, head_dim: usize) -> f32 {
        let frequency = 1.0 / self.theta.powf(2.0 * pair as f32 / head_dim as f32);
        let blend = |factor: f32, kept: f32| (1.0 - kept) * frequency / factor + kept * frequency;
        match self.scaling {
            RopeScaling::None => frequency,
            RopeScaling::Linear { factor } => frequency / factor,
            RopeScaling::Llama3 {
                factor,
                low_freq_factor: low,
                high_freq_factor: high,
                original_context,
            } => {
                let rotations = original_context * frequency / TAU;
                blend(factor, ((rotations - low) / (high - low)).clamp(0.0, 1.0))
            }
            RopeScaling::Yarn {
                factor, original_context, beta_fast, beta_slow, truncate, ..
            } => {
                let pair_with = |turns: f32| {
                    head_dim as f32 / 2.0 * (original_context / (turns * TAU)).log(self.theta)
                };
                let (first, last) = (pair_with(beta_fast), pair_with(beta_slow));
                let (first, last) =
                    if truncate { (first.floor(), last.ceil()) } else { (first, last) };
                let (first, last) = (first.max(0.0), last.min(head_dim as f32 - 1.0));
                let span = if first == last { 0.001 } else { last - first };
                blend(factor, 1.0 - ((pair as f32 - first) / span).clamp(0.0, 1.0))
            }
        }
    }
}
