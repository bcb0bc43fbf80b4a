//! Reads `config.json` and `generation_config.json`. A setting that would change the model's
//! output is either honoured or refused.

use std::f32::consts::TAU;

use anchorite_kernels::{Config, Format};
use serde::{Deserialize, de::DeserializeOwned, de::IgnoredAny};

use crate::LoadError;

const MAX_STOP_TOKENS: usize = 256;

pub struct Model {
    pub config: Config,
    pub frequencies: Vec<f32>,
    pub stop_tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Family {
    model_type: String,
}

#[derive(Deserialize)]
struct Settings {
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
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    /// Only Mistral reads it. Null is no window, but absent is the family's default.
    #[serde(default = "mistral_window")]
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    partial_rotary_factor: Option<f32>,
    quantization_config: Option<IgnoredAny>,
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    /// Replaces the two fields above from transformers 5 on.
    rope_parameters: Option<Rope>,
}

fn mistral_window() -> Option<usize> {
    Some(4096)
}

#[derive(Default, Deserialize)]
struct Rope {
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

pub fn parse(json: &[u8], generation: Option<&[u8]>, format: Format) -> Result<Model, LoadError> {
    let family = read::<Family>("config.json", json)?.model_type;
    if !["llama", "mistral", "qwen2", "qwen3"].contains(&family.as_str()) {
        return Err(LoadError::Architecture(family));
    }
    let settings: Settings = read("config.json", json)?;
    let rope = settings.rope_scaling.or(settings.rope_parameters).unwrap_or_default();
    let rotary_share = rope.partial_rotary_factor.or(settings.partial_rotary_factor);
    for (name, unsupported) in [
        ("hidden_act", settings.hidden_act.is_some_and(|act| act != "silu")),
        ("attention_bias", family != "qwen2" && settings.attention_bias == Some(true)),
        ("mlp_bias", settings.mlp_bias == Some(true)),
        ("use_sliding_window", settings.use_sliding_window == Some(true)),
        ("partial_rotary_factor", rotary_share.is_some_and(|share| share != 1.0)),
        ("quantization_config", settings.quantization_config.is_some()),
    ] {
        if unsupported {
            return Err(LoadError::Unsupported(format!("config.json sets {name}")));
        }
    }

    let (hidden, heads) = (settings.hidden_size, settings.num_attention_heads);
    let context = settings.max_position_embeddings;
    let usual_head_dim = if family == "qwen3" { 128 } else { hidden / heads.max(1) };
    let config = Config {
        format,
        layers: settings.num_hidden_layers,
        hidden,
        intermediate: settings.intermediate_size,
        heads,
        kv_heads: settings.num_key_value_heads.unwrap_or(heads),
        head_dim: settings.head_dim.unwrap_or(usual_head_dim),
        vocab: settings.vocab_size,
        context,
        window: settings.sliding_window.filter(|_| family == "mistral").unwrap_or(context),
        norm_epsilon: settings.rms_norm_eps.unwrap_or(1e-6),
        qkv_bias: family == "qwen2",
        qk_norm: family == "qwen3",
        tied: settings.tie_word_embeddings == Some(true),
    };
    config.check().map_err(LoadError::Unsupported)?;

    let theta = rope.rope_theta.or(settings.rope_theta).unwrap_or(10_000.0);
    let frequencies = rope.frequencies(theta, config.head_dim)?;
    let mut stop_tokens = stops("config.json", json, config.vocab)?;
    if let Some(json) = generation {
        stop_tokens.extend(stops("generation_config.json", json, config.vocab)?);
    }
    stop_tokens.sort_unstable();
    stop_tokens.dedup();
    Ok(Model { config, frequencies, stop_tokens })
}

impl Rope {
    fn frequencies(&self, theta: f32, head_dim: usize) -> Result<Vec<f32>, LoadError> {
        let kind = self.rope_type.as_deref().or(self.older_type.as_deref()).unwrap_or("default");
        let scaled = |pair: usize| {
            let frequency = 1.0 / theta.powf(2.0 * pair as f32 / head_dim as f32);
            let scaled = match kind {
                "default" => Some(frequency),
                "linear" => self.factor.map(|factor| frequency / factor),
                "llama3" => self.llama3(frequency),
                _ => return Err(LoadError::Unsupported(format!("RoPE scaling of type {kind}"))),
            };
            let valid = scaled.filter(|scaled| *scaled > 0.0 && *scaled <= 1.0);
            valid.ok_or_else(|| LoadError::corrupt("config.json", "its RoPE settings are invalid"))
        };
        (0..head_dim / 2).map(scaled).collect()
    }

    /// Slows the slow dimensions by `factor`, leaves the fast ones, and blends those between.
    fn llama3(&self, frequency: f32) -> Option<f32> {
        let (low, high) = (self.low_freq_factor?, self.high_freq_factor?);
        let turns = self.original_max_position_embeddings? * frequency / TAU;
        let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
        Some((1.0 - kept) * frequency / self.factor? + kept * frequency)
    }
}

fn stops(file: &str, json: &[u8], vocab: usize) -> Result<Vec<u32>, LoadError> {
    let tokens = match read::<Stops>(file, json)?.eos_token_id {
        None => Vec::new(),
        Some(OneOrMany::One(token)) => vec![token],
        Some(OneOrMany::Many(tokens)) => tokens,
    };
    if tokens.len() > MAX_STOP_TOKENS || tokens.iter().any(|&token| token as usize >= vocab) {
        return Err(LoadError::corrupt(file, "eos_token_id is too long or outside the vocabulary"));
    }
    Ok(tokens)
}

fn read<T: DeserializeOwned>(file: &str, json: &[u8]) -> Result<T, LoadError> {
    let json = anchorite_text::without_bom(json);
    serde_json::from_slice(json).map_err(|error| LoadError::corrupt(file, error))
}
