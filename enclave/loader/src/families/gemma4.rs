use std::collections::BTreeMap;

use anchorite_model::{AttentionKind, Description};
use anchorite_wire::chat::{CallFormat, ThinkFormat};
use serde::Deserialize;

use crate::{
    LoadError,
    config::{Config, refuse_if},
    family::{Family, LIKE_LLAMA},
};

pub const FAMILY: Family = Family {
    model_types: &["gemma4", "gemma4_text"],
    name: "Gemma 4",
    defaults: r#"{
        "vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 131072, "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": true, "sliding_window": 512, "hidden_size_per_layer_input": 256,
        "attention_k_eq_v": false, "global_head_dim": 512, "rope_parameters": {"full_attention": {
            "rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6
        }}
    }"#,
    describe,
    calls: &[CallFormat::Gemma],
    thinking: ThinkFormat::Gemma,
    ..LIKE_LLAMA
};

#[derive(Deserialize)]
struct Settings {
    attention_k_eq_v: bool,
    global_head_dim: usize,
    num_global_key_value_heads: Option<usize>,
    /// Replaces the two above, by a layer's number.
    per_layer_config: Option<BTreeMap<String, LayerSettings>>,
}

#[derive(Deserialize)]
struct LayerSettings {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

/// Gemma, with normed values, and with wider heads in its causal layers. Only the dense shape.
fn describe(config: &Config) -> Result<Description, LoadError> {
    for name in ["hidden_size_per_layer_input", "num_kv_shared_layers", "enable_moe_block"] {
        config.refuse_flag(name)?;
    }
    let (mut model, settings) = (config.gemma(6)?, config.settings::<Settings>()?);
    // Transformers would make the last layer causal.
    refuse_if(
        model.layers.last().is_some_and(|it| it.attention.kind != AttentionKind::Causal),
        "layer_types",
    )?;
    let of_causal_layers = LayerSettings {
        head_dim: Some(settings.global_head_dim),
        num_key_value_heads: settings
            .num_global_key_value_heads
            .filter(|_| settings.attention_k_eq_v),
    };
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let (attention, norm) = (&mut layer.attention, layer.attention_norm);
        let is_causal = attention.kind == AttentionKind::Causal;
        let own = match &settings.per_layer_config {
            Some(all) => all.iter().find(|(key, _)| key.parse() == Ok(index)).map(|(_, own)| own),
            None => is_causal.then_some(&of_causal_layers),
        };
        if let Some(own) = own {
            attention.heads.dim = own.head_dim.unwrap_or(attention.heads.dim);
            attention.heads.kv = own.num_key_value_heads.unwrap_or(attention.heads.kv);
        }
        attention.keys_as_values = is_causal && settings.attention_k_eq_v;
        (attention.scale, attention.value_norm) = (Some(1.0), Some(norm));
        layer.scales_stream = true;
    }
    Ok(model)
}
