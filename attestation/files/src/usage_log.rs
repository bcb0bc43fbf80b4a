//! The usage log, one JSON record to a line. The host writes it, and tenants check their bills by it.

use anchorite_protocol::{PublicKey, TenantId, usage::Signed};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Line {
    pub version: u32,
    pub record: Record,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Record {
    /// Ties a boot's key to the hardware, for one tenant.
    Meter {
        meter: PublicKey,
        tenant: TenantId,
        /// Unix seconds, on the host's word.
        logged_at: u32,
        attestation: serde_json::Value,
    },
    Usage(Signed),
}
