//! What a root delegates to other keys. `docs/protocol.md` gives the formats.

use std::{fmt, str::FromStr};

use anchorite_text::Hex;
use serde::{Deserialize, Serialize};

use crate::{PublicKey, Signable, framed, sha256};

/// The header that carries a [`Credential`] beside a proof, once the cell has been verified.
pub const CREDENTIAL_HEADER: &str = "anchorite-credential";
/// The header that carries a [`Pass`] beside the proof that asks for evidence.
pub const PASS_HEADER: &str = "anchorite-pass";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Role {
    /// Verifies, and asks as one user.
    Member,
    /// Also uses the key routes, and speaks for any user.
    Gateway,
}

/// What the holder of a key may do for the tenant. Times are Unix seconds.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Credential {
    pub key: PublicKey,
    pub user: String,
    pub role: Role,
    pub issued: u64,
    pub expires: u64,
    /// Seals the access list for the host to store. A revoked credential so brings a fresh boot
    /// the means to refuse it.
    pub list_key: Hex<32>,
}

/// Shows a peer that is not yet verified that some credential's holder is asking, and not whose.
/// All credentials have the same one, and it opens only an attestation budget.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Pass {
    pub key: PublicKey,
    /// The access list's `not_before` when the pass was made. A later one ends it.
    pub epoch: u64,
}

impl Signable for Credential {
    const LABEL: &str = "anchorite credential v1";
    const MAX_BYTES: usize = 1280;
}

impl Signable for Pass {
    const LABEL: &str = "anchorite pass v1";
    const MAX_BYTES: usize = 256;
}

impl Credential {
    /// Names it in an access list.
    pub fn id(&self) -> Hex<16> {
        short_hash("anchorite credential id v1", &[&self.key.0.0])
    }

    pub fn speaks_for(&self, user: &str) -> bool {
        self.role == Role::Gateway || self.user == user
    }
}

pub(crate) fn short_hash(label: &str, parts: &[&[u8]]) -> Hex<16> {
    Hex(*sha256(&framed(label, parts)).0.first_chunk().expect("a hash is longer than an id"))
}

impl FromStr for Role {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let role = [Self::Member, Self::Gateway].into_iter().find(|it| it.to_string() == text);
        role.ok_or("expected member or gateway")
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::Member { "member" } else { "gateway" })
    }
}
