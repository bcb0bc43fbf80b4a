//! Reads what all families have in common in `config.json`.

use anchorite_model::{
    AttentionKind, Description, Gate, Head, Heads, Layer, RmsNorm, Rope, RopeScaling,
    check_layer_count,
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value};

use crate::{
    LoadError,
    files::read_json,
    rope::{Outer, RopeByLayerType, RopeSettings},
};

const FILE: &str = "config.json";

/// The settings of a model's text decoder, with its family's defaults.
pub struct Config(Value);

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
    tie_word_embeddings: Option<bool>,
}

#[derive(Deserialize)]
struct RopeKeys<T> {
    rope_scaling: Option<RopeSettings>,
    /// Replaces `rope_scaling` and `rope_theta` from transformers 5 on.
    rope_parameters: Option<T>,
    /// The `rope_theta` of sliding layers.
    rope_local_base_freq: Option<f32>,
}

impl Config {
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

    pub fn read(json: &[u8], defaults: &str) -> Result<Self, LoadError> {
        let mut settings: Map<String, Value> = read_json(FILE, json)?;
        if let Some(Value::Object(mut text)) = settings.remove("text_config") {
            let outer = ["quantization_config", "tie_word_embeddings"];
            text.extend(outer.into_iter().filter_map(|name| settings.remove_entry(name)));
            settings = text;
        }
        for (name, default) in read_json::<Map<String, Value>>(FILE, defaults.as_bytes())? {
            if settings.get(&name).is_none_or(Value::is_null) {
                settings.insert(name, default);
            }
        }
        Ok(Self(settings.into()))
    }

