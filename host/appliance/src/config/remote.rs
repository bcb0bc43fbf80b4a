//! The `[remote]` section, and the launcher's key file.

use std::path::{Path, PathBuf};

use anchorite_files::{self as files, Readers};
use anchorite_protocol::{Hex, random};
use anchorite_text::{TextError, check_version, from_toml};
use anchorite_uplink::protocol::{KEY_DISK_MAGIC, PORT};
use anyhow::Result;
use hyper::http::uri::Authority;
use serde::{Deserialize, Deserializer, de};

const KEY_VERSION: u32 = 1;

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoteConfig {
    /// A host and a port.
    #[serde(deserialize_with = "address")]
    pub address: String,
    pub key: PathBuf,
}

fn address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let text = super::trimmed(deserializer)?;
    match text.parse::<Authority>() {
        Ok(address) if address.host() == text => Ok(format!("{text}:{PORT}")),
        Ok(address) if address.port().is_some() && !text.contains('@') => Ok(text),
        _ => Err(de::Error::custom("expected the guest's address or name, such as \"10.0.0.2\"")),
    }
}

/// What a launcher and its guest share.
pub struct LauncherKey(pub(crate) Hex<32>);

impl LauncherKey {
    pub fn create_once(path: &Path) -> Result<()> {
        let text = || {
            format!(
                "# An Anchorite launcher's key. Keep it secret.\nversion = {KEY_VERSION}\nlauncher_key = \"{}\"\n",
                Hex(random::<32>())
            )
        };
        files::create_once(path, text, Readers::Owner).map(drop)
    }

    pub fn load(path: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct File {
            version: u32,
            launcher_key: Option<String>,
        }
        files::parse(path, |bytes| {
            let File { version, launcher_key } = from_toml(bytes)?;
            let text = launcher_key.ok_or(TextError::new(
                "this is not a launcher's key; `anchorite key-disk` makes one",
            ))?;
            check_version("launchers' keys", version, KEY_VERSION)?;
            text.parse()
                .map(Self)
                .or(Err(TextError::new("`launcher_key` is not 64 hexadecimal digits")))
        })
    }

    /// What the guest's key disk starts with.
    pub fn disk(&self) -> Vec<u8> {
        [KEY_DISK_MAGIC, &self.0.0].concat()
    }
}
