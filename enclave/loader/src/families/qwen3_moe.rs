use anchorite_model::{Description, Experts, Mlp};
use anchorite_wire::chat::CallFormat;
use serde::Deserialize;

use crate::{
    LoadError,
    config::Config,
    family::{Family, LIKE_LLAMA},
};

pub const FAMILY: Family = Family {
    model_types: &["qwen3_moe"],
    name: "Qwen3-MoE",
    defaults: r#"{
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": false, "decoder_sparse_step": 1,
        "mlp_only_layers": []
    }"#,
    describe,
    calls: &[CallFormat::Tagged, CallFormat::Parameters],
    ..LIKE_LLAMA
};

#[derive(Deserialize)]
struct Settings {
    num_experts: usize,
    /// The same, as transformers 5 may save it.
    num_local_experts: Option<usize>,
    num_experts_per_tok: usize,
    moe_intermediate_size: usize,
    norm_topk_prob: bool,
    decoder_sparse_step: usize,
    mlp_only_layers: Vec<usize>,
}

/// Qwen3, with experts in some layers or in all.
fn describe(config: &Config) -> Result<Description, LoadError> {
    let (mut model, settings) = (super::qwen3::describe(config)?, config.settings::<Settings>()?);
    let experts = Experts {
        count: settings.num_local_experts.unwrap_or(settings.num_experts),
        active: settings.num_experts_per_tok,
        intermediate: settings.moe_intermediate_size,
        softmax_of_all: !settings.norm_topk_prob,
        bias: false,
    };
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let is_sparse = (index + 1).is_multiple_of(settings.decoder_sparse_step);
        if is_sparse && experts.count > 0 && !settings.mlp_only_layers.contains(&index) {
            layer.mlp = Mlp::Experts(experts);
        }
    }
    Ok(model)
}