    /// Reads the settings that are a family's own.
    pub fn settings<T: DeserializeOwned>(&self) -> Result<T, LoadError> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| LoadError::corrupt(FILE, error))
    }

    /// Refuses the model if this setting is on.
    pub fn refuse_flag(&self, name: &str) -> Result<(), LoadError> {
        let value = &self.0[name];
        refuse_if(!(value.is_null() || *value == false || *value == 0), name)
    }

    /// Refuses what the family has not read, but transformers would.
    pub fn check_against(&self, model: &Description) -> Result<(), LoadError> {
        refuse_if(self.0["is_causal"] == false, "is_causal")?;
        if self.0["use_bidirectional_attention"] != "vision" {
            self.refuse_flag("use_bidirectional_attention")?;
        }
        let types = self.0["layer_types"].as_array().into_iter().flatten();
        let differs = |(named, layer): (&Value, &Layer)| match layer.attention.kind {
            AttentionKind::Causal => named != "full_attention",
            AttentionKind::Sliding { .. } => named != "sliding_attention",
        };
        refuse_if(types.zip(&model.layers).any(differs), "layer_types")?;
        let holds = |(index, changes): (&String, &Value)| {
            let heads = model.layers.get(index.parse::<usize>().ok()?)?.attention.heads;
            let holds = |(name, value): (&String, &Value)| match &**name {
                "head_dim" => *value == heads.dim,
                "num_key_value_heads" => *value == heads.kv,
                _ => false,
            };
            changes.as_object()?.iter().all(holds).then_some(())
        };
        let mut by_layer = self.0["per_layer_config"].as_object().into_iter().flatten();
        refuse_if(by_layer.any(|entry| holds(entry).is_none()), "per_layer_config")
    }

    /// Llama's architecture at this config's sizes: every layer has causal attention with RoPE and
    /// without bias, and a dense MLP. A family then changes what it does differently.
    pub fn decoder(&self) -> Result<Description, LoadError> {
        let keys: RopeKeys<RopeSettings> = self.settings()?;
        let rope = keys.rope_scaling.or(keys.rope_parameters).unwrap_or_default();
        self.decoder_with(rope.rope(self.settings()?)?, "hidden_act")
    }

    /// The same, as Gemma varies it. Every `period`th layer is causal, unless `layer_types` says
    /// which are, and the others slide and have a RoPE of their own.
    pub fn gemma(&self, period: usize) -> Result<Description, LoadError> {
        self.refuse_flag("attention_bias")?;
        self.refuse_flag("attn_logit_softcapping")?;
        let (keys, outer): (RopeKeys<RopeByLayerType>, Outer) =
            (self.settings()?, self.settings()?);
        let by_type = keys.rope_parameters.unwrap_or_default();
        let full = keys.rope_scaling.or(by_type.full_attention).unwrap_or_default().rope(outer)?;
        let sliding = by_type.sliding_attention.unwrap_or_default();
        let sliding = sliding.rope(outer.with_theta(keys.rope_local_base_freq))?;
        let mut model = self.decoder_with(full, "hidden_activation")?;
        self.slide(&mut model, period)?;
        for layer in &mut model.layers {
            layer.attention.qk_norm = Some(layer.attention_norm);
            layer.result_norm = Some(layer.attention_norm);
            if layer.attention.kind != AttentionKind::Causal {
                layer.attention.rope = Some(sliding);
            }
        }
        #[derive(Deserialize)]
        struct Cap {
            final_logit_softcapping: Option<f32>,
        }
        model.head.cap = self.settings::<Cap>()?.final_logit_softcapping;
        model.embedding_scale = (model.hidden as f32).sqrt();
        Ok(model)
    }

    /// Gives `sliding_window` to the layers that `layer_types` names, or else to all but every `period`th.
    pub fn slide(&self, model: &mut Description, period: usize) -> Result<(), LoadError> {
        #[derive(Deserialize)]
        struct Window {
            sliding_window: usize,
            layer_types: Option<Vec<String>>,
        }
        let Window { sliding_window: window, layer_types } = self.settings()?;
        refuse_if(
            layer_types.as_ref().is_some_and(|it| it.len() != model.layers.len()),
            "layer_types",
        )?;
        for (index, layer) in model.layers.iter_mut().enumerate() {
            let named = layer_types.as_ref().map(|types| types[index] == "sliding_attention");
            if named.unwrap_or(!(index + 1).is_multiple_of(period)) {
                layer.attention.kind = AttentionKind::Sliding { window };
            }
        }
        Ok(())
    }

    fn decoder_with(&self, rope: Rope, activation: &str) -> Result<Description, LoadError> {
        let common: Common = self.settings()?;
        let is_gelu = self.0[activation] == "gelu_pytorch_tanh";
        refuse_if(
            !(is_gelu || self.0[activation].is_null() || self.0[activation] == "silu"),
            activation,
        )?;
        self.refuse_flag("mlp_bias")?;
        self.refuse_flag("use_sliding_window")?;
        check_layer_count(common.num_hidden_layers).map_err(LoadError::Unsupported)?;

        let norm = RmsNorm { epsilon: common.rms_norm_eps.unwrap_or(1e-6) };
        let (hidden, query) = (common.hidden_size, common.num_attention_heads);
        let dim = common.head_dim.unwrap_or(hidden / query.max(1));
        let heads = Heads { query, kv: common.num_key_value_heads.unwrap_or(query), dim };
        let gate = if is_gelu { Gate::GeluTanh } else { Gate::Silu };
        let layer = Layer { gate, ..Layer::llama(heads, rope, norm, common.intermediate_size) };
        // Model cards have YaRN switched on by its own settings alone.
        let stretched = match rope.scaling {
            RopeScaling::Yarn { factor, original_context, .. } => {
                (factor * original_context) as usize
            }
            _ => 0,
        };
        Ok(Description {
            hidden,
            vocab: common.vocab_size,
            context: common.max_position_embeddings.max(stretched),
            embedding_scale: 1.0,
            layers: vec![layer; common.num_hidden_layers],
            head: Head {
                norm,
                tied: common.tie_word_embeddings == Some(true),
                scale: 1.0,
                cap: None,
            },
        })
    }
}

pub fn refuse_if(is_set: bool, name: &str) -> Result<(), LoadError> {
    if is_set { Err(LoadError::Unsupported(format!("{FILE} sets {name}"))) } else { Ok(()) }
}
