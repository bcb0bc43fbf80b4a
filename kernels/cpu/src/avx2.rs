//! The products on AVX2, FMA and F16C, in tiles of one panel by up to 6 rows, or of several
//! panels by a row or two.
//!
//! An output has its own lane and sums its columns in order, so the tile's shape changes no bit.

use std::arch::x86_64::*;

use anchorite_model::{
    NumberFormat,
    format::{GROUP, PANEL, SCALE_BYTES},
};
use bytemuck::Pod;

use crate::operands::{Input, Strided, Strip, TILE};

/// How far a single pass reads ahead of itself, in bytes, over all its panels together.
const LEAD: usize = 2048;

/// Calls a kernel that is compiled once for each height of tile.
macro_rules! with_height {
    ($rows:expr, $kernel:ident $(::<$more:tt>)? ($($arg:expr),*)) => {
        match $rows {
            1 => $kernel::<1 $(, $more)?>($($arg),*),
            2 => $kernel::<2 $(, $more)?>($($arg),*),
            3 => $kernel::<3 $(, $more)?>($($arg),*),
            4 => $kernel::<4 $(, $more)?>($($arg),*),
            5 => $kernel::<5 $(, $more)?>($($arg),*),
            6 => $kernel::<6 $(, $more)?>($($arg),*),
            _ => unreachable!("a tile has 1 to 6 rows"),
        }
    };
}

/// Prefetches at an even rate. The address may be anywhere: a prefetch never faults.
#[derive(Clone, Copy)]
struct Ahead {
    /// From the start of a panel.
    offset: usize,
    stride: usize,
}

impl Ahead {
    /// Called once for every 64 bytes read from each panel.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn advance<const PANELS: usize>(&mut self, panels: [&[u8]; PANELS]) {
        for panel in panels {
            _mm_prefetch::<_MM_HINT_T0>(panel.as_ptr().wrapping_add(self.offset).cast());
        }
        self.offset += self.stride;
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(format: NumberFormat, panels: &[&[u8]], input: Input, out: &mut [[f32; PANEL]]) {
    let rows = out.len() / panels.len();
    let ahead = Ahead { offset: LEAD / panels.len(), stride: 64 };
    match (panels, rows) {
        (&[a, b, c, d], 1) => return tile::<1, 4>(format, [a, b, c, d], input, 0, out, ahead),
        (&[a, b, c], 1) => return tile::<1, 3>(format, [a, b, c], input, 0, out, ahead),
        (&[a, b], 1) => return tile::<1, 2>(format, [a, b], input, 0, out, ahead),
        (&[a, b], 2) => return tile::<2, 2>(format, [a, b], input, 0, out, ahead),
        _ => {}
    }
    for (&panel, out) in panels.iter().zip(out.chunks_exact_mut(rows)) {
        let (passes, mut first) = (rows.div_ceil(TILE), 0);
        for pass in 0..passes {
            let height = (rows - first).div_ceil(passes - pass);
            // Several passes each fetch a part of the next panel, so that memory is never idle.
            let offset = if passes == 1 { LEAD } else { panel.len() * (passes + pass) / passes };
            let ahead = Ahead { offset, stride: 64usize.div_ceil(passes) };
            let out = &mut out[first..][..height];
            with_height!(height, tile::<1>(format, [panel], input, first, out, ahead));
            first += height;
        }
    }
}

/// Multiplies each panel by the input's rows from `first` on.
#[target_feature(enable = "avx2,fma,f16c")]
fn tile<const ROWS: usize, const PANELS: usize>(
    format: NumberFormat,
    panels: [&[u8]; PANELS],
    Input { columns, floats, levels, steps }: Input,
    first: usize,
    out: &mut [[f32; PANEL]],
    ahead: Ahead,
) {
    let bytes = format.panel_bytes(columns);
    assert!(columns.is_multiple_of(GROUP) && panels.iter().all(|panel| panel.len() == bytes));
    let span = first * columns..(first + ROWS) * columns;
    // SAFETY: as asserted, the panels have as many columns as each of the span's `ROWS` rows.
    let sums: Sums<ROWS, PANELS> = unsafe {
        match format {
            NumberFormat::Bf16 => float_tile(panels, &floats[span], ahead),
            NumberFormat::Q8 => level_tile::<ROWS, PANELS, 8>(panels, &levels[span], ahead),
            NumberFormat::Q4 => level_tile::<ROWS, PANELS, 4>(panels, &levels[span], ahead),
        }
    };
    for (index, &[low, high]) in sums.as_flattened().iter().enumerate() {
        let step = _mm256_set1_ps(if format == NumberFormat::Bf16 {
            1.0
        } else {
            steps[first + index % ROWS]
        });
        out[index] = bytemuck::cast([_mm256_mul_ps(low, step), _mm256_mul_ps(high, step)]);
    }
}

type Sums<const ROWS: usize, const PANELS: usize> = [[[__m256; 2]; ROWS]; PANELS];

/// # Safety
/// The panels are `Bf16`, and as wide as each of the `ROWS` rows of `input`.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn float_tile<const ROWS: usize, const PANELS: usize>(
    panels: [&[u8]; PANELS],
    input: &[f32],
    mut ahead: Ahead,
) -> Sums<ROWS, PANELS> {
    let columns = input.len() / ROWS;
    let mut sums = [[[_mm256_setzero_ps(); 2]; ROWS]; PANELS];
    for pair in 0..columns / 2 {
        ahead.advance(panels);
        for column in [2 * pair, 2 * pair + 1] {
            for (panel, sums) in panels.iter().zip(&mut sums) {
                // SAFETY: the panel has 32 bytes for each column.
                let words = unsafe { read::<__m256i, _>(panel, 32 * column) };
                let low = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words));
                let high = _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(!0xffff)));
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: the input has this row and column.
                    let value = _mm256_set1_ps(unsafe { read(input, row * columns + column) });
                    sums[0] = _mm256_fmadd_ps(low, value, sums[0]);
                    sums[1] = _mm256_fmadd_ps(high, value, sums[1]);
                }
            }
        }
    }
    sums
}

