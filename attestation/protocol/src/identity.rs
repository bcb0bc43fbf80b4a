//! A tenant's public key, and the id that follows from it.

use std::{fmt, str::FromStr};

use anchorite_text::Hex;
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::{framed, sha256};

/// An Ed25519 public key: all that the operator knows about a tenant.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey(pub Hex<32>);

impl PublicKey {
    /// An id is always derived, never configured, so nobody can pair it with another key.
    pub fn tenant_id(&self) -> TenantId {
        let hash = sha256(&framed("anchorite tenant id v1", &[&self.0.0]));
        TenantId(*hash.0.first_chunk().expect("a hash is longer than an id"))
    }

    pub(crate) fn signed(&self, message: &[u8], signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, &self.0.0).verify(message, signature).is_ok()
    }
}

impl FromStr for PublicKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// 160 bits of a hash of the public key, written as 32 base32 characters to fit a DNS label.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TenantId([u8; 20]);

impl TenantId {
    /// A name that every certificate of this tenant's cell carries, wherever the appliance runs.
    pub fn server_name(&self) -> String {
        format!("{self}.localhost")
    }
}

impl FromStr for TenantId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bytes = data_encoding::BASE32_NOPAD.decode(text.to_ascii_uppercase().as_bytes());
        let id = bytes.ok().and_then(|bytes| bytes.try_into().ok());
        id.map(Self).ok_or("a tenant id is 32 characters from a-z and 2-7")
    }
}

impl fmt::Display for TenantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&data_encoding::BASE32_NOPAD.encode(&self.0).to_ascii_lowercase())
    }
}

impl fmt::Debug for TenantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for TenantId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for TenantId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        anchorite_text::from_str(deserializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_a_dns_label_that_reads_back_in_either_case() {
        let mut rng = fastrand::Rng::with_seed(2);
        for _ in 0..200 {
            let id = PublicKey(Hex(std::array::from_fn(|_| rng.u8(..)))).tenant_id();
            let text = id.to_string();
            assert_eq!(text.len(), 32);
            assert!(text.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit()));
            assert_eq!(text.parse(), Ok(id));
            assert_eq!(text.to_uppercase().parse(), Ok(id));
            assert!(text[..rng.usize(..32)].parse::<TenantId>().is_err());
        }
    }
}
