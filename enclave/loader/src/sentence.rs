//! Reads what a model's sentence-transformers files say about its length, pooling and prompts.

use std::collections::BTreeMap;

use anchorite_wire::{
    engine::Pooling,
    model::{Embedding, Task},
};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::{LoadError, files::Files};

const POOLING: &str = "1_Pooling/config.json";

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    path: String,
}

#[derive(Default, Deserialize)]
struct TransformerSettings {
    max_seq_length: Option<f64>,
    #[serde(default)]
    do_lower_case: bool,
}

#[derive(Default, Deserialize)]
struct ModelSettings {
    prompts: Option<BTreeMap<String, String>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<u32>,
}

pub struct Pipeline {
    /// Absent unless `modules.json` has a step for it.
    pooling: Option<Pooling>,
    normalize: bool,
    lowercase: bool,
    prompts: BTreeMap<String, String>,
    default_prompt: String,
    length: f64,
}

fn unsupported(what: String) -> LoadError {
    LoadError::Unsupported(what)
}

impl Pipeline {
    pub fn read(files: &Files) -> Result<Self, LoadError> {
        let transformer: TransformerSettings =
            files.json("sentence_bert_config.json")?.unwrap_or_default();
        let model: ModelSettings =
            files.json("config_sentence_transformers.json")?.unwrap_or_default();
        if model.truncate_dim.is_some() {
            return Err(unsupported("config_sentence_transformers.json sets truncate_dim".into()));
        }
        let tokenizer: Value = files.json("tokenizer_config.json")?.unwrap_or_default();
        let length = transformer.max_seq_length.or(tokenizer["model_max_length"].as_f64());
        let prompts = model.prompts.unwrap_or_default();
        let default_prompt = model.default_prompt_name.map(|name| {
            let cause = "its default prompt is not among its prompts";
            let missing = || LoadError::corrupt("config_sentence_transformers.json", cause);
            prompts.get(&name).cloned().ok_or_else(missing)
        });
        let mut pipeline = Self {
            pooling: None,
            normalize: false,
            lowercase: transformer.do_lower_case,
            default_prompt: default_prompt.transpose()?.unwrap_or_default(),
            prompts,
            length: length.unwrap_or(f64::INFINITY),
        };
        let modules: Vec<Module> = files.json("modules.json")?.unwrap_or_default();
        for (index, Module { class, path }) in modules.iter().enumerate() {
            let name =
                class.strip_prefix("sentence_transformers.").and_then(|it| it.rsplit('.').next());
            match (index, name, &**path) {
                (0, Some("Transformer"), "" | ".") => {}
                (1, Some("Pooling"), "1_Pooling") => pipeline.read_pooling(files)?,
                (2, Some("Normalize"), _) => pipeline.normalize = true,
                _ => {
                    return Err(unsupported(format!(
                        "modules.json has the step {class} in `{path}`"
                    )));
                }
            }
        }
        Ok(pipeline)
    }

    fn read_pooling(&mut self, files: &Files) -> Result<(), LoadError> {
        let settings: Map<String, Value> =
            files.json(POOLING)?.ok_or(LoadError::MissingFile(POOLING))?;
        // Older files have a flag for each mode.
        let flagged = settings.iter().filter(|(_, on)| **on == true);
        let modes: Vec<_> = match settings.get("pooling_mode") {
            Some(Value::Array(modes)) => modes.iter().filter_map(Value::as_str).collect(),
            Some(Value::String(mode)) => vec![mode],
            _ => flagged.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect(),
        };
        self.pooling = Some(match modes[..] {
            ["cls" | "cls_token"] => Pooling::First,
            ["lasttoken"] => Pooling::Last,
            [] | ["mean" | "mean_tokens"] => Pooling::Mean,
            ["max" | "max_tokens"] => Pooling::Max,
            _ => return Err(unsupported(format!("{POOLING} pools by {}", modes.join(" and ")))),
        });
        let skips_prompts = settings.get("include_prompt") == Some(&false.into())
            && self.pooling != Some(Pooling::Last)
            && self.prompts.values().any(|prompt| !prompt.is_empty());
        if skips_prompts {
            return Err(unsupported(format!("{POOLING} sets include_prompt to false")));
        }
        Ok(())
    }

    pub fn pools(&self) -> bool {
        self.pooling.is_some()
    }

    /// The most tokens of an input, for a model with room for `context`.
    pub fn length(&self, context: usize) -> u32 {
        self.length.clamp(1.0, context as f64) as u32
    }

    /// Without a step for pooling, sentence-transformers takes the mean.
    pub fn embed(self, dimensions: usize) -> Task {
        let Self { pooling, normalize, lowercase, prompts, default_prompt, .. } = self;
        let (dimensions, pooling) = (dimensions as u32, pooling.unwrap_or(Pooling::Mean));
        Task::Embed(Embedding {
            dimensions,
            pooling,
            normalize,
            lowercase,
            prompts,
            default_prompt,
        })
    }

    pub fn score(self) -> Result<Task, LoadError> {
        if !self.default_prompt.is_empty() {
            return Err(unsupported("a cross-encoder with a default prompt".into()));
        }
        Ok(Task::Score { lowercase: self.lowercase })
    }
}
