use anchorite_model::{AttentionKind, Description};
use serde::Deserialize;

use crate::{
    LoadError,
    config::Config,
    family::{Family, LIKE_LLAMA},
};

pub const FAMILY: Family =
    Family { model_types: &["mistral"], name: "Mistral", describe, ..LIKE_LLAMA };

#[derive(Deserialize)]
struct Settings {
    /// Null is no window, but absent is the default.
    #[serde(default = "default_window")]
    sliding_window: Option<usize>,
}

fn default_window() -> Option<usize> {
    Some(4096)
}

/// Llama, with one sliding window for all layers.
fn describe(config: &Config) -> Result<Description, LoadError> {
    config.refuse_flag("attention_bias")?;
    let mut model = config.decoder()?;
    if let Some(window) = config.settings::<Settings>()?.sliding_window {
        for layer in &mut model.layers {
            layer.attention.kind = AttentionKind::Sliding { window };
        }
    }
    Ok(model)
}
