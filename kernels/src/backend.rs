//! What an engine asks of a device.

use std::io;

use crate::Config;

/// The most tokens in one step.
pub const MAX_ROWS: usize = 96;
/// The most tokens of one step that get logits.
pub const MAX_OUTPUTS: usize = 64;

/// Called before each piece of compute. May block, and returns how many threads to use.
pub type Checkpoint<'a> = &'a mut dyn FnMut() -> usize;

/// A model on a device, with a fixed number of KV blocks.
pub trait Backend {
    fn config(&self) -> &Config;

    /// Blocks are numbered from 0 up to this.
    fn blocks(&self) -> usize;

    /// Stores the KV of every row, and returns `vocab` logits for each output.
    fn forward(&mut self, batch: &Batch, checkpoint: Checkpoint) -> io::Result<&[f32]>;

    /// Appends a block's bytes.
    fn read_block(&mut self, block: u32, bytes: &mut Vec<u8>) -> io::Result<()>;

    /// Takes bytes that `read_block` gave.
    fn write_block(&mut self, block: u32, bytes: &[u8]) -> io::Result<()>;

    /// Erases these blocks, and all that earlier steps left in working memory.
    fn wipe(&mut self, blocks: std::ops::Range<u32>) -> io::Result<()>;
}

/// One token of a step.
#[derive(Clone, Copy)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    /// Where its sequence's blocks start in [`Batch::tables`].
    pub table: u32,
}

/// The work of one step, in flat arrays that a device can take in one copy.
#[derive(Default)]
pub struct Batch {
    rows: Vec<Row>,
    tables: Vec<u32>,
    outputs: Vec<u32>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.rows.clear();
        self.tables.clear();
        self.outputs.clear();
    }

    /// Adds a sequence's `tokens`, from position `start`, with logits for the last `outputs`.
    /// `blocks` covers the sequence from its beginning. No other sequence of the batch may use
    /// a block that these tokens fall in.
    pub fn push(&mut self, tokens: &[u32], start: usize, blocks: &[u32], outputs: usize) {
        let table = self.tables.len() as u32;
        self.tables.extend_from_slice(blocks);
        let row = |(&token, position)| Row { token, position, table };
        self.rows.extend(tokens.iter().zip(start as u32..).map(row));
        self.outputs.extend((self.rows.len() - outputs) as u32..self.rows.len() as u32);
    }

    pub fn rows(&self) -> &[Row] {
        &self.rows
    }

    pub fn tables(&self) -> &[u32] {
        &self.tables
    }

    /// The rows that get logits, in rising order.
    pub fn outputs(&self) -> &[u32] {
        &self.outputs
    }
}
