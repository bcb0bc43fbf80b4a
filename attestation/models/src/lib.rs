//! Finds a model's files, and streams them as the archive that the guest hashes and loads.

mod hub;
mod progress;
mod shards;

use std::{
    fs::{self, File},
    io::{self, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use anchorite_protocol::{
    Hex, Precision,
    model::{DESCRIPTION_FILES, Entry, ModelHasher},
};
use anyhow::{Context, Result, ensure};

use crate::shards::weight_files;

pub struct ModelFiles {
    /// The Hugging Face id, or the folder's name.
    pub name: String,
    pub folder: PathBuf,
    entries: Vec<Entry>,
}

impl ModelFiles {
    /// `model` is a folder, relative to `base`, or else a Hugging Face id. This may download.
    pub fn find(model: &str, base: &Path) -> Result<Self> {
        let path = base.join(model);
        if path.is_dir() {
            let whole =
                if path.file_name().is_some() { path.clone() } else { path.canonicalize()? };
            let name =
                whole.file_name().map_or("model".into(), |name| name.to_string_lossy().into());
            return Self::in_folder(name, path);
        }
        ensure!(
            !path.exists(),
            "the model {} is a file; give the folder that holds config.json",
            path.display()
        );
        ensure!(
            hub::is_id(model),
            "there is no model folder {}, and that is no Hugging Face id (OWNER/NAME)",
            path.display()
        );
        let folder = hub::fetch(model)
            .with_context(|| format!("`{model}` is not a folder, and cannot be downloaded"))?;
        Self::in_folder(model.into(), folder)
    }

    fn in_folder(name: String, folder: PathBuf) -> Result<Self> {
        let wanted = |name: &&str| {
            matches!(*name, "config.json" | "tokenizer.json") || folder.join(name).exists()
        };
        let entry = |name: String| {
            let path = folder.join(&name);
            let file =
                fs::metadata(&path).with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(file.is_file(), "{} is not a file", path.display());
            Ok(Entry { name, bytes: file.len() })
        };
        let described = DESCRIPTION_FILES.into_iter().filter(wanted).map(String::from);
        let mut entries = described.map(entry).collect::<Result<Vec<_>>>()?;
        for name in weight_files(&folder)? {
            entries.push(entry(name)?);
        }
        Ok(Self { name, folder, entries })
    }

    pub fn write_archive(&self, archive: &mut impl Write, doing: &str) -> Result<()> {
        let total = self.entries.iter().map(|entry| entry.bytes).sum();
        let bar = progress::bytes(format!("{doing} {}", self.name), total);
        for entry in &self.entries {
            let path = self.folder.join(&entry.name);
            let file =
                File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            entry.write(archive)?;
            let mut file = BufReader::with_capacity(1 << 20, bar.wrap_read(file.take(entry.bytes)));
            let copied = io::copy(&mut file, archive)
                .with_context(|| format!("cannot load {}", path.display()))?;
            ensure!(copied == entry.bytes, "{} changed while it was being read", path.display());
        }
        Ok(())
    }

    /// What an appliance that serves these files will claim.
    pub fn digest(&self, precision: Precision) -> Result<Hex<32>> {
        let mut hasher = ModelHasher::new(precision);
        self.write_archive(&mut hasher, "Hashing")?;
        Ok(hasher.finish())
    }
}
