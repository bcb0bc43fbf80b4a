//! What a cell sends in answer to a nonce. None of it is trusted until a policy accepts it.

use std::{fmt, ops::Deref};

use anchorite_protocol::{Binding, CLAIMS_VERSION, Claims, ClaimsV2, NEWEST_CLAIMS_VERSION};
use anchorite_text::versions_up_to;
use data_encoding::BASE64;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{
    Collateral,
    refusal::{Refusal, found, malformed},
};

/// The version of [`Attestation`] that this release writes. It reads the earlier ones too.
pub const ATTESTATION_VERSION: u32 = 1;
/// The most that an [`Attestation`] takes, in JSON or postcard.
pub const MAX_ATTESTATION_BYTES: usize = 512 << 10;
/// The most that a signed release takes, as text.
pub const MAX_RELEASE_BYTES: usize = 64 << 10;

/// The reply to one attestation request.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attestation {
    pub version: u32,
    /// The exchange as the cell saw it. A client compares this with its own view.
    pub binding: Binding,
    /// The exact JSON text that the report covers.
    pub claims: String,
    pub evidence: Evidence,
    /// The text of a signed release, as the host supplied it.
    #[serde(default)]
    pub release: Option<String>,
}

impl Attestation {
    pub fn new(binding: Binding, claims_json: String, evidence: Evidence) -> Self {
        Self { version: ATTESTATION_VERSION, binding, claims: claims_json, evidence, release: None }
    }

    /// Staples a signed release. The report does not cover it, and need not.
    pub fn with_release(self, release: Option<String>) -> Self {
        Self { release, ..self }
    }

    pub fn from_json(bytes: &[u8]) -> Result<Self, Refusal> {
        if bytes.len() > MAX_ATTESTATION_BYTES {
            return Err(malformed("attestation", format!("one of {} bytes", bytes.len())));
        }
        from_versioned_json("attestation", ATTESTATION_VERSION, bytes)
    }

    /// Reads the claims, of any version. They are true only if a policy accepts the attestation.
    pub fn unverified_claims(&self) -> Result<ClaimsV2, Refusal> {
        let text = self.claims.as_bytes();
        let claims = match version_of("claims", NEWEST_CLAIMS_VERSION, text)? {
            CLAIMS_VERSION => serde_json::from_slice::<Claims>(text).map(Into::into),
            _ => serde_json::from_slice(text),
        };
        claims.map_err(|error| malformed("claims", error))
    }
}

pub fn from_versioned_json<T: de::DeserializeOwned>(
    what: &str,
    newest: u32,
    bytes: &[u8],
) -> Result<T, Refusal> {
    version_of(what, newest, bytes)?;
    serde_json::from_slice(bytes).map_err(|error| malformed(what, error))
}

/// The version is read first, so that a newer format is not reported as a damaged one.
fn version_of(what: &str, newest: u32, bytes: &[u8]) -> Result<u32, Refusal> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let Versioned { version } = serde_json::from_slice(bytes).map_err(|e| malformed(what, e))?;
    known_version(what, version, newest).map(|()| version)
}

pub fn known_version(what: &str, version: u32, newest: u32) -> Result<(), Refusal> {
    if (1..=newest).contains(&version) {
        return Ok(());
    }
    Err(Refusal::Version(found(format!("{what} {}", versions_up_to(newest)), version)))
}

/// What the hardware signed, and what it takes to check that offline.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence {
    pub cpu: CpuEvidence,
    pub gpu: Option<GpuEvidence>,
    pub collateral: Collateral,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CpuEvidence {
    Snp { report: Blob },
    Tdx { quote: Blob, event_log: Option<Blob> },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuEvidence {
    /// An SPDM request and its signed response.
    pub report: Blob,
    /// The device's certificates, leaf first.
    pub chain: Blob,
}

/// Bytes that are base64 in JSON and raw in a binary format.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Blob(pub Vec<u8>);

impl Deref for Blob {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl<T: Into<Vec<u8>>> From<T> for Blob {
    fn from(bytes: T) -> Self {
        Self(bytes.into())
    }
}

impl fmt::Debug for Blob {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.len())
    }
}

impl Serialize for Blob {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match serializer.is_human_readable() {
            true => serializer.serialize_str(&BASE64.encode(self)),
            false => serializer.serialize_bytes(self),
        }
    }
}

impl<'de> Deserialize<'de> for Blob {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if !deserializer.is_human_readable() {
            return serde_bytes::deserialize(deserializer).map(Self);
        }
        let text = String::deserialize(deserializer)?;
        BASE64.decode(text.as_bytes()).map(Self).map_err(de::Error::custom)
    }
}
