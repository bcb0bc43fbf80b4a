//! BERT and RoBERTa: their `config.json`, and the names of their tensors.

use std::collections::BTreeMap;

use anchorite_model::encoder::{Affine, EncoderDescription, EncoderLayout, LayerNorm};
use serde::{Deserialize, de::IgnoredAny};

use crate::{LoadError, config::refuse_if, files::read_json, place::Place};

pub const ENCODER_NAMES: &str = "BERT or XLM-RoBERTa";

pub fn is_encoder(model_type: &str) -> bool {
    ["bert", "roberta", "xlm-roberta"].contains(&model_type)
}

#[derive(Deserialize)]
struct Settings {
    model_type: String,
    architectures: Option<Vec<String>>,
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    vocab_size: usize,
    max_position_embeddings: usize,
    type_vocab_size: Option<usize>,
    layer_norm_eps: Option<f32>,
    pad_token_id: Option<u32>,
    hidden_act: Option<String>,
    position_embedding_type: Option<String>,
    is_decoder: Option<bool>,
    quantization_config: Option<IgnoredAny>,
    id2label: Option<BTreeMap<String, IgnoredAny>>,
    num_labels: Option<usize>,
}

/// `pools` says that sentence-transformers uses the states, whatever head the model has.
pub fn describe(json: &[u8], pools: bool) -> Result<EncoderDescription, LoadError> {
    let config: Settings = read_json("config.json", json)?;
    refuse_if(config.hidden_act.is_some_and(|act| act != "gelu"), "hidden_act")?;
    let positions = config.position_embedding_type;
    refuse_if(positions.is_some_and(|kind| kind != "absolute"), "position_embedding_type")?;
    refuse_if(config.is_decoder == Some(true), "is_decoder")?;
    refuse_if(config.quantization_config.is_some(), "quantization_config")?;
    let mut classes = config.architectures.iter().flatten();
    let scores = !pools && classes.any(|class| class.ends_with("ForSequenceClassification"));
    let labels = config.id2label.map(|labels| labels.len()).or(config.num_labels).unwrap_or(2);
    if scores && labels != 1 {
        return Err(LoadError::Unsupported(format!(
            "it has {labels} labels, and a reranker has one"
        )));
    }
    Ok(EncoderDescription {
        layers: config.num_hidden_layers,
        hidden: config.hidden_size,
        intermediate: config.intermediate_size,
        heads: config.num_attention_heads,
        vocab: config.vocab_size,
        positions: config.max_position_embeddings,
        padding_token: (config.model_type != "bert").then_some(config.pad_token_id.unwrap_or(1)),
        token_types: config.type_vocab_size.unwrap_or(2),
        norm_epsilon: config.layer_norm_eps.unwrap_or(1e-12),
        scores,
    })
}

/// A tensor's name in [`places`], or `None` for one that is not used.
pub fn place_name(model: &EncoderDescription, name: &str) -> Option<String> {
    let name = name.strip_prefix("bert.").or(name.strip_prefix("roberta.")).unwrap_or(name);
    let name = name
        .replace("LayerNorm.gamma", "LayerNorm.weight")
        .replace("LayerNorm.beta", "LayerNorm.bias");
    // BERT's classifier reads its pooler. RoBERTa's has a layer of its own, and ignores any pooler.
    let reads_pooler = model.scores && model.padding_token.is_none();
    match name.split_once('.') {
        Some(("pooler", rest)) => reads_pooler.then(|| format!("classifier.{rest}")),
        Some(("classifier", _)) if !model.scores => None,
        Some(("classifier", rest @ ("weight" | "bias"))) => {
            Some(format!("classifier.out_proj.{rest}"))
        }
        // Heads for pretraining, and ranges that older checkpoints saved.
        Some(("cls" | "lm_head", _) | ("embeddings", "position_ids" | "token_type_ids")) => None,
        _ => Some(name),
    }
}

/// Every tensor that the model must have.
pub fn places(layout: &EncoderLayout) -> BTreeMap<String, Place> {
    let hidden = layout.description.hidden;
    let affine = |it: Affine| [Place::matrix(it.weight), Place::vector(it.bias)];
    let norm = |it: LayerNorm| [Place::vector(it.weight), Place::vector(it.bias)];
    let mut pairs = vec![("embeddings.LayerNorm".to_owned(), norm(layout.embedding_norm))];
    for (index, layer) in layout.layers.iter().enumerate() {
        let Affine { weight, bias } = layer.qkv;
        let third = |at| {
            affine(Affine {
                weight: weight.part(at * hidden, hidden),
                bias: bias.part(at * hidden, hidden),
            })
        };
        let named = [
            ("attention.self.query", third(0)),
            ("attention.self.key", third(1)),
            ("attention.self.value", third(2)),
            ("attention.output.dense", affine(layer.out)),
            ("attention.output.LayerNorm", norm(layer.attention_norm)),
            ("intermediate.dense", affine(layer.up)),
            ("output.dense", affine(layer.down)),
            ("output.LayerNorm", norm(layer.mlp_norm)),
        ];
        pairs.extend(named.map(|(name, pair)| (format!("encoder.layer.{index}.{name}"), pair)));
    }
    if let Some(head) = layout.classifier {
        let logit = [Place::table(head.weight, hidden), Place::vector(head.bias)];
        pairs.push(("classifier.dense".into(), affine(head.dense)));
        pairs.push(("classifier.out_proj".into(), logit));
    }
    let tables = [
        ("word", Place::matrix(layout.words)),
        ("position", Place::table(layout.positions, hidden)),
        ("token_type", Place::table(layout.token_types, hidden)),
    ];
    let mut places = BTreeMap::from(
        tables.map(|(name, place)| (format!("embeddings.{name}_embeddings.weight"), place)),
    );
    for (name, [weight, bias]) in pairs {
        places.extend([(format!("{name}.weight"), weight), (format!("{name}.bias"), bias)]);
    }
    places
}
