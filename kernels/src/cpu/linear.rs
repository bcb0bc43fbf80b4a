//! Rows times a packed matrix.

use std::io;

use super::buffer::Buffer;
use super::isa::{Input, Isa};
use super::team::{BYTE_COST, Team};
use crate::layout::Matrix;
use crate::panel::PANEL;
use crate::{Format, MAX_ROWS, vector};

/// What to do with a product.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Store,
    Add,
    /// Panels come in pairs, gate and up, and each pair gives one panel of output.
    SwiGlu,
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
        team: &mut Team,
        matrix: &Matrix,
        rows: usize,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        self.rows = rows;
        let columns = matrix.columns;
        let (floats, levels, steps) =
            (self.floats.split(), self.levels.split(), self.steps.split());
        team.rows(rows, |row| {
            let start = row * columns;
            // SAFETY: each row is visited once, and takes only its own part of each buffer.
            let (floats, levels, step) = unsafe {
                (floats.part(start, columns), levels.part(start, columns), steps.part(row, 1))
            };
            fill(row, floats);
            if matrix.format != Format::Bf16 {
                step[0] = vector::quantise(floats, levels);
            }
        });
    }

    /// Multiplies the loaded rows into rows of `out` that are `width` long.
    pub fn apply(
        &self,
        team: &mut Team,
        matrix: &Matrix,
        output: Output,
        out: &mut Buffer<f32>,
        width: usize,
    ) {
        let Self { isa, weights, rows, .. } = *self;
        let (floats, levels, steps) = (&*self.floats, &*self.levels, &*self.steps);
        let input = Input { columns: matrix.columns, floats, levels, steps };
        let panels = if output == Output::SwiGlu { 2 } else { 1 };
        let cost = (matrix.panel_bytes() * BYTE_COST).max(rows * PANEL * matrix.columns);
        let out = out.split();
        team.run(matrix.panels / panels, cost * panels, |item| {
            let multiply = |panel, out: &mut [[f32; PANEL]]| {
                isa.multiply(matrix.format, &weights[matrix.panel(panel)], input, out);
            };
            with_scratch(2 * rows, |scratch| {
                let (products, ups) = scratch.split_at_mut(rows);
                multiply(item * panels, products);
                if output == Output::SwiGlu {
                    multiply(item * panels + 1, ups);
                    vector::swiglu(products.as_flattened_mut(), ups.as_flattened());
                }
                let len = PANEL.min(width - item * PANEL);
                for (row, products) in products.iter().enumerate() {
                    // SAFETY: these columns of every row belong to this item alone.
                    let out = unsafe { out.part(row * width + item * PANEL, len) };
                    match (output, out.first_chunk_mut()) {
                        (Output::Add, _) => out.iter_mut().zip(products).for_each(|(a, b)| *a += b),
                        (_, Some(whole)) => *whole = *products,
                        (_, None) => out.copy_from_slice(&products[..len]),
                    }
                }
            });
        });
    }
}

/// Decoding would spend longer clearing the largest scratch than using it.
fn with_scratch(len: usize, work: impl FnOnce(&mut [[f32; PANEL]])) {
    const SMALL: usize = 16;
    if len <= SMALL {
        work(&mut [[0.0; PANEL]; SMALL][..len]);
    } else {
        work(&mut [[0.0; PANEL]; 2 * MAX_ROWS][..len]);
    }
}
