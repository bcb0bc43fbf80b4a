use anchorite_model::Description;

use crate::{LoadError, config::Config, family::Family};

pub const FAMILY: Family = Family { model_type: "qwen2", name: "Qwen2", describe };

/// Llama, with a bias on queries, keys and values.
fn describe(config: &Config) -> Result<Description, LoadError> {
    let mut model = config.decoder()?;
    for layer in &mut model.layers {
        layer.attention.qkv_bias = true;
    }
    Ok(model)
}
