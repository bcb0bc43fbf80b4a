//! The families of models that load. Each is one file in `families/`, which `build.rs` finds.

use anchorite_model::Description;
use anchorite_wire::chat::{CallFormat, ThinkFormat};

use crate::{LoadError, config::Config, encoder::ENCODER_NAMES, quantisation::Quantisation};

include!(concat!(env!("OUT_DIR"), "/families.rs"));

pub struct Family {
    /// As `config.json` gives them.
    pub model_types: &'static [&'static str],
    /// As people write it.
    pub name: &'static str,
    /// A JSON object: what transformers assumes where the config is silent, if not as for Llama.
    pub defaults: &'static str,
    /// A setting that would change the model's output must be either honoured or refused.
    pub describe: fn(&Config) -> Result<Description, LoadError>,
    pub experts: ExpertTensors,
    /// What to add to each norm's weights.
    pub norm_offset: f32,
    /// The ways in which its models call tools. The chat template shows which of them one uses.
    pub calls: &'static [CallFormat],
    pub thinking: ThinkFormat,
}

/// How a checkpoint holds its experts.
#[derive(Clone, Copy, PartialEq)]
pub enum ExpertTensors {
    /// `mlp.experts.N`, each like a dense MLP.
    Apart,
    /// `block_sparse_moe`, with one expert after another in each tensor.
    Stacked,
    /// `mlp.experts`, stacked too, and with the gate's and the up projection's rows alternating.
    Alternating,
}

/// What a family's file starts from.
pub const LIKE_LLAMA: Family = Family {
    model_types: &[],
    name: "",
    defaults: "{}",
    describe: |config| config.decoder(),
    experts: ExpertTensors::Apart,
    norm_offset: 0.0,
    calls: CallFormat::USUAL,
    thinking: ThinkFormat::Tags,
};

/// All that a decoder's `config.json` says.
pub struct Decoder {
    pub family: &'static Family,
    pub model: Description,
    pub quantisation: Quantisation,
    /// The operator's setting, which no config has.
    pub bf16_inputs: bool,
}

pub fn describe(json: &[u8]) -> Result<Decoder, LoadError> {
    let model_type = Config::model_type(json)?;
    let Some(family) = FAMILIES.iter().find(|it| it.model_types.contains(&&*model_type)) else {
        let mut names: Vec<_> = FAMILIES.iter().map(|family| family.name).collect();
        let last = names.split_off(names.len() - 1).concat();
        let known = format!("{} or {last}, or for embeddings {ENCODER_NAMES}", names.join(", "));
        return Err(LoadError::Architecture { model_type, known });
    };
    let config = Config::read(json, family.defaults)?;
    let model = (family.describe)(&config)?;
    config.check_against(&model)?;
    let mut attentions = model.layers.iter().map(|layer| layer.attention);
    model.check().map_err(LoadError::Unsupported)?;
    if !attentions.all(|it| it.rope.is_none_or(|rope| rope.is_valid(it.heads.dim))) {
        return Err(LoadError::invalid_rope());
    }
    Ok(Decoder { family, model, quantisation: Quantisation::read(&config)?, bf16_inputs: false })
}
