//! Products of levels for many rows, with Winograd's inner product (1968):
//!
//! ```text
//! x₀w₀ + x₁w₁ = (x₀ + w₁)(x₁ + w₀) - x₀x₁ - w₀w₁
//! ```
//!
//! The last two terms each belong to one side, and are worked out once. So two multiplications become one
//! and two additions, which AMD's processors do in pipes that would be idle. Integers are exact, so no
//! bit of the result changes.

use std::mem::MaybeUninit;

use anchorite_model::{
    NumberFormat,
    format::{PANEL, RUN},
};

use super::{Instructions, level_scales, pair_of_levels, words};
use crate::{
    buffer::Split,
    operands::Input,
    tiling::{Ahead, INT4, MXFP4, Q4, Q8, passes, prefetch, read, with_height},
};

const PAIRS: usize = RUN / 2;
/// The first columns of a run take the identity, and the rest are multiplied. That keeps all pipes busy.
const CROSSED_PAIRS: usize = 12;
/// Runs that are widened together. Those of two panels fill half of the first-level cache.
const SLAB: usize = 8;
/// A level up to this leaves room in its 16 bits for any weight.
const REACH: i16 = i16::MAX - 128;

/// One run of a row of the input.
#[derive(Clone, Copy)]
#[repr(C)]
struct Levels {
    /// Cut to `REACH`.
    pairs: [u32; PAIRS],
    /// The sum of the `x₀x₁`, negated.
    own: u32,
    /// A bit for each level that was cut.
    cut: u32,
}

// SAFETY: it is all `u32`, so it has no padding.
unsafe impl bytemuck::Zeroable for Levels {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Levels {}

/// One run of a panel, widened.
#[derive(Clone, Copy)]
struct Weights<V> {
    pairs: [V; PAIRS],
    /// The sum of the `w₀w₁`.
    own: V,
    scales: V,
}

/// With fewer rows, widening the weights would cost more than is saved.
pub fn pays(cpu: impl Instructions, rows: usize) -> bool {
    cpu.has_spare_adders() && rows >= 24
}

/// Packs one of `rows` rows, if it [`pays`]. The order is `[slab][row][run]`, which a panel reads front to back.
///
/// # Safety
/// No other thread packs this row.
pub unsafe fn pack(
    cpu: impl Instructions,
    levels: &[i16],
    row: usize,
    rows: usize,
    packed: &Split<u32>,
) {
    const WORDS: usize = SLAB * size_of::<Levels>() / 4;
    if !pays(cpu, rows) {
        return;
    }
    cpu.enter(
        #[inline(always)]
        || {
            let partners = cpu.load(words!(|at| at + CROSSED_PAIRS));
            let has_partner = cpu.load(words!(|at| -((at < CROSSED_PAIRS) as i16)));
            for (slab, levels) in levels.chunks(SLAB * RUN).enumerate() {
                // SAFETY: this part is the row's own.
                let to = unsafe { packed.part((slab * rows + row) * WORDS, WORDS) };
                for (to, &levels) in
                    bytemuck::cast_slice_mut(to).iter_mut().zip(levels.as_chunks::<RUN>().0)
                {
                    let levels = cpu.load(bytemuck::cast(levels));
                    let within = cpu.clamp_words(levels, REACH);
                    let partners = cpu.and(cpu.permute_words(within, partners), has_partner);
                    *to = Levels {
                        pairs: bytemuck::cast(cpu.store(within)),
                        own: cpu
                            .sum_lanes(cpu.add_word_products(cpu.splat(0), within, partners))
                            .wrapping_neg(),
                        cut: cpu.unequal_words(levels, within),
                    };
                }
            }
        },
    );
}

/// Fills `out`, which is `[panel][row]` and starts as zeros.
pub fn multiply<I: Instructions>(
    cpu: I,
    format: NumberFormat,
    panels: [&[u8]; 2],
    input: Input,
    out: &mut [[f32; PANEL]],
) {
    let (rows, bytes) = (out.len() / 2, format.panel_bytes(input.columns));
    assert!(input.columns.is_multiple_of(RUN) && format.group().is_multiple_of(RUN));
    assert!(panels.iter().all(|panel| panel.len() == bytes));
    let mut slab = [MaybeUninit::uninit(); SLAB];
    let (mut places, runs) = (format.runs(input.columns), input.columns / RUN);
    let packed = input.packed.chunks_exact(rows * SLAB * size_of::<Levels>() / 4);
    for (first_run, packed) in (0..runs).step_by(SLAB).zip(packed) {
        let slab = &mut slab[..SLAB.min(runs - first_run)];
        let places = &mut places;
        // SAFETY: as asserted, the panels have this format and these runs.
        cpu.enter(
            #[inline(always)]
            || unsafe {
                match format {
                    NumberFormat::Q8 => widen::<I, Q8>(cpu, panels, places, slab),
                    NumberFormat::Q4 => widen::<I, Q4>(cpu, panels, places, slab),
                    NumberFormat::Int4 { .. } => widen::<I, INT4>(cpu, panels, places, slab),
                    _ => widen::<I, MXFP4>(cpu, panels, places, slab),
                }
            },
        );
        // SAFETY: `widen` has filled it, since there is a place for each run.
        let slab = unsafe { slab.assume_init_ref() };
        let next = bytes * (first_run + slab.len()) / runs;
        let mut ahead =
            Ahead::over(next, bytes * SLAB / runs, 2 * slab.len() * passes(rows, 0).count());
        let (packed, (upper, lower)) = (bytemuck::cast_slice(packed), out.split_at_mut(rows));
        for (tile_rows, _) in passes(rows, 0) {
            let levels = &input.levels[tile_rows.start * input.columns + first_run * RUN..];
            let tile = Tile {
                cpu,
                slab,
                packed: &packed[tile_rows.clone()],
                levels,
                columns: input.columns,
            };
            let out = [&mut upper[tile_rows.clone()], &mut lower[tile_rows.clone()]];
            with_height!(tile_rows.len(), [5 6], ROWS => cpu.enter(#[inline(always)] || {
                tile.add_to::<ROWS>(out, panels, &mut ahead)
            }));
        }
    }
    cpu.enter(
        #[inline(always)]
        || {
            for out in out.chunks_exact_mut(rows) {
                for (out, step) in out.iter_mut().zip(input.steps) {
                    *out = cpu.store(
                        cpu.multiply(cpu.load(bytemuck::cast(*out)), cpu.splat(step.to_bits())),
                    );
                }
            }
        },
    );
}

