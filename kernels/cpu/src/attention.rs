//! Causal attention over paged KV.
//!
//! A sequence is cut into spans at fixed positions, and the spans are assigned in turn to a fixed
//! number of splits. Each split keeps a running softmax, and the splits are merged in order. One
//! deep sequence thus spreads over threads, with the same sums in prefill as in decoding.

use std::{io, ops::Range};

use anchorite_model::{
    BLOCK_TOKENS, Batch, Heads, Row, WIDE_HEAD_DIM,
    format::PANEL,
    layout::{AttentionWeights, Layout},
};
use half::f16;

use crate::{
    MAX_ROWS,
    buffer::Buffer,
    cache,
    isa::Isa,
    operands::{HALF_PANELS, Halves, Strided, Strip, TILE},
    paced::PacedPool,
    vector,
};

const SPAN_BLOCKS: usize = 8;
const SPAN: usize = SPAN_BLOCKS * BLOCK_TOKENS;
const SPLITS: usize = 4;
/// After its weighted values, a partial result holds its largest score and its sum of weights.
const TRAILER: usize = 8;

/// Queries are numbered `row * group + head`, among the heads that share one KV head.
pub struct Attention {
    isa: Isa,
    block_bytes: usize,
    pub cache: Buffer<f16>,
    /// For each row, the cosine of each frequency at its position, and then the sines.
    rope_cos_sin: Buffer<f32>,
    frequencies: usize,
    /// `[KV head][query]`.
    queries: Buffer<f32>,
    /// `[KV head][split][query]`.
    partials: Buffer<f32>,
    /// Runs of one sequence's queries, which read its KV together.
    tiles: Vec<Range<usize>>,
}

impl Attention {
    pub fn new(isa: Isa, layout: &Layout, blocks: usize) -> io::Result<Self> {
        let model = &layout.description;
        let most = |need: fn(Heads) -> usize| MAX_ROWS * model.most(|it| need(it.attention.heads));
        Ok(Self {
            isa,
            block_bytes: model.block_bytes(),
            cache: Buffer::new(blocks * model.block_bytes() / 2)?.prefer_huge_pages(),
            rope_cos_sin: Buffer::new(MAX_ROWS * 2 * layout.frequencies.len)?,
            frequencies: layout.frequencies.len,
            queries: Buffer::new(most(Heads::query_width))?,
            partials: Buffer::new(SPLITS * most(|heads| heads.query * (heads.dim + TRAILER)))?,
            tiles: Vec::with_capacity(most(Heads::group)),
        })
    }

    /// Works out the angles that all layers of a step share.
    pub fn turn(&mut self, batch: &Batch, frequencies: &[f32]) {
        let rows = batch.rows().iter().zip(self.rope_cos_sin.chunks_mut(2 * frequencies.len()));
        for (row, rope_cos_sin) in rows {
            for (index, frequency) in frequencies.iter().enumerate() {
                let (sin, cos) = (row.position as f32 * frequency).sin_cos();
                (rope_cos_sin[index], rope_cos_sin[frequencies.len() + index]) = (cos, sin);
            }
        }
    }

    /// Finishes each row's projections, keeps its queries, and writes its KV to the cache.
    pub fn store(
        &mut self,
        threads: &mut PacedPool,
        batch: &Batch,
        layer: &AttentionWeights,
        weights: &[u8],
        projections: &mut Buffer<f32>,
    ) {
        let Self { block_bytes, frequencies, .. } = *self;
        let (heads, width, rope_cos_sin) = (layer.reach.heads, layer.qkv.rows, &*self.rope_cos_sin);
        let (dim, group) = (heads.dim, heads.group());
        let (projections, kept, cache) =
            (projections.split(), self.queries.split(), self.cache.split());
        threads.rows(batch.rows().len(), |row| {
            // SAFETY: each row is visited once.
            let projections = unsafe { projections.part(row * width, width) };
            vector::add_scaled(projections, layer.qkv_bias.of(weights), 1.0);
            let cosines = &rope_cos_sin[row * 2 * frequencies + layer.rope_at..];
            let finish = |head: &mut [f32], which_norm: usize| {
                if let Some(norm) = layer.qk_norms.map(|norms| norms[which_norm]) {
                    vector::rms_norm(head, norm.weight.of(weights), norm.epsilon);
                }
                vector::rotate(head, cosines, &cosines[frequencies..]);
            };
            let Row { position, table, .. } = batch.rows()[row];
            let block = batch.tables()[table as usize + position as usize / BLOCK_TOKENS];
            let value = &mut [0.0; WIDE_HEAD_DIM][..dim];
            for head in 0..heads.kv {
                // SAFETY: these queries are this row's.
                let kept = unsafe { kept.part((head * MAX_ROWS + row) * group * dim, group * dim) };
                kept.copy_from_slice(&projections[head * group * dim..][..group * dim]);
                kept.chunks_exact_mut(dim).for_each(|query| finish(query, 0));
                value.copy_from_slice(&projections[layer.values_at + head * dim..][..dim]);
                if let Some(norm) = layer.value_norm {
                    vector::rms_norm(value, &[1.0; WIDE_HEAD_DIM], norm.epsilon);
                }
                let key = &mut projections[heads.query_width() + head * dim..][..dim];
                finish(key, 1);
                let at = cache::keys_at(block_bytes, block, layer, head);
                // SAFETY: `Cpu::forward` refuses a batch in which two rows have one slot.
                unsafe { cache::store(&cache, at, position as usize % BLOCK_TOKENS, key, value) };
            }
        });
    }

