//! The file in which a tenant keeps its secrets.

use anchorite_text::{Hex, TextError};
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::{KvKey, TenantKeys};

const KEY_FILE_VERSION: u32 = 1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyFile {
    version: u32,
    identity: Hex<32>,
    kv_key: Hex<32>,
}

impl TenantKeys {
    pub fn from_file(bytes: &[u8]) -> Result<Self, TextError> {
        let file: KeyFile = anchorite_text::from_toml(bytes)?;
        anchorite_text::check_version("key files", file.version, KEY_FILE_VERSION)?;
        let seed = Box::new(Zeroizing::new(file.identity.0));
        Ok(Self { seed, kv_key: KvKey::new(file.kv_key.0) })
    }

    /// The text of the key file.
    pub fn expose_file(&self) -> Zeroizing<String> {
        Zeroizing::new(format!(
            "# Secret keys of Anchorite tenant {}. Never give this file to the operator.\n\
             # The operator needs only the public key: {}\n\
             version = {KEY_FILE_VERSION}\nidentity = \"{}\"\nkv_key = \"{}\"\n",
            self.tenant_id(),
            self.public_key(),
            Hex(**self.seed),
            Hex(*self.kv_key.expose()),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_reads_back() {
        let keys = TenantKeys::generate();
        let read = TenantKeys::from_file(keys.expose_file().as_bytes()).unwrap();
        assert_eq!(read.public_key(), keys.public_key());
        assert_eq!(read.kv_key().expose(), keys.kv_key().expose());
    }

    #[test]
    fn no_damage_to_a_key_file_puts_a_secret_in_the_error() {
        let (identity, kv_key) = ("a1".repeat(32), "b2".repeat(32));
        let file = format!("version = 1\nidentity = \"{identity}\"\nkv_key = \"{kv_key}\"\n");
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..5000 {
            let mut bytes = file.clone().into_bytes();
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..128);
            if let Err(error) = TenantKeys::from_file(&bytes) {
                let error = error.to_string();
                assert!(!error.contains("a1a1a1") && !error.contains("b2b2b2"), "{error}");
            }
        }
    }
}
