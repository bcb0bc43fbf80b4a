//! Packs a step into the one copy that the device gets, and unpacks its answers.

use std::{collections::BTreeMap, mem::offset_of, ops::Range};

use anchorite_model::{
    BLOCK_TOKENS, Batch, Heads, lane_jobs,
    layout::{Layout, Reach},
    sampling::{Action, Choice, Logits, LogitsRequest, MAX_BIASES, Scored},
};
use bytemuck::Pod;

use crate::{
    abi::{
        self, ATTENTION_THREADS, List, NONE, Plan, Row, Split, Tile, Tiling, WARP, WARP_QUERIES,
    },
    adapters::Adapters,
};

/// The rows of the graphs for steps that only decode, and for those that hold a prompt. A step is
/// padded to the next. Every graph adds to an engine's start.
const DECODE_ROWS: [usize; 12] = [0, 1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256];
pub const PREFILL_ROWS: [usize; 9] = [16, 64, 128, 192, 256, 384, 512, 768, 1024];
pub const MAX_OUTPUTS: usize = DECODE_ROWS[DECODE_ROWS.len() - 1];
pub const MAX_ROWS: usize = PREFILL_ROWS[PREFILL_ROWS.len() - 1];
/// Decoding is split among about 8 warps for each SM, and no Hopper die has over 144 of those.
pub const MAX_DECODE_WARPS: usize = 8 * 144;
/// A shorter span would cost more to merge than it saves.
const LEAST_SPAN_PAGES: usize = 4;
pub const MAX_ANSWER_WORDS: usize = MAX_OUTPUTS * (2 + 2 * u8::MAX as usize);

/// Which graph a step needs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub prefill: bool,
    /// With none, the graph only samples.
    pub rows: usize,
    /// Whether any row has an adapter. Other steps then pay nothing for them.
    pub adapted: bool,
}

impl Shape {
    pub fn all() -> impl Iterator<Item = Self> {
        let decode = DECODE_ROWS.into_iter().map(|rows| (false, rows));
        let sizes = decode.chain(PREFILL_ROWS.map(|rows| (true, rows)));
        sizes.flat_map(|(prefill, rows)| {
            [false, true].map(|adapted| Self { prefill, rows, adapted })
        })
    }

    /// The most rows that get logits, and the most that take the decoding kernel.
    pub fn outputs(self) -> usize {
        self.rows.min(MAX_OUTPUTS)
    }
}

/// The queries of a tile. Registers hold two sets of them for each warp only at the specialised widths.
fn tile_queries(heads: Heads) -> usize {
    let sets = if matches!(heads.dim, 64 | 128) { 2 } else { 1 };
    sets * WARP_QUERIES * ATTENTION_THREADS / WARP
}

pub fn max_prefill_tiles(heads: Heads, rows: usize) -> usize {
    rows * heads.group() / tile_queries(heads) + rows
}

pub fn max_decode_tiles(heads: Heads, rows: usize, warps: usize) -> usize {
    (rows + warps.div_ceil(heads.kv)) * heads.group().div_ceil(WARP_QUERIES)
}

/// The largest step that a scheduler can make.
pub fn max_input_bytes(layout: &Layout, lanes: usize, lane_blocks: usize) -> usize {
    let description = &layout.description;
    let table = description.context.div_ceil(BLOCK_TOKENS).min(lane_blocks);
    let tiling = |&Reach { heads, .. }: &Reach| {
        let tiles = max_prefill_tiles(heads, MAX_ROWS)
            + max_decode_tiles(heads, MAX_OUTPUTS, MAX_DECODE_WARPS);
        size_of::<Tiling>() + tiles * size_of::<Tile>() + MAX_OUTPUTS * size_of::<Split>()
    };
    let pairs = description.vocab.min(description.context) + description.vocab.min(MAX_BIASES);
    let request = size_of::<abi::Request>() + 8 * pairs + 4 * description.vocab.div_ceil(32);
    size_of::<Plan>()
        + MAX_ROWS * size_of::<Row>()
        + MAX_ROWS.min(lanes * lane_jobs(MAX_OUTPUTS, lanes)) * 4 * table
        + layout.reaches.iter().map(tiling).sum::<usize>()
        + MAX_OUTPUTS * (4 + request)
}

