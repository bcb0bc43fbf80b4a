//! A model on its way in: the archive that the host sends, and what the loader tells cells.

use std::io::{self, Read};

use anchorite_protocol::model::Entry;
use serde::{Deserialize, Serialize};

use crate::frame::{self, Message};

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
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelMetadata {
    #[serde(with = "serde_bytes")]
    pub tokenizer_json: Vec<u8>,
    /// Empty if the model has no such file.
    #[serde(with = "serde_bytes")]
    pub tokenizer_config_json: Vec<u8>,
    /// The text of `chat_template.jinja`, which takes precedence over the tokenizer's config.
    pub chat_template: Option<String>,
    /// From `config.json` and `generation_config.json`.
    pub stop_tokens: Vec<u32>,
    pub context_tokens: u32,
    /// The length of the logits, which may exceed the tokenizer's vocabulary.
    pub vocab_size: u32,
    pub block_bytes: u32,
    /// Changes whenever the same tokens would give other bytes in a KV block.
    pub kv_layout: String,
}

impl Message for ModelMetadata {
    const MAX_HEAD: usize = 96 << 20;
}
