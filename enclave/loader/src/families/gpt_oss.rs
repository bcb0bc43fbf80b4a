use anchorite_model::{Description, Experts, Gate, Mlp};
use anchorite_wire::chat::{CallFormat, ThinkFormat};
use serde::Deserialize;

use crate::{
    LoadError,
    config::Config,
    family::{ExpertTensors, Family, LIKE_LLAMA},
};

pub const FAMILY: Family = Family {
    model_types: &["gpt_oss"],
    name: "gpt-oss",
    defaults: r#"{
        "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "attention_bias": true,
        "num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
        "rope_theta": 150000, "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096
        }
    }"#,
    describe,
    experts: ExpertTensors::Alternating,
    calls: &[CallFormat::Harmony],
    thinking: ThinkFormat::Harmony,
    ..LIKE_LLAMA
};

#[derive(Deserialize)]
struct Settings {
    attention_bias: bool,
    num_local_experts: usize,
    num_experts_per_tok: usize,
    swiglu_alpha: f32,
    swiglu_limit: f32,
}

/// Experts with a clamped gate, sinks, a window in every other layer, and biases throughout.
fn describe(config: &Config) -> Result<Description, LoadError> {
    let (mut model, settings) = (config.decoder()?, config.settings::<Settings>()?);
    config.slide(&mut model, 2)?;
    for layer in &mut model.layers {
        layer.attention.qkv_bias = settings.attention_bias;
        layer.attention.out_bias = settings.attention_bias;
        layer.attention.sinks = true;
        layer.gate = Gate::Clamped { alpha: settings.swiglu_alpha, limit: settings.swiglu_limit };
        layer.mlp = Mlp::Experts(Experts {
            count: settings.num_local_experts,
            active: settings.num_experts_per_tok,
            intermediate: layer.mlp.intermediate(),
            softmax_of_all: false,
            bias: true,
        });
    }
    Ok(model)
}
