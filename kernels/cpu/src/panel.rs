//! Packs and unpacks a panel: sixteen rows of a matrix. An interleaved panel holds:
//!
//! - `Bf16`: for each column, 8 words of 32 bits. Word `i` holds row `i`, then row `i + 8`.
//! - `Q8`: for each group of 32 columns, 16 f16 scales, then for each pair of columns the two
//!   signed bytes of each row.
//! - `Q4`: as `Q8`, but each run of 64 weights fills 16 words of 16 bits: weight `i` is the
//!   signed nibble `i / 16` of word `i % 16`.

use anchorite_model::{
    Format, NumberFormat, Packing,
    format::{GROUP, PANEL, SCALE_BYTES},
};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::vector::{ROUNDER, magnitude, vectorised};

/// No trained weight comes near this, and every format can hold it.
pub const MAX_WEIGHT: f32 = 65504.0;

/// The number type of a model's file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Bf16,
    F16,
    F32,
}

impl Source {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Converts little-endian numbers. False if one is NaN or beyond [`MAX_WEIGHT`].
    pub fn widen(self, bytes: &[u8], values: &mut [f32]) -> bool {
        fn each<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
            values.iter_mut().zip(bytes.as_chunks().0).for_each(|(to, from)| *to = read(*from));
        }
        match self {
            Self::Bf16 => each(bytes, values, |[a, b]| f32::from_le_bytes([0, 0, a, b])),
            Self::F16 => each(bytes, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Self::F32 => each(bytes, values, f32::from_le_bytes),
        }
        magnitude(values) <= MAX_WEIGHT
    }
}

pub fn add_squares(sums: &mut [f32], values: &[f32]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
}

pub fn divide(values: &mut [f32], divisors: &[f32]) {
    values.iter_mut().zip(divisors).for_each(|(value, divisor)| *value /= divisor);
}

/// Stores one row in a panel that began as zeros.
pub fn pack_row(format: Format, panel: &mut [u8], row: usize, values: &[f32]) {
    let (reach, bits) = match format.number {
        NumberFormat::Bf16 => {
            for (column, &value) in values.iter().enumerate() {
                let at = bf16_place(format, row, column, values.len());
                panel[at..at + 2].copy_from_slice(&bf16::from_f32(value).to_le_bytes());
            }
            return;
        }
        NumberFormat::Q8 => (128.0, 255),
        NumberFormat::Q4 => (8.0, 15),
    };
    let groups = panel.chunks_exact_mut(format.number.panel_bytes(GROUP));
    let mut levels = [0; GROUP];
    for (group, values) in groups.zip(values.as_chunks::<GROUP>().0) {
        let scale = quantise_group(values, reach, &mut levels);
        group[2 * row..][..2].copy_from_slice(&scale.to_le_bytes());
        for (column, &level) in levels.iter().enumerate() {
            let (at, shift) = level_place(format, row, column);
            group[at] |= (level as u8 & bits) << shift;
        }
    }
}

/// The weights that a panel holds for one row.
pub fn unpack_row(format: Format, panel: &[u8], row: usize, values: &mut [f32]) {
    if format.number == NumberFormat::Bf16 {
        let columns = panel.len() / format.number.panel_bytes(1);
        for (column, value) in values.iter_mut().enumerate().take(columns) {
            let at = bf16_place(format, row, column, columns);
            *value = bf16::from_le_bytes([panel[at], panel[at + 1]]).to_f32();
        }
        return;
    }
    let groups = panel.chunks_exact(format.number.panel_bytes(GROUP));
    for (group, values) in groups.zip(values.as_chunks_mut::<GROUP>().0) {
        let scale = f16::from_le_bytes([group[2 * row], group[2 * row + 1]]).to_f32();
        for (column, value) in values.iter_mut().enumerate() {
            let (at, shift) = level_place(format, row, column);
            let level = match format.number {
                NumberFormat::Q4 => (group[at] << (4 - shift)) as i8 >> 4,
                _ => group[at] as i8,
            };
            *value = scale * f32::from(level);
        }
    }
}