    /// Computes every partial result of a layer.
    pub fn attend(&mut self, threads: &mut PacedPool, batch: &Batch, layer: &AttentionWeights) {
        let (heads, window) = (layer.reach.heads, layer.reach.window);
        let (dim, group) = (heads.dim, heads.group());
        self.tiles.clear();
        let mut start = 0;
        for sequence in batch.rows().chunk_by(|a, b| a.table == b.table) {
            let end = start + sequence.len() * group;
            self.tiles.extend((start..end).step_by(TILE).map(|first| first..end.min(first + TILE)));
            start = end;
        }
        let Self { isa, block_bytes, ref tiles, .. } = *self;
        let (cache, queries, partials) =
            (self.cache.as_chunks().0, &*self.queries, self.partials.split());
        let deepest = batch.rows().iter().map(|row| row.position as usize).max().unwrap_or(0);
        let splits = splits(deepest);
        // A float multiply-add costs two of the integer ones, and there is one each for K and V.
        let cost = 4 * TILE * dim * (deepest + 1).min(window).div_ceil(splits);
        threads.run(heads.kv * splits * tiles.len(), cost, |item| {
            let (tile, rest) = (&tiles[item % tiles.len()], item / tiles.len());
            let (head, split) = (rest / splits, rest % splits);
            let mut positions = [0; TILE];
            for (position, query) in positions.iter_mut().zip(tile.clone()) {
                *position = batch.rows()[query / group].position as usize;
            }
            let task = Task {
                isa,
                block_bytes,
                cache,
                table: &batch.tables()[batch.rows()[tile.start / group].table as usize..],
                layer,
                head,
                positions: &positions[..tile.len()],
                queries: &queries[(head * MAX_ROWS * group + tile.start) * dim..],
            };
            let at = partial_at(heads, head, split, tile.start);
            // SAFETY: each item has its own head, split and queries.
            task.run(split, unsafe { partials.part(at, tile.len() * (dim + TRAILER)) });
        });
    }

    /// Merges one row's partial results into the output of all its heads. `sinks` may be empty.
    pub fn merge(
        &self,
        batch: &Batch,
        layer: &AttentionWeights,
        sinks: &[f32],
        row: usize,
        out: &mut [f32],
    ) {
        let (heads, scale) = (layer.reach.heads, layer.score_scale);
        let (dim, group) = (heads.dim, heads.group());
        let splits = splits(batch.rows()[row].position as usize);
        out.fill(0.0);
        for (head, out) in out.chunks_exact_mut(dim).enumerate() {
            let at = |split| partial_at(heads, head / group, split, row * group + head % group);
            let partials = (0..splits).map(|split| &self.partials[at(split)..][..dim + TRAILER]);
            let most = partials.clone().map(|partial| partial[dim]).fold(f32::MIN, f32::max);
            let weight = |partial: &[f32]| vector::exp((partial[dim] - most) * scale);
            let sink = sinks.get(head).map_or(0.0, |sink| vector::exp(sink - most * scale));
            let seen: f32 =
                partials.clone().map(|partial| weight(partial) * partial[dim + 1]).sum();
            let total = seen + sink;
            partials.for_each(|partial| vector::add_scaled(out, partial, weight(partial) / total));
        }
    }
}

/// How many splits have a span that starts at or before `position`.
fn splits(position: usize) -> usize {
    SPLITS.min(position / SPAN + 1)
}

fn partial_at(heads: Heads, head: usize, split: usize, query: usize) -> usize {
    ((head * SPLITS + split) * MAX_ROWS * heads.group() + query) * (heads.dim + TRAILER)
}

