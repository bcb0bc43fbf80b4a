//! The products on AVX2, FMA and F16C, in tiles of one panel by up to 6 rows, or of several
//! panels by a row or two.
//!
//! An output has its own lane and sums its columns in order, so the tile's shape changes no bit.

use std::arch::x86_64::*;

use anchorite_model::{
    NumberFormat,
    format::{PANEL, RUN},
};

use crate::{
    operands::{Form, Input, Strided, Strip},
    panel::{E2M1_DOUBLED, E4M3_PER_HALF, ZERO_BITS},
    tiling::{Ahead, INT4, MXFP4, Q4, Q8, level_format, passes, prefetch, read, with_height},
};

#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(format: NumberFormat, panels: &[&[u8]], input: Input, out: &mut [[f32; PANEL]]) {
    let rows = out.len() / panels.len();
    let ahead = Ahead::of_streams(panels.len());
    match (panels, rows) {
        (&[a, b, c, d], 1) => return tile::<1, 4>(format, [a, b, c, d], input, 0, out, ahead),
        (&[a, b, c], 1) => return tile::<1, 3>(format, [a, b, c], input, 0, out, ahead),
        (&[a, b], 1) => return tile::<1, 2>(format, [a, b], input, 0, out, ahead),
        (&[a, b], 2) => return tile::<2, 2>(format, [a, b], input, 0, out, ahead),
        _ => {}
    }
    for (&panel, out) in panels.iter().zip(out.chunks_exact_mut(rows)) {
        for (rows, ahead) in passes(rows, panel.len()) {
            let (first, out) = (rows.start, &mut out[rows]);
            with_height!(out.len(), ROWS => tile::<ROWS, 1>(format, [panel], input, first, out, ahead));
        }
    }
}

/// Multiplies each panel by the input's rows from `first` on.
#[target_feature(enable = "avx2,fma,f16c")]
fn tile<const ROWS: usize, const PANELS: usize>(
    format: NumberFormat,
    panels: [&[u8]; PANELS],
    Input { form, columns, floats, levels, steps, .. }: Input,
    first: usize,
    out: &mut [[f32; PANEL]],
    ahead: Ahead,
) {
    let bytes = format.panel_bytes(columns);
    assert!(columns.is_multiple_of(RUN) && format.group().is_multiple_of(RUN));
    assert!(panels.iter().all(|panel| panel.len() == bytes));
    let span = first * columns..(first + ROWS) * columns;
    // SAFETY: as asserted, the panels have as many columns as each of the span's `ROWS` rows.
    let sums: Sums<ROWS, PANELS> = unsafe {
        match format {
            NumberFormat::Bf16 => float_tile(panels, &floats[span], ahead),
            NumberFormat::Fp8 { group } => fp8_tile(group, panels, &floats[span], ahead),
            NumberFormat::Q8 => level_tile::<ROWS, PANELS, Q8>(0, panels, &levels[span], ahead),
            NumberFormat::Q4 => level_tile::<ROWS, PANELS, Q4>(0, panels, &levels[span], ahead),
            NumberFormat::Int4 { group } => {
                level_tile::<ROWS, PANELS, INT4>(group, panels, &levels[span], ahead)
            }
            NumberFormat::Mxfp4 => {
                level_tile::<ROWS, PANELS, MXFP4>(0, panels, &levels[span], ahead)
            }
        }
    };
    for (index, &[low, high]) in sums.as_flattened().iter().enumerate() {
        let step =
            _mm256_set1_ps(if form == Form::Levels { steps[first + index % ROWS] } else { 1.0 });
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
                // SAFETY: the panel has 64 bytes for each pair of columns.
                let words = unsafe { read::<[__m256i; 2], _>(panel, 64 * pair) };
                let widen = |words| match column % 2 {
                    0 => _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(!0xffff))),
                    _ => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words)),
                };
                let (low, high) = (widen(words[0]), widen(words[1]));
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

