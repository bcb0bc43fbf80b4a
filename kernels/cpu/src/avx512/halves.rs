//! Attention's products, with keys or values in 16 bits. A tile is up to 4 panels by 6 rows.

use anchorite_model::format::PANEL;

use super::Instructions;
use crate::{
    operands::{Halves, Strided},
    tiling::{prefetch, read, with_height},
};

pub fn accumulate<I: Instructions>(
    cpu: I,
    matrix: Halves,
    rows: usize,
    input: Strided<&[f32]>,
    out: Strided<&mut [f32]>,
) {
    with_height!(matrix.strips.len() / matrix.pieces, [1 2 3 4], PANELS => with_height!(rows, ROWS => {
        cpu.enter(#[inline(always)] || tile::<I, ROWS, PANELS>(cpu, matrix, input, out))
    }));
}

#[inline(always)]
fn tile<I: Instructions, const ROWS: usize, const PANELS: usize>(
    cpu: I,
    Halves { strips, pieces }: Halves,
    input: Strided<&[f32]>,
    out: Strided<&mut [f32]>,
) {
    let (mut sums, mut first) = ([[cpu.splat(0); PANELS]; ROWS], 0);
    for (row, sums) in sums.iter_mut().enumerate() {
        let out = out.values[row * out.stride..][..PANELS * PANEL].as_chunks::<PANEL>().0;
        for (sum, &out) in sums.iter_mut().zip(out) {
            *sum = cpu.load(bytemuck::cast(out));
        }
    }
    for piece in 0..pieces {
        let strips: [_; PANELS] = std::array::from_fn(|panel| strips[panel * pieces + piece]);
        let len = strips[0].columns.len();
        assert!(strips.iter().all(|strip| strip.columns.len() == len));
        let values = &input.values[first..][..(ROWS - 1) * input.stride + len];
        for index in 0..len {
            let mut columns = [cpu.splat(0); PANELS];
            for (column, strip) in columns.iter_mut().zip(strips) {
                prefetch(strip.upcoming.as_ptr().wrapping_add(index).cast());
                // SAFETY: as asserted, each strip has this column.
                *column = cpu.halves_to_floats(cpu.twice(unsafe { read(strip.columns, index) }));
            }
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: `values` reaches to the last column of the last row.
                let value = cpu.splat(unsafe { read(values, row * input.stride + index) });
                for (sum, column) in sums.iter_mut().zip(columns) {
                    *sum = cpu.add_product(*sum, column, value);
                }
            }
        }
        first += len;
    }
    for (row, sums) in sums.into_iter().enumerate() {
        let out = out.values[row * out.stride..][..PANELS * PANEL].as_chunks_mut().0;
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = cpu.store(sum);
        }
    }
}
