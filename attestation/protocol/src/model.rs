//! The archive in which a model enters the guest, and its digest, which tenants pin in policies.

use std::io::{self, Write};

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

use crate::{Hex, Precision, framed};

/// The files that describe a model, in the order that an archive holds those that exist.
/// Any [`EXTRA_FILES`] follow, and then the `.safetensors` files, sorted by name.
pub const DESCRIPTION_FILES: [&str; 5] = [
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "tokenizer.json",
];

/// In the order of an archive. It holds one only where that changes the model's answers, so every
/// other model has the digest that the first release gave it.
pub const EXTRA_FILES: [&str; 8] = [
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
];

/// Empty, and after those. It switches on the sampling defaults of
/// `generation_config.json`, so that the digest shows whether they are on.
pub const SAMPLING_DEFAULTS_FILE: &str = "anchorite/sampling_defaults";
/// Empty, and the last before the weights. It has the inputs to BF16 weights rounded to BF16 too.
pub const BF16_INPUTS_FILE: &str = "anchorite/bf16_inputs";

/// Stands before each file's bytes in an archive. The archive ends where its stream does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub bytes: u64,
}

impl Entry {
    /// Writes the length of its postcard encoding as a little-endian `u64`, and then that encoding.
    pub fn write(&self, archive: &mut impl Write) -> io::Result<()> {
        let encoded = postcard::to_stdvec(self).map_err(io::Error::other)?;
        archive.write_all(&(encoded.len() as u64).to_le_bytes())?;
        archive.write_all(&encoded)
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
