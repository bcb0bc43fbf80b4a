//! The CPU backend.

mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
mod buffer;
mod cache;
mod isa;
mod linear;
mod pool;
mod portable;
mod team;

use std::{collections::BTreeMap, io, ops::Range};

use self::attention::Attention;
use self::buffer::Buffer;
pub use self::isa::Isa;
use self::linear::{Linear, Output};
use self::pool::Pool;
use self::team::Team;
use crate::layout::{Layout, Vector};
use crate::panel::{self, PANEL};
use crate::sampling::{Action, Ask, Logits, Scored, Scratch};
use crate::{Backend, Batch, Checkpoint, Config, Format, Limits, MAX_OUTPUTS, MAX_ROWS, vector};

/// The cache is address space until it is used, but even that has an end.
const MAX_KV_BYTES: u64 = 1 << 40;

pub struct Cpu<'w> {
    weights: &'w [u8],
    isa: Isa,
    layout: Layout,
    blocks: usize,
    pool: Pool,
    linear: Linear<'w>,
    attention: Attention,
    residual: Buffer<f32>,
    /// The QKV projections, and later the MLP's inner layer.
    inner: Buffer<f32>,
    logits: Buffer<f32>,
    shelves: BTreeMap<u32, Vec<f32>>,
    scratch: Scratch,
}

impl<'w> Cpu<'w> {
    /// KV memory is taken as blocks are first written, up to `kv_bytes`.
    pub fn new(weights: &'w [u8], isa: Isa, threads: usize, kv_bytes: u64) -> io::Result<Self> {
        let layout = Layout::read(weights)?;
        let config = &layout.config;
        if config.format == Format::Bf16Rows {
            return Err(invalid("these weights are packed for a GPU"));
        }
        let blocks = kv_bytes.min(MAX_KV_BYTES) as usize / config.block_bytes();
        let widest = config.hidden.max(config.intermediate).max(config.qkv_width());
        Ok(Self {
            weights,
            isa,
            blocks,
            pool: Pool::new(threads)?,
            linear: Linear::new(isa, weights, widest)?,
            attention: Attention::new(isa, config, blocks.max(1))?,
            residual: Buffer::new(MAX_ROWS * config.hidden)?,
            inner: Buffer::new(MAX_ROWS * widest)?,
            logits: Buffer::new(MAX_OUTPUTS * config.vocab)?,
            shelves: BTreeMap::new(),
            scratch: Scratch::default(),
            layout,
        })
    }

