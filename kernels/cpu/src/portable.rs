//! The products in plain scalar code: the path for any processor, and the yardstick for the rest.

use anchorite_model::{
    Format, NumberFormat,
    format::{GROUP, PANEL},
};

use crate::{
    operands::{Input, Strided, Strip},
    panel,
};

pub fn multiply(format: NumberFormat, panel: &[u8], input: Input, out: &mut [[f32; PANEL]]) {
    out.fill([0.0; PANEL]);
    let mut weights = [0.0; GROUP];
    for (index, group) in panel.chunks_exact(format.panel_bytes(GROUP)).enumerate() {
        for lane in 0..PANEL {
            panel::unpack_row(Format::interleaved(format), group, lane, &mut weights);
            for (row, out) in out.iter_mut().enumerate() {
                let value = |at: usize| match format {
                    NumberFormat::Bf16 => input.floats[at],
                    _ => f32::from(input.levels[at]) * input.steps[row],
                };
                let values = (row * input.columns + index * GROUP..).map(value);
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
