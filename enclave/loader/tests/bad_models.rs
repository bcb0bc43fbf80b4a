//! Whatever is wrong with a model, loading ends in one line that says so.

use std::io::{self, Read};

use anchorite_loader::testing::{self, Files};
use anchorite_protocol::{Device, Precision};
use anchorite_wire::model::ModelMetadata;
use serde_json::{Value, json};

fn tiny() -> Files {
    testing::random_model(&testing::tiny_config(), 1, "BF16", 1)
}

fn load(mut archive: impl Read) -> Result<ModelMetadata, String> {
    let allocate = |bytes| match bytes {
        ..0x100_0000 => Ok(vec![0; bytes]),
        _ => Err(io::ErrorKind::OutOfMemory.into()),
    };
    match anchorite_loader::load(&mut archive, Precision::Q8, Device::Cpu, allocate) {
        Ok((_, text)) => Ok(text),
        Err(error) => {
            let line = error.to_string();
            assert!(line.len() < 500 && !line.contains(char::is_control), "{line:?}");
            Err(line)
        }
    }
}

#[track_caller]
fn assert_refused(files: &Files, reason: &str) {
    let line = load(&testing::archive(files)[..]).map(drop).expect_err(reason);
    assert!(line.contains(reason), "{line}");
}

fn with_setting(name: &str, value: Value) -> Files {
    let (mut files, mut config) = (tiny(), testing::tiny_config());
    config[name] = value;
    files[0].1 = config.to_string().into();
    files
}

fn with_weights(change: impl FnOnce(&mut Value, &mut Vec<u8>)) -> Files {
    let mut files = tiny();
    let (length, rest) = files[3].1.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
    let (mut header, mut data) = (serde_json::from_slice(header).unwrap(), data.to_vec());
    change(&mut header, &mut data);
    let header = header.to_string().into_bytes();
    files[3].1 = [&(header.len() as u64).to_le_bytes(), &header[..], &data].concat();
    files
}

#[test]
fn a_folder_gives_its_description() {
    let dir = tempfile::tempdir().unwrap();
    testing::write_tiny_model(&dir, 1).unwrap();
    let generation = "\u{feff}{\"eos_token_id\": [9, 2]}\r\n";
    std::fs::write(dir.path().join("generation_config.json"), generation).unwrap();
    std::fs::write(dir.path().join("chat_template.jinja"), "{{ messages }}").unwrap();
    let text = load(testing::archive_folder(&dir).unwrap()).unwrap();
    assert_eq!(text.stop_tokens, [2, 9]);
    assert_eq!((text.context_tokens, text.vocab_size, text.block_bytes), (4096, 259, 4096));
    assert_eq!(text.chat_template.as_deref(), Some("{{ messages }}"));
    assert_eq!((&text.tokenizer_config_json, &text.tokenizer_json), (&tiny()[1].1, &tiny()[2].1));
}

#[test]
fn a_bad_config_is_named() {
    for (name, value, reason) in [
        ("model_type", json!("gpt2"), "unsupported architecture gpt2"),
        ("model_type", json!("\n\u{1b}[2J".repeat(999)), "unsupported architecture ??[2J"),
        ("hidden_act", json!("gelu"), "config.json sets hidden_act"),
        ("attention_bias", json!(true), "config.json sets attention_bias"),
        ("use_sliding_window", json!(true), "config.json sets use_sliding_window"),
        ("quantization_config", json!({"bits": 4}), "config.json sets quantization_config"),
        ("rope_scaling", json!({"type": "longrope"}), "RoPE scaling of type longrope"),
        ("rope_scaling", json!({"type": "yarn", "factor": 0}), "RoPE settings are invalid"),
        ("rope_scaling", json!({"rope_type": "llama3"}), "RoPE settings are invalid"),
        ("rope_theta", json!(0), "RoPE settings are invalid"),
        ("num_attention_heads", json!(0), "number of heads is 0"),
        ("num_key_value_heads", json!(3), "do not divide evenly"),
        ("hidden_size", json!(u64::MAX), "hidden size is 18446744073709551615"),
        ("intermediate_size", json!(100), "not a multiple of 32"),
        ("vocab_size", json!("many"), "config.json is corrupt"),
        ("vocab_size", json!(1 << 20), "cannot allocate 136 MiB"),
        ("vocab_size", json!(300), "has shape [259, 64], but config.json implies [300, 64]"),
        ("eos_token_id", json!(259), "eos_token_id"),
        ("num_hidden_layers", json!(3), "lack the tensor model.layers.2."),
        ("num_hidden_layers", json!(1), "is no part of the architecture"),
    ] {
        assert_refused(&with_setting(name, value), reason);
    }
}

#[test]
fn bad_weights_are_named() {
    const NORM: &str = "model.norm.weight";
    for bits in [0x7fc0u16, 0xff80, 0x7000] {
        let poisoned = with_weights(|_, data| data[..2].copy_from_slice(&bits.to_le_bytes()));
        assert_refused(&poisoned, "tensor lm_head.weight holds NaN, infinity");
    }
    assert_refused(&with_weights(|header, _| header[NORM]["dtype"] = json!("I8")), "has type I8");
    assert_refused(
        &with_weights(|header, _| header[NORM]["dtype"] = json!("F32")),
        "does not match",
    );
    assert_refused(
        &with_weights(|header, _| header[NORM]["data_offsets"][0] = json!(0)),
        "overlap",
    );
    assert_refused(&with_weights(|_, data| data.truncate(100)), "it holds 100 bytes of tensors");
}

#[test]
fn a_missing_repeated_or_stray_file_is_named() {
    for (index, reason) in [(0, "no config.json"), (2, "no tokenizer.json"), (3, "no .safetensors")]
    {
        let mut files = tiny();
        files.remove(index);
        assert_refused(&files, reason);
    }
    assert_refused(&[tiny(), tiny()[3..].to_vec()].concat(), "appears twice");
    assert_refused(&[tiny(), tiny()].concat(), "out of place");
    let mut files = tiny();
    files[3].1 = b"version https://git-lfs.github.com/spec/v1\n".into();
    assert_refused(&files, "Git LFS pointer");
}

#[test]
fn a_tied_model_may_carry_a_copy_of_its_embedding() {
    load(&testing::archive(&with_setting("tie_word_embeddings", json!(true)))[..]).unwrap();
}

#[test]
fn damage_never_panics_and_truncation_never_loads() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut files = tiny();
    files[2].1 = b"{}".into();
    let archive = testing::archive(&files);
    let mut refused = 0;
    for _ in 0..1000 {
        let mut damaged = archive.clone();
        // The config and the header of the weights lie at the start.
        damaged[rng.usize(..3000)] = if rng.bool() { rng.u8(b'0'..=b'9') } else { rng.u8(..) };
        refused += usize::from(load(&damaged[..]).is_err());
        let len = if rng.u8(..10) == 0 { archive.len() } else { 3000 };
        assert!(load(&archive[..rng.usize(..len)]).is_err());
    }
    assert!(refused > 500);
}
