//! A tenant's secrets. None has `Debug`, `Clone` or `Serialize`: search for `expose` to find uses.

use anchorite_text::{Hex, TextError};
use ring::{
    rand::{SecureRandom, SystemRandom},
    signature::{Ed25519KeyPair, KeyPair},
};
use serde::Deserialize;
use zeroize::Zeroizing;

use crate::{PublicKey, TenantId};

const KEY_FILE_VERSION: u32 = 1;

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the system has a random number generator");
    bytes
}

/// The key that seals a tenant's KV blocks. Boxed, so moving it leaves no stray copy.
pub struct KvKey(Box<Zeroizing<[u8; 32]>>);

impl KvKey {
    fn new(bytes: [u8; 32]) -> Self {
        Self(Box::new(Zeroizing::new(bytes)))
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }
}

/// The contents of a key file: an identity, and a KV key that is independent of it.
pub struct TenantKeys {
    seed: Box<Zeroizing<[u8; 32]>>,
    kv_key: KvKey,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyFile {
    version: u32,
    identity: Hex<32>,
    kv_key: Hex<32>,
}

impl TenantKeys {
    pub fn generate() -> Self {
        Self { seed: Box::new(Zeroizing::new(random())), kv_key: KvKey::new(random()) }
    }

    /// The same tenant with a new KV key.
    pub fn rotated(&self) -> Self {
        Self { seed: self.seed.clone(), kv_key: KvKey::new(random()) }
    }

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

    pub fn public_key(&self) -> PublicKey {
        let bytes = self.pair().public_key().as_ref().try_into();
        PublicKey(Hex(bytes.expect("an Ed25519 public key has 32 bytes")))
    }

    pub fn tenant_id(&self) -> TenantId {
        self.public_key().tenant_id()
    }

    pub fn kv_key(&self) -> &KvKey {
        &self.kv_key
    }

    pub(crate) fn sign(&self, message: &[u8]) -> [u8; 64] {
        self.pair().sign(message).as_ref().try_into().expect("an Ed25519 signature has 64 bytes")
    }

    fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&**self.seed).expect("any 32 bytes are a seed")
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
    fn rotating_keeps_the_id_and_changes_the_kv_key() {
        let keys = TenantKeys::generate();
        let rotated = keys.rotated();
        assert_eq!(rotated.tenant_id(), keys.tenant_id());
        assert_ne!(rotated.kv_key().expose(), keys.kv_key().expose());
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
