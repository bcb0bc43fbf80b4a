//! The settings of RoPE in `config.json`.

use anchorite_model::{Rope, RopeScaling};
use serde::Deserialize;

use crate::{LoadError, config::refuse_if};

#[derive(Clone, Default, Deserialize)]
pub struct RopeSettings {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    beta_fast: Option<f32>,
    beta_slow: Option<f32>,
    truncate: Option<bool>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
}

/// What stands beside those settings.
#[derive(Clone, Copy, Deserialize)]
pub struct Outer {
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
    max_position_embeddings: f32,
}

impl Outer {
    pub fn with_theta(self, rope_theta: Option<f32>) -> Self {
        Self { rope_theta, ..self }
    }
}

/// For a family whose sliding layers have a RoPE of their own.
#[derive(Default, Deserialize)]
pub struct RopeByLayerType {
    pub full_attention: Option<RopeSettings>,
    pub sliding_attention: Option<RopeSettings>,
}

impl RopeSettings {
    pub fn rope(&self, outer: Outer) -> Result<Rope, LoadError> {
        let required = |setting: Option<f32>| setting.ok_or_else(LoadError::invalid_rope);
        let kind = self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default");
        let turning = self.partial_rotary_factor.or(outer.partial_rotary_factor).unwrap_or(1.0);
        // With any other type, that setting pairs other dimensions.
        refuse_if(turning != 1.0 && kind != "proportional", "partial_rotary_factor")?;
        let scaling = match kind {
            "default" => RopeScaling::None,
            "proportional" => RopeScaling::Linear { factor: self.factor.unwrap_or(1.0) },
            "linear" => RopeScaling::Linear { factor: required(self.factor)? },
            "llama3" => RopeScaling::Llama3 {
                factor: required(self.factor)?,
                low_freq_factor: required(self.low_freq_factor)?,
                high_freq_factor: required(self.high_freq_factor)?,
                original_context: required(self.original_max_position_embeddings)?,
            },
            "yarn" => self.yarn(outer),
            kind => return Err(LoadError::Unsupported(format!("RoPE scaling of type {kind}"))),
        };
        let theta = self.rope_theta.or(outer.rope_theta).unwrap_or(10_000.0);
        Ok(Rope { theta, scaling, turning })
    }

    fn yarn(&self, outer: Outer) -> RopeScaling {
        let original =
            outer.original_max_position_embeddings.or(self.original_max_position_embeddings);
        let original_context = original.unwrap_or(outer.max_position_embeddings);
        let factor = self.factor.unwrap_or(outer.max_position_embeddings / original_context);
        // Transformers takes 0 for a setting that is left out.
        let given = |setting: Option<f32>| setting.filter(|&value| value != 0.0);
        let gain_at = |slope: f32| 0.1 * slope * factor.max(1.0).ln() + 1.0;
        let slopes = given(self.mscale).zip(given(self.mscale_all_dim));
        let gain = slopes.map_or(gain_at(1.0), |(above, below)| gain_at(above) / gain_at(below));
        RopeScaling::Yarn {
            factor,
            original_context,
            beta_fast: given(self.beta_fast).unwrap_or(32.0),
            beta_slow: given(self.beta_slow).unwrap_or(1.0),
            truncate: self.truncate.unwrap_or(true),
            gain: self.attention_factor.unwrap_or(gain),
        }
    }
}
