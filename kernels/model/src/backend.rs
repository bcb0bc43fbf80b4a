//! What an engine asks of a device.

use std::{io, ops::Range, time::Duration};

use crate::adapter::{Adapter, AdapterId};
use crate::sampling::{LogitsRequest, Scored};
use crate::{BLOCK_TOKENS, Description};

/// Every backend gives logits to at least this many tokens of one step.
pub const LEAST_OUTPUTS: usize = 64;

/// How many jobs each of `lanes` lanes may run at once. Each job has a slot for saved logits.
pub fn lane_jobs(outputs: usize, lanes: usize) -> usize {
    (outputs / lanes).max(LEAST_OUTPUTS)
}

/// A backend calls this every few milliseconds of a step. It blocks while the engine has no cores,
/// and returns how many threads to use until the next call.
pub type Checkpoint<'a> = &'a mut dyn FnMut() -> usize;

/// The sizes of work that suit a device.
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// The most tokens in one step.
    pub rows: usize,
    /// The most of those that get logits.
    pub outputs: usize,
    /// Prompt tokens in a step that also decodes, which bounds the pause in those streams.
    pub prefill_beside_decode: usize,
    /// KV blocks that are worth reading out together.
    pub blocks_in_a_copy: usize,
    /// Whether the device works while the caller goes on: [`Backend::begin_step`] and [`Backend::begin_reading`].
    pub is_asynchronous: bool,
    /// What a block's tokens have lately taken to compute, on a device that may beat a restore.
    pub block_time: Option<Duration>,
}

/// A model on a device, with a fixed number of KV blocks. Logits never leave the device.
pub trait Backend {
    fn description(&self) -> &Description;

    fn limits(&self) -> Limits;

    /// Blocks are numbered from 0 up to this.
    fn blocks(&self) -> usize;

    /// Runs the forward pass over `batch`, which stores the KV of each row, and then carries out
    /// `requests` on the logits. The batch may be empty, when every request is about saved logits.
    ///
    /// There is one result for each request, in order. It is `None` for [`Action::Save`], and where
    /// the logits are not all finite or the mask leaves no token. An error means that the batch
    /// was malformed or the device has failed, and the engine must end.
    ///
    /// [`Action::Save`]: crate::sampling::Action::Save
    fn step(
        &mut self,
        batch: &Batch,
        requests: &[LogitsRequest],
        checkpoint: Checkpoint,
    ) -> io::Result<Vec<Option<Scored>>>;

    /// Queues a step behind any that have begun. Other calls take effect after it.
    fn begin_step(&mut self, _batch: &Batch, _requests: &[LogitsRequest]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// The results of the oldest step that has begun, as `step` would have given them.
    fn end_step(&mut self, _checkpoint: Checkpoint) -> io::Result<Vec<Option<Scored>>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Gives the bytes of each block in turn to `take`, with its index in `blocks`.
    fn read_blocks(&mut self, blocks: &[u32], take: &mut dyn FnMut(usize, &[u8]))
    -> io::Result<()>;

    /// Starts to read out one copy's blocks, which may be changed or erased at once.
    fn begin_reading(&mut self, _blocks: &[u32]) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Gives those blocks to `take`, as `read_blocks` would have.
    fn end_reading(&mut self, _take: &mut dyn FnMut(usize, &[u8])) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Takes bytes that `read_blocks` gave.
    fn write_block(&mut self, block: u32, bytes: &[u8]) -> io::Result<()>;

    fn erase_block(&mut self, block: u32) -> io::Result<()>;

    fn erase_saved_logits(&mut self, slot: u32) -> io::Result<()>;

    /// Lets batches name this adapter. Together they must be within the quota that the engine started with.
    fn add_adapter(&mut self, id: AdapterId, adapter: Adapter) -> io::Result<()>;

    /// Erases it, after the steps that have begun.
    fn erase_adapter(&mut self, id: AdapterId) -> io::Result<()>;

    /// Erases these blocks and saved logits, and all that earlier steps left in working memory.
    fn wipe(&mut self, blocks: Range<u32>, saved_logits: Range<u32>) -> io::Result<()>;
}

/// One token of a step.
#[derive(Clone, Copy)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    /// Where its sequence's blocks start in [`Batch::tables`].
    pub table: u32,
    pub adapter: Option<AdapterId>,
}

/// The work of one step, in flat arrays that a device can take in one copy.
#[derive(Default)]
pub struct Batch {
    rows: Vec<Row>,
    tables: Vec<u32>,
    outputs: Vec<u32>,
    followers: Vec<(usize, usize)>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.rows.clear();
        self.tables.clear();
        self.outputs.clear();
        self.followers.clear();
    }

    /// Adds a sequence's `tokens`, from position `start`, with logits for the last `outputs`.
    /// `blocks` covers the sequence from its beginning. No other sequence of the batch may use
    /// a block that these tokens fall in.
    pub fn push(&mut self, tokens: &[u32], start: usize, blocks: &[u32], outputs: usize) {
        let table = self.tables.len() as u32;
        self.tables.extend_from_slice(blocks);
        let row = |(&token, position)| Row { token, position, table, adapter: None };
        self.rows.extend(tokens.iter().zip(start as u32..).map(row));
        self.outputs.extend((self.rows.len() - outputs) as u32..self.rows.len() as u32);
    }

    /// Adds an output row for a token that is not known yet: the answer to this request of the step
    /// before. Only for [`Backend::begin_step`], and with no wipe between the two.
    pub fn follow(&mut self, request: usize, position: usize, blocks: &[u32]) {
        self.followers.push((self.rows.len(), request));
        self.push(&[0], position, blocks, 1);
    }

    /// Has the sequence that was added last run with this adapter.
    pub fn adapt(&mut self, adapter: Option<AdapterId>) {
        let sequence = self.rows.chunk_by_mut(|a, b| a.table == b.table).next_back();
        sequence.into_iter().flatten().for_each(|row| row.adapter = adapter);
    }

    /// Each row that `follow` added, and its request.
    pub fn followers(&self) -> &[(usize, usize)] {
        &self.followers
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    /// That of each row which has one.
    pub fn adapters(&self) -> impl Iterator<Item = AdapterId> {
        self.rows.iter().filter_map(|row| row.adapter)
    }

    pub fn tables(&self) -> &[u32] {
        &self.tables
    }

    /// The rows that get logits, in rising order.
    pub fn outputs(&self) -> &[u32] {
        &self.outputs
    }

    /// Whether the batch is within these bounds, and each row has a KV slot to itself.
    pub fn fits(&self, vocab: usize, blocks: usize, rows: usize, outputs: usize) -> bool {
        let slot = |row: &Row| {
            let position = row.position as usize;
            let block = self.tables.get(row.table as usize + position / BLOCK_TOKENS)?;
            ((row.token as usize) < vocab).then_some((*block, position % BLOCK_TOKENS))
        };
        let mut slots: Vec<_> = self.rows.iter().filter_map(slot).collect();
        slots.sort_unstable();
        slots.dedup();
        slots.len() == self.rows.len()
            && self.rows.len() <= rows
            && self.outputs.len() <= outputs
            && self.tables.iter().all(|&block| (block as usize) < blocks)
    }
}
