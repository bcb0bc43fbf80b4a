use anchorite_model::Description;

use crate::{LoadError, config::Config, family::Family};

pub const FAMILY: Family = Family { model_type: "qwen3", name: "Qwen3", describe };

/// Llama, with a norm on each query and key head.
fn describe(config: &Config) -> Result<Description, LoadError> {
    config.refuse_flag("attention_bias")?;
    let mut model = config.decoder()?;
    model.head_dim = config.head_dim().unwrap_or(128);
    for layer in &mut model.layers {
        layer.attention.qk_norm = Some(layer.attention_norm);
    }
    Ok(model)
}
