//! Tiny models with seeded random weights, and archives of them.
//!
//! A weight is a function of the seed, its tensor's name and its index, which
//! `tests/reference/make_expected.py` repeats. No weights need storing to compare the two.

mod adapters;
mod encoders;
mod packed;
mod reference;

use std::{
    fs,
    io::{self, Cursor, Read},
    path::Path,
};

use anchorite_model::{Format, layout::Layout};
use anchorite_protocol::{
    Device, Precision,
    model::{DESCRIPTION_FILES, EXTRA_FILES, Entry},
};
use half::{bf16, f16};
use serde_json::{Map, Value, json};

pub use self::adapters::{SavedAdapter, tiny_adapter};
pub use self::encoders::{random_encoder, tiny_encoder_config, tiny_reranker_config, with_pooling};
pub use self::packed::{Uniform, random_weights, varied_layers};
pub use self::reference::{Checkpoint, adapted_logits_at, logits_at};
use crate::family;

/// Names and contents, in the order of an archive.
pub type Files = Vec<(String, Vec<u8>)>;

/// These come first in the vocabulary, and then the 256 bytes in order.
const SPECIAL_TOKENS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content }}<|im_end|>\n{% endfor %}\
    {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Writes a Llama with a byte-level tokenizer, a ChatML template and a context of 4096.
pub fn write_tiny_model(dir: impl AsRef<Path>, seed: u64) -> io::Result<()> {
    write_folder(dir, &random_model(&tiny_config(), seed, "BF16", 1))
}

pub fn write_folder(dir: impl AsRef<Path>, files: &Files) -> io::Result<()> {
    files.iter().try_for_each(|(name, bytes)| {
        let path = dir.as_ref().join(name);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::write(path, bytes)
    })
}

pub fn tiny_config() -> Value {
    json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu",
        "num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96,
        "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 259,
        "max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "rope_theta": 10000,
        "tie_word_embeddings": false, "bos_token_id": 1, "eos_token_id": 2,
    })
}

/// The tiny model as a mixture of experts.
pub fn tiny_experts_config() -> Value {
    let mut config = tiny_config();
    let changes = json!({"model_type": "qwen3_moe", "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32});
    changes.as_object().into_iter().flatten().for_each(|(key, value)| config[key] = value.clone());
    config
}

/// Of a model with this `config.json`, which must be valid.
pub fn layout_for_cuda(config: &Value, precision: Precision) -> Layout {
    let decoder = family::describe(config.to_string().as_bytes()).expect("a valid config");
    decoder.layout(crate::plan::format_for(precision, Device::Cuda)).expect("a valid config")
}

/// The files of a model with this `config.json`, which must be valid.
pub fn random_model(config: &Value, seed: u64, dtype: &str, shards: usize) -> Files {
    let config = config.to_string().into_bytes();
    let decoder = family::describe(&config).expect("a valid config");
    let places = decoder.places(&decoder.layout(Format::BF16_ROW_MAJOR).expect("a valid config"));
    let tokenizer_config =
        json!({"chat_template": CHATML, "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"});
    let mut files = vec![
        ("config.json".into(), config),
        ("tokenizer_config.json".into(), tokenizer_config.to_string().into()),
        ("tokenizer.json".into(), tokenizer().to_string().into()),
    ];
    for shard in 0..shards {
        let name = match shards {
            1 => "model.safetensors".into(),
            _ => format!("model-{:05}-of-{shards:05}.safetensors", shard + 1),
        };
        let shapes = places.iter().skip(shard).step_by(shards).map(|(name, it)| (name, &it.shape));
        files.push((name, safetensors(shapes, seed, dtype)));
    }
    files
}

fn safetensors<'a>(
    shapes: impl Iterator<Item = (&'a String, &'a Vec<usize>)>,
    seed: u64,
    dtype: &str,
) -> Vec<u8> {
    let (mut header, mut data) = (Map::new(), Vec::new());
    header.insert("__metadata__".into(), json!({"format": "pt"}));
    for (name, shape) in shapes {
        let start = data.len();
        for value in weights(seed, name).take(shape.iter().product()) {
            match dtype {
                "BF16" => data.extend(bf16::from_f32(value).to_le_bytes()),
                "F16" => data.extend(f16::from_f32(value).to_le_bytes()),
                _ => data.extend(value.to_le_bytes()),
            }
        }
        let fields = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, data.len()]});
        header.insert(name.clone(), fields);
    }
    let header = Value::Object(header).to_string().into_bytes();
    [&(header.len() as u64).to_le_bytes(), &header[..], &data].concat()
}