fn bf16_place(format: Format, row: usize, column: usize, columns: usize) -> usize {
    match format.packing {
        Packing::RowMajor => 2 * (row * columns + column),
        Packing::Interleaved => 2 * PANEL * column + 4 * (row % 8) + 2 * (row / 8),
    }
}

/// The byte of a group that holds a weight, and its first bit.
fn level_place(format: Format, row: usize, column: usize) -> (usize, usize) {
    let index = column / 2 * 2 * PANEL + 2 * row + column % 2;
    if format.number == NumberFormat::Q4 {
        let nibble = index % 64 / 16;
        (SCALE_BYTES + index / 64 * 32 + index % 16 * 2 + nibble / 2, nibble % 2 * 4)
    } else {
        (SCALE_BYTES + index, 0)
    }
}

/// The nearest level from `-reach` to `reach - 1`, plus [`ROUNDER`].
#[inline(always)]
fn level(steps: f32, reach: f32) -> f32 {
    let steps = if steps > -reach { steps } else { -reach };
    ROUNDER + if steps < reach - 1.0 { steps } else { reach - 1.0 }
}

vectorised! {
    /// Chooses whichever of a few scales errs least.
    fn quantise_group(values: &[f32; GROUP], reach: f32, levels: &mut [i8; GROUP]) -> f16 {
        const STRETCHES: [f32; 8] = [0.0, -0.25, 0.25, -0.5, 0.5, -0.75, 0.75, -1.0];
        let most = magnitude(values);
        // The negative side has one level more, so the largest weight goes there.
        let peak = if values.iter().fold(false, |any, &value| any | (value == most)) { -most } else { most };
        let (mut stored, mut scales, mut inverses, mut errors) = ([f16::ZERO; 8], [0.0; 8], [0.0; 8], [0.0; 8]);
        for lane in 0..8 {
            scales[lane] = peak / (reach + STRETCHES[lane]);
        }
        stored.convert_from_f32_slice(&scales);
        stored.convert_to_f32_slice(&mut scales);
        for lane in 0..8 {
            inverses[lane] = if scales[lane] == 0.0 { 0.0 } else { 1.0 / scales[lane] };
        }
        for value in values {
            for lane in 0..8 {
                let miss = value - scales[lane] * (level(value * inverses[lane], reach) - ROUNDER);
                errors[lane] += miss * miss;
            }
        }
        let errors = std::hint::black_box(errors);
        let best = (1..8).fold(0, |best, lane| if errors[lane] < errors[best] { lane } else { best });
        for (out, value) in levels.iter_mut().zip(values) {
            *out = level(value * inverses[best], reach).to_bits() as i8;
        }
        stored[best]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_comes_back_within_its_formats_step() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (format, step) in [
            (Format::interleaved(NumberFormat::Bf16), 256.0),
            (Format::BF16_ROW_MAJOR, 256.0),
            (Format::interleaved(NumberFormat::Q8), 127.0),
            (Format::interleaved(NumberFormat::Q4), 6.0),
        ] {
            let sizes = [0.0, 1e-2, 1.0, MAX_WEIGHT];
            let mut row = |size: f32| (0..96).map(|_| size * (2.0 * rng.f32() - 1.0)).collect();
            let rows: Vec<Vec<f32>> = (0..PANEL).map(|index| row(sizes[index % 4])).collect();
            let mut panel = vec![0; format.number.panel_bytes(96)];
            for (index, row) in rows.iter().enumerate() {
                pack_row(format, &mut panel, index, row);
            }
            for (index, row) in rows.iter().enumerate() {
                let mut back = [f32::NAN; 96];
                unpack_row(format, &panel, index, &mut back);
                let close = |(a, b): (&f32, f32)| (a - b).abs() <= sizes[index % 4] / step;
                assert!(row.iter().zip(back).all(close), "{format:?}, row {index}");
            }
        }
    }
}
