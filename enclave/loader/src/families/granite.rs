use anchorite_model::{Description, Experts, Mlp};
use anchorite_wire::chat::{CallFormat, ThinkFormat};
use serde::Deserialize;

use crate::{
    LoadError,
    config::Config,
    family::{ExpertTensors, Family, LIKE_LLAMA},
};

pub const FAMILY: Family = Family {
    model_types: &["granite", "granitemoe"],
    name: "Granite",
    defaults: r#"{
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1,
        "logits_scaling": 1, "num_local_experts": 8, "num_experts_per_tok": 2
    }"#,
    describe,
    experts: ExpertTensors::Stacked,
    calls: &[CallFormat::Granite, CallFormat::Tagged],
    thinking: ThinkFormat::Granite,
    ..LIKE_LLAMA
};

#[derive(Deserialize)]
struct Settings {
    model_type: String,
    embedding_multiplier: f32,
    attention_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
    num_local_experts: usize,
    num_experts_per_tok: usize,
}

/// Llama, with four multipliers, and in `granitemoe` with experts.
fn describe(config: &Config) -> Result<Description, LoadError> {
    config.refuse_flag("attention_bias")?;
    let (mut model, settings) = (config.decoder()?, config.settings::<Settings>()?);
    model.embedding_scale = settings.embedding_multiplier;
    model.head.scale = 1.0 / settings.logits_scaling;
    for layer in &mut model.layers {
        layer.attention.scale = Some(settings.attention_multiplier);
        layer.result_scale = settings.residual_multiplier;
        if settings.model_type == "granitemoe" {
            layer.mlp = Mlp::Experts(Experts {
                count: settings.num_local_experts,
                active: settings.num_experts_per_tok,
                intermediate: layer.mlp.intermediate(),
                softmax_of_all: false,
                bias: false,
            });
        }
    }
    Ok(model)
}
