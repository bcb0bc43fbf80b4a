//! LoRA adapters, as PEFT saves them.

use std::{collections::BTreeMap, io, path::Path};

use anchorite_model::{
    Description,
    adapter::{Adapter, PROJECTIONS, shapes},
};
use anchorite_protocol::{adapter::ARCHIVE_LABEL, framed};
use serde_json::{Value, json};

use super::{safetensors, tiny_config, write_folder};
use crate::{
    adapter::{AdapterError, Plan},
    family,
};

#[derive(Clone)]
pub struct SavedAdapter {
    pub config: Value,
    pub safetensors: Vec<u8>,
}

/// For the tiny model.
pub fn tiny_adapter(rank: usize, seed: u64) -> SavedAdapter {
    let model =
        family::describe(tiny_config().to_string().as_bytes()).expect("a valid config").model;
    SavedAdapter::random(&model, rank, seed)
}

impl SavedAdapter {
    /// On every projection that the model has.
    pub fn random(model: &Description, rank: usize, seed: u64) -> Self {
        Self::of_shapes(&Self::shapes(model, rank), rank, seed, "F32")
    }

    pub fn shapes(model: &Description, rank: usize) -> BTreeMap<String, Vec<usize>> {
        let all = shapes(model).into_iter().enumerate().filter(|(_, (rows, _))| *rows > 0);
        let pair = |(at, (rows, columns)): (usize, (u32, u32))| {
            let module =
                format!("base_model.model.model.layers.{}.{}", at / 7, PROJECTIONS[at % 7]);
            [("A", vec![rank, columns as usize]), ("B", vec![rows as usize, rank])]
                .map(|(matrix, shape)| (format!("{module}.lora_{matrix}.weight"), shape))
        };
        all.flat_map(pair).collect()
    }

    pub fn of_shapes(
        shapes: &BTreeMap<String, Vec<usize>>,
        rank: usize,
        seed: u64,
        dtype: &str,
    ) -> Self {
        let config = json!({
            "peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 1, "use_rslora": true,
            "target_modules": PROJECTIONS, "base_model_name_or_path": "models/tiny",
        });
        Self { config, safetensors: safetensors(shapes.iter(), seed, dtype) }
    }

    /// Those that PEFT itself saved: the [`Checkpoint`](super::Checkpoint) of each, and the logits of both together.
    pub fn by_peft() -> Vec<(&'static str, Self, Vec<f32>)> {
        macro_rules! saved {
            ($($name:literal)+) => {[$((
                $name,
                include_str!(concat!("../../../../tests/reference/adapters/", $name, "/adapter_config.json")),
                &include_bytes!(concat!("../../../../tests/reference/adapters/", $name, "/adapter_model.safetensors"))[..],
            )),+]};
        }
        let logits = include_str!("../../../../tests/reference/adapters/expected.json");
        let mut logits: Value = serde_json::from_str(logits).expect("valid JSON");
        let each =
            saved!("llama-yarn" "granite" "gemma4" "qwen3_moe").map(|(name, config, bytes)| {
                let config = serde_json::from_str(config).expect("valid JSON");
                let logits =
                    serde_json::from_value(logits["logits"][name].take()).expect("numbers");
                (name, Self { config, safetensors: bytes.into() }, logits)
            });
        each.into()
    }

    pub fn archive(&self) -> Vec<u8> {
        framed(ARCHIVE_LABEL, &[self.config.to_string().as_bytes(), &self.safetensors])
    }

    pub fn pack(&self, model: &Description) -> Result<Adapter, AdapterError> {
        let archive = &mut &self.archive()[..];
        let packed = Plan::read(archive, &shapes(model))?.pack(archive)?;
        Ok(Adapter::new(model, packed).expect("it was packed for this model"))
    }

    pub fn write(&self, folder: impl AsRef<Path>) -> io::Result<()> {
        let config = ("adapter_config.json".into(), self.config.to_string().into());
        write_folder(
            folder,
            &vec![config, ("adapter_model.safetensors".into(), self.safetensors.clone())],
        )
    }
}
