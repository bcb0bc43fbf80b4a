//! The usage log: what the supervisor signed for billing, one JSON record to a line.

mod check;
mod file;
mod ledger;

use anchorite_protocol::{PublicKey, TenantId, usage::Signed};
pub use check::{Audit, Bill, Findings, Rules};
pub use ledger::Ledger;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    version: u32,
    record: Record,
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
