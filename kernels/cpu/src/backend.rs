//! An engine's use of the CPU.

use std::{collections::BTreeMap, io, ops::Range};

use anchorite_model::{
    Backend, Batch, Checkpoint, Description, LEAST_OUTPUTS, Limits, Packing,
    adapter::{Adapter, AdapterId},
    layout::Layout,
    sampling::{Action, Logits, LogitsRequest, Scored},
};

use crate::{
    Isa, MAX_ROWS,
    adapters::Adapters,
    operations::{Buffers, Goal, Step},
    paced::PacedPool,
    pool::Pool,
    sampling::Scratch,
};

/// The cache is address space until it is used, but even that has an end.
const MAX_KV_BYTES: u64 = 1 << 40;

pub struct Cpu<'w> {
    weights: &'w [u8],
    isa: Isa,
    layout: Layout,
    blocks: usize,
    pool: Pool,
    buffers: Buffers<'w>,
    saved_logits: BTreeMap<u32, Vec<f32>>,
    scratch: Scratch,
    adapters: Adapters,
}

impl<'w> Cpu<'w> {
    /// KV memory is taken as blocks are first written, up to `kv_bytes`.
    pub fn new(weights: &'w [u8], isa: Isa, threads: usize, kv_bytes: u64) -> io::Result<Self> {
        let layout = Layout::read(weights)?;
        if layout.formats.packing != Packing::Interleaved {
            return Err(invalid("these weights are packed for a GPU"));
        }
        let isa = isa.with_bf16_inputs(layout.formats.bf16_inputs);
        let blocks = kv_bytes.min(MAX_KV_BYTES) as usize / layout.description.block_bytes();
        Ok(Self {
            weights,
            isa,
            blocks,
            pool: Pool::new(threads)?,
            buffers: Buffers::new(isa, weights, &layout, blocks.max(1))?,
            saved_logits: BTreeMap::new(),
            scratch: Scratch::default(),
            adapters: Adapters::new(),
            layout,
        })
    }

    fn block(&mut self, block: u32) -> io::Result<&mut [u8]> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.buffers.attention.cache);
        let mut blocks = bytes.chunks_exact_mut(self.layout.description.block_bytes());
        blocks.nth(block as usize).ok_or_else(|| invalid("no such KV block"))
    }

    /// Stores the KV of every row, and returns `vocab` logits for each output.
    pub fn forward(&mut self, batch: &Batch, checkpoint: Checkpoint) -> io::Result<&[f32]> {
        self.run(batch, Goal::Logits, checkpoint)?;
        Ok(&self.buffers.logits[..batch.outputs().len() * self.layout.description.vocab])
    }

    /// As [`Self::forward`], but returns each output's last state, of `hidden` values.
    pub fn states(&mut self, batch: &Batch, checkpoint: Checkpoint) -> io::Result<&[f32]> {
        self.run(batch, Goal::States, checkpoint)?;
        Ok(&self.buffers.logits[..batch.outputs().len() * self.layout.description.hidden])
    }

    fn run(&mut self, batch: &Batch, goal: Goal, checkpoint: Checkpoint) -> io::Result<()> {
        if !batch.fits(self.layout.description.vocab, self.blocks, MAX_ROWS, LEAST_OUTPUTS)
            || !batch.adapters().all(|id| self.adapters.contains_key(&id))
        {
            return Err(invalid("malformed batch"));
        }
        let Self { weights, layout, pool, buffers, adapters, .. } = self;
        let threads = PacedPool::new(pool, checkpoint);
        anchorite_model::forward(
            layout,
            &mut Step::new(weights, layout, batch, threads, buffers, adapters, goal),
        )
    }
}

impl Backend for Cpu<'_> {
    fn description(&self) -> &Description {
        &self.layout.description
    }

    fn limits(&self) -> Limits {
        Limits {
            rows: self.isa.step_rows(),
            prefill_beside_decode: 32,
            outputs: LEAST_OUTPUTS,
            blocks_in_a_copy: 1,
            is_asynchronous: false,
            block_time: None,
        }
    }

    fn blocks(&self) -> usize {
        self.blocks
    }

    fn step(
        &mut self,
        batch: &Batch,
        requests: &[LogitsRequest],
        checkpoint: Checkpoint,
    ) -> io::Result<Vec<Option<Scored>>> {
        let vocab = self.layout.description.vocab;
        if !requests.iter().all(|request| request.fits(vocab, batch.outputs().len(), usize::MAX)) {
            return Err(invalid("malformed batch"));
        }
        if !batch.rows().is_empty() {
            self.forward(batch, checkpoint)?;
        }
        let Self { buffers: Buffers { logits, .. }, saved_logits, scratch, .. } = self;
        let answer = |request: &LogitsRequest| {
            if request.logits != Logits::Output(0) {
                checkpoint();
            }
            let logits = match request.logits {
                Logits::Output(index) => &logits[index as usize * vocab..][..vocab],
                Logits::Saved(slot) => saved_logits.get(&slot)?,
            };
            let Action::Save(slot) = request.action else {
                return scratch.answer(logits, &request.action);
            };
            saved_logits.insert(slot, logits.to_vec());
            None
        };
        Ok(requests.iter().map(answer).collect())
    }

    fn read_blocks(
        &mut self,
        blocks: &[u32],
        take: &mut dyn FnMut(usize, &[u8]),
    ) -> io::Result<()> {
        for (index, &block) in blocks.iter().enumerate() {
            take(index, self.block(block)?);
        }
        Ok(())
    }

    fn write_block(&mut self, block: u32, bytes: &[u8]) -> io::Result<()> {
        let block = self.block(block)?;
        if block.len() != bytes.len() {
            return Err(invalid("a KV block of the wrong size"));
        }
        block.copy_from_slice(bytes);
        Ok(())
    }

    fn erase_block(&mut self, block: u32) -> io::Result<()> {
        self.block(block).map(|bytes| bytes.fill(0))
    }

    fn erase_saved_logits(&mut self, slot: u32) -> io::Result<()> {
        self.saved_logits.remove(&slot);
        Ok(())
    }

    fn add_adapter(&mut self, id: AdapterId, adapter: Adapter) -> io::Result<()> {
        self.adapters.insert(id, adapter);
        Ok(())
    }

    fn erase_adapter(&mut self, id: AdapterId) -> io::Result<()> {
        self.adapters.remove(&id);
        Ok(())
    }

    fn wipe(&mut self, blocks: Range<u32>, saved_logits: Range<u32>) -> io::Result<()> {
        // Working memory is wiped by unmapping it: all but the threads, adapters and cache are made anew.
        let mut fresh = Self::new(self.weights, self.isa, 1, 0)?;
        fresh
            .saved_logits
            .extend(self.saved_logits.extract_if(.., |slot, _| !saved_logits.contains(slot)));
        std::mem::swap(&mut fresh.adapters, &mut self.adapters);
        std::mem::swap(&mut fresh.pool, &mut self.pool);
        std::mem::swap(&mut fresh.buffers.attention.cache, &mut self.buffers.attention.cache);
        *self = Self { blocks: self.blocks, ..fresh };
        let values = self.layout.description.block_bytes() / 2;
        self.buffers
            .attention
            .cache
            .erase(blocks.start as usize * values..blocks.end as usize * values);
        Ok(())
    }
}

fn invalid(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, what)
}
