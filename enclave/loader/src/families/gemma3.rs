use anchorite_model::Description;
use serde::Deserialize;

use crate::{
    LoadError,
    config::Config,
    family::{Family, LIKE_LLAMA},
};

pub const FAMILY: Family = Family {
    model_types: &["gemma3", "gemma3_text"],
    name: "Gemma 3",
    defaults: r#"{
        "vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
        "max_position_embeddings": 131072, "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": true, "rope_theta": 1e6, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 6
    }"#,
    describe,
    norm_offset: 1.0,
    ..LIKE_LLAMA
};

#[derive(Deserialize)]
struct Settings {
    query_pre_attn_scalar: f32,
    sliding_window_pattern: usize,
}

/// Gemma, whose norms hold their weights less 1.
fn describe(config: &Config) -> Result<Description, LoadError> {
    let settings: Settings = config.settings()?;
    let mut model = config.gemma(settings.sliding_window_pattern)?;
    for layer in &mut model.layers {
        layer.attention.scale = Some(settings.query_pre_attn_scalar.sqrt().recip());
    }
    Ok(model)
}
