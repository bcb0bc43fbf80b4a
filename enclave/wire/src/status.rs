//! The counts that the operator may see. This file is the whole allow-list, apart from the signed
//! usage totals. None holds text, and none counts the tokens of one request.

use std::time::Duration;

use anchorite_protocol::TenantId;
use serde::{Deserialize, Serialize};

/// With traffic shaping, what depends on a request's length is reported no more often than this:
/// usage, refusals and sealed memory. The host chooses no part of it.
pub const SHAPED_INTERVAL: Duration = Duration::from_secs(60);

/// Blocks are reported in multiples of this, so that a count does not give a prompt's length.
const BLOCK_STEP: u64 = 16;

/// The size of these blocks, with their number rounded up.
pub fn coarse_bytes(bytes: u64, blocks: usize) -> u64 {
    let blocks = blocks as u64;
    bytes.checked_div(blocks).unwrap_or(0) * blocks.next_multiple_of(BLOCK_STEP)
}

/// What a cell is doing now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub connections: u32,
    pub running: u32,
    pub queued: u32,
    /// Since the last report.
    pub refusals: Refusals,
}

/// Requests that got no answer from the model, by the class of their status.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusals {
    /// 401 and 403.
    pub unauthorized: u32,
    /// 429.
    pub over_quota: u32,
    /// Any other 4xx.
    pub invalid: u32,
    /// 5xx, and streams that ended in an error.
    pub failed: u32,
}

impl Refusals {
    pub fn add(&mut self, more: Self) {
        self.unauthorized = self.unauthorized.saturating_add(more.unauthorized);
        self.over_quota = self.over_quota.saturating_add(more.over_quota);
        self.invalid = self.invalid.saturating_add(more.invalid);
        self.failed = self.failed.saturating_add(more.failed);
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EngineState {
    #[default]
    None,
    /// In the queue for an engine.
    Waiting,
    Leased,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    pub cell: bool,
    pub engine: EngineState,
    pub load: Load,
}

/// From the supervisor, each second: the tenants that have any activity.
pub type Activities = Vec<(TenantId, Activity)>;

/// From the vault, each second: about how many bytes of sealed blocks each tenant has in the guest.
pub type SealedMemory = Vec<(TenantId, u64)>;