#[derive(Default)]
pub struct Packed {
    words: Vec<u32>,
    rows: List,
    pub answers: Answers,
}

/// Where the device leaves a step's answers.
#[derive(Clone, Default)]
pub struct Answers {
    /// For each request, where its answer starts and how many alternatives it has.
    places: Vec<(usize, u32)>,
    pub words: usize,
}

impl Answers {
    pub fn tokens(&self, words: &[u32]) -> impl Iterator<Item = u32> {
        self.places.iter().map(|&(at, _)| words[at])
    }

    pub fn unpack(&self, words: &[u32]) -> Vec<Option<Scored>> {
        let answer = |&(at, alternatives): &(usize, u32)| {
            let mut scored = Scored { token: words[at], logprob: None, alternatives: Vec::new() };
            if alternatives != NONE {
                scored.logprob = Some(f32::from_bits(words[at + 1]));
                let pairs = words[at + 2..].as_chunks().0.iter().take(alternatives as usize);
                let pair = |&[token, logprob]: &[u32; 2]| (token, f32::from_bits(logprob));
                scored.alternatives.extend(pairs.map(pair));
            }
            (scored.token != NONE).then_some(scored)
        };
        self.places.iter().map(answer).collect()
    }
}

impl Packed {
    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }

    /// The batch and the requests must fit their bounds. Decoding is split among about `warps` warps.
    pub fn pack(
        &mut self,
        layout: &Layout,
        warps: usize,
        adapters: &Adapters,
        batch: &Batch,
        requests: &[LogitsRequest],
    ) -> Shape {
        *self = Self::default();
        let header = self.append(&[Plan::default()]);
        let tables = self.append(batch.tables());
        let (mut rows, mut prompts, mut decoding) = (Vec::new(), Vec::new(), Vec::new());
        let follows = |a: &anchorite_model::Row, b: &anchorite_model::Row| {
            (a.table, a.position + 1) == (b.table, b.position)
        };
        for sequence in batch.rows().chunk_by(follows) {
            let start = rows.len();
            rows.extend(sequence.iter().enumerate().map(|(index, row)| Row {
                token: row.token,
                position: row.position,
                table: tables.at + row.table,
                last: (index + 1 == sequence.len()).into(),
                adapter: row.adapter.and_then(|id| adapters.start(id)).unwrap_or(NONE),
            }));
            if sequence.len() == 1 && decoding.len() < MAX_OUTPUTS {
                decoding.push(start);
            } else {
                prompts.push(start..rows.len());
            }
        }
        let tiling = |&reach: &Reach| {
            let (decode, splits) = split(reach, warps, &rows, &decoding);
            let prefill = self.append(&prefill_tiles(reach, &rows, &prompts));
            Tiling { prefill, decode: self.append(&decode), splits: self.append(&splits) }
        };
        let tilings: Vec<_> = layout.reaches.iter().map(tiling).collect();
        let requests: Vec<_> = requests
            .iter()
            .map(|request| self.request(layout.description.vocab, request))
            .collect();
        self.rows = self.append(&rows);
        let plan = Plan {
            rows: self.rows,
            outputs: self.append(batch.outputs()),
            tilings: self.append(&tilings),
            requests: self.append(&requests),
        };
        self.words[header.at as usize..tables.at as usize]
            .copy_from_slice(bytemuck::cast_slice(&[plan]));

        let needed = if rows.is_empty() { 0 } else { rows.len().max(requests.len()) };
        let prefill = !prompts.is_empty();
        let sizes = if prefill { &PREFILL_ROWS[..] } else { &DECODE_ROWS };
        Shape {
            prefill,
            adapted: batch.adapters().next().is_some(),
            rows: sizes.iter().copied().find(|&rows| rows >= needed).unwrap_or(MAX_ROWS),
        }
    }

    pub fn set_token(&mut self, row: usize, token: u32) {
        self.words[self.rows.at as usize + (row * size_of::<Row>() + offset_of!(Row, token)) / 4] =
            token;
    }

    fn append<T: Pod>(&mut self, items: &[T]) -> List {
        let list = List { at: self.words.len() as u32, count: items.len() as u32 };
        self.words.extend_from_slice(bytemuck::cast_slice(items));
        list
    }

    fn request(&mut self, vocab: usize, request: &LogitsRequest) -> abi::Request {
        let plain = |action, target| abi::Request { action, target, ..Default::default() };
        let (packed, alternatives) = match &request.action {
            Action::Save(slot) => (plain(abi::SAVE, *slot), None),
            Action::Score { token, alternatives } => {
                (plain(abi::SCORE, *token), Some(*alternatives))
            }
            Action::Choose(choice) => (self.choice(vocab, choice), choice.alternatives),
        };
        let (from_saved, source) = match request.logits {
            Logits::Output(index) => (0, index),
            Logits::Saved(slot) => (1, slot),
        };
        let count = alternatives.map(|count| vocab.min(count.into()));
        let (answer, alternatives) = (self.answers.words, count.map_or(NONE, |count| count as u32));
        self.answers.places.push((answer, alternatives));
        self.answers.words += count.map_or(1, |count| 2 + 2 * count);
        abi::Request { from_saved, source, alternatives, answer: answer as u32, ..packed }
    }

    fn choice(&mut self, vocab: usize, choice: &Choice) -> abi::Request {
        let mut biases = BTreeMap::<u32, f32>::new();
        choice.bias.iter().for_each(|&(token, bias)| *biases.entry(token).or_default() += bias);
        let biases: Vec<_> = biases.iter().map(|(&token, bias)| [token, bias.to_bits()]).collect();
        let counts: Vec<_> = choice.counts.iter().map(|(&token, &count)| [token, count]).collect();
        let mask = choice.mask.unwrap_or_default();
        let fraction = (choice.fraction * 2f64.powi(64)) as u64;
        abi::Request {
            action: abi::CHOOSE,
            top_k: choice.top_k,
            fraction_high: (fraction >> 32) as u32,
            fraction_low: fraction as u32,
            masked: choice.mask.is_some().into(),
            temperature: choice.temperature,
            top_p: choice.top_p,
            // The kernel compares its bits, in which -0 is not 0.
            min_p: choice.min_p.abs(),
            repetition: choice.repetition_penalty,
            presence: choice.presence_penalty,
            frequency: choice.frequency_penalty,
            counts: self.append(&counts),
            biases: self.append(&biases),
            mask: self.append(&mask[..mask.len().min(vocab.div_ceil(32))]),
            ..Default::default()
        }
    }
}

