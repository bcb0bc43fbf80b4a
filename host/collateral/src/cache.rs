//! One file for each document, and a copy in memory in case the disk fails.

use std::{
    collections::HashMap,
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anchorite_verify::Blob;
use serde::{Deserialize, Serialize};

pub const ENTRY_VERSION: u32 = 1;

/// A service's reply, as it came.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub version: u32,
    /// Seconds since 1970.
    pub fetched: i64,
    pub body: Blob,
    /// From a header of Intel's, and empty otherwise.
    pub issuer_chain: Blob,
}

pub struct Cache {
    folder: PathBuf,
    memory: HashMap<String, Entry>,
}

impl Cache {
    pub fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        Ok(Self { folder: folder.into(), memory: HashMap::new() })
    }

    /// A damaged file, or one of another version, is a miss. Another process may have left a newer one.
    pub fn get(&self, key: &str) -> Option<Entry> {
        let stored = fs::read(self.path(key)).ok();
        let stored = stored.and_then(|json| serde_json::from_slice::<Entry>(&json).ok());
        let stored = stored.filter(|entry| entry.version == ENTRY_VERSION);
        stored.into_iter().chain(self.memory.get(key).cloned()).max_by_key(|entry| entry.fetched)
    }

    /// Replaces the file in one step, so that no reader sees half of it.
    pub fn put(&mut self, key: &str, entry: &Entry) -> io::Result<()> {
        self.memory.insert(key.into(), entry.clone());
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(&serde_json::to_vec(entry)?)?;
        file.as_file().sync_all()?;
        file.persist(self.path(key))?;
        Ok(())
    }

    fn path(&self, key: &str) -> PathBuf {
        self.folder.join(format!("{key}.json"))
    }
}
