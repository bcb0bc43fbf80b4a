//! The AVX-512 instructions that the kernels use, one method for each.

use std::{arch::x86_64::*, mem::transmute};

/// A vector is 16 lanes of 32 bits, 32 words of 16 bits, or 64 bytes, as each method reads it.
/// Having a value of such a type shows that its instructions can be used.
pub trait Instructions: Copy {
    type Vector: Copy;

    /// Runs a kernel. All that it calls must be `#[inline(always)]`, or it is not compiled for these.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    fn load(self, bytes: [u8; 64]) -> Self::Vector;
    fn store(self, floats: Self::Vector) -> [f32; 16];
    fn splat(self, lane: u32) -> Self::Vector;
    /// The compiler may do `splat` with an instruction that takes an arithmetic pipe on AMD. This takes none.
    fn load_splat(self, lane: &u32) -> Self::Vector;
    /// The same bytes in each half.
    fn twice(self, bytes: [u8; 32]) -> Self::Vector;
    fn signed_bytes_to_words(self, bytes: [u8; 32]) -> Self::Vector;
    fn bytes_to_lanes(self, bytes: [u8; 16]) -> Self::Vector;
    /// Of the lower half.
    fn halves_to_floats(self, halves: Self::Vector) -> Self::Vector;
    fn integers_to_floats(self, lanes: Self::Vector) -> Self::Vector;

    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_words(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn subtract_lanes(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn subtract_words(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// To between `-reach` and `reach`.
    fn clamp_words(self, words: Self::Vector, reach: i16) -> Self::Vector;
    /// A bit for each.
    fn unequal_words(self, a: Self::Vector, b: Self::Vector) -> u32;
    fn sum_lanes(self, lanes: Self::Vector) -> u32;
    fn shift_lanes_left(self, lanes: Self::Vector, counts: Self::Vector) -> Self::Vector;
    /// Keeps the sign.
    fn shift_words_right(self, words: Self::Vector, counts: Self::Vector) -> Self::Vector;
    /// Each place names a byte among its own 16, or with its top bit a zero.
    fn shuffle_bytes(self, bytes: Self::Vector, places: Self::Vector) -> Self::Vector;
    /// The 5 lowest bits of each place name a word.
    fn permute_words(self, words: Self::Vector, places: Self::Vector) -> Self::Vector;

    fn multiply(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// These three add to `sums`: one product of floats, or in each lane the two of its words.
    fn add_product(self, sums: Self::Vector, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn add_word_products(
        self,
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector;
    fn add_bf16_products(
        self,
        sums: Self::Vector,
        a: Self::Vector,
        b: Self::Vector,
    ) -> Self::Vector;

    /// Whether it adds vectors in pipes other than those that multiply them.
    fn has_spare_adders(self) -> bool;
}

/// This processor's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Native {
    is_amd: bool,
}

impl Native {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512bf16");
        // No other maker has SSE4a.
        found.then(|| Self { is_amd: is_x86_feature_detected!("sse4a") })
    }
}

/// In assembly, because the compiler would split the first in two. It also keeps both in their order.
macro_rules! dot_products {
    ($($name:ident)+) => {$(
        /// # Safety
        /// The processor has this instruction.
        #[inline]
        #[target_feature(enable = "avx512f")]
        unsafe fn $name(mut sums: __m512i, a: __m512i, b: __m512i) -> __m512i {
            // SAFETY: it changes only its first register.
            unsafe {
                std::arch::asm!(
                    concat!(stringify!($name), " {}, {}, {}"),
                    inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b,
                    options(nostack, preserves_flags),
                );
            }
            sums
        }
    )+};
}
dot_products!(vpdpwssd vdpbf16ps);

#[inline]
#[target_feature(enable = "avx512f")]
fn vpbroadcastd(lane: &u32) -> __m512i {
    let lanes;
    // SAFETY: it reads only the lane.
    unsafe {
        std::arch::asm!(
            "vpbroadcastd {}, dword ptr [{}]",
            lateout(zmm_reg) lanes, in(reg) lane,
            options(nostack, preserves_flags, readonly),
        );
    }
    lanes
}

macro_rules! methods {
    ($($name:ident($($argument:ident: $type:ty),*) = $body:expr;)+) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> __m512i {
            // SAFETY: only `detect` makes a `Native`, and any bits are a vector of any kind.
            unsafe { transmute($body) }
        }
    )+};
}

#[expect(
    clippy::missing_transmute_annotations,
    clippy::useless_transmute,
    reason = "each is between kinds of vector"
)]
impl Instructions for Native {
    type Vector = __m512i;

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn wide<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` has found these.
        unsafe { wide(kernel) }
    }

    methods! {
        load(bytes: [u8; 64]) = bytes;
        splat(lane: u32) = _mm512_set1_epi32(lane as i32);
        load_splat(lane: &u32) = vpbroadcastd(lane);
        twice(bytes: [u8; 32]) = _mm512_broadcast_i64x4(transmute(bytes));
        signed_bytes_to_words(bytes: [u8; 32]) = _mm512_cvtepi8_epi16(transmute(bytes));
        bytes_to_lanes(bytes: [u8; 16]) = _mm512_cvtepu8_epi32(transmute(bytes));
        halves_to_floats(halves: __m512i) = _mm512_cvtph_ps(_mm512_castsi512_si256(halves));
        integers_to_floats(lanes: __m512i) = _mm512_cvtepi32_ps(lanes);
        and(a: __m512i, b: __m512i) = _mm512_and_si512(a, b);
        add_words(a: __m512i, b: __m512i) = _mm512_add_epi16(a, b);
        subtract_lanes(a: __m512i, b: __m512i) = _mm512_sub_epi32(a, b);
        subtract_words(a: __m512i, b: __m512i) = _mm512_sub_epi16(a, b);
        clamp_words(words: __m512i, reach: i16) =
            _mm512_max_epi16(_mm512_min_epi16(words, _mm512_set1_epi16(reach)), _mm512_set1_epi16(-reach));
        shift_lanes_left(lanes: __m512i, counts: __m512i) = _mm512_sllv_epi32(lanes, counts);
        shift_words_right(words: __m512i, counts: __m512i) = _mm512_srav_epi16(words, counts);
        shuffle_bytes(bytes: __m512i, places: __m512i) = _mm512_shuffle_epi8(bytes, places);
        permute_words(words: __m512i, places: __m512i) = _mm512_permutexvar_epi16(places, words);
        multiply(a: __m512i, b: __m512i) = _mm512_mul_ps(transmute(a), transmute(b));
        add_product(sums: __m512i, a: __m512i, b: __m512i) =
            _mm512_fmadd_ps(transmute(a), transmute(b), transmute(sums));
        add_word_products(sums: __m512i, a: __m512i, b: __m512i) = vpdpwssd(sums, a, b);
        add_bf16_products(sums: __m512i, a: __m512i, b: __m512i) = vdpbf16ps(sums, a, b);
    }

    #[inline(always)]
    fn store(self, floats: __m512i) -> [f32; 16] {
        // SAFETY: any bits are floats.
        unsafe { transmute(floats) }
    }

    #[inline(always)]
    fn unequal_words(self, a: __m512i, b: __m512i) -> u32 {
        // SAFETY: only `detect` makes a `Native`.
        unsafe { _mm512_cmpneq_epi16_mask(a, b) }
    }

    #[inline(always)]
    fn sum_lanes(self, lanes: __m512i) -> u32 {
        // SAFETY: as above.
        unsafe { _mm512_reduce_add_epi32(lanes) as u32 }
    }

    #[inline(always)]
    fn has_spare_adders(self) -> bool {
        self.is_amd
    }
}
