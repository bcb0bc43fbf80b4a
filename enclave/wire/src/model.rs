//! A model on its way in: the archive that the host sends, and what the loader tells cells.

use std::io::{self, Read, Write};

use anchorite_protocol::{Hex, Precision, framed};
use ring::digest;
use serde::{Deserialize, Serialize};

use crate::frame::{self, Message};

/// The files that describe a model, in the order that an archive holds those that exist.
/// The `.safetensors` files follow, sorted by name.
pub const DESCRIPTION_FILES: [&str; 5] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "tokenizer.json",
];

/// Stands before each file's bytes in an archive. The archive ends where its stream does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub bytes: u64,
}

impl Message for Entry {
    const MAX_HEAD: usize = 512;
}

impl Entry {
    pub fn write(&self, archive: &mut impl Write) -> io::Result<()> {
        frame::write(archive, self, &[])
    }

    /// `None` at the end of the archive.
    pub fn read(archive: &mut impl Read) -> io::Result<Option<Self>> {
        let mut first = Vec::new();
        if archive.by_ref().take(1).read_to_end(&mut first)? == 0 {
            return Ok(None);
        }
        Ok(Some(frame::read_head(&mut first.chain(archive))?.0))
    }
}

/// The model digest of the claims: SHA-256 over a label, the precision and the whole archive.
pub struct ModelHasher(digest::Context);

impl ModelHasher {
    pub fn new(precision: Precision) -> Self {
        let mut context = digest::Context::new(&digest::SHA256);
        context.update(&framed("anchorite model v1", &[precision.to_string().as_bytes()]));
        Self(context)
    }

    pub fn finish(self) -> Hex<32> {
        Hex(self.0.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes"))
    }
}

impl Write for ModelHasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// All that a cell needs to know about the model. It never maps the weights.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ModelText {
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

impl Message for ModelText {
    const MAX_HEAD: usize = 96 << 20;
}