/// Each has 8 significant bits at most, so it is exact in every source type.
fn weights(seed: u64, name: &str) -> impl Iterator<Item = f32> {
    let step = |state: u64| state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
    let mut state = name.bytes().fold(seed, |state, byte| step(state ^ u64::from(byte)));
    let gain = name.to_lowercase().ends_with("norm.weight");
    std::iter::repeat_with(move || {
        state = step(state);
        let byte = (state >> 56) as f32;
        if gain { 0.5 + (byte / 2.0).floor() / 128.0 } else { (byte - 128.0) / 512.0 }
    })
}

fn tokenizer() -> Value {
    // Byte-level BPE spells a printable byte as itself, and the others from U+0100 on.
    let mut spare = '\u{100}'..;
    let letters = (0..=255u8).filter_map(|byte| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte).to_string()),
        _ => spare.next().map(String::from),
    });
    let words = SPECIAL_TOKENS.map(String::from).into_iter().chain(letters);
    let vocab: Map<_, _> = words.zip(0..).map(|(word, id)| (word, json!(id))).collect();
    let added = SPECIAL_TOKENS.map(|word| {
        json!({"id": vocab[word], "content": word, "special": true, "single_word": false,
               "lstrip": false, "rstrip": false, "normalized": false})
    });
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true});
    json!({
        "version": "1.0", "truncation": null, "padding": null, "added_tokens": added,
        "normalizer": null, "pre_tokenizer": byte_level, "post_processor": null,
        "decoder": byte_level, "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

pub fn archive(files: &Files) -> Vec<u8> {
    let mut archive = Vec::new();
    for (name, bytes) in files {
        let entry = Entry { name: name.clone(), bytes: bytes.len() as u64 };
        entry.write(&mut archive).expect("a short name");
        archive.extend(bytes);
    }
    archive
}

/// Streams a model's folder as an archive.
pub fn archive_folder(dir: impl AsRef<Path>) -> io::Result<impl Read> {
    archive_folder_with(dir, &[])
}

/// The same, with the empty entries that switch settings on.
pub fn archive_folder_with(dir: impl AsRef<Path>, switches: &[&str]) -> io::Result<Box<dyn Read>> {
    let mut present = Vec::new();
    for entry in fs::read_dir(&dir)? {
        present.push(entry?.file_name().to_string_lossy().into_owned());
    }
    present.sort();
    let described = DESCRIPTION_FILES.into_iter().chain(EXTRA_FILES).map(String::from);
    let described: Vec<_> = described.filter(|name| dir.as_ref().join(name).exists()).collect();
    let read = |name: &String| Ok((name.clone(), fs::read(dir.as_ref().join(name))?));
    let mut described = described.iter().map(read).collect::<io::Result<Files>>()?;
    described.extend(switches.iter().map(|&name| (name.into(), Vec::new())));
    let mut archive: Box<dyn Read> = Box::new(Cursor::new(archive(&described)));
    for name in present.iter().filter(|name| name.ends_with(".safetensors")) {
        let (file, mut head) = (fs::File::open(dir.as_ref().join(name))?, Vec::new());
        Entry { name: name.clone(), bytes: file.metadata()?.len() }.write(&mut head)?;
        archive = Box::new(archive.chain(Cursor::new(head)).chain(file));
    }
    Ok(archive)
}
