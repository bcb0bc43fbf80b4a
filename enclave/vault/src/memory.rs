//! One tenant's sealed blocks in guest memory. The least recently used go first.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap, HashSet},
};

use anchorite_wire::{
    blocks::{BlockName, StorageReach},
    status,
};
use bytes::Bytes;

/// Charged for each block's bookkeeping, so that empty blocks fill a quota too.
const OVERHEAD: u64 = 256;
const MAX_PASSED_ON: u64 = 1 << 14;

pub fn cost(sealed: &Bytes) -> u64 {
    sealed.len() as u64 + OVERHEAD
}

/// A lookup, and the order within it. A prompt is of no use without its first blocks, so of those
/// read or written since one lookup, the last go first.
type Use = (u64, Reverse<u64>);

struct Stored {
    sealed: Bytes,
    reach: StorageReach,
    used_at: Use,
}

#[derive(Default)]
pub struct MemoryTier {
    blocks: HashMap<BlockName, Stored>,
    by_use: BTreeMap<Use, BlockName>,
    /// Blocks that have been read from the host, and were not kept.
    passed_on: HashSet<BlockName>,
    clock: Use,
    bytes: u64,
    quota: u64,
}

impl MemoryTier {
    pub fn set_quota(&mut self, quota: u64) {
        self.quota = quota;
        self.evict();
    }

    /// For the operator, who should not learn the length of a prompt from it.
    pub fn coarse_bytes(&self) -> u64 {
        status::coarse_bytes(self.bytes, self.blocks.len())
    }

    pub fn begin_lookup(&mut self) {
        self.clock.0 += 1;
    }

    pub fn insert(&mut self, name: BlockName, sealed: Bytes, reach: StorageReach) {
        self.remove(&name);
        self.clock.1.0 += 1;
        self.bytes += cost(&sealed);
        self.by_use.insert(self.clock, name);
        self.blocks.insert(name, Stored { sealed, reach, used_at: self.clock });
        self.evict();
    }

    /// For a block that was read. It is kept only from its second reading on: a conversation's blocks may
    /// never be wanted again, and the pages to keep them in would cost a third of a restore's time.
    pub fn offer(&mut self, name: BlockName, sealed: &Bytes, reach: StorageReach) {
        if self.passed_on.remove(&name) {
            self.insert(name, sealed.clone(), reach);
        } else if !self.blocks.contains_key(&name) {
            if self.passed_on.len() as u64 >= (self.quota / cost(sealed)).min(MAX_PASSED_ON) {
                self.passed_on.clear();
            }
            self.passed_on.insert(name);
        }
    }

    pub fn get(&mut self, name: &BlockName) -> Option<Bytes> {
        let Stored { sealed, reach, .. } = self.remove(name)?;
        self.insert(*name, sealed.clone(), reach);
        Some(sealed)
    }

    pub fn remove_where(&mut self, doomed: impl Fn(StorageReach) -> bool) {
        let matching = self.blocks.iter().filter(|(_, block)| doomed(block.reach));
        for name in matching.map(|(name, _)| *name).collect::<Vec<_>>() {
            self.remove(&name);
        }
    }

    fn remove(&mut self, name: &BlockName) -> Option<Stored> {
        let block = self.blocks.remove(name)?;
        self.by_use.remove(&block.used_at);
        self.bytes -= cost(&block.sealed);
        Some(block)
    }

    fn evict(&mut self) {
        while self.bytes > self.quota
            && let Some((_, oldest)) = self.by_use.pop_first()
        {
            self.remove(&oldest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_from_the_host_is_kept_from_its_second_reading() {
        let (block, mut tier) = (Bytes::from(vec![0; 1000]), MemoryTier::default());
        tier.set_quota(2 * cost(&block));
        let kept = [1, 2, 1].map(|n| {
            tier.offer([n; 32], &block, StorageReach::Host);
            tier.get(&[n; 32]).is_some()
        });
        assert_eq!(kept, [false, false, true]);
        (3..99).for_each(|n| tier.offer([n; 32], &block, StorageReach::Host));
        assert!(tier.passed_on.len() <= 2);
    }

    #[test]
    fn the_least_recently_used_block_makes_room() {
        let block = Bytes::from(vec![0; 1000]);
        let mut tier = MemoryTier::default();
        tier.set_quota(2 * cost(&block));
        tier.insert([1; 32], block.clone(), StorageReach::Cell);
        tier.insert([2; 32], block.clone(), StorageReach::Guest);
        tier.begin_lookup();
        tier.get(&[1; 32]);
        tier.insert([3; 32], block.clone(), StorageReach::Guest);
        assert_eq!([1, 2, 3].map(|n| tier.get(&[n; 32]).is_some()), [true, false, true]);
        tier.insert([4; 32], block.clone(), StorageReach::Guest);
        assert!(tier.get(&[4; 32]).is_none(), "a prompt that does not fit keeps its start");

        tier.remove_where(|reach| reach == StorageReach::Cell);
        assert_eq!([1, 3].map(|n| tier.get(&[n; 32]).is_some()), [false, true]);
        assert_eq!(tier.bytes, cost(&block));
        assert_eq!(tier.coarse_bytes(), 16 * cost(&block));
    }
}
