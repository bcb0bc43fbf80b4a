//! Rows times a packed matrix.

use std::io;

use anchorite_model::{
    Gate,
    format::PANEL,
    layout::{DenseMlp, Matrix, Vector},
};

use crate::{
    MAX_ROWS,
    buffer::Buffer,
    isa::Isa,
    operands::{Form, Input},
    paced::{BYTE_COST, PacedPool},
    vector,
};

const MAX_STREAMS: usize = 4;

/// What to do with a product.
#[derive(Clone, Copy)]
pub enum Output<'a> {
    Store,
    /// The matrix's first half is the gate projection, and its second half the up projection.
    /// The slice is their bias, or is empty.
    Gated(Gate, &'a [f32]),
}

/// Holds the input of the next product, in the form that its matrix needs.
pub struct Linear<'w> {
    isa: Isa,
    weights: &'w [u8],
    floats: Buffer<f32>,
    levels: Buffer<i16>,
    steps: Buffer<f32>,
    rows: usize,
}

impl<'w> Linear<'w> {
    pub fn new(isa: Isa, weights: &'w [u8], max_columns: usize) -> io::Result<Self> {
        let len = MAX_ROWS * max_columns;
        let (floats, levels) = (Buffer::new(len)?, Buffer::new(len)?);
        Ok(Self { isa, weights, floats, levels, steps: Buffer::new(MAX_ROWS)?, rows: 0 })
    }

    /// Has `fill` write each row of the input for `matrix`.
    pub fn load(
        &mut self,
        threads: &mut PacedPool,
        matrix: &Matrix,
        rows: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        self.rows = rows;
        let (columns, form) = (matrix.columns, self.isa.form(matrix.format.number));
        let (floats, levels, steps) =
            (self.floats.split(), self.levels.split(), self.steps.split());
        threads.rows(rows, |row| {
            let start = row * columns;
            // SAFETY: each row is visited once, and takes only its own part of each buffer.
            let (floats, levels, step) = unsafe {
                (floats.part(start, columns), levels.part(start, columns), steps.part(row, 1))
            };
            fill(row, floats);
            match form {
                Form::Floats => {}
                Form::Levels => step[0] = vector::quantise(floats, levels),
                Form::Bf16 => vector::round_to_bf16(floats, levels),
            }
        });
    }

    /// Multiplies the loaded rows into the rows of `out`.
    pub fn apply(
        &self,
        threads: &mut PacedPool,
        matrix: &Matrix,
        output: Output,
        out: &mut Buffer<f32>,
    ) {
        let Self { isa, weights, rows, .. } = *self;
        let (floats, levels, steps) = (&*self.floats, &*self.levels, &*self.steps);
        let input = Input {
            form: isa.form(matrix.format.number),
            columns: matrix.columns,
            floats,
            levels,
            steps,
        };
        let parts = if matches!(output, Output::Gated(..)) { 2 } else { 1 };
        let paired =
            Some(isa.tile_panels()).filter(|&it| matrix.panels().is_multiple_of(it) && rows > 1);
        let streams = streams(matrix.panels(), rows, parts.max(paired.unwrap_or(1)));
        let items = matrix.panels() / streams;
        let cost = (matrix.panel_bytes() * BYTE_COST).max(rows * PANEL * matrix.columns);
        let width = matrix.rows / parts;
        let out = out.split();
        threads.run(items, cost * streams, |item| {
            let mut panels = [&weights[..0]; MAX_STREAMS];
            for (stream, panel) in panels[..streams].iter_mut().enumerate() {
                *panel = &weights[matrix.panel(stream * items + item)];
            }
            with_scratch(streams * rows, |mut products| {
                isa.multiply(matrix.format.number, &panels[..streams], input, products);
                if let Output::Gated(gate, bias) = output {
                    for (stream, products) in products.chunks_exact_mut(rows).enumerate() {
                        let Some(bias) = bias.as_chunks::<PANEL>().0.get(stream * items + item)
                        else {
                            break;
                        };
                        products.iter_mut().for_each(|row| vector::add_scaled(row, bias, 1.0));
                    }
                    let (gates, ups) = products.split_at_mut(products.len() / 2);
                    vector::gate(gate, gates.as_flattened_mut(), ups.as_flattened());
                    products = gates;
                }
                for (stream, products) in products.chunks_exact(rows).enumerate() {
                    let column = (stream * items + item) * PANEL;
                    for (row, products) in products.iter().enumerate() {
                        // SAFETY: these columns of every row belong to this item alone.
                        let out =
                            unsafe { out.part(row * width + column, PANEL.min(width - column)) };
                        deliver(products, out);
                    }
                }
            });
        });
    }

    /// Runs an MLP on the rows that were loaded for its `gate_up`. `inner` takes its inner layer.
    pub fn apply_mlp(
        &mut self,
        threads: &mut PacedPool,
        mlp: &DenseMlp,
        inner: &mut Buffer<f32>,
        out: &mut Buffer<f32>,
    ) {
        let gated = Output::Gated(mlp.gate, mlp.gate_up_bias.of(self.weights));
        self.apply(threads, &mlp.gate_up, gated, inner);
        self.load(threads, &mlp.down, self.rows, |row, out| {
            out.copy_from_slice(&inner[row * out.len()..][..out.len()]);
        });
        self.apply(threads, &mlp.down, Output::Store, out);
        self.add_bias(mlp.down_bias, out);
    }

    /// To each row of the last product. The bias may be empty.
    pub fn add_bias(&self, bias: Vector, out: &mut [f32]) {
        for row in out[..self.rows * bias.len].chunks_exact_mut(bias.len.max(1)) {
            vector::add_scaled(row, bias.of(self.weights), 1.0);
        }
    }
}

/// How many panels an item reads side by side, each from its own stretch of the matrix.
///
/// A few rows leave a core waiting for memory, and its prefetchers fetch much more from several
/// long streams than from one.
fn streams(panels: usize, rows: usize, least: usize) -> usize {
    let shares_well = |items: usize| items.is_multiple_of(2) || items > 16;
    (least..=MAX_STREAMS / rows)
        .rfind(|&n| n.is_multiple_of(least) && panels.is_multiple_of(n) && shares_well(panels / n))
        .unwrap_or(least)
}

/// `out` is short only where the matrix's rows end within a panel.
fn deliver(products: &[f32; PANEL], out: &mut [f32]) {
    match out.first_chunk_mut::<PANEL>() {
        Some(out) => *out = *products,
        None => out.copy_from_slice(&products[..out.len()]),
    }
}

/// Decoding would spend longer clearing the largest scratch than using it.
fn with_scratch(len: usize, work: impl FnOnce(&mut [[f32; PANEL]])) {
    #[repr(align(64))]
    struct Aligned<const LEN: usize>([[f32; PANEL]; LEN]);

    match len {
        ..=16 => work(&mut Aligned([[0.0; PANEL]; 16]).0[..len]),
        17..=MAX_ROWS => work(&mut Aligned([[0.0; PANEL]; MAX_ROWS]).0[..len]),
        _ => work(&mut Aligned([[0.0; PANEL]; 2 * MAX_ROWS]).0[..len]),
    }
}
