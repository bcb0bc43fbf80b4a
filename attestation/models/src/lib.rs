//! Finds a model's files, and streams them as the archive that the guest hashes and loads.

mod extras;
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
    model::{BF16_INPUTS_FILE, DESCRIPTION_FILES, Entry, ModelHasher, SAMPLING_DEFAULTS_FILE},
};
use anyhow::{Context, Result, ensure};

use crate::{
    extras::extra_files,
    hub::{ModelId, Repository},
    shards::weight_files,
};

/// Judges a model by an archive that holds all but its weights.
pub type Check<'a> = &'a dyn Fn(&[u8]) -> Result<()>;

/// More than any loader takes before the weights.
const MAX_DESCRIPTION_BYTES: u64 = 128 << 20;

/// The operator's settings that change a model's answers, and so its digest.
#[derive(Clone, Copy)]
pub struct Switches {
    pub sampling_defaults: bool,
    pub bf16_inputs: bool,
}

pub struct ModelFiles {
    /// The Hugging Face id without any revision, or the folder's name.
    pub name: String,
    pub folder: PathBuf,
    entries: Vec<Entry>,
}

impl ModelFiles {
    /// `model` is a folder, relative to `base`, or else a Hugging Face id. This may download, but
    /// no weights unless `check` passes.
    pub fn find(model: &str, base: &Path, switches: Switches, check: Check) -> Result<Self> {
        let path = base.join(model);
        if path.is_dir() {
            let whole =
                if path.file_name().is_some() { path.clone() } else { path.canonicalize()? };
            let name =
                whole.file_name().map_or("model".into(), |name| name.to_string_lossy().into());
            return Self::described(name, path, switches, check)?.with_weights();
        }
        ensure!(
            !path.exists(),
            "the model {} is a file; give the folder that holds config.json",
            path.display()
        );
        let id = ModelId::parse(model).with_context(|| {
            format!(
                "there is no model folder {}, and that is no Hugging Face id (OWNER/NAME or \
                 OWNER/NAME@REVISION)",
                path.display()
            )
        })?;
        let failed = || format!("`{model}` is not a folder, and cannot be downloaded");
        let repository = Repository::open(&id).with_context(failed)?;
        repository.fetch_description().with_context(failed)?;
        let files = Self::described(id.repository.into(), repository.snapshot(), switches, check)?;
        repository.fetch_weights().with_context(failed)?;
        files.with_weights()
    }

    fn described(name: String, folder: PathBuf, switches: Switches, check: Check) -> Result<Self> {
        let mut files = Self { name, folder, entries: Vec::new() };
        let extras = extra_files(&files.folder)?;
        for name in DESCRIPTION_FILES.into_iter().chain(extras) {
            // A dangling link is an error, and not a file that the model lacks.
            if name == "config.json" || files.folder.join(name).symlink_metadata().is_ok() {
                files.entries.push(files.entry(name.into())?);
            }
        }
        if switches.sampling_defaults {
            files
                .entry("generation_config.json".into())
                .context("the model has no sampling defaults")?;
            files.entries.push(Entry { name: SAMPLING_DEFAULTS_FILE.into(), bytes: 0 });
        }
        if switches.bf16_inputs {
            files.entries.push(Entry { name: BF16_INPUTS_FILE.into(), bytes: 0 });
        }
        let bytes: u64 = files.entries.iter().map(|entry| entry.bytes).sum();
        ensure!(
            bytes <= MAX_DESCRIPTION_BYTES,
            "the tokenizer and configs of {} are too large",
            files.name
        );
        let mut archive = Vec::new();
        files.write_archive(&mut archive, "Checking")?;
        check(&archive)?;
        files.entry("tokenizer.json".into())?;
        Ok(files)
    }

    fn with_weights(mut self) -> Result<Self> {
        for name in weight_files(&self.folder)? {
            self.entries.push(self.entry(name)?);
        }
        Ok(self)
    }

    fn entry(&self, name: String) -> Result<Entry> {
        let path = self.folder.join(&name);
        let file =
            fs::metadata(&path).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(file.is_file(), "{} is not a file", path.display());
        Ok(Entry { name, bytes: file.len() })
    }

    /// The length of what [`Self::write_archive`] writes.
    pub fn archive_bytes(&self) -> Result<u64> {
        let mut heads = Vec::new();
        self.entries.iter().try_for_each(|entry| entry.write(&mut heads))?;
        Ok(heads.len() as u64 + self.entries.iter().map(|entry| entry.bytes).sum::<u64>())
    }

    pub fn write_archive(&self, archive: &mut impl Write, doing: &str) -> Result<()> {
        let total = self.entries.iter().map(|entry| entry.bytes).sum();
        let bar = progress::bytes(format!("{doing} {}", self.name), total);
        for entry in &self.entries {
            entry.write(archive)?;
            if [SAMPLING_DEFAULTS_FILE, BF16_INPUTS_FILE].contains(&&*entry.name) {
                continue;
            }
            let path = self.folder.join(&entry.name);
            let file =
                File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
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
