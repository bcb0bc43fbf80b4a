//! A model on its way in: the archive that the host sends, and what the loader tells cells.

use std::{
    collections::BTreeMap,
    io::{self, Read},
};

use anchorite_protocol::{Hex, ModelKind, model::Entry};
use serde::{Deserialize, Serialize};

use crate::{
    chat::Conventions,
    engine::Pooling,
    frame::{self, Message},
};

impl Message for Entry {
    const MAX_HEAD: usize = 512;
}

/// The next entry of a model's archive, or `None` at its end.
pub fn read_entry(archive: &mut impl Read) -> io::Result<Option<Entry>> {
    let mut first = Vec::new();
    if archive.by_ref().take(1).read_to_end(&mut first)? == 0 {
        return Ok(None);
    }
    Ok(Some(frame::read_head(&mut first.chain(archive))?.0))
}

/// All that a cell needs to know about the model. It never maps the weights.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ModelMetadata {
    pub task: Task,
    #[serde(with = "serde_bytes")]
    pub tokenizer_json: Vec<u8>,
    /// Empty if the model has no such file.
    #[serde(with = "serde_bytes")]
    pub tokenizer_config_json: Vec<u8>,
    /// The text of `chat_template.jinja`, which takes precedence over the tokenizer's config.
    pub chat_template: Option<String>,
    /// The same, for requests with tools.
    pub tool_template: Option<String>,
    pub conventions: Conventions,
    /// From `config.json` and `generation_config.json`.
    pub stop_tokens: Vec<u32>,
    pub context_tokens: u32,
    /// The length of the logits, which may exceed the tokenizer's vocabulary.
    pub vocab_size: u32,
    pub block_bytes: u32,
    /// Changes whenever the same tokens would give other bytes in a KV block.
    pub kv_layout: String,
    /// The rows and columns of each that an adapter may add to.
    pub projections: Vec<(u32, u32)>,
    /// How much of the memory that the loader took holds the weights.
    pub weight_bytes: u64,
}

/// What a model is for.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub enum Task {
    #[default]
    Generate,
    Embed(Embedding),
    /// Give a query and a document one logit.
    Score {
        lowercase: bool,
    },
}

impl Task {
    pub fn kind(&self) -> ModelKind {
        match self {
            Self::Generate => ModelKind::Chat,
            Self::Embed(_) => ModelKind::Embedding,
            Self::Score { .. } => ModelKind::Rerank,
        }
    }
}

/// What a model's sentence-transformers files say.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Embedding {
    pub dimensions: u32,
    pub pooling: Pooling,
    pub normalize: bool,
    pub lowercase: bool,
    /// Texts to put before an input, by name.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: String,
}

impl Message for ModelMetadata {
    const MAX_HEAD: usize = 96 << 20;
    /// The tokenizer's tables.
    const MAX_PAYLOAD: usize = 1 << 30;
}

/// The most models in one appliance.
pub const MAX_MODELS: usize = 16;

/// Some of the appliance's models, by their place in its list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelSet(u16);

impl ModelSet {
    pub const ALL: Self = Self(u16::MAX);

    pub fn of(indices: impl IntoIterator<Item = usize>) -> Self {
        Self(indices.into_iter().filter(|&at| at < MAX_MODELS).fold(0, |set, at| set | 1 << at))
    }

    /// Those among the first `count`.
    pub fn indices(self, count: usize) -> impl Iterator<Item = usize> {
        (0..count.min(MAX_MODELS)).filter(move |at| self.0 >> at & 1 == 1)
    }
}

/// What a cell knows of a model before it has loaded its tokenizer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Listing {
    pub name: String,
    pub aliases: Vec<String>,
    pub kind: ModelKind,
    pub context_tokens: u32,
    pub digest: Hex<32>,
}
