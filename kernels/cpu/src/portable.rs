//! The products in plain scalar code: the path for any processor, and the yardstick for the rest.

use anchorite_model::{
    Format, NumberFormat,
    format::{PANEL, RUN},
};

use crate::{
    operands::{Form, Input, Strided, Strip},
    panel,
};

pub fn multiply(format: NumberFormat, panel: &[u8], input: Input, out: &mut [[f32; PANEL]]) {
    let mut weights = vec![0.0; input.columns];
    for lane in 0..PANEL {
        panel::unpack_row(Format::interleaved(format), panel, lane, &mut weights);
        for (row, out) in out.iter_mut().enumerate() {
            let value = |at: usize| match input.form == Form::Levels {
                true => f32::from(input.levels[at]) * input.steps[row],
                false => input.floats[at],
            };
            for (index, weights) in weights.chunks_exact(RUN).enumerate() {
                let values = (row * input.columns + index * RUN..).map(value);
                out[lane] += weights.iter().zip(values).map(|(a, b)| a * b).sum::<f32>();
            }
        }
    }
}

pub fn accumulate(strips: &[Strip], rows: usize, input: Strided<&[f32]>, out: Strided<&mut [f32]>) {
    for row in 0..rows {
        let sums = &mut out.values[row * out.stride..][..PANEL];
        let columns = strips.iter().flat_map(|strip| strip.columns);
        for (column, value) in columns.zip(&input.values[row * input.stride..]) {
            sums.iter_mut().zip(column).for_each(|(sum, half)| *sum += half.to_f32() * value);
        }
    }
}
