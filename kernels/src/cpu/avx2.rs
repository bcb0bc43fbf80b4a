//! The products on AVX2, FMA and F16C, in tiles of 16 outputs by up to 6 rows.
//!
//! An output has its own lane and sums its columns in order, so the tile's height changes no bit.

use std::arch::x86_64::*;

use super::isa::{Input, Strided, Strip, TILE};
use crate::Format;
use crate::panel::{self, GROUP, PANEL, SCALE_BYTES};

/// How far a single pass reads ahead of itself, in bytes.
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
struct Ahead {
    at: *const u8,
    stride: usize,
}

impl Ahead {
    /// Called once for every 64 bytes read.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn advance(&mut self) {
        _mm_prefetch::<_MM_HINT_T0>(self.at.cast());
        self.at = self.at.wrapping_add(self.stride);
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
pub fn multiply(format: Format, panel: &[u8], input: Input, out: &mut [[f32; PANEL]]) {
    let Input { columns, floats, levels, steps } = input;
    assert!(columns.is_multiple_of(GROUP) && panel.len() == panel::bytes(format, columns));
    let tiles = out.len().div_ceil(TILE);
    let mut first = 0;
    for tile in 0..tiles {
        let rows = (out.len() - first).div_ceil(tiles - tile);
        // Several passes each fetch a part of the next panel, so that memory is never idle.
        let lead = if tiles == 1 { LEAD } else { panel.len() + panel.len() * tile / tiles };
        let ahead =
            Ahead { at: panel.as_ptr().wrapping_add(lead), stride: 64usize.div_ceil(tiles) };
        let (out, span) =
            (&mut out[first..first + rows], first * columns..(first + rows) * columns);
        match format {
            Format::Bf16 => with_height!(rows, float_tile(panel, &floats[span], out, ahead)),
            Format::Q8 => {
                with_height!(
                    rows,
                    level_tile::<8>(panel, &levels[span], &steps[first..], out, ahead)
                )
            }
            Format::Q4 => {
                with_height!(
                    rows,
                    level_tile::<4>(panel, &levels[span], &steps[first..], out, ahead)
                )
            }
        }
        first += rows;
    }
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn float_tile<const ROWS: usize>(
    panel: &[u8],
    input: &[f32],
    out: &mut [[f32; PANEL]],
    mut ahead: Ahead,
) {
    let pairs = panel.as_chunks::<64>().0;
    let columns = 2 * pairs.len();
    assert_eq!(input.len(), ROWS * columns);
    let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
    for (index, pair) in pairs.iter().enumerate() {
        ahead.advance();
        for (column, words) in bytemuck::cast::<_, [__m256i; 2]>(*pair).into_iter().enumerate() {
            let low = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(words));
            let high = _mm256_castsi256_ps(_mm256_and_si256(words, _mm256_set1_epi32(!0xffff)));
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: the input has `ROWS` rows of `columns`, as asserted.
                let value = unsafe { *input.get_unchecked(row * columns + 2 * index + column) };
                sums[0] = _mm256_fmadd_ps(low, _mm256_set1_ps(value), sums[0]);
                sums[1] = _mm256_fmadd_ps(high, _mm256_set1_ps(value), sums[1]);
            }
        }
    }
    out.copy_from_slice(&sums.map(bytemuck::cast));
}

/// Weights widen to 16 bits and meet 16-bit inputs. On AVX2 that costs the same as an 8-bit
/// product, which needs a sign fix and a second widening, and it leaves inputs nearly exact.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn level_tile<const ROWS: usize, const BITS: usize>(
    panel: &[u8],
    input: &[i16],
    steps: &[f32],
    out: &mut [[f32; PANEL]],
    mut ahead: Ahead,
) {
    let groups = panel.chunks_exact(SCALE_BYTES + PANEL * GROUP * BITS / 8);
    let columns = GROUP * groups.len();
    assert_eq!(input.len(), ROWS * columns);
    let mut sums = [[_mm256_setzero_ps(); 2]; ROWS];
    for (index, group) in groups.enumerate() {
        let (scales, levels) = group.split_at(SCALE_BYTES);
        // 32 products of 8 and 16 bits stay below 2^28.
        let mut exact = [[_mm256_setzero_si256(); 2]; ROWS];
        let mut column = index * GROUP;
        let mut add_pair = |low: __m256i, high: __m256i| {
            for (row, exact) in exact.iter_mut().enumerate() {
                // SAFETY: the input has `ROWS` rows of `columns`, and a group adds 16 pairs.
                let pair = unsafe {
                    input.as_ptr().add(row * columns + column).cast::<i32>().read_unaligned()
                };
                let pair = _mm256_set1_epi32(pair);
                exact[0] = pin(_mm256_add_epi32(exact[0], _mm256_madd_epi16(low, pair)));
                exact[1] = pin(_mm256_add_epi32(exact[1], _mm256_madd_epi16(high, pair)));
            }
            column += 2;
        };
        for &line in levels.as_chunks::<64>().0 {
            ahead.advance();
            if BITS == 8 {
                for [low, high] in bytemuck::cast::<_, [[__m128i; 2]; 2]>(line) {
                    add_pair(_mm256_cvtepi8_epi16(low), _mm256_cvtepi8_epi16(high));
                }
            } else {
                for words in bytemuck::cast::<_, [__m256i; 2]>(line) {
                    let top = |words| _mm256_srai_epi16::<12>(words);
                    add_pair(
                        top(_mm256_slli_epi16::<12>(words)),
                        top(_mm256_slli_epi16::<8>(words)),
                    );
                    add_pair(top(_mm256_slli_epi16::<4>(words)), top(words));
                }
            }
        }
        // The scales fill half a line.
        ahead.advance();
        ahead.at = ahead.at.wrapping_sub(ahead.stride / 2);
        for (half, scales) in scales.as_chunks::<16>().0.iter().enumerate() {
            let scales = _mm256_cvtph_ps(bytemuck::cast(*scales));
            for (sums, exact) in sums.iter_mut().zip(exact) {
                sums[half] = _mm256_fmadd_ps(_mm256_cvtepi32_ps(exact[half]), scales, sums[half]);
            }
        }
    }
    for row in 0..ROWS {
        let step = _mm256_set1_ps(steps[row]);
        out[row] =
            bytemuck::cast([_mm256_mul_ps(sums[row][0], step), _mm256_mul_ps(sums[row][1], step)]);
    }
}

/// Stops the compiler from regrouping integer sums, which makes it run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn pin(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe {
        std::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags))
    };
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