/// Weights widen to 16 bits and meet 16-bit inputs. On AVX2 that costs the same as an 8-bit
/// product, which needs a sign fix and a second widening, and it leaves inputs nearly exact.
///
/// # Safety
/// The panels have `BITS` bits a weight, and are as wide as each of the `ROWS` rows of `input`.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn level_tile<const ROWS: usize, const PANELS: usize, const BITS: usize>(
    panels: [&[u8]; PANELS],
    input: &[i16],
    mut ahead: Ahead,
) -> Sums<ROWS, PANELS> {
    let columns = input.len() / ROWS;
    let mut sums = [[[_mm256_setzero_ps(); 2]; ROWS]; PANELS];
    for group in 0..columns / GROUP {
        let start = group * (SCALE_BYTES + 64 * BITS);
        // 32 products of 8 and 16 bits stay below 2^28.
        let mut exact = [[[_mm256_setzero_si256(); 2]; ROWS]; PANELS];
        for line in 0..BITS {
            ahead.advance(panels);
            for run in [2 * line, 2 * line + 1] {
                for (panel, exact) in panels.iter().zip(&mut exact) {
                    let (at, column) =
                        (start + SCALE_BYTES + 32 * run, group * GROUP + 16 / BITS * run);
                    // SAFETY: the panel and the input have this group, which has `2 * BITS` runs.
                    unsafe {
                        add_pair(exact, widen::<BITS>(read(panel, at), 0), input, column);
                        if BITS == 4 {
                            add_pair(exact, widen::<BITS>(read(panel, at), 1), input, column + 2);
                        }
                    }
                }
            }
        }
        // The scales fill half a line.
        ahead.advance(panels);
        ahead.offset -= ahead.stride / 2;
        for ((panel, sums), exact) in panels.iter().zip(&mut sums).zip(exact) {
            for half in 0..2 {
                // SAFETY: the group starts with its scales.
                let scales = _mm256_cvtph_ps(unsafe { read(panel, start + 16 * half) });
                for (sums, exact) in sums.iter_mut().zip(exact) {
                    sums[half] =
                        _mm256_fmadd_ps(_mm256_cvtepi32_ps(exact[half]), scales, sums[half]);
                }
            }
        }
    }
    sums
}