/// # Safety
/// The panels have this format, and runs at these places.
#[inline(always)]
unsafe fn widen<I: Instructions, const FORMAT: u8>(
    cpu: I,
    panels: [&[u8]; 2],
    places: &mut impl Iterator<Item = (usize, usize)>,
    slab: &mut [MaybeUninit<[Weights<I::Vector>; 2]>],
) {
    for (run, (scales, codes)) in slab.iter_mut().zip(places) {
        for (index, panel) in panels.into_iter().enumerate() {
            let mut pairs = [cpu.splat(0); PAIRS];
            for (at, pair) in pairs.iter_mut().enumerate() {
                // SAFETY: by the caller's promise.
                *pair = unsafe { pair_of_levels::<I, FORMAT>(cpu, panel, scales, codes, at) };
            }
            let mut own = cpu.splat(0);
            for at in 0..CROSSED_PAIRS / 2 {
                own = cpu.add_word_products(own, pairs[at], pairs[CROSSED_PAIRS / 2 + at]);
            }
            // SAFETY: as above, and the run has room for two panels.
            unsafe {
                let scales = level_scales::<I, FORMAT>(cpu, panel, scales);
                run.as_mut_ptr().cast::<Weights<_>>().add(index).write(Weights {
                    pairs,
                    own,
                    scales,
                });
            }
        }
    }
}

/// Some rows of the input, against one slab.
struct Tile<'a, I: Instructions> {
    cpu: I,
    slab: &'a [[Weights<I::Vector>; 2]],
    packed: &'a [[Levels; SLAB]],
    /// Uncut, from the first row's first column in this slab.
    levels: &'a [i16],
    columns: usize,
}

