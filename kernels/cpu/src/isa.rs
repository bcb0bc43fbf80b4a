//! The two products that all heavy work comes down to, and the choice of instructions for them.

use anchorite_model::{NumberFormat, format::PANEL};

#[cfg(target_arch = "x86_64")]
use crate::avx2;
#[cfg(all(target_arch = "x86_64", any(feature = "avx512", feature = "testing")))]
use crate::avx512;
use crate::{
    MAX_ROWS,
    operands::{Form, Input, Strided, Strip},
    portable,
};

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa {
    kernels: Kernels,
    /// Whether inputs are rounded to BF16 for weights in that format, which doubles the products in a vector.
    rounds_to_bf16: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kernels {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(all(target_arch = "x86_64", any(feature = "avx512", feature = "testing")))]
    Avx512(avx512::Native),
    #[cfg(all(target_arch = "x86_64", feature = "testing"))]
    Avx512Model,
}

impl Isa {
    pub const PORTABLE: Self = Self { kernels: Kernels::Portable, rounds_to_bf16: false };

    pub fn detect() -> Self {
        #[cfg(all(target_arch = "x86_64", feature = "avx512"))]
        if let Some(native) = avx512::Native::detect() {
            let rounds_to_bf16 =
                cfg!(feature = "avx512-bf16") && avx512::Instructions::has_bf16(native);
            return Self { kernels: Kernels::Avx512(native), rounds_to_bf16 };
        }
        Self::without_avx512()
    }

    pub fn without_avx512() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            return Self { kernels: Kernels::Avx2, rounds_to_bf16: false };
        }
        Self::PORTABLE
    }

    /// The AVX-512 kernels on the model of their instructions, and then on this processor if it can.
    #[cfg(all(target_arch = "x86_64", feature = "testing"))]
    pub fn each_avx512(rounds_to_bf16: bool) -> Vec<Self> {
        let native = avx512::Native::detect()
            .filter(|&it| !rounds_to_bf16 || avx512::Instructions::has_bf16(it));
        let all = [Kernels::Avx512Model].into_iter().chain(native.map(Kernels::Avx512));
        all.map(|kernels| Self { kernels, rounds_to_bf16 }).collect()
    }

    /// A quantised model keeps AVX2's bits, and so its sealed blocks, even if it has a BF16 router.
    pub fn for_model(self, is_bf16: bool) -> Self {
        Self { rounds_to_bf16: self.rounds_to_bf16 && is_bf16, ..self }
    }

    /// Instruction sets with one name give the same bits.
    pub fn name(self) -> &'static str {
        match self.kernels {
            Kernels::Portable => "portable",
            _ if self.rounds_to_bf16 => "avx512bf16",
            _ => "avx2",
        }
    }

    fn is_wide(self) -> bool {
        self != Self::PORTABLE && self.kernels != Self::without_avx512().kernels
    }

    /// The most tokens in a step, so that one takes about as long on either width.
    pub(super) fn step_rows(self) -> usize {
        if self.is_wide() { MAX_ROWS } else { MAX_ROWS.min(96) }
    }

    /// How many panels fill the registers, beside a tile's rows.
    pub(super) fn tile_panels(self) -> usize {
        if self.is_wide() { 2 } else { 1 }
    }

    pub(super) fn form(self, format: NumberFormat) -> Form {
        match format {
            NumberFormat::Bf16 if self.rounds_to_bf16 => Form::Bf16,
            NumberFormat::Bf16 | NumberFormat::Fp8 { .. } => Form::Floats,
            _ => Form::Levels,
        }
    }

    /// Fills `out`, as `[panel][row]`, with each panel times each row of the input.
    pub(super) fn multiply(
        self,
        format: NumberFormat,
        panels: &[&[u8]],
        input: Input,
        out: &mut [[f32; PANEL]],
    ) {
        match self.kernels {
            Kernels::Portable => {
                let rows = out.len() / panels.len();
                for (panel, out) in panels.iter().zip(out.chunks_exact_mut(rows)) {
                    portable::multiply(format, panel, input, out);
                }
            }
            // SAFETY: it is chosen only where the instructions have been found.
            #[cfg(target_arch = "x86_64")]
            Kernels::Avx2 => unsafe { avx2::multiply(format, panels, input, out) },
            #[cfg(all(target_arch = "x86_64", any(feature = "avx512", feature = "testing")))]
            Kernels::Avx512(native) => avx512::multiply(native, format, panels, input, out),
            #[cfg(all(target_arch = "x86_64", feature = "testing"))]
            Kernels::Avx512Model => avx512::multiply(avx512::Model, format, panels, input, out),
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
        match self.kernels {
            Kernels::Portable => portable::accumulate(strips, rows, input, out),
            // SAFETY: it is chosen only where the instructions have been found.
            #[cfg(target_arch = "x86_64")]
            Kernels::Avx2 => unsafe { avx2::accumulate(strips, rows, input, out) },
            #[cfg(all(target_arch = "x86_64", any(feature = "avx512", feature = "testing")))]
            Kernels::Avx512(native) => avx512::accumulate(native, strips, rows, input, out),
            #[cfg(all(target_arch = "x86_64", feature = "testing"))]
            Kernels::Avx512Model => avx512::accumulate(avx512::Model, strips, rows, input, out),
        }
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
    fn assert_same_bits(avx512: &[f32], avx2: &[f32]) {
        assert_eq!(Isa::without_avx512().name(), "avx2", "these tests need AVX2");
        assert!(
            avx512.iter().map(|it| it.to_bits()).eq(avx2.iter().map(|it| it.to_bits())),
            "{avx512:?} {avx2:?}"
        );
    }

    #[track_caller]
    fn assert_close(ours: &[f32], theirs: &[f32]) {
        assert!(ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() < 1e-4), "{ours:?} {theirs:?}");
    }

    /// On AVX2, and on the portable path. It also holds AVX-512 to AVX2's bits.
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
        let on = |isa: Isa, floats: &[f32], levels: &[i16]| {
            let input = Input { form: isa.form(format), columns, floats, levels, steps: &steps };
            let mut out = vec![[f32::NAN; PANEL]; panels.len() * steps.len()];
            isa.multiply(format, &panels, input, &mut out);
            out.concat()
        };
        let both = [Isa::without_avx512(), Isa::PORTABLE].map(|isa| on(isa, floats, &levels));
        for isa in Isa::each_avx512(false) {
            assert_same_bits(&on(isa, floats, &levels), &both[0]);
        }
        for isa in Isa::each_avx512(true).into_iter().filter(|_| format == NumberFormat::Bf16) {
            vector::round_to_bf16(floats, &mut levels);
            let rounded: Vec<_> =
                floats.iter().map(|&it| half::bf16::from_f32(it).to_f32()).collect();
            assert_close(&on(isa, &[], &levels), &on(Isa::PORTABLE, &rounded, &[]));
        }
        both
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
            for (rows, count) in (1..=13).flat_map(|rows| (1..=4).map(move |count| (rows, count))) {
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
            let on = |isa: Isa| {
                let mut out = before.clone();
                let input = Strided { values: &input[..], stride: 40 };
                isa.accumulate(&strips, rows, input, Strided { values: &mut out[..], stride: 24 });
                out
            };
            let [fast, portable] = [Isa::without_avx512(), Isa::PORTABLE].map(on);
            Isa::each_avx512(false).into_iter().for_each(|isa| assert_same_bits(&on(isa), &fast));
            assert_close(&fast, &portable);
            assert!(fast[..PANEL] != before[..PANEL] && fast[PANEL..24] == before[PANEL..24]);
        }
    }
}
