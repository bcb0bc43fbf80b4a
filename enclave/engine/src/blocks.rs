//! Who holds which KV block, and which full blocks can be found again. It touches no tensors.

use std::{collections::BTreeMap, ops::Range, time::Instant};

use anchorite_wire::engine::BlockKey;

#[derive(Default)]
struct Block {
    holders: u32,
    /// Set once the block is full. It is read-only from then on.
    key: Option<BlockKey>,
    /// The tokens of a block that a sequence ended in.
    tail: Vec<u32>,
    /// Its entries in `idle` and `unexported`, where it has them.
    released: u64,
    published: u64,
}

/// A block for the cell to seal.
pub struct Export {
    pub id: u32,
    pub key: BlockKey,
    /// Empty for a full block.
    pub tail: Vec<u32>,
}

/// What a block holds when it is allocated.
pub enum Contents {
    Nothing,
    /// Another sequence's KV, to be erased.
    Stale,
    /// Another sequence's KV, to be exported and then erased.
    Unexported(Export),
}

#[derive(Default)]
pub struct Blocks {
    /// Pools that share a backend have ranges of ids that do not overlap.
    first: u32,
    capacity: usize,
    /// Grows only when no earlier block is free, so that memory follows need.
    blocks: Vec<Block>,
    free: Vec<u32>,
    /// Free too, but not yet erased.
    stale: Vec<u32>,
    by_digest: BTreeMap<[u8; 32], u32>,
    /// Full blocks that nobody holds, and since when, oldest first.
    idle: BTreeMap<u64, (u32, Instant)>,
    /// Full blocks that the cell has not seen, parents first.
    unexported: BTreeMap<u64, (u32, BlockKey)>,
    clock: u64,
}

impl Blocks {
    pub fn new(ids: Range<u32>) -> Self {
        Self { first: ids.start, capacity: ids.len(), ..Self::default() }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// The blocks that have ever been written.
    pub fn used(&self) -> Range<u32> {
        self.first..self.first + self.blocks.len() as u32
    }

    /// How many blocks `allocate` can give.
    pub fn available(&self) -> usize {
        self.capacity - self.blocks.len() + self.free.len() + self.stale.len() + self.idle.len()
    }

    pub fn allocate(&mut self) -> Option<(u32, Contents)> {
        let (id, contents) = if let Some(id) = self.free.pop() {
            (id, Contents::Nothing)
        } else if let Some(id) = self.stale.pop() {
            (id, Contents::Stale)
        } else if self.blocks.len() < self.capacity {
            self.blocks.push(Block::default());
            (self.first + self.blocks.len() as u32 - 1, Contents::Nothing)
        } else {
            let (_, (id, _)) = self.idle.pop_first()?;
            (id, self.unpublish(id).map_or(Contents::Stale, Contents::Unexported))
        };
        self.blocks[(id - self.first) as usize].holders = 1;
        Some((id, contents))
    }

    /// Forgets what an idle block holds. Returns it if it was still to be exported.
    fn unpublish(&mut self, id: u32) -> Option<Export> {
        let old = std::mem::take(&mut self.blocks[(id - self.first) as usize]);
        self.by_digest.remove(&old.key?.digest);
        self.unexported.remove(&old.published).map(|(_, key)| Export { id, key, tail: old.tail })
    }

    /// Takes hold of the full block with this key.
    pub fn find(&mut self, key: &BlockKey) -> Option<u32> {
        let id = *self.by_digest.get(&key.digest)?;
        let block = &mut self.blocks[(id - self.first) as usize];
        block.holders += 1;
        self.idle.remove(&block.released);
        Some(id)
    }

    /// Makes a full block findable. Returns the block to hold from now on: an equal one, if
    /// another sequence got there first.
    pub fn publish(&mut self, id: u32, key: BlockKey, export: bool) -> u32 {
        if let Some(twin) = self.find(&key) {
            self.release(id);
            return twin;
        }
        self.clock += 1;
        let block = &mut self.blocks[(id - self.first) as usize];
        (block.key, block.published) = (Some(key), self.clock);
        self.by_digest.insert(key.digest, id);
        if export {
            self.unexported.insert(self.clock, (id, key));
        }
        id
    }

    /// Keeps a partial block for export. No sequence looks for a tail in the pool.
    pub fn publish_tail(&mut self, id: u32, key: BlockKey, tokens: &[u32]) {
        // An earlier tail of this name is no twin: its later tokens may differ.
        self.by_digest.remove(&key.digest);
        self.publish(id, key, true);
        self.blocks[(id - self.first) as usize].tail = tokens.into();
    }

    pub fn release(&mut self, id: u32) {
        let block = &mut self.blocks[(id - self.first) as usize];
        block.holders -= 1;
        if block.holders == 0 && block.key.is_some() {
            self.clock += 1;
            block.released = self.clock;
            self.idle.insert(self.clock, (id, Instant::now()));
        } else if block.holders == 0 {
            self.stale.push(id);
        }
    }

    /// When the block that has been idle longest was released.
    pub fn idle_since(&self) -> Option<Instant> {
        self.idle.first_key_value().map(|(_, &(_, since))| since)
    }

    /// Frees the idle blocks whose time of release is `expired`, exported or not. Returns all
    /// the free blocks that the caller must now erase.
    pub fn expire(&mut self, expired: impl Fn(Instant) -> bool) -> Vec<u32> {
        while let Some(entry) = self.idle.first_entry().filter(|entry| expired(entry.get().1)) {
            let (id, _) = entry.remove();
            self.unpublish(id);
            self.stale.push(id);
        }
        self.free.extend(&self.stale);
        std::mem::take(&mut self.stale)
    }

    /// The time of release of the oldest idle block that is still to be exported.
    pub fn unexported_since(&self) -> Option<Instant> {
        let blocks =
            self.unexported.values().map(|(id, _)| &self.blocks[(id - self.first) as usize]);
        blocks.filter_map(|block| Some(self.idle.get(&block.released)?.1)).min()
    }

    pub fn has_unexported(&self) -> bool {
        !self.unexported.is_empty()
    }

    /// Only idle blocks: the host can time those that it stores, and so would time the tokens
    /// of a running job.
    pub fn take_unexported(&mut self) -> impl Iterator<Item = Export> {
        let (blocks, first, unexported) = (&self.blocks, self.first, &mut self.unexported);
        let block = move |id: u32| &blocks[(id - first) as usize];
        let idle = unexported.extract_if(.., move |_, (id, _)| block(*id).holders == 0);
        idle.map(move |(_, (id, key))| Export { id, key, tail: block(id).tail.clone() })
    }
}