impl<I: Instructions> Tile<'_, I> {
    #[inline(always)]
    fn add_to<const ROWS: usize>(
        &self,
        mut out: [&mut [[f32; PANEL]]; 2],
        panels: [&[u8]; 2],
        ahead: &mut Ahead,
    ) {
        let (cpu, packed) = (self.cpu, &self.packed[..ROWS]);
        let (mut sums, mut own_ahead) = ([[cpu.splat(0); 2]; ROWS], *ahead);
        for (row, sums) in sums.iter_mut().enumerate() {
            for (sum, out) in sums.iter_mut().zip(&out) {
                *sum = cpu.load(bytemuck::cast(out[row]));
            }
        }
        for (run, weights) in self.slab.iter().enumerate().take(SLAB) {
            own_ahead.advance(panels);
            own_ahead.advance(panels);
            let (mut exact, mut cut) = ([[cpu.splat(0); 2]; ROWS], 0);
            for (row, exact) in exact.iter_mut().enumerate() {
                prefetch(
                    packed
                        .as_ptr_range()
                        .end
                        .cast::<Levels>()
                        .wrapping_add(run * ROWS + row)
                        .cast(),
                );
                cut |= packed[row][run].cut;
                for (exact, weights) in exact.iter_mut().zip(weights) {
                    *exact = cpu.subtract_lanes(cpu.splat(packed[row][run].own), weights.own);
                }
            }
            macro_rules! each { ($($at:literal)+) => {$(self.add_pairs(&mut exact, packed, run, weights, $at);)+}; }
            each!(0 1 2 3 4 5 6 7);
            // A row's largest level is always cut, and few others are.
            while cut != 0 {
                let pair = cut.trailing_zeros() as usize / 2;
                cut &= !(3 << (2 * pair));
                for (row, exact) in exact.iter_mut().enumerate() {
                    let whole = &self.levels[row * self.columns + run * RUN + 2 * pair..][..2];
                    // SAFETY: two levels are 32 bits.
                    let whole = cpu.splat(unsafe { read(whole, 0) });
                    let rest = cpu.subtract_words(whole, cpu.splat(packed[row][run].pairs[pair]));
                    for (exact, weights) in exact.iter_mut().zip(weights) {
                        *exact = cpu.add_word_products(*exact, rest, weights.pairs[pair]);
                    }
                }
            }
            for (sums, exact) in sums.iter_mut().zip(exact) {
                for ((sum, exact), weights) in sums.iter_mut().zip(exact).zip(weights) {
                    *sum = cpu.add_product(*sum, cpu.integers_to_floats(exact), weights.scales);
                }
            }
        }
        *ahead = own_ahead;
        for (row, sums) in sums.into_iter().enumerate() {
            for (sum, out) in sums.into_iter().zip(&mut out) {
                out[row] = cpu.store(sum);
            }
        }
    }

    /// One of the 8 parts of a run, each of two pairs. Plain ones come between the others.
    #[inline(always)]
    fn add_pairs<const ROWS: usize>(
        &self,
        exact: &mut [[I::Vector; 2]; ROWS],
        packed: &[[Levels; SLAB]],
        run: usize,
        weights: &[Weights<I::Vector>; 2],
        part: usize,
    ) {
        const HALF: usize = CROSSED_PAIRS / 2;
        let (cpu, is_crossed) = (self.cpu, part % 4 != 3);
        let (first, second) = match is_crossed {
            true => (part - part / 4, part - part / 4 + HALF),
            false => (CROSSED_PAIRS + part / 4 * 2, CROSSED_PAIRS + part / 4 * 2 + 1),
        };
        let weights =
            [0, 1].map(|panel| (weights[panel].pairs[first], weights[panel].pairs[second]));
        for (exact, row) in exact.iter_mut().zip(packed) {
            let splat =
                |pair: &u32| if is_crossed { cpu.splat(*pair) } else { cpu.load_splat(pair) };
            let (x0, x1) = (splat(&row[run].pairs[first]), splat(&row[run].pairs[second]));
            for (exact, (w0, w1)) in exact.iter_mut().zip(weights) {
                *exact = match is_crossed {
                    true => {
                        cpu.add_word_products(*exact, cpu.add_words(x0, w1), cpu.add_words(x1, w0))
                    }
                    false => cpu.add_word_products(cpu.add_word_products(*exact, x0, w0), x1, w1),
                };
            }
        }
    }
}
