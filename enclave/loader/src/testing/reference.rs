//! The checkpoints in `tests/reference`, and the logits that transformers gives for them. They are
//! built in, so that a test program needs no files on a GPU's machine.

use std::collections::BTreeMap;

use anchorite_model::{BLOCK_TOKENS, Batch};
use anchorite_protocol::{Device, Precision, model::BF16_INPUTS_FILE};
use serde::Deserialize;
use serde_json::Value;

use super::{Files, archive};
use crate::LoadError;

macro_rules! saved {
    ($($name:literal)+) => {[$((
        $name,
        include_str!(concat!("../../../../tests/reference/checkpoints/", $name, "/config.json")),
        include_bytes!(concat!("../../../../tests/reference/checkpoints/", $name, "/model.safetensors")),
    )),+]};
}

const SAVED: [(&str, &str, &[u8]); 18] = saved!(
    "llama-yarn" "granite" "granitemoe" "smollm3" "qwen3_moe" "gpt_oss" "gemma3" "gemma4"
    "gpt_oss-mxfp4" "fp8-tensor" "fp8-block" "awq" "compressed-fp8-tensor" "compressed-fp8-channel"
    "compressed-fp8-block" "compressed-int4" "compressed-int4-zeros" "compressed-mxfp4"
);

/// A tiny seeded model, as transformers or its format's own library saved it.
#[derive(Clone)]
pub struct Checkpoint {
    pub name: &'static str,
    pub config: Value,
    pub bf16_inputs: bool,
    pub safetensors: Vec<u8>,
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    /// At each of the positions.
    pub logits: Vec<f32>,
}

impl Checkpoint {
    pub fn all() -> Vec<Self> {
        #[derive(Deserialize)]
        struct Expected {
            tokens: Vec<u32>,
            positions: Vec<usize>,
            logits: BTreeMap<String, Vec<f32>>,
        }
        let json = include_str!("../../../../tests/reference/checkpoints/expected.json");
        let Expected { tokens, positions, logits } =
            serde_json::from_str(json).expect("valid JSON");
        assert_eq!(logits.len(), SAVED.len());
        let checkpoint = |(name, config, safetensors): (&'static str, &str, &[u8])| Self {
            name,
            config: serde_json::from_str(config).expect("valid JSON"),
            bf16_inputs: false,
            safetensors: safetensors.into(),
            tokens: tokens.clone(),
            positions: positions.clone(),
            logits: logits[name].clone(),
        };
        SAVED.map(checkpoint).into()
    }

    pub fn named(name: &str) -> Self {
        Self::all().into_iter().find(|it| it.name == name).expect("a known name")
    }

    pub fn files(&self) -> Files {
        let mut files = vec![
            ("config.json".into(), self.config.to_string().into()),
            ("tokenizer.json".into(), b"{}".into()),
            ("model.safetensors".into(), self.safetensors.clone()),
        ];
        if self.bf16_inputs {
            files.insert(2, (BF16_INPUTS_FILE.into(), Vec::new()));
        }
        files
    }

    pub fn pack(&self, precision: Precision, device: Device) -> Result<Vec<u8>, LoadError> {
        let archive = archive(&self.files());
        let allocate = |bytes| match bytes {
            ..0x100_0000 => Ok(vec![0; bytes]),
            _ => Err(std::io::ErrorKind::OutOfMemory.into()),
        };
        Ok(crate::load(&mut &archive[..], precision, device, allocate)?.0)
    }
}

/// Computes `tokens` in chunks, up to each of `positions` in turn, and returns those logits. Their
/// KV is scattered among the first 151 blocks.
pub fn logits_at(
    tokens: &[u32],
    positions: &[usize],
    chunk: usize,
    forward: impl FnMut(&Batch) -> Vec<f32>,
) -> Vec<f32> {
    adapted_logits_at(None, tokens, positions, chunk, forward)
}

pub fn adapted_logits_at(
    adapter: Option<u64>,
    tokens: &[u32],
    positions: &[usize],
    chunk: usize,
    mut forward: impl FnMut(&Batch) -> Vec<f32>,
) -> Vec<f32> {
    let blocks: Vec<u32> = (0..151).map(|index| index * 7 % 151).collect();
    let (mut logits, mut start) = (Vec::new(), 0);
    for &position in positions {
        while start <= position {
            let (mut batch, end) = (Batch::default(), (start + chunk).min(position + 1));
            let blocks = &blocks[..end.div_ceil(BLOCK_TOKENS)];
            batch.push(&tokens[start..end], start, blocks, (end > position).into());
            batch.adapt(adapter);
            logits.extend(forward(&batch));
            start = end;
        }
    }
    logits
}
