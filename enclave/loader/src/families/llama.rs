use anchorite_model::Description;

use crate::{LoadError, config::Config, family::Family};

pub const FAMILY: Family = Family { model_type: "llama", name: "Llama", describe };

/// The decoder that the other families vary.
fn describe(config: &Config) -> Result<Description, LoadError> {
    config.refuse_flag("attention_bias")?;
    config.decoder()
}