/// # Safety
/// Each of the `ROWS` rows of `input` has this column and the next.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn add_pair<const ROWS: usize>(
    exact: &mut [[__m256i; 2]; ROWS],
    [low, high]: [__m256i; 2],
    input: &[i16],
    column: usize,
) {
    for (row, exact) in exact.iter_mut().enumerate() {
        // SAFETY: by the caller's promise.
        let values = _mm256_set1_epi32(unsafe { read(input, input.len() / ROWS * row + column) });
        exact[0] = pin(_mm256_add_epi32(exact[0], _mm256_madd_epi16(low, values)));
        exact[1] = pin(_mm256_add_epi32(exact[1], _mm256_madd_epi16(high, values)));
    }
}

/// One pair of columns from a run of 32 bytes, as 16-bit levels for rows 0-7 and rows 8-15.
#[inline]
#[target_feature(enable = "avx2")]
fn widen<const BITS: usize>(run: __m256i, pair: usize) -> [__m256i; 2] {
    let top = |words| _mm256_srai_epi16::<12>(words);
    if BITS == 8 {
        let [low, high] = bytemuck::cast::<_, [__m128i; 2]>(run);
        [_mm256_cvtepi8_epi16(low), _mm256_cvtepi8_epi16(high)]
    } else if pair == 0 {
        [top(_mm256_slli_epi16::<12>(run)), top(_mm256_slli_epi16::<8>(run))]
    } else {
        [top(_mm256_slli_epi16::<4>(run)), top(run)]
    }
}

/// # Safety
/// A whole `T` lies within `values`, from index `at` on.
#[inline(always)]
unsafe fn read<T: Pod, V: Pod>(values: &[V], at: usize) -> T {
    // SAFETY: in bounds by the caller's promise, and any bytes are a `T`.
    unsafe { values.as_ptr().add(at).cast::<T>().read_unaligned() }
}

/// Stops the compiler from regrouping sums or loading early, which makes it run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nostack, preserves_flags)) };
    sum
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn accumulate(strips: &[Strip], rows: usize, input: Strided<&[f32]>, out: Strided<&mut [f32]>) {
    with_height!(rows, half_tile(strips, input, out));
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn half_tile<const ROWS: usize>(
    strips: &[Strip],
    input: Strided<&[f32]>,
    out: Strided<&mut [f32]>,
) {
    let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
    for (row, sums) in sums.iter_mut().enumerate() {
        *sums = bytemuck::pod_read_unaligned(bytemuck::cast_slice(
            &out.values[row * out.stride..][..PANEL],
        ));
    }
    let mut first = 0;
    for strip in strips {
        let values = &input.values[first..][..(ROWS - 1) * input.stride + strip.columns.len()];
        for (index, &column) in strip.columns.iter().enumerate() {
            _mm_prefetch::<_MM_HINT_T0>(strip.upcoming.as_ptr().wrapping_add(index).cast());
            let [low, high] = bytemuck::cast::<_, [__m128i; 2]>(column);
            let (low, high) = (_mm256_cvtph_ps(low), _mm256_cvtph_ps(high));
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: `values` reaches to the last column of the last row.
                let value =
                    _mm256_set1_ps(unsafe { *values.get_unchecked(row * input.stride + index) });
                sums[0] = _mm256_fmadd_ps(low, value, sums[0]);
                sums[1] = _mm256_fmadd_ps(high, value, sums[1]);
            }
        }
        first += strip.columns.len();
    }
    for (row, sums) in sums.into_iter().enumerate() {
        out.values[row * out.stride..][..PANEL]
            .copy_from_slice(&bytemuck::cast::<_, [f32; PANEL]>(sums));
    }
}
