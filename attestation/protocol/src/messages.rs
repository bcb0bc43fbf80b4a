//! The JSON bodies of the attestation and key routes.

use anchorite_text::Hex;
use serde::{Deserialize, Serialize};

use crate::{CLAIMS_VERSION, NEWEST_CLAIMS_VERSION};

/// The longest that a cell keeps a key without hearing from its tenant.
pub const MAX_LEASE_SECONDS: u32 = 3600;

/// Asks for an attestation with version 1 of the claims.
#[derive(Debug, Serialize, Deserialize)]
pub struct AttestRequest {
    pub nonce: Hex<32>,
}

/// An [`AttestRequest`] that says which versions of the claims its client reads.
#[derive(Debug, Serialize, Deserialize)]
pub struct AttestOffer {
    pub nonce: Hex<32>,
    /// None at all stands for version 1.
    #[serde(default)]
    pub claims_versions: Vec<u32>,
    /// Whether the GPU's one report for the boot will do.
    #[serde(default)]
    pub boot_gpu_report: bool,
}

impl AttestOffer {
    /// Offers each version that this release reads.
    pub fn new(nonce: Hex<32>) -> Self {
        let claims_versions = (CLAIMS_VERSION..=NEWEST_CLAIMS_VERSION).collect();
        Self { nonce, claims_versions, boot_gpu_report: false }
    }

    pub fn oldest_claims(&self) -> u32 {
        self.claims_versions.iter().copied().min().unwrap_or(CLAIMS_VERSION)
    }
}

/// Lends the KV key to a cell. It has no `Debug`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyLease {
    pub key: Hex<32>,
    pub ttl_seconds: u32,
    /// Whether sealed blocks may leave the VM.
    pub host_storage: bool,
}

/// What each key route answers.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyStatus {
    /// False while the cell uses a random key of its own.
    pub leased: bool,
    pub expires_in_seconds: Option<u64>,
    pub host_storage: bool,
    pub blocks: BlockCounts,
}

/// Counted since the cell started.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockCounts {
    pub sealed: u64,
    pub restored: u64,
    /// Wanted and recomputed, whatever the cause.
    pub missed: u64,
    /// Came back truncated, altered, swapped or of another model.
    pub rejected: u64,
    /// Lookups that the store failed or was too slow for.
    pub store_failures: u64,
}
