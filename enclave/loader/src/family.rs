//! The families of models that load. Each is one file in `families/`, which `build.rs` finds.

use anchorite_model::Description;

use crate::{LoadError, config::Config, encoder::ENCODER_NAMES};

include!(concat!(env!("OUT_DIR"), "/families.rs"));

pub struct Family {
    /// As `config.json` gives it.
    pub model_type: &'static str,
    /// As people write it.
    pub name: &'static str,
    /// A setting that would change the model's output must be either honoured or refused.
    pub describe: fn(&Config) -> Result<Description, LoadError>,
}

/// Reads a `config.json`.
pub fn describe(json: &[u8]) -> Result<Description, LoadError> {
    let model_type = Config::model_type(json)?;
    let Some(family) = FAMILIES.iter().find(|family| family.model_type == model_type) else {
        let mut names: Vec<_> = FAMILIES.iter().map(|family| family.name).collect();
        let last = names.split_off(names.len() - 1).concat();
        let known = format!("{} or {last}, or for embeddings {ENCODER_NAMES}", names.join(", "));
        return Err(LoadError::Architecture { model_type, known });
    };
    let config = Config::read(json)?;
    let model = (family.describe)(&config)?;
    config.check_against(&model)?;
    model.check().map_err(LoadError::Unsupported)?;
    let mut ropes = model.layers.iter().filter_map(|layer| layer.attention.rope);
    if !ropes.all(|rope| rope.is_valid(model.head_dim)) {
        return Err(LoadError::invalid_rope());
    }
    Ok(model)
}
