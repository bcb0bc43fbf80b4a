//! Attention in which every token sees every other, over keys and values that last for one layer.

use std::io;

use anchorite_model::{MAX_HEAD_DIM, format::PANEL};
use half::{f16, slice::HalfFloatSliceExt};

use crate::{
    Isa,
    buffer::{Buffer, Split},
    operands::{HALF_PANELS, Halves, Strided, Strip, TILE},
    paced::PacedPool,
    vector,
};

pub struct FullAttention {
    isa: Isa,
    tokens: usize,
    heads: usize,
    head_dim: usize,
    /// `[token][head][dimension]`
    queries: Buffer<f32>,
    /// `[head][panel of tokens][dimension]`
    keys: Buffer<[f16; PANEL]>,
    /// `[head][panel of dimensions][token]`
    values: Buffer<[f16; PANEL]>,
}

impl FullAttention {
    pub fn new(isa: Isa, tokens: usize, heads: usize, head_dim: usize) -> io::Result<Self> {
        Ok(Self {
            isa,
            tokens,
            heads,
            head_dim,
            queries: Buffer::new(tokens * heads * head_dim)?,
            keys: Buffer::new(heads * tokens.div_ceil(PANEL) * head_dim)?,
            values: Buffer::new(heads * head_dim.div_ceil(PANEL) * tokens)?,
        })
    }

    /// Takes the queries, keys and values of consecutive tokens, before their bias.
    pub fn store(
        &mut self,
        threads: &mut PacedPool,
        first_token: usize,
        rows: &mut [f32],
        bias: &[f32],
    ) {
        let Self { tokens, heads, head_dim, .. } = *self;
        let (width, count, rows) = (heads * head_dim, rows.len() / bias.len(), Split::of(rows));
        let (queries, values) = (self.queries.split(), self.values.split());
        let keys = Split::of(self.keys.as_flattened_mut());
        threads.rows(count, |row| {
            let (token, mut halves) = (first_token + row, vec![f16::ZERO; 2 * width]);
            // SAFETY: each token is visited once, and takes only its own part of each buffer.
            unsafe {
                let row = rows.part(row * 3 * width, 3 * width);
                vector::add_scaled(row, bias, 1.0);
                queries.part(token * width, width).copy_from_slice(&row[..width]);
                halves.convert_from_f32_slice(&row[width..]);
                for head in 0..heads {
                    let (key, value) =
                        (&halves[head * head_dim..], &halves[width + head * head_dim..]);
                    let panel = (head * tokens.div_ceil(PANEL) + token / PANEL) * head_dim;
                    for (column, &half) in (panel..).zip(&key[..head_dim]) {
                        keys.part(column * PANEL + token % PANEL, 1)[0] = half;
                    }
                    for (panel, part) in value[..head_dim].chunks(PANEL).enumerate() {
                        let at = (head * head_dim.div_ceil(PANEL) + panel) * tokens + token;
                        values.part(at, 1)[0][..part.len()].copy_from_slice(part);
                    }
                }
            }
        });
    }

    /// Writes a row of `out` for each of `rows` tokens. All tokens must have been stored.
    pub fn attend(
        &self,
        threads: &mut PacedPool,
        first_token: usize,
        rows: usize,
        out: &mut Buffer<f32>,
    ) {
        let Self { tokens, heads, head_dim, .. } = *self;
        let (tiles, out) = (rows.div_ceil(TILE), out.split());
        threads.run(heads * tiles, 2 * TILE * tokens * head_dim, |item| {
            let (head, start) = (item / tiles, item % tiles * TILE);
            let count = TILE.min(rows - start);
            let mixed = self.mix(head, first_token + start, count);
            for (row, mixed) in (start..).zip(&mixed[..count]) {
                // SAFETY: this head of these rows belongs to this item alone.
                let out = unsafe { out.part((row * heads + head) * head_dim, head_dim) };
                out.copy_from_slice(&mixed[..head_dim]);
            }
        });
    }

    fn mix(&self, head: usize, first_token: usize, count: usize) -> [[f32; MAX_HEAD_DIM]; TILE] {
        let Self { tokens, heads, head_dim, .. } = *self;
        let (width, padded) = (heads * head_dim, tokens.next_multiple_of(PANEL));
        let queries = &self.queries[first_token * width + head * head_dim..];
        let keys = &self.keys[head * padded / PANEL * head_dim..][..padded / PANEL * head_dim];
        let mut scores = vec![0.0; count * padded];
        let input = Strided { values: queries, stride: width };
        self.accumulate(
            keys,
            head_dim,
            count,
            input,
            Strided { values: &mut scores, stride: padded },
        );

        let (scale, mut sums) = ((head_dim as f32).sqrt().recip(), [0.0; TILE]);
        for (row, sum) in scores.chunks_exact_mut(padded).zip(&mut sums) {
            let row = &mut row[..tokens];
            *sum = vector::exponentiate(row, vector::largest(row), scale);
        }

        let (panels, mut mixed) = (head_dim.div_ceil(PANEL), [[0.0; MAX_HEAD_DIM]; TILE]);
        let values = &self.values[head * panels * tokens..][..panels * tokens];
        let input = Strided { values: &scores[..], stride: padded };
        let out = Strided { values: mixed.as_flattened_mut(), stride: MAX_HEAD_DIM };
        self.accumulate(values, tokens, count, input, out);
        for (row, sum) in mixed.iter_mut().zip(&sums[..count]) {
            row[..head_dim].iter_mut().for_each(|value| *value /= sum);
        }
        mixed
    }

    /// With a matrix whose panels, of so many columns each, lie one after another.
    fn accumulate(
        &self,
        panels: &[[f16; PANEL]],
        columns: usize,
        rows: usize,
        input: Strided<&[f32]>,
        out: Strided<&mut [f32]>,
    ) {
        for (pass, panels) in panels.chunks(HALF_PANELS * columns).enumerate() {
            let mut strips = [Strip::default(); HALF_PANELS];
            for (strip, columns) in strips.iter_mut().zip(panels.chunks(columns)) {
                *strip = Strip { columns, upcoming: columns };
            }
            let matrix = Halves { strips: &strips[..panels.len() / columns], pieces: 1 };
            let values = &mut out.values[pass * HALF_PANELS * PANEL..];
            self.isa.accumulate(matrix, rows, input, Strided { values, stride: out.stride });
        }
    }
}
