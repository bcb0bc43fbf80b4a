use anchorite_model::Description;
use serde::Deserialize;

use crate::{
    LoadError,
    config::{Config, refuse_if},
    family::{Family, LIKE_LLAMA},
};

pub const FAMILY: Family = Family {
    model_types: &["smollm3"],
    name: "SmolLM3",
    defaults: r#"{
        "num_key_value_heads": 4, "rope_theta": 2e6, "no_rope_layer_interval": 4,
        "tie_word_embeddings": true
    }"#,
    describe,
    ..LIKE_LLAMA
};

#[derive(Deserialize)]
struct Settings {
    /// Despite its name, 1 is a layer with RoPE.
    no_rope_layers: Option<Vec<u8>>,
    no_rope_layer_interval: usize,
}

/// Llama, with some layers that have no RoPE.
fn describe(config: &Config) -> Result<Description, LoadError> {
    config.refuse_flag("attention_bias")?;
    let (mut model, settings) = (config.decoder()?, config.settings::<Settings>()?);
    let listed = settings.no_rope_layers;
    refuse_if(listed.as_ref().is_some_and(|it| it.len() < model.layers.len()), "no_rope_layers")?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let by_interval = (index + 1).is_multiple_of(settings.no_rope_layer_interval);
        if listed.as_ref().map_or(by_interval, |listed| listed[index] == 0) {
            layer.attention.rope = None;
        }
    }
    Ok(model)
}
