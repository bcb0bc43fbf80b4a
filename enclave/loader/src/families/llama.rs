use anchorite_model::Description;

use crate::{
    LoadError,
    config::Config,
    family::{Family, LIKE_LLAMA},
};

pub const FAMILY: Family =
    Family { model_types: &["llama"], name: "Llama", describe, ..LIKE_LLAMA };

/// The decoder that the other families vary.
fn describe(config: &Config) -> Result<Description, LoadError> {
    config.refuse_flag("attention_bias")?;
    config.decoder()
}