/// One tile of queries against one KV head.
struct Task<'a> {
    isa: Isa,
    block_bytes: usize,
    cache: &'a [[f16; PANEL]],
    table: &'a [u32],
    layer: &'a AttentionWeights,
    head: usize,
    /// Of each query, never falling.
    positions: &'a [usize],
    queries: &'a [f32],
}

impl Task<'_> {
    fn run(&self, split: usize, partials: &mut [f32]) {
        let (dim, rows) = (self.layer.reach.heads.dim, self.positions.len());
        for partial in partials.chunks_exact_mut(dim + TRAILER) {
            partial.fill(0.0);
            partial[dim] = f32::MIN;
        }
        let (first, end) = (self.visible(0).start, self.visible(rows - 1).end);
        let starts = (split * SPAN..end).step_by(SPLITS * SPAN);
        for start in starts.filter(|start| start + SPAN > first) {
            let len = SPAN.min(end - start);
            let blocks = len.div_ceil(BLOCK_TOKENS);
            let mut scores = [0.0; TILE * SPAN];
            // The keys and values of each block, and the keys that this split reads next.
            let mut pages = [(&self.cache[..0], &self.cache[..0]); SPAN_BLOCKS];
            let mut keys = [Strip::default(); SPAN_BLOCKS];
            for (block, (both, later)) in pages[..blocks].iter_mut().enumerate() {
                let at = start + block * BLOCK_TOKENS;
                *both = self.pages(at);
                *later =
                    if at + SPLITS * SPAN < end { self.pages(at + SPLITS * SPAN) } else { both };
                let (columns, upcoming) = both.split_at(dim);
                keys[block] = Strip { columns, upcoming };
            }
            let input = Strided { values: self.queries, stride: dim };
            let out = Strided { values: &mut scores[..], stride: SPAN };
            self.isa.accumulate(Halves { strips: &keys[..blocks], pieces: 1 }, rows, input, out);
            for (row, partial) in partials.chunks_exact_mut(dim + TRAILER).enumerate() {
                self.update_softmax(
                    row,
                    start,
                    &mut scores[row * SPAN..][..blocks * BLOCK_TOKENS],
                    partial,
                );
            }
            for first in (0..dim).step_by(HALF_PANELS * PANEL) {
                let offsets = (first..dim).step_by(PANEL).take(HALF_PANELS);
                let mut strips = [Strip::default(); HALF_PANELS * SPAN_BLOCKS];
                let strips = &mut strips[..offsets.len() * blocks];
                for (offset, strips) in offsets.zip(strips.chunks_exact_mut(blocks)) {
                    for (block, (both, later)) in pages[..blocks].iter().enumerate() {
                        let tokens = BLOCK_TOKENS.min(len - block * BLOCK_TOKENS);
                        let columns = &both[dim + offset..][..tokens];
                        strips[block] = Strip { columns, upcoming: &later[offset..] };
                    }
                }
                let input = Strided { values: &scores[..], stride: SPAN };
                let out = Strided { values: &mut partials[first..], stride: dim + TRAILER };
                self.isa.accumulate(Halves { strips, pieces: blocks }, rows, input, out);
            }
        }
    }

    /// Turns a span's scores into weights, and brings the running result to the same scale.
    /// A token that the query cannot see weighs exactly 0, so it changes no sum.
    fn update_softmax(&self, row: usize, start: usize, scores: &mut [f32], partial: &mut [f32]) {
        let dim = self.layer.reach.heads.dim;
        let within = |position: usize| position.saturating_sub(start).min(scores.len());
        let (first, end) = (within(self.visible(row).start), within(self.visible(row).end));
        scores[..first].fill(f32::NEG_INFINITY);
        scores[end..].fill(f32::NEG_INFINITY);
        let most = vector::largest(scores).max(partial[dim]);
        let fade = vector::exp((partial[dim] - most) * self.layer.score_scale);
        partial[..dim].iter_mut().for_each(|value| *value *= fade);
        partial[dim] = most;
        partial[dim + 1] =
            partial[dim + 1] * fade + vector::exponentiate(scores, most, self.layer.score_scale);
    }

    fn visible(&self, row: usize) -> Range<usize> {
        let end = self.positions[row] + 1;
        end.saturating_sub(self.layer.reach.window)..end
    }

    /// The page of keys that holds `position`, and the page of values after it.
    fn pages(&self, position: usize) -> &[[f16; PANEL]] {
        let block = self.table[position / BLOCK_TOKENS];
        let at = cache::keys_at(self.block_bytes, block, self.layer, self.head);
        &self.cache[at..][..2 * self.layer.reach.heads.dim]
    }
}
