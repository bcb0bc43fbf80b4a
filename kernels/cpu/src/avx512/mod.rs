//! The products on AVX-512 with VNNI and BF16. A panel is one vector wide, and a tile is two panels by up to 6
//! rows, whose sums of integers and of floats take 24 of the 32 registers.
//!
//! Each output sums its columns in the order that AVX2 does, with the same roundings. So the two
//! agree to the bit, and share sealed blocks.

mod halves;
mod instructions;
#[cfg(feature = "testing")]
mod model;
pub mod winograd;

use anchorite_model::{
    NumberFormat,
    format::{PANEL, RUN},
};

#[cfg(feature = "testing")]
pub use self::model::Model;
pub use self::{
    halves::accumulate,
    instructions::{Instructions, Native},
};
use crate::{
    operands::{Form, Input, Strided},
    panel::{E2M1_DOUBLED, E4M3_PER_HALF, ZERO_BITS},
    tiling::{Ahead, INT4, MXFP4, Q4, Q8, level_format, passes, read, with_height},
};

/// A constant vector, from an expression for each of its words.
macro_rules! words {
    (|$at:ident| $word:expr) => {
        const {
            let (mut bytes, mut $at) = ([0u8; 64], 0);
            while $at < 32 {
                [bytes[2 * $at], bytes[2 * $at + 1]] = ($word as i16).to_le_bytes();
                $at += 1;
            }
            bytes
        }
    };
}
use words;

/// For `shuffle_bytes`: the two bytes from `first` on.
const fn bytes_from(first: usize) -> usize {
    first % 16 * 0x101 + 0x100
}

pub fn multiply<I: Instructions>(
    cpu: I,
    format: NumberFormat,
    panels: &[&[u8]],
    input: Input,
    out: &mut [[f32; PANEL]],
) {
    let (rows, ahead) = (out.len() / panels.len(), Ahead::of_streams(panels.len()));
    match (panels, rows) {
        (&[a, b, c, d], 1) => {
            return tile::<1, 4>(
                cpu,
                format,
                [a, b, c, d],
                input,
                0,
                Strided { values: out, stride: 1 },
                ahead,
            );
        }
        (&[a, b, c], 1) => {
            return tile::<1, 3>(
                cpu,
                format,
                [a, b, c],
                input,
                0,
                Strided { values: out, stride: 1 },
                ahead,
            );
        }
        _ => {}
    }
    for (panels, out) in panels.chunks(2).zip(out.chunks_mut(2 * rows)) {
        if let &[a, b] = panels
            && input.form == Form::Levels
            && winograd::pays(cpu, rows)
        {
            winograd::multiply(cpu, format, [a, b], input, out);
            continue;
        }
        for (tile_rows, ahead) in passes(rows, panels[0].len()) {
            let (first, out) = (tile_rows.start, &mut out[tile_rows.start..]);
            let to = Strided { values: out, stride: rows };
            with_height!(tile_rows.len(), ROWS => match *panels {
                [a, b] => tile::<ROWS, 2>(cpu, format, [a, b], input, first, to, ahead),
                _ => tile::<ROWS, 1>(cpu, format, [panels[0]], input, first, to, ahead),
            });
        }
    }
}

/// Multiplies each panel by the input's rows from `first` on.
fn tile<const ROWS: usize, const PANELS: usize>(
    cpu: impl Instructions,
    format: NumberFormat,
    panels: [&[u8]; PANELS],
    Input { form, columns, floats, levels, steps, packed }: Input,
    first: usize,
    out: Strided<&mut [[f32; PANEL]]>,
    ahead: Ahead,
) {
    let bytes = format.panel_bytes(columns);
    assert!(columns.is_multiple_of(RUN) && format.group().is_multiple_of(RUN));
    assert!(panels.iter().all(|panel| panel.len() == bytes));
    let pairs: &[i16] = bytemuck::cast_slice(packed);
    let (span, tile) = (
        first * columns..(first + ROWS) * columns,
        Tile::<_, ROWS, PANELS> { cpu, panels, columns, ahead },
    );
    macro_rules! run {
        ($kernel:ident $(::<$format:ident>)? ($input:ident $(, $group:expr)?)) => {{
            let input = &$input[span];
            cpu.enter(#[inline(always)] || {
                // SAFETY: as asserted, the panels have as many columns as each of the span's rows.
                let sums = unsafe { tile.$kernel$(::<$format>)?(input $(, $group)?) };
                for (at, &sum) in sums.as_flattened().iter().enumerate() {
                    let step = if form == Form::Levels { steps[first + at % ROWS] } else { 1.0 };
                    out.values[at / ROWS * out.stride + at % ROWS] = cpu.store(cpu.multiply(sum, cpu.splat(step.to_bits())));
                }
            })
        }};
    }
    match format {
        NumberFormat::Bf16 if form == Form::Bf16 => run!(bf16_pairs(pairs)),
        NumberFormat::Bf16 => run!(bf16(floats)),
        NumberFormat::Fp8 { group } => run!(fp8(floats, group)),
        NumberFormat::Q8 => run!(levels::<Q8>(levels, 0)),
        NumberFormat::Q4 => run!(levels::<Q4>(levels, 0)),
        NumberFormat::Int4 { group } => run!(levels::<INT4>(levels, group)),
        NumberFormat::Mxfp4 => run!(levels::<MXFP4>(levels, 0)),
    }
}

