//! Reads what all families have in common in `config.json` and `generation_config.json`.

use anchorite_model::{
    Attention, AttentionKind, Description, Head, Layer, Mlp, RmsNorm, Rope, RopeScaling,
    check_layer_count,
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::Value;

use crate::{LoadError, files::read_json};

const FILE: &str = "config.json";
const MAX_STOP_TOKENS: usize = 256;

/// A model's `config.json`.
pub struct Config<'a> {
    json: &'a [u8],
    common: Common,
}

#[derive(Deserialize)]
struct Common {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    tie_word_embeddings: Option<bool>,
    partial_rotary_factor: Option<f32>,
    quantization_config: Option<IgnoredAny>,
    rope_theta: Option<f32>,
    rope_scaling: Option<RopeSettings>,
    /// Replaces the two fields above from transformers 5 on.
    rope_parameters: Option<RopeSettings>,
}

#[derive(Clone, Default, Deserialize)]
struct RopeSettings {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    older_type: Option<String>,
    rope_theta: Option<f32>,
    partial_rotary_factor: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

impl<'a> Config<'a> {
    /// Read first, so that a model of another family is not reported as a damaged one.
    pub fn model_type(json: &[u8]) -> Result<String, LoadError> {
        #[derive(Deserialize)]
        struct Typed {
            model_type: String,
            /// Another file of weights than the usual ones.
            transformers_weights: Option<String>,
        }
        let Typed { model_type, transformers_weights } = read_json(FILE, json)?;
        let usual = ["model.safetensors", "model.safetensors.index.json"];
        let is_unusual = transformers_weights.is_some_and(|file| !usual.contains(&&*file));
        refuse_if(is_unusual, "transformers_weights")?;
        Ok(model_type)
    }

    pub fn read(json: &'a [u8]) -> Result<Self, LoadError> {
        Ok(Self { json, common: read_json(FILE, json)? })
    }

    /// Reads the settings that are a family's own.
    pub fn settings<T: DeserializeOwned>(&self) -> Result<T, LoadError> {
        read_json(FILE, self.json)
    }

    /// Refuses the model if this setting is on.
    pub fn refuse_flag(&self, name: &str) -> Result<(), LoadError> {
        refuse_if(
            !matches!(self.settings::<Value>()?[name], Value::Null | Value::Bool(false)),
            name,
        )
    }

    /// Refuses what no family reads, but transformers would.
    pub fn check_against(&self, model: &Description) -> Result<(), LoadError> {
        let settings: Value = self.settings()?;
        refuse_if(settings["is_causal"] == false, "is_causal")?;
        self.refuse_flag("use_bidirectional_attention")?;
        let types = settings["layer_types"].as_array().into_iter().flatten();
        let differs = |(named, layer): (&Value, &Layer)| match layer.attention.kind {
            AttentionKind::Causal => named != "full_attention",
            AttentionKind::Sliding { .. } => named != "sliding_attention",
        };
        refuse_if(types.zip(&model.layers).any(differs), "layer_types")
    }

    pub fn head_dim(&self) -> Option<usize> {
        self.common.head_dim
    }

    /// Llama's architecture at this config's sizes: every layer has causal attention with RoPE and
    /// without bias, and a dense MLP. A family then changes what it does differently.
    pub fn decoder(&self) -> Result<Description, LoadError> {
        let common = &self.common;
        refuse_if(common.hidden_act.as_ref().is_some_and(|act| act != "silu"), "hidden_act")?;
        self.refuse_flag("mlp_bias")?;
        self.refuse_flag("use_sliding_window")?;
        refuse_if(common.quantization_config.is_some(), "quantization_config")?;
        check_layer_count(common.num_hidden_layers).map_err(LoadError::Unsupported)?;

        let norm = RmsNorm { epsilon: common.rms_norm_eps.unwrap_or(1e-6) };
        let rope = Some(self.rope()?);
        let layer = Layer {
            attention_norm: norm,
            attention: Attention {
                kind: AttentionKind::Causal,
                rope,
                qkv_bias: false,
                qk_norm: None,
            },
            mlp_norm: norm,
            mlp: Mlp::Dense { intermediate: common.intermediate_size },
        };
        let (hidden, heads) = (common.hidden_size, common.num_attention_heads);
        Ok(Description {
            hidden,
            vocab: common.vocab_size,
            context: common.max_position_embeddings,
            heads,
            kv_heads: common.num_key_value_heads.unwrap_or(heads),
            head_dim: common.head_dim.unwrap_or(hidden / heads.max(1)),
            layers: vec![layer; common.num_hidden_layers],
            head: Head { norm, tied: common.tie_word_embeddings == Some(true) },
        })
    }

    fn rope(&self) -> Result<Rope, LoadError> {
        let common = &self.common;
        let rope =
            common.rope_scaling.clone().or(common.rope_parameters.clone()).unwrap_or_default();
        let rotated = rope.partial_rotary_factor.or(common.partial_rotary_factor);
        refuse_if(rotated.is_some_and(|part| part != 1.0), "partial_rotary_factor")?;
        let required = |setting: Option<f32>| setting.ok_or_else(LoadError::invalid_rope);
        let scaling = match rope.rope_type.or(rope.older_type).as_deref() {
            None | Some("default") => RopeScaling::None,
            Some("linear") => RopeScaling::Linear { factor: required(rope.factor)? },
            Some("llama3") => RopeScaling::Llama3 {
                factor: required(rope.factor)?,
                low_freq_factor: required(rope.low_freq_factor)?,
                high_freq_factor: required(rope.high_freq_factor)?,
                original_context: required(rope.original_max_position_embeddings)?,
            },
            Some(kind) => {
                return Err(LoadError::Unsupported(format!("RoPE scaling of type {kind}")));
            }
        };
        Ok(Rope { theta: rope.rope_theta.or(common.rope_theta).unwrap_or(10_000.0), scaling })
    }
}

pub fn refuse_if(is_set: bool, name: &str) -> Result<(), LoadError> {
    if is_set { Err(LoadError::Unsupported(format!("{FILE} sets {name}"))) } else { Ok(()) }
}

/// The tokens that end a reply, from both files.
pub fn stop_tokens(
    config: &[u8],
    generation: Option<&[u8]>,
    vocab: usize,
) -> Result<Vec<u32>, LoadError> {
    let mut tokens = stops_in(FILE, config, vocab)?;
    if let Some(json) = generation {
        tokens.extend(stops_in("generation_config.json", json, vocab)?);
    }
    tokens.sort_unstable();
    tokens.dedup();
    Ok(tokens)
}

#[derive(Deserialize)]
struct Stops {
    eos_token_id: Option<OneOrMany>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id is neither a token id nor a list of them")]
enum OneOrMany {
    One(u32),
    Many(Vec<u32>),
}

fn stops_in(file: &str, json: &[u8], vocab: usize) -> Result<Vec<u32>, LoadError> {
    let tokens = match read_json::<Stops>(file, json)?.eos_token_id {
        None => Vec::new(),
        Some(OneOrMany::One(token)) => vec![token],
        Some(OneOrMany::Many(tokens)) => tokens,
    };
    if tokens.len() > MAX_STOP_TOKENS || tokens.iter().any(|&token| token as usize >= vocab) {
        return Err(LoadError::corrupt(file, "eos_token_id is too long or outside the vocabulary"));
    }
    Ok(tokens)
}
