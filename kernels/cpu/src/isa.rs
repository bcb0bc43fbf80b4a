//! The two products that all heavy work comes down to, and the choice of instructions for them.

use anchorite_model::{NumberFormat, format::PANEL};

use crate::{
    MAX_ROWS,
    buffer::Split,
    operands::{Form, HALF_PANELS, Halves, Input, Strided},
    portable,
};
#[cfg(target_arch = "x86_64")]
use crate::{
    avx2,
    avx512::{self, winograd},
};

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa {
    kernels: Kernels,
    /// Whether inputs are rounded to BF16 for weights in that format. That doubles AVX-512's speed, and
    /// AVX2 follows so that the two agree.
    rounds_to_bf16: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Kernels {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Native),
    #[cfg(all(target_arch = "x86_64", feature = "testing"))]
    Avx512Model,
}

impl Isa {
    pub const PORTABLE: Self = Self { kernels: Kernels::Portable, rounds_to_bf16: false };

    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(native) = avx512::Native::detect() {
            return Self { kernels: Kernels::Avx512(native), rounds_to_bf16: false };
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
    pub fn each_avx512() -> Vec<Self> {
        let all =
            [Kernels::Avx512Model].into_iter().chain(avx512::Native::detect().map(Kernels::Avx512));
        all.map(|kernels| Self { kernels, rounds_to_bf16: false }).collect()
    }

    pub(super) fn with_bf16_inputs(self, rounds_to_bf16: bool) -> Self {
        Self { rounds_to_bf16, ..self }
    }

    /// Instruction sets with one name give the same bits.
    pub fn name(self) -> &'static str {
        if self.kernels == Kernels::Portable { "portable" } else { "avx2" }
    }

    fn is_wide(self) -> bool {
        match self.kernels {
            Kernels::Portable => false,
            #[cfg(target_arch = "x86_64")]
            kernels => kernels != Kernels::Avx2,
        }
    }

