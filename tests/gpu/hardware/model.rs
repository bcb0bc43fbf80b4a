//! Writes a model of Llama 3.1 8B's shape in seconds: one block of random weights, over and over.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
    thread,
};

use anchorite_loader::testing::{Uniform, random_model, tiny_config};
use anchorite_model::Format;
use anyhow::Result;
use serde_json::{Map, Value, json};

use crate::Bench;

pub const FOLDER: &str = "large";
const CONTEXT: usize = 1 << 16;
/// It is written last.
const INDEX: &str = "model.safetensors.index.json";
const SHARDS: usize = 8;
/// In values. A prime, so that no two rows of a matrix are the same.
const BLOCK: usize = 1_000_003;

#[derive(Clone, Copy)]
pub struct Shape {
    layers: usize,
    hidden: usize,
    inner: usize,
    heads: usize,
    kv_heads: usize,
    vocab: usize,
}

impl Shape {
    pub fn of(emulated: bool) -> Self {
        match emulated {
            true => Self { layers: 1, hidden: 64, inner: 96, heads: 4, kv_heads: 2, vocab: 320 },
            false => Self {
                layers: 32,
                hidden: 4096,
                inner: 14336,
                heads: 32,
                kv_heads: 8,
                vocab: 128_256,
            },
        }
    }

    pub fn config(self) -> Uniform {
        let Self { layers, hidden, inner, heads, kv_heads, vocab } = self;
        Uniform {
            format: Format::BF16_ROW_MAJOR,
            layers,
            hidden,
            intermediate: inner,
            heads,
            kv_heads,
            head_dim: hidden / heads,
            vocab,
            context: CONTEXT,
            window: CONTEXT,
            norm_epsilon: 1e-5,
            qkv_bias: false,
            qk_norm: false,
            tied: false,
            experts: None,
        }
    }

    fn tensors(self) -> Vec<(String, Vec<usize>)> {
        let Self { layers, hidden, inner, heads, kv_heads, vocab } = self;
        let kv = hidden / heads * kv_heads;
        let of_layer = [
            ("input_layernorm", vec![hidden]),
            ("self_attn.q_proj", vec![hidden, hidden]),
            ("self_attn.k_proj", vec![kv, hidden]),
            ("self_attn.v_proj", vec![kv, hidden]),
            ("self_attn.o_proj", vec![hidden, hidden]),
            ("post_attention_layernorm", vec![hidden]),
            ("mlp.gate_proj", vec![inner, hidden]),
            ("mlp.up_proj", vec![inner, hidden]),
            ("mlp.down_proj", vec![hidden, inner]),
        ];
        let mut tensors = vec![
            ("model.embed_tokens.weight".into(), vec![vocab, hidden]),
            ("lm_head.weight".into(), vec![vocab, hidden]),
            ("model.norm.weight".into(), vec![hidden]),
        ];
        for layer in 0..layers {
            let name = |part| format!("model.layers.{layer}.{part}.weight");
            tensors.extend(of_layer.iter().map(|(part, shape)| (name(part), shape.clone())));
        }
        tensors
    }

    /// Every step reads all the weights but the embeddings.
    pub fn bytes_for_a_step(self) -> usize {
        self.tensors()[1..].iter().map(|(_, shape)| bytes(shape)).sum()
    }
}

fn bytes(shape: &[usize]) -> usize {
    2 * shape.iter().product::<usize>()
}

/// Once for all checks.
pub async fn write(bench: &Bench) -> Result<()> {
    let (shape, folder) = (Shape::of(bench.card.emulated), bench.scratch.join(FOLDER));
    if !folder.join(INDEX).exists() {
        fs::create_dir_all(&folder)?;
        describe(shape, &folder)?;
        tokio::task::spawn_blocking(move || write_weights(shape, &folder)).await??;
    }
    Ok(())
}

fn describe(shape: Shape, folder: &Path) -> Result<()> {
    let mut config = tiny_config();
    for (name, text) in
        random_model(&config, 1, "BF16", 1).iter().filter(|it| it.0.starts_with("tokenizer"))
    {
        let mut json: Value = serde_json::from_slice(text)?;
        // A token without text would not be streamed, and so could not be timed.
        if let Some(vocab) = json.pointer_mut("/model/vocab").and_then(Value::as_object_mut) {
            vocab.extend((vocab.len()..shape.vocab).map(|id| (format!("word{id}"), json!(id))));
        }
        fs::write(folder.join(name), json.to_string())?;
    }
    for (key, value) in [
        ("num_hidden_layers", shape.layers),
        ("hidden_size", shape.hidden),
        ("intermediate_size", shape.inner),
        ("num_attention_heads", shape.heads),
        ("num_key_value_heads", shape.kv_heads),
        ("vocab_size", shape.vocab),
        ("max_position_embeddings", CONTEXT),
    ] {
        config[key] = json!(value);
    }
    Ok(fs::write(folder.join("config.json"), config.to_string())?)
}

fn write_weights(shape: Shape, folder: &Path) -> io::Result<()> {
    let bf16 = |value: f32| ((value.to_bits() >> 16) as u16).to_le_bytes();
    // This keeps a product about as large as its input.
    let (mut rng, reach) = (fastrand::Rng::with_seed(1), (3.0 / shape.hidden as f32).sqrt());
    let random: Vec<u8> = (0..BLOCK).flat_map(|_| bf16((2.0 * rng.f32() - 1.0) * reach)).collect();
    let (ones, tensors) = (bf16(1.0).repeat(shape.hidden), shape.tensors());
    let file_name = |shard: usize| format!("model-{:05}-of-{SHARDS:05}.safetensors", shard + 1);

    let write_shard = |shard: usize| {
        let (mut header, mut end, own) =
            (Map::new(), 0, tensors.iter().skip(shard).step_by(SHARDS));
        header.insert("__metadata__".into(), json!({"format": "pt"}));
        for (name, shape) in own.clone() {
            let offsets = [end, end + bytes(shape)];
            header.insert(
                name.clone(),
                json!({"dtype": "BF16", "shape": shape, "data_offsets": offsets}),
            );
            end = offsets[1];
        }
        let header = Value::Object(header).to_string();
        let header = format!("{header:width$}", width = header.len().next_multiple_of(8));
        let mut file = File::create(folder.join(file_name(shard)))?;
        file.write_all(&[&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat())?;
        for (_, shape) in own {
            let (block, all) = (if shape.len() == 1 { &ones } else { &random }, bytes(shape));
            for start in (0..all).step_by(block.len()) {
                file.write_all(&block[..block.len().min(all - start)])?;
            }
        }
        io::Result::Ok(())
    };
    thread::scope(|scope| {
        let writers: Vec<_> =
            (0..SHARDS).map(|shard| scope.spawn(move || write_shard(shard))).collect();
        writers.into_iter().try_for_each(|writer| writer.join().expect("it does not panic"))
    })?;
    let places = tensors.iter().enumerate().map(|(at, (name, _))| (name, file_name(at % SHARDS)));
    let index = json!({"metadata": {}, "weight_map": places.collect::<Value>()});
    fs::write(folder.join(INDEX), index.to_string())
}
