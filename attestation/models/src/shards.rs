//! Which files of a model's folder hold its weights.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anchorite_files as files;
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

pub const SINGLE_FILE: &str = "model.safetensors";
pub const SHARD_INDEX: &str = "model.safetensors.index.json";

pub fn is_plain_name(name: &str) -> bool {
    !name.is_empty()
        && !name.starts_with('.')
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b))
}

/// In the order of the archive.
pub fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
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
    let json = files::read_up_to(&index, 64 << 20)?;
    let parsed: Index =
        serde_json::from_slice(anchorite_text::without_bom(&json)).with_context(corrupt)?;
    let shards: BTreeSet<String> = parsed.weight_map.into_values().collect();
    // A name from a download must not lead out of its folder.
    let plain = |name: &String| name.ends_with(".safetensors") && is_plain_name(name);
    ensure!(
        !shards.is_empty() && shards.iter().all(plain),
        "{}: it must name .safetensors files beside it",
        corrupt()
    );
    Ok(shards)
}
