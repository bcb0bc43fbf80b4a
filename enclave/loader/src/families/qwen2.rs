use anchorite_model::Description;

use crate::{
    LoadError,
    config::Config,
    family::{Family, LIKE_LLAMA},
};

pub const FAMILY: Family =
    Family { model_types: &["qwen2"], name: "Qwen2", describe, ..LIKE_LLAMA };

/// Llama, with a bias on queries, keys and values.
fn describe(config: &Config) -> Result<Description, LoadError> {
    let mut model = config.decoder()?;
    for layer in &mut model.layers {
        layer.attention.qkv_bias = true;
    }
    Ok(model)
}
