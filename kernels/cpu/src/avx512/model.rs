//! The same instructions in plain code, lane by lane as Intel's manual defines them. With it, any
//! processor can test the kernels.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::Instructions;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Model;

type Lanes = [u32; 16];

fn words(lanes: Lanes) -> [i16; 32] {
    cast(lanes)
}

fn floats(lanes: Lanes) -> [f32; 16] {
    cast(lanes)
}

fn of_words(word: impl FnMut(usize) -> i16) -> Lanes {
    cast(from_fn::<_, 32, _>(word))
}

fn of_floats(float: impl FnMut(usize) -> f32) -> Lanes {
    from_fn(float).map(f32::to_bits)
}

impl Instructions for Model {
    type Vector = Lanes;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn load(self, bytes: [u8; 64]) -> Lanes {
        cast(bytes)
    }

    fn store(self, lanes: Lanes) -> [f32; 16] {
        floats(lanes)
    }

    fn splat(self, lane: u32) -> Lanes {
        [lane; 16]
    }

    fn load_splat(self, lane: &u32) -> Lanes {
        [*lane; 16]
    }

    fn twice(self, bytes: [u8; 32]) -> Lanes {
        cast([bytes; 2])
    }

    fn signed_bytes_to_words(self, bytes: [u8; 32]) -> Lanes {
        of_words(|at| (bytes[at] as i8).into())
    }

    fn bytes_to_lanes(self, bytes: [u8; 16]) -> Lanes {
        bytes.map(u32::from)
    }

    #[inline(never)]
    fn halves_to_floats(self, halves: Lanes) -> Lanes {
        of_floats(|at| f16::from_bits(words(halves)[at] as u16).to_f32())
    }

    fn integers_to_floats(self, lanes: Lanes) -> Lanes {
        of_floats(|at| lanes[at] as i32 as f32)
    }

    fn and(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|at| a[at] & b[at])
    }

    #[inline(never)]
    fn add_words(self, a: Lanes, b: Lanes) -> Lanes {
        of_words(|at| words(a)[at].wrapping_add(words(b)[at]))
    }

    fn subtract_lanes(self, a: Lanes, b: Lanes) -> Lanes {
        from_fn(|at| a[at].wrapping_sub(b[at]))
    }

    fn subtract_words(self, a: Lanes, b: Lanes) -> Lanes {
        of_words(|at| words(a)[at].wrapping_sub(words(b)[at]))
    }

    fn clamp_words(self, lanes: Lanes, reach: i16) -> Lanes {
        of_words(|at| words(lanes)[at].clamp(-reach, reach))
    }

    fn unequal_words(self, a: Lanes, b: Lanes) -> u32 {
        (0..32).map(|at| u32::from(words(a)[at] != words(b)[at]) << at).sum()
    }

    fn sum_lanes(self, lanes: Lanes) -> u32 {
        lanes.into_iter().fold(0, u32::wrapping_add)
    }

    fn shift_lanes_left(self, lanes: Lanes, counts: Lanes) -> Lanes {
        from_fn(|at| lanes[at].checked_shl(counts[at]).unwrap_or(0))
    }

    #[inline(never)]
    fn shift_words_right(self, lanes: Lanes, counts: Lanes) -> Lanes {
        of_words(|at| words(lanes)[at] >> (words(counts)[at] as u16).min(15))
    }

    #[inline(never)]
    fn shuffle_bytes(self, bytes: Lanes, places: Lanes) -> Lanes {
        let [bytes, places] = [bytes, places].map(cast::<_, [u8; 64]>);
        let byte = |at: usize| {
            if places[at] < 0x80 { bytes[at / 16 * 16 + usize::from(places[at] % 16)] } else { 0 }
        };
        cast(from_fn::<_, 64, _>(byte))
    }

    #[inline(never)]
    fn permute_words(self, lanes: Lanes, places: Lanes) -> Lanes {
        of_words(|at| words(lanes)[words(places)[at] as usize % 32])
    }

    fn multiply(self, a: Lanes, b: Lanes) -> Lanes {
        of_floats(|at| floats(a)[at] * floats(b)[at])
    }

    #[inline(never)]
    fn add_product(self, sums: Lanes, a: Lanes, b: Lanes) -> Lanes {
        of_floats(|at| floats(a)[at].mul_add(floats(b)[at], floats(sums)[at]))
    }

    #[inline(never)]
    fn add_word_products(self, sums: Lanes, a: Lanes, b: Lanes) -> Lanes {
        let product = |at: usize| (i32::from(words(a)[at]) * i32::from(words(b)[at])) as u32;
        from_fn(|at| sums[at].wrapping_add(product(2 * at)).wrapping_add(product(2 * at + 1)))
    }

    /// The upper pair goes first, and subnormal numbers count as zero.
    #[inline(never)]
    fn add_bf16_products(self, sums: Lanes, a: Lanes, b: Lanes) -> Lanes {
        let flush = |value: f32| if value.is_subnormal() { 0f32.copysign(value) } else { value };
        of_floats(|at| {
            [16, 0].into_iter().fold(flush(floats(sums)[at]), |sum, shift| {
                let [a, b] = [a, b].map(|it| flush(f32::from_bits(it[at] >> shift << 16)));
                flush(a.mul_add(b, sum))
            })
        })
    }

    fn has_spare_adders(self) -> bool {
        true
    }
}
