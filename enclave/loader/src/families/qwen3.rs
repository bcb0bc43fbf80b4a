use anchorite_model::Description;

use crate::{
    LoadError,
    config::Config,
    family::{Family, LIKE_LLAMA},
};

pub const FAMILY: Family = Family {
    model_types: &["qwen3"],
    name: "Qwen3",
    defaults: r#"{"head_dim": 128}"#,
    describe,
    ..LIKE_LLAMA
};

/// Llama, with a norm on each query and key head.
pub(super) fn describe(config: &Config) -> Result<Description, LoadError> {
    config.refuse_flag("attention_bias")?;
    let mut model = config.decoder()?;
    for layer in &mut model.layers {
        layer.attention.qk_norm = Some(layer.attention_norm);
    }
    Ok(model)
}
