//! A tenant's secrets. None has `Debug`, `Clone` or `Serialize`: search for `expose` to find uses.

use anchorite_text::Hex;
use aws_lc_rs::{
    rand::{SecureRandom, SystemRandom},
    signature::{Ed25519KeyPair, KeyPair},
};
use zeroize::Zeroizing;

use crate::{PublicKey, TenantId};

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the system has a random number generator");
    bytes
}

/// The key that seals a tenant's KV blocks. Boxed, so moving it leaves no stray copy.
pub struct KvKey(Box<Zeroizing<[u8; 32]>>);

impl KvKey {
    pub(crate) fn new(bytes: [u8; 32]) -> Self {
        Self(Box::new(Zeroizing::new(bytes)))
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }
}

/// The contents of a key file: an identity, and a KV key that is independent of it.
pub struct TenantKeys {
    pub(crate) seed: Box<Zeroizing<[u8; 32]>>,
    pub(crate) kv_key: KvKey,
}

impl TenantKeys {
    pub fn generate() -> Self {
        Self { seed: Box::new(Zeroizing::new(random())), kv_key: KvKey::new(random()) }
    }

    /// The same tenant with a new KV key.
    pub fn rotated(&self) -> Self {
        Self { seed: self.seed.clone(), kv_key: KvKey::new(random()) }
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
    fn rotating_keeps_the_id_and_changes_the_kv_key() {
        let keys = TenantKeys::generate();
        let rotated = keys.rotated();
        assert_eq!(rotated.tenant_id(), keys.tenant_id());
        assert_ne!(rotated.kv_key().expose(), keys.kv_key().expose());
    }
}