    fn block(&mut self, block: u32) -> io::Result<&mut [u8]> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut self.attention.cache);
        let mut blocks = bytes.chunks_exact_mut(self.layout.config.block_bytes());
        blocks.nth(block as usize).ok_or_else(|| invalid("no such KV block"))
    }

    /// Stores the KV of every row, and returns `vocab` logits for each output.
    pub fn forward(&mut self, batch: &Batch, checkpoint: Checkpoint) -> io::Result<&[f32]> {
        if !batch.fits(self.layout.config.vocab, self.blocks, MAX_ROWS) {
            return Err(invalid("malformed batch"));
        }
        let Self { weights, layout, pool, linear, attention, residual, inner, logits, .. } = self;
        let Config { hidden, intermediate, vocab, norm_epsilon, .. } = layout.config;
        let team = &mut Team::new(pool, checkpoint);
        let normed = |residual: &[f32], gains: Vector, row: usize, out: &mut [f32]| {
            out.copy_from_slice(&residual[row * hidden..][..hidden]);
            vector::rms_norm(out, gains.of(weights), norm_epsilon);
        };

        attention.plan(batch, layout.frequencies.of(weights));
        for (row, out) in batch.rows().iter().zip(residual.chunks_exact_mut(hidden)) {
            let panel = &weights[layout.embedding.panel(row.token as usize / PANEL)];
            panel::unpack_row(layout.embedding.format, panel, row.token as usize % PANEL, out);
        }
        let (mut rows, outputs) = (batch.rows().len(), batch.outputs());
        for (index, layer) in layout.layers.iter().enumerate() {
            team.checkpoint();
            linear.load(team, &layer.qkv, rows, |row, out| {
                normed(residual, layer.attention_norm, row, out)
            });
            linear.apply(team, &layer.qkv, Output::Store, inner);
            attention.store(team, batch, (index, layer), weights, inner);

            // With the last KV stored, only the rows that get logits matter.
            let last = index + 1 == layout.layers.len();
            if last {
                rows = outputs.len();
                if rows == 0 {
                    return Ok(&[]);
                }
                for (to, from) in outputs.iter().map(|&row| row as usize * hidden).enumerate() {
                    residual.copy_within(from..from + hidden, to * hidden);
                }
            }
            attention.attend(team, batch, index);
            linear.load(team, &layer.attention_out, rows, |row, out| {
                attention.merge(batch, if last { outputs[row] as usize } else { row }, out);
            });
            linear.apply(team, &layer.attention_out, Output::Add, residual);

            linear.load(team, &layer.gate_up, rows, |row, out| {
                normed(residual, layer.mlp_norm, row, out)
            });
            linear.apply(team, &layer.gate_up, Output::SwiGlu, inner);
            linear.load(team, &layer.down, rows, |row, out| {
                out.copy_from_slice(&inner[row * intermediate..][..intermediate]);
            });
            linear.apply(team, &layer.down, Output::Add, residual);
        }
        team.checkpoint();
        linear.load(team, &layout.output, rows, |row, out| {
            normed(residual, layout.final_norm, row, out)
        });
        linear.apply(team, &layout.output, Output::Store, logits);
        Ok(&logits[..rows * vocab])
    }
}

impl Backend for Cpu<'_> {
    fn config(&self) -> &Config {
        &self.layout.config
    }

    fn limits(&self) -> Limits {
        Limits { rows: MAX_ROWS, prefill_beside_decode: 32, blocks_in_a_copy: 1 }
    }

    fn blocks(&self) -> usize {
        self.blocks
    }

    fn step(
        &mut self,
        batch: &Batch,
        asks: &[Ask],
        checkpoint: Checkpoint,
    ) -> io::Result<Vec<Option<Scored>>> {
        let vocab = self.layout.config.vocab;
        if !asks.iter().all(|ask| ask.fits(vocab, batch.outputs().len(), usize::MAX)) {
            return Err(invalid("malformed batch"));
        }
        if !batch.rows().is_empty() {
            self.forward(batch, checkpoint)?;
        }
        let Self { logits, shelves, scratch, .. } = self;
        let answer = |ask: &Ask| {
            if ask.logits != Logits::Output(0) {
                checkpoint();
            }
            let logits = match ask.logits {
                Logits::Output(index) => &logits[index as usize * vocab..][..vocab],
                Logits::Shelf(shelf) => shelves.get(&shelf)?,
            };
            let Action::Shelve(shelf) = ask.action else {
                return scratch.answer(logits, &ask.action);
            };
            shelves.insert(shelf, logits.to_vec());
            None
        };
        Ok(asks.iter().map(answer).collect())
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

    fn erase_shelf(&mut self, shelf: u32) -> io::Result<()> {
        self.shelves.remove(&shelf);
        Ok(())
    }

    fn wipe(&mut self, blocks: Range<u32>, shelves: Range<u32>) -> io::Result<()> {
        let mut fresh = Self::new(self.weights, self.isa, 1, 0)?;
        fresh.shelves.extend(self.shelves.extract_if(.., |shelf, _| !shelves.contains(shelf)));
        std::mem::swap(&mut fresh.pool, &mut self.pool);
        std::mem::swap(&mut fresh.attention.cache, &mut self.attention.cache);
        *self = Self { blocks: self.blocks, ..fresh };
        let values = self.layout.config.block_bytes() / 2;
        self.attention.cache.erase(blocks.start as usize * values..blocks.end as usize * values);
        Ok(())
    }
}

fn invalid(what: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, what)
}
