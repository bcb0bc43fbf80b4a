//! A tenant's secrets. No public one has `Debug`, `Clone` or `Serialize`:
//! search for `expose` to find uses.

use anchorite_text::Hex;
use aws_lc_rs::{
    rand::{SecureRandom, SystemRandom},
    signature::{Ed25519KeyPair, KeyPair},
};
use zeroize::Zeroizing;

use crate::{AccessList, Credential, Pass, PublicKey, Role, RootSigned, TenantId, framed, sha256};

/// Bytes from the operating system's generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the system has a random number generator");
    bytes
}

/// The key that seals a tenant's KV blocks. Boxed, so moving it leaves no stray copy.
pub struct KvKey(Box<Zeroizing<[u8; 32]>>);

impl KvKey {
    pub fn generate() -> Self {
        Self::new(random())
    }

    pub fn new(bytes: [u8; 32]) -> Self {
        Self(Box::new(Zeroizing::new(bytes)))
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }
}

#[derive(Clone)]
pub(crate) struct SigningKey(Box<Zeroizing<[u8; 32]>>);

impl SigningKey {
    pub fn generate() -> Self {
        Self::new(random())
    }

    pub fn new(seed: [u8; 32]) -> Self {
        Self(Box::new(Zeroizing::new(seed)))
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn public(&self) -> PublicKey {
        let bytes = self.pair().public_key().as_ref().try_into();
        PublicKey(Hex(bytes.expect("an Ed25519 public key has 32 bytes")))
    }

    pub fn sign(&self, message: &[u8]) -> [u8; 64] {
        self.pair().sign(message).as_ref().try_into().expect("an Ed25519 signature has 64 bytes")
    }

    fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(self.expose()).expect("any 32 bytes are a seed")
    }
}

/// The contents of a key file: the root or a credential, and a KV key that is independent of it.
pub struct TenantKeys {
    pub(crate) key: SigningKey,
    pub(crate) kv_key: KvKey,
    /// `None` if `key` is the root.
    pub(crate) delegation: Option<Delegation>,
    pub(crate) list: Option<RootSigned<AccessList>>,
}

#[derive(Clone)]
pub(crate) struct Delegation {
    pub root: PublicKey,
    pub credential: RootSigned<Credential>,
    pub pass: RootSigned<Pass>,
    pub pass_key: SigningKey,
}

impl TenantKeys {
    /// A new tenant.
    pub fn generate() -> Self {
        Self {
            key: SigningKey::generate(),
            kv_key: KvKey::generate(),
            delegation: None,
            list: None,
        }
    }

    /// The same tenant with a new KV key.
    pub fn rotated(&self) -> Self {
        let (key, delegation, list) =
            (self.key.clone(), self.delegation.clone(), self.list.clone());
        Self { key, kv_key: KvKey::generate(), delegation, list }
    }

    pub fn with_kv_key(self, kv_key: KvKey) -> Self {
        Self { kv_key, ..self }
    }

    /// Keeps whichever list is the newer.
    pub fn with_access_list(self, list: RootSigned<AccessList>) -> Self {
        let own = self.list.clone().filter(|own| own.number > list.number);
        Self { list: own.or(Some(list)), ..self }
    }

    /// The root's, also for a credential.
    pub fn public_key(&self) -> PublicKey {
        self.delegation.as_ref().map_or_else(|| self.key.public(), |it| it.root)
    }

    pub fn tenant_id(&self) -> TenantId {
        self.public_key().tenant_id()
    }

    /// A member's is a random one, which no cell takes.
    pub fn kv_key(&self) -> &KvKey {
        &self.kv_key
    }

    /// False for a member.
    pub fn lends_key(&self) -> bool {
        self.credential().is_none_or(|it| it.role == Role::Gateway)
    }

    /// `None` for the root.
    pub fn credential(&self) -> Option<&RootSigned<Credential>> {
        self.delegation.as_ref().map(|it| &it.credential)
    }

    /// `None` for the root.
    pub fn pass(&self) -> Option<&RootSigned<Pass>> {
        self.delegation.as_ref().map(|it| &it.pass)
    }

    pub fn access_list(&self) -> Option<&RootSigned<AccessList>> {
        self.list.as_ref()
    }

    /// As [`Credential::list_key`].
    pub fn list_key(&self) -> Hex<32> {
        let derived = || sha256(&self.key.sign(&list_key_message()));
        self.credential().map_or_else(derived, |it| it.list_key)
    }
}

/// The list key is the hash of the root's signature of this, which is never sent. A root in a
/// hardware token can so derive it too.
pub(crate) fn list_key_message() -> Vec<u8> {
    framed("anchorite list key v1", &[])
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
