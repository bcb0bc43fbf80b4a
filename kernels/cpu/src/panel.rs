//! Packs and unpacks a panel: sixteen rows of a matrix. An interleaved panel holds:
//!
//! - `Bf16`: for each pair of columns, 32 bits for each row, with the first column in the upper half.
//! - 8 bits: for each group, its 16 scales, then for each pair of columns the two bytes of each row.
//! - 4 bits: the same, but every 64 weights fill 16 words of 16 bits: weight `i` is the nibble
//!   `i / 16` of word `i % 16`.
//!
//! A weight's bits, before its scale is applied, are its code.

use anchorite_model::{
    Format, NumberFormat, Packing,
    format::{PANEL, RUN},
};
use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::vector::{ROUNDER, magnitude, vectorised};

/// No trained weight comes near this, and every format can hold it.
pub const MAX_WEIGHT: f32 = 65504.0;

/// The part of an `Int4` scale that holds the code for zero.
pub const ZERO_BITS: u32 = 15;
/// An E4M3's bits, moved to their places in an f16, give this much less: its exponent's bias is 7.
pub(crate) const E4M3_PER_HALF: f32 = 256.0;
pub(crate) const E2M1_DOUBLED: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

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

/// Rounds one row to `Bf16`, `Q8` or `Q4`, and stores it in a panel that began as zeros.
pub fn pack_row(format: Format, panel: &mut [u8], row: usize, values: &[f32]) {
    let number = format.number;
    if number == NumberFormat::Bf16 {
        for (column, &value) in values.iter().enumerate() {
            let at = bf16_place(format, row, column, values.len());
            panel[at..at + 2].copy_from_slice(&bf16::from_f32(value).to_le_bytes());
        }
        return;
    }
    assert!(matches!(number, NumberFormat::Q8 | NumberFormat::Q4), "only a checkpoint gives this");
    let (reach, mut levels) = (f32::from(1u8 << (number.bits() - 1)), [0; RUN]);
    for ((scales, codes), values) in number.runs(values.len()).zip(values.as_chunks::<RUN>().0) {
        let scale = quantise_group(values, reach, &mut levels);
        panel[scales + 2 * row..][..2].copy_from_slice(&scale.to_le_bytes());
        put_run(number, &mut panel[codes..], row, bytemuck::cast_slice(&levels));
    }
}

/// Stores a code for each column of one row, in a panel that began as zeros.
pub fn put_codes(number: NumberFormat, panel: &mut [u8], row: usize, codes: &[u8]) {
    for ((_, at), codes) in number.runs(codes.len()).zip(codes.chunks_exact(RUN)) {
        put_run(number, &mut panel[at..], row, codes);
    }
}

/// Sets these bits in the scale of one row's group. They may come in several parts.
pub fn put_scale(number: NumberFormat, panel: &mut [u8], row: usize, group: usize, bits: u32) {
    let at = group * number.panel_bytes(number.group()) + row * number.scale_bytes();
    let scale = &mut panel[at..][..number.scale_bytes()];
    scale.iter_mut().zip(bits.to_le_bytes()).for_each(|(byte, bits)| *byte |= bits);
}

fn put_run(number: NumberFormat, run: &mut [u8], row: usize, codes: &[u8]) {
    for (column, &code) in codes.iter().enumerate() {
        let (at, shift) = code_place(number, row, column);
        run[at] |= (code & u8::MAX >> (8 - number.bits())) << shift;
    }
}

/// The weights that a panel holds for one row.
pub fn unpack_row(format: Format, panel: &[u8], row: usize, values: &mut [f32]) {
    let (number, columns) = (format.number, values.len());
    if number == NumberFormat::Bf16 {
        for (column, value) in values.iter_mut().enumerate() {
            let at = bf16_place(format, row, column, columns);
            *value = bf16::from_le_bytes([panel[at], panel[at + 1]]).to_f32();
        }
        return;
    }
    for ((scales, codes), values) in number.runs(columns).zip(values.chunks_exact_mut(RUN)) {
        let mut scale = [0; 4];
        let bytes = number.scale_bytes();
        scale[..bytes].copy_from_slice(&panel[scales + row * bytes..][..bytes]);
        for (column, value) in values.iter_mut().enumerate() {
            let (at, shift) = code_place(number, row, column);
            *value = weight(number, panel[codes + at] >> shift, u32::from_le_bytes(scale));
        }
    }
}

/// Of a 4-bit code, the upper bits are ignored.
fn weight(number: NumberFormat, code: u8, scale: u32) -> f32 {
    let half = |bits: u16| f16::from_bits(bits).to_f32();
    let nibble = code & 15;
    match number {
        NumberFormat::Bf16 => unreachable!("it has no codes"),
        NumberFormat::Q8 => half(scale as u16) * f32::from(code as i8),
        NumberFormat::Q4 => half(scale as u16) * f32::from((code << 4) as i8 >> 4),
        NumberFormat::Fp8 { .. } => {
            let as_half = u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7;
            f32::from_bits(scale) * (half(as_half) * E4M3_PER_HALF)
        }
        NumberFormat::Int4 { .. } => {
            f32::from_bits(scale & !ZERO_BITS) * (f32::from(nibble) - (scale & ZERO_BITS) as f32)
        }
        NumberFormat::Mxfp4 => {
            f32::from_bits(scale << 23) * 0.5 * f32::from(E2M1_DOUBLED[usize::from(nibble)])
        }
    }
}

fn bf16_place(format: Format, row: usize, column: usize, columns: usize) -> usize {
    match format.packing {
        Packing::RowMajor => 2 * (row * columns + column),
        Packing::Interleaved => 4 * (column / 2 * PANEL + row) + 2 * (1 - column % 2),
    }
}

/// The byte of a run that holds a code, and its first bit.
fn code_place(number: NumberFormat, row: usize, column: usize) -> (usize, usize) {
    let index = column / 2 * 2 * PANEL + 2 * row + column % 2;
    if number.bits() == 4 {
        let nibble = index % 64 / 16;
        (index / 64 * 32 + index % 16 * 2 + nibble / 2, nibble % 2 * 4)
    } else {
        (index, 0)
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
    fn quantise_group(values: &[f32; RUN], reach: f32, levels: &mut [i8; RUN]) -> f16 {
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
