//! What adapters add to a product: `A` shrinks its input to a few numbers, and `B` expands those.

use std::{collections::BTreeMap, io, ops::Range};

use anchorite_model::{
    Row,
    adapter::{Adapter, AdapterId, MAX_RANK, Module, Site},
    format::PANEL,
    layout::Matrix,
};
use half::f16;

use crate::{
    Isa, MAX_ROWS,
    buffer::Buffer,
    linear::{Linear, Output},
    operands::{HALF_PANELS, Halves, Strided, Strip, TILE},
    paced::PacedPool,
    vector,
};

/// How many columns a panel is read ahead of itself.
const LEAD: usize = 256;

pub type Adapters = BTreeMap<AdapterId, Adapter>;

/// A few rows that follow each other, and have one adapter.
pub struct Tile<'a> {
    rows: Range<usize>,
    adapter: &'a Adapter,
}

/// Every adapter that the rows name must be there.
pub fn tiles<'a>(adapters: &'a Adapters, rows: impl Iterator<Item = Row>) -> Vec<Tile<'a>> {
    let mut tiles = Vec::<Tile>::new();
    for (row, adapter) in
        rows.enumerate().filter_map(|(at, it)| Some((at, &adapters[&it.adapter?])))
    {
        match tiles.last_mut() {
            Some(Tile { rows, adapter: last })
                if rows.end == row && rows.len() < TILE && std::ptr::eq(*last, adapter) =>
            {
                rows.end += 1
            }
            _ => tiles.push(Tile { rows: row..row + 1, adapter }),
        }
    }
    tiles
}

pub struct LowRank {
    isa: Isa,
    /// Of the product, row by row.
    pub inputs: Buffer<f32>,
    /// What is to be added to it, as `[part][row][column]`.
    terms: Buffer<f32>,
}

impl LowRank {
    pub fn new(isa: Isa, max_columns: usize) -> io::Result<Self> {
        let len = MAX_ROWS * max_columns;
        Ok(Self { isa, inputs: Buffer::new(len)?, terms: Buffer::new(2 * len)? })
    }

    /// Multiplies the rows that `linear` has loaded into `out`, and adds what their adapters have at
    /// this site. `balance` is that of the norm which gave those rows.
    pub fn apply(
        &mut self,
        threads: &mut PacedPool,
        tiles: &[Tile],
        (linear, matrix, site): (&Linear, &Matrix, Site),
        balance: &[f32],
        out: &mut Buffer<f32>,
    ) {
        for row in tiles.iter().flat_map(|tile| tile.rows.clone()) {
            vector::divide(&mut self.inputs[row * site.columns..], balance);
        }
        let (isa, inputs, terms, parts) =
            (self.isa, &*self.inputs, self.terms.split(), site.parts());
        let column = |part: usize| site.rows[..part].iter().sum::<usize>();
        let term_at = |part: usize, row: usize| column(part) * MAX_ROWS + row * site.rows[part];
        // These share the product's task, since one of their own would take longer to start than to run.
        linear.apply_beside(threads, matrix, Output::Store, out, tiles.len() * parts, |item| {
            let (Tile { rows, adapter }, part) = (&tiles[item / parts], item % parts);
            // SAFETY: one item has these rows of this part.
            let term =
                unsafe { terms.part(term_at(part, rows.start), rows.len() * site.rows[part]) };
            let input =
                Strided { values: &inputs[rows.start * site.columns..], stride: site.columns };
            multiply(isa, adapter, site.first + part, rows.len(), input, term);
        });
        let (Some(last), terms, out) = (tiles.last(), &*self.terms, out.split()) else { return };
        threads.rows(last.rows.end, |row| {
            let Tile { rows, adapter } = &tiles[tiles.partition_point(|tile| tile.rows.end <= row)];
            for part in (0..parts)
                .filter(|at| rows.contains(&row) && adapter.modules[site.first + at].rank > 0)
            {
                // SAFETY: each row is visited once.
                let sums = unsafe { out.part(row * site.width() + column(part), site.rows[part]) };
                vector::add_scaled(
                    sums,
                    &terms[term_at(part, row)..],
                    adapter.modules[site.first + part].scale,
                );
            }
        });
    }
}

/// Fills `out` with `B * (A * input)`, if the adapter has this module.
fn multiply(
    isa: Isa,
    adapter: &Adapter,
    module: usize,
    rows: usize,
    input: Strided<&[f32]>,
    out: &mut [f32],
) {
    let Module { rank, a, b, .. } = &adapter.modules[module];
    let (stride, mut shrunk) = (rank.next_multiple_of(PANEL), [0.0; TILE * MAX_RANK]);
    let product = |place: &Range<usize>,
                   columns: usize,
                   input: Strided<&[f32]>,
                   Strided { values, stride }: Strided<&mut [f32]>| {
        let matrix: &[[f16; PANEL]] = bytemuck::cast_slice(&adapter.packed[place.clone()]);
        let ahead: &[[f16; PANEL]] = bytemuck::cast_slice(&adapter.packed[place.start..]);
        for (pass, panels) in matrix.chunks(HALF_PANELS * columns).enumerate() {
            let mut strips = [Strip::default(); HALF_PANELS];
            for (index, (strip, panel)) in strips.iter_mut().zip(panels.chunks(columns)).enumerate()
            {
                let upcoming =
                    ahead.get((pass * HALF_PANELS + index) * columns + LEAD..).unwrap_or(panel);
                *strip = Strip { columns: panel, upcoming };
            }
            let matrix = Halves { strips: &strips[..panels.len() / columns], pieces: 1 };
            let values = &mut values[pass * HALF_PANELS * PANEL..];
            isa.accumulate(matrix, rows, input, Strided { values, stride });
        }
    };
    if *rank > 0 {
        product(a, input.stride, input, Strided { values: &mut shrunk, stride });
        out.fill(0.0);
        let out = Strided { stride: out.len() / rows, values: out };
        product(b, *rank, Strided { values: &shrunk, stride }, out);
    }
}
