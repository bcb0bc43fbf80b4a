//! The newest access list that a key's holder has seen, kept beside the key as `FILE.access`.

use std::path::{Path, PathBuf};

use anchorite_files::{self as files, Readers, one_line};
use anchorite_protocol::{PublicKey, RootSigned};
use anchorite_text::TextError;
use anyhow::{Result, ensure};
use serde::Deserialize;

use super::List;
use crate::connect::log;

const VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    version: u32,
    access_list: String,
}

pub fn path_beside(key: &Path) -> PathBuf {
    key.with_added_extension("access")
}

pub fn parse(bytes: &[u8], root: &PublicKey) -> Result<List, TextError> {
    let Fields { version, access_list } = anchorite_text::from_toml(bytes)?;
    anchorite_text::check_version("access lists", version, VERSION)?;
    let list = RootSigned::open(access_list.trim(), root);
    list.ok_or(TextError::new("the access list is damaged, or is another tenant's"))
}

pub fn read(key: &Path, root: &PublicKey) -> Result<Option<List>> {
    let path = path_beside(key);
    path.exists().then(|| files::parse(&path, |bytes| parse(bytes, root))).transpose()
}

/// Never puts an older list in the place of a newer.
pub fn save(key: &Path, root: &PublicKey, list: &List) -> Result<()> {
    ensure!(key.is_file(), "{} is not a file", key.display());
    if read(key, root)?.is_some_and(|saved| saved.number >= list.number) {
        return Ok(());
    }
    let text = format!(
        "# Access list {} of Anchorite tenant {}. Keep it beside the key.\n\
         version = {VERSION}\naccess_list = \"{}\"\n",
        list.number,
        root.tenant_id(),
        list.text()
    );
    files::replace(&path_beside(key), &text, Readers::Owner)
}

/// For a command that can do its work all the same.
pub fn save_or_warn(key: &Path, root: &PublicKey, list: &List) {
    if let Err(error) = save(key, root, list) {
        let message =
            format!("the access list is not saved for the next run: {}", one_line(&error));
        log::warn("access_list_unsaved", message);
    }
}
