//! The two products that all heavy work comes down to, and the choice of instructions for them.

use anchorite_model::{NumberFormat, format::PANEL};

use crate::{
    operands::{Input, Strided, Strip},
    portable,
};

#[cfg(target_arch = "x86_64")]
use super::avx2;

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa {
    avx2: bool,
}

impl Isa {
    pub const PORTABLE: Self = Self { avx2: false };

    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            return Self { avx2: true };
        }
        Self::PORTABLE
    }

    pub fn name(self) -> &'static str {
        if self.avx2 { "avx2" } else { "portable" }
    }

    /// Fills `out`, as `[panel][row]`, with each panel times each row of the input.
    pub(super) fn multiply(
        self,
        format: NumberFormat,
        panels: &[&[u8]],
        input: Input,
        out: &mut [[f32; PANEL]],
    ) {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: only `detect` sets the flag, having found the instructions.
            return unsafe { avx2::multiply(format, panels, input, out) };
        }
        let rows = out.len() / panels.len();
        for (panel, out) in panels.iter().zip(out.chunks_exact_mut(rows)) {
            portable::multiply(format, panel, input, out);
        }
    }

    /// Adds to each of up to `TILE` rows of `out` the strips, end to end, times that of `input`.
    pub(super) fn accumulate(
        self,
        strips: &[Strip],
        rows: usize,
        input: Strided<&[f32]>,
        out: Strided<&mut [f32]>,
    ) {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: only `detect` sets the flag, having found the instructions.
            return unsafe { avx2::accumulate(strips, rows, input, out) };
        }
        portable::accumulate(strips, rows, input, out);
    }
}

#[cfg(test)]
mod tests {
    use anchorite_model::Format;
    use half::f16;

    use super::*;
    use crate::{operands::TILE, panel, vector};

    fn random(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
        (0..len).map(|_| 2.0 * rng.f32() - 1.0).collect()
    }

    #[track_caller]
    fn assert_close(ours: &[f32], theirs: &[f32]) {
        assert!(ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < 1e-4), "{ours:?} {theirs:?}");
    }

    /// On this processor's path, and on the portable one.
    fn products(
        format: NumberFormat,
        panels: &[Vec<u8>],
        floats: &[f32],
        columns: usize,
    ) -> [Vec<f32>; 2] {
        let panels: Vec<_> = panels.iter().map(Vec::as_slice).collect();
        let mut levels = vec![0; floats.len()];
        let pairs = floats.chunks(columns).zip(levels.chunks_mut(columns));
        let steps: Vec<_> =
            pairs.map(|(floats, levels)| vector::quantise(floats, levels)).collect();
        let input = Input { columns, floats, levels: &levels, steps: &steps };
        [Isa::detect(), Isa::PORTABLE].map(|isa| {
            let mut out = vec![[f32::NAN; PANEL]; panels.len() * steps.len()];
            isa.multiply(format, &panels, input, &mut out);
            out.concat()
        })
    }

    #[test]
    fn panel_products_match_the_portable_path_and_the_definition() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (format, rounding) in
            [(NumberFormat::Bf16, 0.002), (NumberFormat::Q8, 0.004), (NumberFormat::Q4, 0.07)]
        {
            for (rows, count) in (1..=20).flat_map(|rows| (1..=4).map(move |count| (rows, count))) {
                let columns = 32 * rng.usize(1..6);
                let (mut matrix, mut floats) =
                    (random(&mut rng, count * PANEL * columns), random(&mut rng, rows * columns));
                // The largest sum that a group can reach.
                matrix[..32].fill(1.0);
                floats[..32].fill(1.0);
                let mut packed = vec![vec![0; format.panel_bytes(columns)]; count];
                for (row, values) in matrix.chunks(columns).enumerate() {
                    panel::pack_row(
                        Format::interleaved(format),
                        &mut packed[row / PANEL],
                        row % PANEL,
                        values,
                    );
                }
                let [fast, portable] = products(format, &packed, &floats, columns);
                assert_close(&fast, &portable);
                for (index, got) in fast.iter().enumerate() {
                    let (panel, row) = (index / PANEL / rows, index / PANEL % rows);
                    let weights = &matrix[(panel * PANEL + index % PANEL) * columns..][..columns];
                    let exact: f32 =
                        weights.iter().zip(&floats[row * columns..]).map(|(a, b)| a * b).sum();
                    assert!((got - exact).abs() < 2.0 * rounding * (columns as f32).sqrt());
                }
            }
        }
    }

    #[test]
    fn products_with_every_code_of_a_checkpoint_match_the_portable_path() {
        use NumberFormat::{Fp8, Int4, Mxfp4};
        let mut rng = fastrand::Rng::with_seed(1);
        let groups = [32, 64, 1 << 17].into_iter();
        for format in groups.flat_map(|group| [Fp8 { group }, Int4 { group }, Mxfp4]) {
            for (rows, count) in (1..=8).flat_map(|rows| (1..=4).map(move |count| (rows, count))) {
                let columns = 32 * rng.usize(1..6);
                let mut packed = vec![vec![0; format.panel_bytes(columns)]; count];
                for (row, index) in (0..PANEL).flat_map(|row| (0..count).map(move |at| (row, at))) {
                    let codes: Vec<_> = (0..columns).map(|_| rng.u8(..)).collect();
                    panel::put_codes(format, &mut packed[index], row, &codes);
                    for group in 0..columns.div_ceil(format.group()) {
                        let bits = match format {
                            Mxfp4 => rng.u32(120..125),
                            Fp8 { .. } => (rng.f32() / 448.0).to_bits(),
                            _ => (rng.f32() / 8.0).to_bits(),
                        };
                        panel::put_scale(format, &mut packed[index], row, group, bits);
                    }
                }
                let [fast, portable] =
                    products(format, &packed, &random(&mut rng, rows * columns), columns);
                assert_close(&fast, &portable);
                assert!(fast.iter().all(|&product| product != 0.0));
            }
        }
    }

    #[test]
    fn kv_products_match_the_portable_path() {
        let mut rng = fastrand::Rng::with_seed(1);
        for rows in 1..=TILE {
            let halves: Vec<_> =
                random(&mut rng, 37 * PANEL).into_iter().map(f16::from_f32).collect();
            let strips =
                halves.as_chunks().0.chunks(16).map(|columns| Strip { columns, upcoming: columns });
            let (strips, input) = (strips.collect::<Vec<_>>(), random(&mut rng, rows * 40));
            let before = random(&mut rng, rows * 24);
            let [fast, portable] = [Isa::detect(), Isa::PORTABLE].map(|isa| {
                let mut out = before.clone();
                let input = Strided { values: &input[..], stride: 40 };
                isa.accumulate(&strips, rows, input, Strided { values: &mut out[..], stride: 24 });
                out
            });
            assert_close(&fast, &portable);
            assert!(fast[..PANEL] != before[..PANEL] && fast[PANEL..24] == before[PANEL..24]);
        }
    }
}