/// # Safety
/// The panels are `Fp8` with this group, and as wide as each of the `ROWS` rows of `input`.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn fp8_tile<const ROWS: usize, const PANELS: usize>(
    group: u32,
    panels: [&[u8]; PANELS],
    input: &[f32],
    mut ahead: Ahead,
) -> Sums<ROWS, PANELS> {
    let columns = input.len() / ROWS;
    let mut sums = [[[_mm256_setzero_ps(); 2]; ROWS]; PANELS];
    for (run, (scales, codes)) in (NumberFormat::Fp8 { group }).runs(columns).enumerate() {
        ahead.advance_over(panels, codes - scales == 4 * PANEL, 4 * PANEL);
        let mut unscaled = [[[_mm256_setzero_ps(); 2]; ROWS]; PANELS];
        for line in 0..RUN / 4 {
            ahead.advance(panels);
            for column in 4 * line..4 * line + 4 {
                for (panel, unscaled) in panels.iter().zip(&mut unscaled) {
                    // SAFETY: the run has 32 bytes for each pair of columns.
                    let pair = unsafe { read::<__m256i, _>(panel, codes + 32 * (column / 2)) };
                    let on_top = if column % 2 == 0 { _mm256_slli_epi16::<8>(pair) } else { pair };
                    let mask = _mm256_set1_epi16(0xbf80_u16 as i16);
                    let halves = _mm256_and_si256(_mm256_srai_epi16::<1>(on_top), mask);
                    let [low, high] = bytemuck::cast::<_, [__m128i; 2]>(halves);
                    let (low, high) = (_mm256_cvtph_ps(low), _mm256_cvtph_ps(high));
                    for (row, unscaled) in unscaled.iter_mut().enumerate() {
                        let at = row * columns + run * RUN + column;
                        // SAFETY: the input has this row and column.
                        let value = _mm256_set1_ps(unsafe { read(input, at) });
                        unscaled[0] = _mm256_fmadd_ps(low, value, unscaled[0]);
                        unscaled[1] = _mm256_fmadd_ps(high, value, unscaled[1]);
                    }
                }
            }
        }
        for ((panel, sums), unscaled) in panels.iter().zip(&mut sums).zip(unscaled) {
            for half in 0..2 {
                // SAFETY: the run's group has 16 scales.
                let scales = unsafe { read(panel, scales + 32 * half) };
                let scales = _mm256_mul_ps(scales, _mm256_set1_ps(E4M3_PER_HALF));
                for (sums, unscaled) in sums.iter_mut().zip(unscaled) {
                    sums[half] = _mm256_fmadd_ps(unscaled[half], scales, sums[half]);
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
/// The panels have this format, and are as wide as each of the `ROWS` rows of `input`.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn level_tile<const ROWS: usize, const PANELS: usize, const FORMAT: u8>(
    group: u32,
    panels: [&[u8]; PANELS],
    input: &[i16],
    mut ahead: Ahead,
) -> Sums<ROWS, PANELS> {
    let format = level_format::<FORMAT>(group);
    let (bits, scale_bytes) = (format.bits(), PANEL * format.scale_bytes());
    let mut sums = [[[_mm256_setzero_ps(); 2]; ROWS]; PANELS];
    for (run, (scales, codes)) in format.runs(input.len() / ROWS).enumerate() {
        // 32 products of 8 and 16 bits stay below 2^28.
        let mut exact = [[[_mm256_setzero_si256(); 2]; ROWS]; PANELS];
        let mut zeros = [[_mm256_setzero_si256(); 2]; PANELS];
        for (panel, zeros) in panels.iter().zip(&mut zeros).filter(|_| FORMAT == INT4) {
            for (half, zeros) in zeros.iter_mut().enumerate() {
                // SAFETY: the run's group has 16 scales.
                let scales = unsafe { read(panel, scales + 32 * half) };
                let zero = _mm256_and_si256(scales, _mm256_set1_epi32(ZERO_BITS as i32));
                *zeros = _mm256_or_si256(zero, _mm256_slli_epi32::<16>(zero));
            }
        }
        for line in 0..bits {
            ahead.advance(panels);
            for piece in [2 * line, 2 * line + 1] {
                for ((panel, exact), &zeros) in panels.iter().zip(&mut exact).zip(&zeros) {
                    let (at, column) = (codes + 32 * piece, run * RUN + 16 / bits * piece);
                    // SAFETY: the panel and the input have this run, which has `2 * bits` pieces.
                    unsafe {
                        add_pair(exact, widen::<FORMAT>(read(panel, at), 0, zeros), input, column);
                        if bits == 4 {
                            let levels = widen::<FORMAT>(read(panel, at), 1, zeros);
                            add_pair(exact, levels, input, column + 2);
                        }
                    }
                }
            }
        }
        ahead.advance_over(panels, codes - scales == scale_bytes, scale_bytes);
        for ((panel, sums), exact) in panels.iter().zip(&mut sums).zip(exact) {
            for half in 0..2 {
                // SAFETY: the run's group has 16 scales.
                let scales =
                    unsafe { eight_scales::<FORMAT>(panel, scales + scale_bytes / 2 * half) };
                for (sums, exact) in sums.iter_mut().zip(exact) {
                    sums[half] =
                        _mm256_fmadd_ps(_mm256_cvtepi32_ps(exact[half]), scales, sums[half]);
                }
            }
        }
    }
    sums
}

/// What one level is worth in each of 8 rows.
///
/// # Safety
/// Their scales lie in the panel from `at` on.
#[inline]
#[target_feature(enable = "avx2,f16c")]
unsafe fn eight_scales<const FORMAT: u8>(panel: &[u8], at: usize) -> __m256 {
    // SAFETY: each read is of 8 scales.
    unsafe {
        match FORMAT {
            INT4 => _mm256_castsi256_ps(_mm256_andnot_si256(
                _mm256_set1_epi32(ZERO_BITS as i32),
                read(panel, at),
            )),
            MXFP4 => {
                let exponents = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read(panel, at)));
                let powers = _mm256_castsi256_ps(_mm256_slli_epi32::<23>(exponents));
                _mm256_mul_ps(powers, _mm256_set1_ps(0.5))
            }
            _ => _mm256_cvtph_ps(read(panel, at)),
        }
    }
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

/// One pair of columns from a piece of 32 bytes, as 16-bit levels for rows 0-7 and rows 8-15.
#[inline]
#[target_feature(enable = "avx2")]
fn widen<const FORMAT: u8>(piece: __m256i, pair: usize, zeros: [__m256i; 2]) -> [__m256i; 2] {
    if FORMAT == Q8 {
        let [low, high] = bytemuck::cast::<_, [__m128i; 2]>(piece);
        return [_mm256_cvtepi8_epi16(low), _mm256_cvtepi8_epi16(high)];
    }
    let [low, high] = match pair {
        0 => [_mm256_slli_epi16::<12>(piece), _mm256_slli_epi16::<8>(piece)],
        _ => [_mm256_slli_epi16::<4>(piece), piece],
    };
    let of_top_nibble = |words, zeros| match FORMAT {
        Q4 => _mm256_srai_epi16::<12>(words),
        INT4 => _mm256_sub_epi16(_mm256_srli_epi16::<12>(words), zeros),
        // The lower byte of each word looks up something too, and is shifted out.
        _ => {
            let table = bytemuck::cast([E2M1_DOUBLED; 2]);
            _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(table, _mm256_srli_epi16::<4>(words)))
        }
    };
    [of_top_nibble(low, zeros[0]), of_top_nibble(high, zeros[1])]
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
    with_height!(rows, ROWS => half_tile::<ROWS>(strips, input, out));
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
            prefetch(strip.upcoming.as_ptr().wrapping_add(index).cast());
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
