//! Between a cell and the vault. Only ciphertext and keyed hashes cross, and no message names a
//! tenant: the supervisor ties each link to one.

use serde::{Deserialize, Serialize};

use crate::{engine::MAX_BLOCK_BYTES, frame::Message};

/// A block with its header and tag.
pub const MAX_SEALED_BYTES: usize = MAX_BLOCK_BYTES + 256;

pub type BlockName = [u8; 32];

/// The host's name for a tenant's sealed access list. It is no block, so no quota evicts it.
pub const ACCESS_LIST_NAME: BlockName = *b"anchorite sealed access list, v1";

/// A place for one sealed record, which the next replaces.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Slot {
    /// On the host.
    AccessList,
    /// In the guest.
    UserTotals,
}

impl Slot {
    pub fn max_bytes(self) -> usize {
        256 + match self {
            Self::AccessList => anchorite_protocol::PADDED_LIST_BYTES,
            Self::UserTotals => 4 << 20,
        }
    }
}

/// How far a sealed block may travel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum StorageReach {
    /// Its key dies with the cell, so it may too.
    Cell,
    Guest,
    Host,
}

#[derive(Serialize, Deserialize)]
pub enum ToVault {
    /// The sealed block is the payload.
    Put { name: BlockName, reach: StorageReach },
    /// Asks for blocks in order, up to the first that is missing.
    Get { request: u64, names: Vec<BlockName>, reach: StorageReach },
    /// Deletes all of the tenant's blocks, in the guest and on the host.
    Forget { request: u64 },
    /// The sealed record is the payload.
    Keep { request: u64, slot: Slot },
    /// Answered as a `Get` of one block, which is empty if the slot is.
    Recall { request: u64, slot: Slot },
}

#[derive(Serialize, Deserialize)]
pub enum FromVault {
    /// The next block of a `Get`, as the payload.
    Block { request: u64 },
    /// Ends each request.
    Done { request: u64, host_failed: bool },
}

impl Message for ToVault {
    const MAX_HEAD: usize = 4 << 20;
    const MAX_PAYLOAD: usize = MAX_SEALED_BYTES;
}

impl Message for FromVault {
    const MAX_HEAD: usize = 64;
    const MAX_PAYLOAD: usize = MAX_SEALED_BYTES;
}