fn prefill_tiles(reach: Reach, rows: &[Row], prompts: &[Range<usize>]) -> Vec<Tile> {
    let (mut tiles, queries) = (Vec::new(), tile_queries(reach.heads));
    for prompt in prompts {
        let [start, end] = [prompt.start, prompt.end].map(|row| row * reach.heads.group());
        let part = |at| tile(reach, rows, at, end.min(at + queries));
        tiles.extend((start..end).step_by(queries).map(part));
    }
    // The longest start first, so that none is left to finish alone.
    tiles.sort_by_key(|tile| std::cmp::Reverse(tile.pages));
    tiles
}

/// These queries of one sequence, with every page that any of them sees.
fn tile(reach: Reach, rows: &[Row], start: usize, end: usize) -> Tile {
    let position = |query: usize| rows[query / reach.heads.group()].position as usize;
    let first_page = (position(start) + 1).saturating_sub(reach.window) / BLOCK_TOKENS;
    Tile {
        first_query: start as u32,
        queries: (end - start) as u32,
        first_page: first_page as u32,
        pages: (position(end - 1) / BLOCK_TOKENS + 1 - first_page) as u32,
    }
}

/// Cuts the decoding rows' pages into spans of one length.
fn split(reach: Reach, warps: usize, rows: &[Row], decoding: &[usize]) -> (Vec<Tile>, Vec<Split>) {
    let group = reach.heads.group();
    let rows: Vec<_> =
        decoding.iter().map(|row| tile(reach, rows, row * group, (row + 1) * group)).collect();
    let pages: usize = rows.iter().map(|row| row.pages as usize).sum();
    let span = (pages * reach.heads.kv).div_ceil(warps).max(LEAST_SPAN_PAGES);
    let (mut tiles, mut splits) = (Vec::new(), Vec::new());
    for whole in rows {
        splits.push(Split {
            row: whole.first_query / whole.queries,
            first_tile: tiles.len() as u32,
            spans: whole.pages.div_ceil(span as u32),
        });
        for query in (0..whole.queries).step_by(WARP_QUERIES) {
            tiles.extend((0..whole.pages).step_by(span).map(|page| Tile {
                first_query: whole.first_query + query,
                queries: (whole.queries - query).min(WARP_QUERIES as u32),
                first_page: whole.first_page + page,
                pages: (whole.pages - page).min(span as u32),
            }));
        }
    }
    (tiles, splits)
}

