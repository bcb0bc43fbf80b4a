//! A tenant's LoRA adapter, on the tenant's side.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use anchorite_protocol::{
    Hex, ModelKind,
    adapter::{self, ARCHIVE_LABEL, MAX_ARCHIVE_BYTES, MAX_CONFIG_BYTES},
    framed, sha256,
};
use bytes::Bytes;
use serde_json::Value;
use tokio::sync::Mutex;

use crate::{Error, VerifiedBoot};

const CONFIG_FILE: &str = "adapter_config.json";
const WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// A LoRA adapter as PEFT saves it, for [`Client::add_adapter`](crate::Client::add_adapter). Only a
/// verified cell is sent it, and that cell judges its contents. It has no `Debug`.
pub struct Adapter {
    /// Padded.
    pub(crate) archive: Bytes,
    pub(crate) secret: Hex<32>,
    /// Held during an upload, so that calls which arrive together send one copy.
    pub(crate) sending: Mutex<()>,
    base: Base,
    users: Option<Vec<String>>,
}

enum Base {
    Chosen(String),
    /// As `adapter_config.json` has it: an id, or a path on the machine that trained it.
    TrainedOn(String),
}

fn open(folder: &Path, name: &str, limit: usize) -> io::Result<(File, usize)> {
    let path = folder.join(name);
    let about = |error: io::Error| {
        io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
    };
    let file = File::open(&path).map_err(about)?;
    match usize::try_from(file.metadata().map_err(about)?.len()) {
        Ok(bytes) if bytes <= limit => Ok((file, bytes)),
        _ => Err(io::Error::other(format!(
            "{} is over the limit of {} MiB",
            path.display(),
            limit.div_ceil(1 << 20)
        ))),
    }
}

impl Adapter {
    /// Reads `adapter_config.json` and `adapter_model.safetensors`. Later changes to them go unseen.
    pub fn open(folder: impl AsRef<Path>) -> io::Result<Self> {
        let (folder, mut config) = (folder.as_ref(), Vec::new());
        let (file, bytes) = open(folder, CONFIG_FILE, MAX_CONFIG_BYTES)?;
        file.take(bytes as u64).read_to_end(&mut config)?;
        if !folder.join(WEIGHTS_FILE).exists() && folder.join("adapter_model.bin").exists() {
            let advice = "holds only adapter_model.bin, a pickle; save it again with `safe_serialization=True`";
            return Err(io::Error::other(format!("{} {advice}", folder.display())));
        }
        let mut head = framed(ARCHIVE_LABEL, &[&config]);
        let (mut file, bytes) = open(folder, WEIGHTS_FILE, MAX_ARCHIVE_BYTES - head.len() - 8)?;
        head.extend((bytes as u64).to_be_bytes());
        let length = head.len() + bytes;
        let mut archive = vec![0; adapter::padded_bytes(length)];
        archive[..head.len()].copy_from_slice(&head);
        file.read_exact(&mut archive[head.len()..length])?;

        let config: Value =
            serde_json::from_slice(anchorite_text::without_bom(&config)).unwrap_or_default();
        let base =
            Base::TrainedOn(config["base_model_name_or_path"].as_str().unwrap_or_default().into());
        let secret = sha256(&archive[..length]);
        Ok(Self { archive: archive.into(), secret, sending: Mutex::default(), base, users: None })
    }

    /// Runs it on the tenant's model with this name or alias. Otherwise it runs on the only chat
    /// model, or on the one that its config names.
    pub fn on_model(self, name: impl Into<String>) -> Self {
        Self { base: Base::Chosen(name.into()), ..self }
    }

    /// Refuses it to every other user, and leaves it out of their `/v1/models`.
    pub fn only_for(self, users: impl IntoIterator<Item = String>) -> Self {
        Self { users: Some(users.into_iter().collect()), ..self }
    }

    /// Names it in receipts.
    pub fn digest(&self) -> Hex<32> {
        adapter::digest(&self.secret)
    }

    pub(crate) fn is_for(&self, user: Option<&str>) -> bool {
        self.users.as_ref().is_none_or(|users| users.iter().any(|it| Some(&**it) == user))
    }

    /// The digest of its base model, among those that this boot has claimed.
    pub(crate) fn base(&self, boot: &VerifiedBoot) -> Result<Hex<32>, Error> {
        let listed = boot.appraisal().all_claims().map_or(&[][..], |claims| &claims.models);
        let chat = listed.iter().filter(|model| model.kind == ModelKind::Chat);
        let mut models = Vec::from_iter(chat.map(|it| (&it.name, &it.aliases[..], it.digest)));
        if listed.is_empty() {
            models.push((&boot.claims().model.name, &[], boot.claims().model.digest));
        }
        let last_part =
            |name: &str| name.rsplit(['/', '\\']).find(|it| !it.is_empty()).map(str::to_lowercase);
        let is_meant = |name: &String| match &self.base {
            Base::Chosen(chosen) => name == chosen,
            Base::TrainedOn(path) => models.len() == 1 || last_part(name) == last_part(path),
        };
        let mut meant = models
            .iter()
            .filter(|(name, aliases, _)| is_meant(name) || aliases.iter().any(is_meant));
        match (meant.next(), meant.next()) {
            (Some(&(_, _, digest)), None) => Ok(digest),
            _ => {
                let names =
                    Vec::from_iter(models.iter().map(|it| format!("`{}`", it.0.escape_debug())));
                Err(Error::AdapterBase(names.join(", ")))
            }
        }
    }
}
