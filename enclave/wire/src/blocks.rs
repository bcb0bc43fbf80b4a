//! Between a cell and the vault. Only ciphertext and keyed hashes cross, and no message names a
//! tenant: the supervisor ties each link to one.

use serde::{Deserialize, Serialize};

use crate::{engine::MAX_BLOCK_BYTES, frame::Message};

/// A block with its header and tag.
pub const MAX_SEALED_BYTES: usize = MAX_BLOCK_BYTES + 256;

pub type BlockName = [u8; 32];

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
}

#[derive(Serialize, Deserialize)]
pub enum FromVault {
    /// The next block of a `Get`, as the payload.
    Block { request: u64 },
    /// Ends each `Get` and `Forget`.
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
