//! Finds a model's files, and streams them as the archive that the guest hashes and loads.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    io::{self, BufReader, Read, Write},
    path::{Path, PathBuf},
};

use anchorite_protocol::{Hex, Precision};
use anchorite_wire::model::{DESCRIPTION_FILES, Entry, ModelHasher};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::{files, hub, progress};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const SHARD_INDEX: &str = "model.safetensors.index.json";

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

/// In the order of the archive.
pub(crate) fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let index = folder.join(SHARD_INDEX);
    if folder.join(SINGLE_FILE).exists() {
        return Ok([SINGLE_FILE.into()].into());
    } else if !index.exists() {
        bail!("{} has neither {SINGLE_FILE} nor {SHARD_INDEX}", folder.display());
    }
    let corrupt = || format!("{} is corrupt", index.display());
    let parsed: Index =
        serde_json::from_slice(&files::read_up_to(&index, 64 << 20)?).with_context(corrupt)?;
    let shards: BTreeSet<String> = parsed.weight_map.into_values().collect();
    // A name from a download must not lead out of its folder.
    let plain = |name: &String| name.ends_with(".safetensors") && hub::is_plain_name(name);
    ensure!(
        !shards.is_empty() && shards.iter().all(plain),
        "{}: it must name .safetensors files beside it",
        corrupt()
    );
    Ok(shards)
}
