//! Rows times a packed matrix.

use std::io;

use anchorite_model::{
    Gate,
    format::PANEL,
    layout::{DenseMlp, Matrix, Vector},
};

use crate::{
    MAX_ROWS,
    buffer::{Buffer, Split},
    isa::Isa,
    operands::{Form, Input, packed_words},
    paced::{BYTE_COST, PacedPool, ROWS_TOGETHER},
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
    packed: Buffer<u32>,
    rows: usize,
}

impl<'w> Linear<'w> {
    pub fn new(isa: Isa, weights: &'w [u8], max_columns: usize) -> io::Result<Self> {
        let len = MAX_ROWS * max_columns;
        let (floats, levels) = (Buffer::new(len)?, Buffer::new(len)?);
        let (steps, packed) =
            (Buffer::new(MAX_ROWS)?, Buffer::new(packed_words(MAX_ROWS, max_columns))?);
        Ok(Self { isa, weights, floats, levels, steps, packed, rows: 0 })
    }

    /// Erases what up to so many rows, of any matrix, have left.
    pub fn erase(&mut self, rows: usize) {
        let columns = self.floats.len() / MAX_ROWS;
        self.floats[..rows * columns].fill(0.0);
        self.levels[..rows * columns].fill(0);
        self.packed[..packed_words(rows, columns)].fill(0);
        self.steps.fill(0.0);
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
        let (isa, packed) = (self.isa, self.packed.split());
        threads.rows(rows, |row| {
            let start = row * columns;
            // Floats that only become levels share a place, which then stays in the cache.
            let place = if form == Form::Levels { row / ROWS_TOGETHER } else { row };
            // SAFETY: each row is visited once, and shares a place only with rows of its own thread.
            let (floats, levels, step) = unsafe {
                (
                    floats.part(place * columns, columns),
                    levels.part(start, columns),
                    steps.part(row, 1),
                )
            };
            fill(row, floats);
            match form {
                Form::Floats => {}
                Form::Levels => {
                    step[0] = vector::quantise(floats, levels);
                    // SAFETY: as above.
                    unsafe { isa.pack_levels(levels, row, rows, &packed) };
                }
                Form::Bf16 => {
                    // SAFETY: as above.
                    let pairs = unsafe { packed.part(start / 2, columns / 2) };
                    vector::round_to_bf16(floats, pairs);
                }
            }
        });
    }

    /// As `load`, and keeps the rows in `copy` too, as they were before any rounding.
    pub fn load_and_copy(
        &mut self,
        threads: &mut PacedPool,
        matrix: &Matrix,
        rows: usize,
        copy: Option<&mut Buffer<f32>>,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let copy = copy.map(Buffer::split);
        self.load(threads, matrix, rows, |row, out| {
            fill(row, out);
            if let Some(copy) = &copy {
                // SAFETY: each row is visited once.
                unsafe { copy.part(row * out.len(), out.len()) }.copy_from_slice(out);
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
        self.apply_beside(threads, matrix, output, out, 0, |_| ());
    }

    /// As `apply`, in one task with so many items of other `work`.
    pub fn apply_beside(
        &self,
        threads: &mut PacedPool,
        matrix: &Matrix,
        output: Output,
        out: &mut Buffer<f32>,
        others: usize,
        work: impl Fn(usize) + Sync,
    ) {
        let Self { isa, weights, rows, .. } = *self;
        let (floats, levels, steps) = (&*self.floats, &*self.levels, &*self.steps);
        let input = Input {
            form: isa.form(matrix.format.number),
            columns: matrix.columns,
            floats,
            levels,
            steps,
            packed: &self.packed,
        };
        let parts = if matches!(output, Output::Gated(..)) { 2 } else { 1 };
        let paired =
            Some(isa.tile_panels()).filter(|&it| matrix.panels().is_multiple_of(it) && rows > 1);
        let streams = streams(matrix.panels(), rows, parts.max(paired.unwrap_or(1)));
        let items = matrix.panels() / streams;
        let cost = (matrix.panel_bytes() * BYTE_COST).max(rows * PANEL * matrix.columns);
        let width = matrix.rows / parts;
        let out = out.split();
        threads.run(others + items, cost * streams, |item| {
            let Some(item) = item.checked_sub(others) else { return work(item) };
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
                    // SAFETY: these columns of every row belong to this item alone.
                    unsafe { deliver(products, &out, width, column) };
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

/// Writes one panel's products into rows of `width`, which may end within the panel.
///
/// # Safety
/// No other thread uses these columns.
unsafe fn deliver(products: &[[f32; PANEL]], out: &Split<f32>, width: usize, column: usize) {
    let rows = products.iter().zip((column..).step_by(width));
    // SAFETY: by the caller's promise.
    let part = |start, len| unsafe { out.part(start, len) };
    match width - column {
        // Apart from the other case, so that it is no call of `memcpy`.
        PANEL.. => rows.for_each(|(row, start)| part(start, PANEL).copy_from_slice(row)),
        len => rows.for_each(|(row, start)| part(start, len).copy_from_slice(&row[..len])),
    }
}

/// Decoding would spend longer clearing the largest scratch than using it.
fn with_scratch(len: usize, work: impl FnOnce(&mut [[f32; PANEL]])) {
    #[repr(align(64))]
    struct Aligned<const LEN: usize>([[f32; PANEL]; LEN]);

    match len {
        ..=16 => work(&mut Aligned([[0.0; PANEL]; 16]).0[..len]),
        17..=128 => work(&mut Aligned([[0.0; PANEL]; 128]).0[..len]),
        _ => work(&mut Aligned([[0.0; PANEL]; 2 * MAX_ROWS]).0[..len]),
    }
}