    /// The most tokens in a step, so that one takes about as long on either width.
    pub(super) fn step_rows(self) -> usize {
        if self.is_wide() { MAX_ROWS } else { 96 }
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

    /// Packs one of `rows` rows of levels, if a kernel for that many wants it.
    ///
    /// # Safety
    /// No other thread packs this row.
    pub(super) unsafe fn pack_levels(
        self,
        levels: &[i16],
        row: usize,
        rows: usize,
        to: &Split<u32>,
    ) {
        // SAFETY: by the caller's promise.
        unsafe {
            match self.kernels {
                #[cfg(target_arch = "x86_64")]
                Kernels::Avx512(native) => winograd::pack(native, levels, row, rows, to),
                #[cfg(all(target_arch = "x86_64", feature = "testing"))]
                Kernels::Avx512Model => winograd::pack(avx512::Model, levels, row, rows, to),
                _ => {}
            }
        }
    }

    /// Fills `out`, which is `[panel][row]` and starts as zeros, with each panel times each row of the input.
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
            #[cfg(target_arch = "x86_64")]
            Kernels::Avx512(native) => avx512::multiply(native, format, panels, input, out),
            #[cfg(all(target_arch = "x86_64", feature = "testing"))]
            Kernels::Avx512Model => avx512::multiply(avx512::Model, format, panels, input, out),
        }
    }

    /// Adds to each of up to `TILE` rows of `out` the matrix times that row of `input`.
    pub(super) fn accumulate(
        self,
        matrix: Halves,
        rows: usize,
        input: Strided<&[f32]>,
        Strided { values, stride }: Strided<&mut [f32]>,
    ) {
        let together = if self.is_wide() { HALF_PANELS } else { 1 };
        for (pass, strips) in matrix.strips.chunks(together * matrix.pieces).enumerate() {
            let out = Strided { values: &mut values[pass * together * PANEL..], stride };
            match self.kernels {
                Kernels::Portable => portable::accumulate(strips, rows, input, out),
                // SAFETY: it is chosen only where the instructions have been found.
                #[cfg(target_arch = "x86_64")]
                Kernels::Avx2 => unsafe { avx2::accumulate(strips, rows, input, out) },
                #[cfg(target_arch = "x86_64")]
                Kernels::Avx512(native) => {
                    avx512::accumulate(native, Halves { strips, ..matrix }, rows, input, out)
                }
                #[cfg(all(target_arch = "x86_64", feature = "testing"))]
                Kernels::Avx512Model => {
                    avx512::accumulate(avx512::Model, Halves { strips, ..matrix }, rows, input, out)
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use anchorite_model::Format;
    use half::f16;

    use super::*;
    use crate::{
        buffer::Buffer,
        operands::{Strip, TILE, packed_words},
        panel, vector,
    };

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
        let (rows, mut rounded) = (steps.len(), floats.to_vec());
        let mut packed = Buffer::new(packed_words(rows, columns)).unwrap();
        let mut on = |isa: Isa| {
            let (form, mut floats) = (isa.form(format), floats);
            if form == Form::Bf16 {
                vector::round_to_bf16(&mut rounded, &mut packed);
                floats = &rounded;
            }
            for (row, levels) in levels.chunks(columns).enumerate().filter(|_| form == Form::Levels)
            {
                // SAFETY: there is one thread.
                unsafe { isa.pack_levels(levels, row, rows, &packed.split()) };
            }
            let input =
                Input { form, columns, floats, levels: &levels, steps: &steps, packed: &packed };
            let mut out = vec![[0.0; PANEL]; panels.len() * rows];
            isa.multiply(format, &panels, input, &mut out);
            out.concat()
        };
        let both = [Isa::without_avx512(), Isa::PORTABLE].map(&mut on);
        for isa in Isa::each_avx512() {
            assert_same_bits(&on(isa), &both[0]);
            let [rounded, avx2] =
                [isa, Isa::without_avx512()].map(|isa| on(isa.with_bf16_inputs(true)));
            assert_same_bits(&rounded, &avx2);
        }
        both
    }

    #[test]
    fn panel_products_match_the_portable_path_and_the_definition() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (format, rounding) in
            [(NumberFormat::Bf16, 0.002), (NumberFormat::Q8, 0.004), (NumberFormat::Q4, 0.07)]
        {
            for (rows, count) in (1..=40).flat_map(|rows| (1..=4).map(move |count| (rows, count))) {
                let columns = 32 * rng.usize(1..20);
                let (mut matrix, mut floats) =
                    (random(&mut rng, count * PANEL * columns), random(&mut rng, rows * columns));
                // The largest sum that a group can reach.
                matrix[..32].fill(1.0);
                floats[..32].fill(1.0);
                floats[(rows - 1) * columns..][..32].fill(-1.0);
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
            for (rows, count) in
                (1..=13).chain([37]).flat_map(|rows| (1..=4).map(move |count| (rows, count)))
            {
                let columns = 32 * rng.usize(1..12);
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
        for (rows, panels) in (1..=TILE).flat_map(|rows| (1..=7).map(move |panels| (rows, panels)))
        {
            let halves: Vec<_> =
                random(&mut rng, panels * 37 * PANEL).into_iter().map(f16::from_f32).collect();
            let pieces = halves.as_chunks().0.chunks(37).flat_map(|panel| panel.chunks(16));
            let strips: Vec<_> =
                pieces.map(|columns| Strip { columns, upcoming: columns }).collect();
            let (input, before) = (random(&mut rng, rows * 40), random(&mut rng, rows * 120));
            let on = |isa: Isa| {
                let (mut out, matrix) = (before.clone(), Halves { strips: &strips, pieces: 3 });
                let input = Strided { values: &input[..], stride: 40 };
                isa.accumulate(matrix, rows, input, Strided { values: &mut out[..], stride: 120 });
                out
            };
            let [fast, portable] = [Isa::without_avx512(), Isa::PORTABLE].map(on);
            Isa::each_avx512().into_iter().for_each(|isa| assert_same_bits(&on(isa), &fast));
            assert_close(&fast, &portable);
            let end = panels * PANEL;
            assert!(fast[end - 1] != before[end - 1] && fast[end..120] == before[end..120]);
        }
    }
}
