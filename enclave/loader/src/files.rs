//! The files that come before the weights in an archive.

use std::{collections::BTreeMap, io::Read};

use anchorite_protocol::model::{
    BF16_INPUTS_FILE, DESCRIPTION_FILES, EXTRA_FILES, Entry, SAMPLING_DEFAULTS_FILE,
};
use anchorite_wire::model::read_entry;
use serde::de::DeserializeOwned;

use crate::{LoadError, read_exact};

pub struct Files(BTreeMap<&'static str, Vec<u8>>);

/// Together they fit in a `ModelMetadata` frame.
fn most_bytes(name: &str) -> u64 {
    match name {
        "tokenizer.json" => 64 << 20,
        "tokenizer_config.json" => 16 << 20,
        _ => 1 << 20,
    }
}

impl Files {
    /// Also returns the entry after them.
    pub fn read(archive: &mut impl Read) -> Result<(Self, Option<Entry>), LoadError> {
        let mut files = BTreeMap::new();
        let mut next = read_entry(archive).map_err(LoadError::Archive)?;
        for name in DESCRIPTION_FILES
            .into_iter()
            .chain(EXTRA_FILES)
            .chain([SAMPLING_DEFAULTS_FILE, BF16_INPUTS_FILE])
        {
            if let Some(entry) = next.take_if(|entry| entry.name == name) {
                let limit = most_bytes(name);
                if entry.bytes > limit {
                    return Err(LoadError::Unsupported(format!(
                        "{name} is over {} MiB",
                        limit >> 20
                    )));
                }
                let mut bytes = vec![0; entry.bytes as usize];
                read_exact(archive, name, &mut bytes)?;
                files.insert(name, bytes);
                next = read_entry(archive).map_err(LoadError::Archive)?;
            }
        }
        Ok((Self(files), next))
    }

    pub fn take(&mut self, name: &str) -> Option<Vec<u8>> {
        self.0.remove(name)
    }

    pub fn require(&mut self, name: &'static str) -> Result<Vec<u8>, LoadError> {
        self.take(name).ok_or(LoadError::MissingFile(name))
    }

    pub fn text(&mut self, name: &str) -> Result<Option<String>, LoadError> {
        let text = self.take(name).map(String::from_utf8).transpose();
        text.map_err(|_| LoadError::corrupt(name, "not UTF-8"))
    }

    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, LoadError> {
        self.0.get(name).map(|bytes| read_json(name, bytes)).transpose()
    }
}

pub fn read_json<T: DeserializeOwned>(file: &str, json: &[u8]) -> Result<T, LoadError> {
    let json = anchorite_text::without_bom(json);
    serde_json::from_slice(json).map_err(|error| LoadError::corrupt(file, error))
}
