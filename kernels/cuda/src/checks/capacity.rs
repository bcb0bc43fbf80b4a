//! Works out the table "Tenants for each card" in docs/gpu.md.

use anchorite_protocol::Precision;
use serde_json::{Value, json};

use super::*;
use crate::Footprint;

const GIB: f64 = (1 << 30) as f64;
/// Of an H100, an H100 NVL and an H200.
const ASSUMED_FREE: [f64; 3] = [78.5, 92.5, 138.5];
/// Beside the one that the holder or the probe keeps.
const MAX_CONTEXTS: usize = 17;

fn models() -> Vec<(&'static str, Precision, Value)> {
    let llama = json!({
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256, "max_position_embeddings": 131_072,
    });
    let gpt_oss = |layers, experts| {
        json!({
            "model_type": "gpt_oss", "num_hidden_layers": layers, "num_local_experts": experts,
            "hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64, "num_key_value_heads": 8,
            "vocab_size": 201_088, "max_position_embeddings": 131_072, "quantization_config": {"quant_method": "mxfp4"},
        })
    };
    let gemma = json!({
        "model_type": "gemma4_text", "num_hidden_layers": 60, "hidden_size": 5376, "intermediate_size": 21504,
        "num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4, "attention_k_eq_v": true,
        "hidden_size_per_layer_input": 0, "sliding_window": 1024, "max_position_embeddings": 262_144,
    });
    let qwen = |quantisation: Value| {
        json!({
            "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144,
            "num_attention_heads": 32, "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 40960,
            "quantization_config": quantisation,
        })
    };
    vec![
        ("Llama 3.1 8B", Precision::Bf16, llama),
        ("gpt-oss-20b", Precision::Bf16, gpt_oss(24, 32)),
        ("gpt-oss-120b", Precision::Bf16, gpt_oss(36, 128)),
        ("Gemma 4 31B", Precision::Bf16, gemma.clone()),
        ("Gemma 4 31B, `q8`", Precision::Q8, gemma),
        ("Qwen3-30B-A3B", Precision::Bf16, qwen(Value::Null)),
        (
            "Qwen3-30B-A3B-FP8",
            Precision::Bf16,
            qwen(json!({"quant_method": "fp8", "weight_block_size": [128, 128]})),
        ),
    ]
}

#[test]
fn the_manual_gives_the_tenants_that_fit_each_card() {
    let row = |(name, precision, config): (&str, Precision, Value)| {
        let layout = testing::layout_for_cuda(&config, precision);
        let engine = |lanes, gib: u64| {
            Footprint::of_layout(&layout, lanes, gib << 30).unwrap().engine as f64 / GIB
        };
        let weights = layout.bytes as f64 / GIB;
        let card = |free: f64| {
            let fitting = |most, need: &dyn Fn(usize) -> f64| {
                (1..=most).take_while(|&count| need(count) <= free).count()
            };
            let private = fitting(MAX_CONTEXTS, &|count| count as f64 * (weights + engine(1, 4)));
            let shared = fitting(MAX_CONTEXTS, &|count| weights + count as f64 * engine(1, 4));
            format!("{private}, {shared}, {}", fitting(1000, &|count| weights + engine(count, 4)))
        };
        let tokens = (4 << 30) / layout.description.block_bytes() * 16;
        let tokens = format!("{},{:03}", tokens / 1000, tokens % 1000);
        format!(
            "| {name} | {weights:.1} | {:.1} | {tokens} | {} |\n",
            engine(1, 0),
            ASSUMED_FREE.map(card).join(" | ")
        )
    };
    let table: String = models().into_iter().map(row).collect();
    assert!(include_str!("../../../../docs/gpu.md").contains(&table), "\n{table}");
}