/// Each of its methods is safe only if the panels have that format and these columns, and if the
/// input has `ROWS` rows of them.
struct Tile<'a, I, const ROWS: usize, const PANELS: usize> {
    cpu: I,
    panels: [&'a [u8]; PANELS],
    columns: usize,
    ahead: Ahead,
}

type Sums<I, const ROWS: usize, const PANELS: usize> =
    [[<I as Instructions>::Vector; ROWS]; PANELS];

impl<I: Instructions, const ROWS: usize, const PANELS: usize> Tile<'_, I, ROWS, PANELS> {
    /// Adds one column's weights, times that column of each row.
    #[inline(always)]
    unsafe fn add_column(
        &self,
        sums: &mut [I::Vector; ROWS],
        weights: I::Vector,
        input: &[f32],
        column: usize,
    ) {
        for (row, sum) in sums.iter_mut().enumerate() {
            // SAFETY: the input has this row and column.
            let value = self.cpu.splat(unsafe { read(input, row * self.columns + column) });
            *sum = self.cpu.add_product(*sum, weights, value);
        }
    }

    #[inline(always)]
    unsafe fn bf16(mut self, input: &[f32]) -> Sums<I, ROWS, PANELS> {
        let cpu = self.cpu;
        let mut sums = [[cpu.splat(0); ROWS]; PANELS];
        for pair in 0..self.columns / 2 {
            self.ahead.advance(self.panels);
            for column in [2 * pair, 2 * pair + 1] {
                for (panel, sums) in self.panels.iter().zip(&mut sums) {
                    // SAFETY: the panel has 64 bytes for each pair of columns.
                    unsafe {
                        let both = cpu.load(read(panel, 64 * pair));
                        let weights = match column % 2 {
                            0 => cpu.and(both, cpu.splat(!0xffff)),
                            _ => cpu.shift_lanes_left(both, cpu.splat(16)),
                        };
                        self.add_column(sums, weights, input, column);
                    }
                }
            }
        }
        sums
    }

    /// The processor adds the upper half's product and then the lower's, rounding after each. So this
    /// gives the bits of `bf16`, except that it takes a number below 2^-126 for zero.
    #[inline(always)]
    unsafe fn bf16_pairs(mut self, input: &[i16]) -> Sums<I, ROWS, PANELS> {
        let cpu = self.cpu;
        let mut sums = [[cpu.splat(0); ROWS]; PANELS];
        for pair in 0..self.columns / 2 {
            self.ahead.advance(self.panels);
            for (panel, sums) in self.panels.iter().zip(&mut sums) {
                // SAFETY: the panel and each row have this pair of columns.
                unsafe {
                    let weights = cpu.load(read(panel, 64 * pair));
                    for (row, sum) in sums.iter_mut().enumerate() {
                        let values = cpu.splat(read(input, row * self.columns + 2 * pair));
                        *sum = cpu.add_bf16_products(*sum, weights, values);
                    }
                }
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn fp8(mut self, input: &[f32], group: u32) -> Sums<I, ROWS, PANELS> {
        let (cpu, mut sums) = (self.cpu, [[self.cpu.splat(0); ROWS]; PANELS]);
        for (run, (scales, codes)) in (NumberFormat::Fp8 { group }).runs(self.columns).enumerate() {
            self.ahead.advance_over(self.panels, codes - scales == 4 * PANEL, 4 * PANEL);
            let mut unscaled = [[cpu.splat(0); ROWS]; PANELS];
            for line in 0..RUN / 4 {
                self.ahead.advance(self.panels);
                for column in 4 * line..4 * line + 4 {
                    for (panel, unscaled) in self.panels.iter().zip(&mut unscaled) {
                        // SAFETY: the run has 32 bytes for each pair of columns.
                        let pair = cpu.twice(unsafe { read(panel, codes + 32 * (column / 2)) });
                        let on_top = cpu
                            .shift_lanes_left(pair, cpu.splat(if column % 2 == 0 { 8 } else { 0 }));
                        let halves = cpu.and(
                            cpu.shift_words_right(on_top, cpu.splat(0x0001_0001)),
                            cpu.splat(0xbf80_bf80),
                        );
                        // SAFETY: by the caller's promise.
                        unsafe {
                            self.add_column(
                                unscaled,
                                cpu.halves_to_floats(halves),
                                input,
                                run * RUN + column,
                            )
                        };
                    }
                }
            }
            for ((panel, sums), unscaled) in self.panels.iter().zip(&mut sums).zip(&unscaled) {
                // SAFETY: the run's group has 16 scales.
                let scales = cpu.load(unsafe { read(panel, scales) });
                let scales = cpu.multiply(scales, cpu.splat(E4M3_PER_HALF.to_bits()));
                for (sum, &unscaled) in sums.iter_mut().zip(unscaled) {
                    *sum = cpu.add_product(*sum, unscaled, scales);
                }
            }
        }
        sums
    }

    #[inline(always)]
    unsafe fn levels<const FORMAT: u8>(
        mut self,
        input: &[i16],
        group: u32,
    ) -> Sums<I, ROWS, PANELS> {
        let (cpu, format) = (self.cpu, level_format::<FORMAT>(group));
        let (bits, scale_bytes) = (format.bits(), PANEL * format.scale_bytes());
        let mut sums = [[cpu.splat(0); ROWS]; PANELS];
        for (run, (scales, codes)) in format.runs(self.columns).enumerate() {
            // 32 products of 8 and 16 bits stay below 2^28.
            let mut exact = [[cpu.splat(0); ROWS]; PANELS];
            for line in 0..bits {
                self.ahead.advance(self.panels);
                for pair in 16 / bits * line..16 / bits * (line + 1) {
                    for (panel, exact) in self.panels.iter().zip(&mut exact) {
                        // SAFETY: the panel and each row have this run, and so this pair of columns.
                        unsafe {
                            let levels =
                                pair_of_levels::<I, FORMAT>(cpu, panel, scales, codes, pair);
                            for (row, exact) in exact.iter_mut().enumerate() {
                                let values = read(input, row * self.columns + run * RUN + 2 * pair);
                                *exact = cpu.add_word_products(*exact, levels, cpu.splat(values));
                            }
                        }
                    }
                }
            }
            self.ahead.advance_over(self.panels, codes - scales == scale_bytes, scale_bytes);
            for ((panel, sums), exact) in self.panels.iter().zip(&mut sums).zip(&exact) {
                // SAFETY: the run's group has 16 scales.
                let scales = unsafe { level_scales::<I, FORMAT>(cpu, panel, scales) };
                for (sum, &exact) in sums.iter_mut().zip(exact) {
                    *sum = cpu.add_product(*sum, cpu.integers_to_floats(exact), scales);
                }
            }
        }
        sums
    }
}

/// Two columns of a run, side by side in each row's lane.
///
/// # Safety
/// The run's scales and codes lie at these places of the panel.
#[inline(always)]
unsafe fn pair_of_levels<I: Instructions, const FORMAT: u8>(
    cpu: I,
    panel: &[u8],
    scales: usize,
    codes: usize,
    pair: usize,
) -> I::Vector {
    // SAFETY: 32 bytes hold one pair of 8-bit columns, or two of 4-bit ones.
    let piece = unsafe { read(panel, codes + 32 * if FORMAT == Q8 { pair } else { pair / 2 }) };
    if FORMAT == Q8 {
        return cpu.signed_bytes_to_words(piece);
    }
    let shifts = if pair.is_multiple_of(2) {
        words!(|at| at / 16 * 4)
    } else {
        words!(|at| at / 16 * 4 + 8)
    };
    // Each table is there twice, so the bit above a nibble does not matter.
    let table = match FORMAT {
        Q4 => words!(|at| (at as i8) << 4 >> 4),
        INT4 => words!(|at| at % 16),
        _ => words!(|at| E2M1_DOUBLED[at % 16]),
    };
    let levels = cpu
        .permute_words(cpu.load(table), cpu.shift_words_right(cpu.twice(piece), cpu.load(shifts)));
    if FORMAT != INT4 {
        return levels;
    }
    // SAFETY: there are 16 scales of 32 bits.
    let zeros = cpu.and(cpu.load(unsafe { read(panel, scales) }), cpu.splat(ZERO_BITS));
    cpu.subtract_words(
        levels,
        cpu.shuffle_bytes(zeros, cpu.load(words!(|at| bytes_from(at / 2 * 4)))),
    )
}

/// What one level is worth in each row.
///
/// # Safety
/// Their scales lie in the panel from `at` on.
#[inline(always)]
unsafe fn level_scales<I: Instructions, const FORMAT: u8>(
    cpu: I,
    panel: &[u8],
    at: usize,
) -> I::Vector {
    // SAFETY: each read is of 16 scales.
    unsafe {
        match FORMAT {
            INT4 => cpu.and(cpu.load(read(panel, at)), cpu.splat(!ZERO_BITS)),
            MXFP4 => {
                let powers =
                    cpu.shift_lanes_left(cpu.bytes_to_lanes(read(panel, at)), cpu.splat(23));
                cpu.multiply(powers, cpu.splat(0.5f32.to_bits()))
            }
            _ => cpu.halves_to_floats(cpu.twice(read(panel, at))),
        }
    }
}
