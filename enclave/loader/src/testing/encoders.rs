//! Tiny models that give vectors or scores.

use anchorite_model::{NumberFormat, encoder::EncoderLayout};
use serde_json::{Value, json};

use super::{Files, safetensors, tokenizer};
use crate::encoder;

/// A BERT that embeds up to 128 tokens in 64 dimensions.
pub fn tiny_encoder_config() -> Value {
    json!({
        "architectures": ["BertModel"], "model_type": "bert", "num_hidden_layers": 2,
        "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 259,
        "max_position_embeddings": 128, "pad_token_id": 0,
    })
}

pub fn tiny_reranker_config() -> Value {
    let mut config = tiny_encoder_config();
    config["architectures"] = json!(["BertForSequenceClassification"]);
    config["id2label"] = json!({"0": "LABEL_0"});
    config
}

/// The files of a model with this `config.json`, which must be valid. Its tokenizer frames an
/// input with tokens 1 and 2.
pub fn random_encoder(config: &Value, seed: u64) -> Files {
    let mut tokenizer = tokenizer();
    let framing =
        if config["model_type"] == "bert" { "BertProcessing" } else { "RobertaProcessing" };
    tokenizer["post_processor"] =
        json!({"type": framing, "cls": ["<|im_start|>", 1], "sep": ["<|im_end|>", 2]});
    if config["model_type"] != "bert" {
        tokenizer["post_processor"]["trim_offsets"] = true.into();
        tokenizer["post_processor"]["add_prefix_space"] = false.into();
    }
    let config = config.to_string().into_bytes();
    let model = encoder::describe(&config, false).expect("a valid config");
    let layout = EncoderLayout::new(model, NumberFormat::Bf16).expect("a valid config");
    vec![
        ("config.json".into(), config),
        ("tokenizer.json".into(), tokenizer.to_string().into()),
        (
            "model.safetensors".into(),
            safetensors(
                encoder::places(&layout).iter().map(|(name, it)| (name, &it.shape)),
                seed,
                "BF16",
            ),
        ),
    ]
}

/// Adds sentence-transformers' files, for this `pooling_mode` and then normalising.
pub fn with_pooling(mut files: Files, mode: &str) -> Files {
    let step = |class, path| json!({"type": format!("sentence_transformers.models.{class}"), "path": path});
    let modules = json!([
        step("Transformer", ""),
        step("Pooling", "1_Pooling"),
        step("Normalize", "2_Normalize")
    ]);
    let weights = files.iter().take_while(|(name, _)| !name.ends_with(".safetensors")).count();
    let added =
        [("modules.json", modules), ("1_Pooling/config.json", json!({"pooling_mode": mode}))];
    files
        .splice(weights..weights, added.map(|(name, json)| (name.into(), json.to_string().into())));
    files
}