#[cfg(test)]
mod tests {
    use anchorite_loader::testing::Uniform;

    use super::*;
    use crate::checks::LLAMA_8B;

    /// The device's buffers are sized by these bounds, and it checks none of them.
    #[test]
    fn any_step_stays_within_the_bounds_and_has_a_graph() {
        let mut rng = fastrand::Rng::with_seed(1);
        let blocks: Vec<u32> = (0..8192).collect();
        for _ in 0..200 {
            let (kv_heads, group) = (rng.usize(1..=8), rng.usize(1..=32));
            let window = [37, 4096, 1 << 17][rng.usize(..3)];
            let mut description = Uniform { layers: 2, ..LLAMA_8B }.describe();
            let other = Uniform { heads: kv_heads * group, kv_heads, window, ..LLAMA_8B };
            description.layers[1] = other.describe().layers[0];
            let layout = Layout::uniform(description.clone(), other.format).unwrap();
            let (mut batch, longest) = (Batch::default(), 1 << rng.u32(..8));
            for _ in 0..rng.usize(1..=300) {
                let rows = rng.usize(1..=longest).min(MAX_ROWS - batch.rows().len());
                let start = rng.usize(..description.context - rows);
                let table = &blocks[..(start + rows).div_ceil(BLOCK_TOKENS)];
                batch.push(&vec![1; rows], start, table, 0);
            }
            let (mut packed, warps) = (Packed::default(), rng.usize(1..=MAX_DECODE_WARPS));
            let shape = packed.pack(&layout, warps, &Adapters::default(), &batch, &[]);
            let plan: &Plan = bytemuck::from_bytes(&packed.bytes()[..size_of::<Plan>()]);
            assert!(Shape::all().any(|known| known == shape) && shape.rows >= batch.rows().len());
            let tilings =
                &packed.bytes()[4 * plan.tilings.at as usize..4 * plan.requests.at as usize];
            let tilings: &[Tiling] = bytemuck::cast_slice(tilings);
            assert_eq!(tilings.len(), layout.reaches.len());
            for (tiling, &Reach { heads, .. }) in tilings.iter().zip(&layout.reaches) {
                assert!(tiling.splits.count as usize <= shape.outputs());
                assert!(
                    tiling.decode.count as usize <= max_decode_tiles(heads, shape.outputs(), warps)
                );
                assert!(tiling.prefill.count as usize <= max_prefill_tiles(heads, shape.rows));
            }
            assert!(packed.bytes().len() <= max_input_bytes(&layout, 5, blocks.len()));
        }
    }
}
