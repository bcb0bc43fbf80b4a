//! A model in the config.

use anchorite_protocol::Precision;
use anchorite_wire::model::MAX_MODELS;
use serde::Deserialize;

use super::Config;

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelConfig {
    /// A folder, or a Hugging Face id.
    #[serde(deserialize_with = "super::trimmed")]
    pub source: String,
    pub name: Option<String>,
    pub precision: Option<Precision>,
    #[serde(default)]
    pub aliases: Vec<String>,
    #[serde(default)]
    pub sampling_defaults: bool,
    #[serde(default)]
    pub bf16_inputs: bool,
}

impl Config {
    /// The one of the `model` key, and then those of the `[[models]]` tables.
    pub fn all_models(&self) -> Vec<ModelConfig> {
        let (name, sampling_defaults) = (self.model_name.clone(), self.sampling_defaults);
        let first = self.model.clone().map(|source| ModelConfig {
            source,
            name,
            sampling_defaults,
            bf16_inputs: self.bf16_inputs,
            ..ModelConfig::default()
        });
        first.into_iter().chain(self.models.iter().cloned()).collect()
    }

    pub(super) fn check_models(&self) -> Result<(), String> {
        let limited = self.tenants.iter().find(|it| it.models.as_ref().is_some_and(Vec::is_empty));
        match self.all_models().len() {
            0 => Err("missing key `model`: name a model, or give `[[models]]` tables".into()),
            count if count > MAX_MODELS => Err(format!("there are more than {MAX_MODELS} models")),
            _ if self.model.is_none() && self.model_name.is_some() => {
                Err("`model_name` goes with `model`; in a `[[models]]` table, set `name`".into())
            }
            _ if self.model.is_none() && self.sampling_defaults => {
                Err("`sampling_defaults` goes with `model`, or in a `[[models]]` table".into())
            }
            _ if self.model.is_none() && self.bf16_inputs => {
                Err("`bf16_inputs` goes with `model`, or in a `[[models]]` table".into())
            }
            _ => limited.map_or(Ok(()), |tenant| {
                Err(format!(
                    "tenant `{}` has no `models`; leave the key out to give it all",
                    tenant.name
                ))
            }),
        }
    }
}
