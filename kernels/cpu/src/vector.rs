//! Work on one row of numbers, written so that the compiler vectorises it.
//!
//! Sums run in fixed lanes and nothing is fused, so every instruction set gives the same bits.

use anchorite_model::Gate;

const LANES: usize = 16;
/// Adding this to a small float leaves the nearest integer in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// Compiles a function again for wider vectors, and chooses among them at run time.
macro_rules! vectorised {
    ($(#[$doc:meta])* $vis:vis fn $name:ident($($arg:ident: $type:ty),*) $(-> $out:ty)? $body:block) => {
        $(#[$doc])*
        $vis fn $name($($arg: $type),*) $(-> $out)? {
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx512bw") {
                #[target_feature(enable = "avx512bw")]
                fn widest($($arg: $type),*) $(-> $out)? $body
                // SAFETY: the processor has AVX-512.
                return unsafe { widest($($arg),*) };
            }
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                #[target_feature(enable = "avx2")]
                fn wide($($arg: $type),*) $(-> $out)? $body
                // SAFETY: the processor has AVX2.
                return unsafe { wide($($arg),*) };
            }
            $body
        }
    };
}
pub(crate) use vectorised;

/// Folds `values` into lanes, and then the lanes pairwise.
#[inline(always)]
pub(crate) fn reduce(
    values: &[f32],
    start: f32,
    map: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [start; LANES];
    let (whole, rest) = values.as_chunks::<LANES>();
    for chunk in whole {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], map(chunk[lane]));
        }
    }
    // Keeps the compiler from narrowing the loop above to suit the code below.
    let mut lanes = std::hint::black_box(lanes);
    for width in [8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] = join(lanes[lane], lanes[lane + width]);
        }
    }
    rest.iter().fold(lanes[0], |total, &value| join(total, map(value)))
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
pub(crate) fn magnitude(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

/// Within 3e-7 of `e^x`, relatively, and exactly 0 below -87.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let bounded = if x > 87.0 { 87.0 } else { x };
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let twos = shifted - ROUNDER;
    let rest = bounded - twos * LN_2_HIGH - twos * LN_2_LOW;
    let mut series = 1.0 / 720.0;
    for coefficient in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + coefficient;
    }
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

vectorised! {
    /// Ignores NaN.
    pub(crate) fn largest(values: &[f32]) -> f32 {
        reduce(values, f32::NEG_INFINITY, |value| value, |a, b| if b > a { b } else { a })
    }
}

vectorised! {
    /// Replaces each value by `e^((value - shift) * scale)`, and returns their sum.
    pub fn exponentiate(values: &mut [f32], shift: f32, scale: f32) -> f32 {
        for value in values.iter_mut() {
            *value = exp((*value - shift) * scale);
        }
        reduce(values, 0.0, |value| value, |a, b| a + b)
    }
}

vectorised! {
    pub fn rms_norm(values: &mut [f32], norm_weight: &[f32], epsilon: f32) {
        let squares = reduce(values, 0.0, |value| value * value, |a, b| a + b);
        let scale = 1.0 / (squares / values.len() as f32 + epsilon).sqrt();
        for (value, weight) in values.iter_mut().zip(norm_weight) {
            *value = *value * scale * weight;
        }
    }
}

vectorised! {
    pub fn layer_norm(values: &mut [f32], weight: &[f32], bias: &[f32], epsilon: f32) {
        let count = values.len() as f32;
        let mean = reduce(values, 0.0, |value| value, |a, b| a + b) / count;
        let squares = reduce(values, 0.0, |value| (value - mean) * (value - mean), |a, b| a + b);
        let scale = 1.0 / (squares / count + epsilon).sqrt();
        for ((value, weight), bias) in values.iter_mut().zip(weight).zip(bias) {
            *value = (*value - mean) * scale * weight + bias;
        }
    }
}

vectorised! {
    /// The exact GELU, with the error function of Abramowitz and Stegun's formula 7.1.26.
    pub fn gelu(values: &mut [f32]) {
        for value in values.iter_mut() {
            let x = value.abs() * std::f32::consts::FRAC_1_SQRT_2;
            let t = 1.0 / (1.0 + 0.327_591_1 * x);
            let mut series = 0.0;
            for coefficient in [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
                series = (series + coefficient) * t;
            }
            let tail = 0.5 * series * exp(-x * x);
            *value *= if *value < 0.0 { tail } else { 1.0 - tail };
        }
    }
}

vectorised! {
    /// Rounds to 16 bits, and returns the value of one step.
    pub(crate) fn quantise(values: &[f32], steps: &mut [i16]) -> f32 {
        let step = magnitude(values) / f32::from(i16::MAX);
        let inverse = if step.is_normal() { 1.0 / step } else { 0.0 };
        for (steps, value) in steps.iter_mut().zip(values) {
            *steps = (value * inverse + ROUNDER).to_bits() as i16;
        }
        step
    }
}

vectorised! {
    /// Rounds each value to the nearest, or else the even one. `pairs` takes them two at a time, the
    /// first in the upper half.
    pub(crate) fn round_to_bf16(values: &mut [f32], pairs: &mut [u32]) {
        for value in values.iter_mut() {
            let bits = value.to_bits();
            let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) & !0xffff;
            *value = if value.is_nan() { f32::NAN } else { f32::from_bits(rounded) };
        }
        for (pair, [first, second]) in pairs.iter_mut().zip(values.as_chunks().0) {
            *pair = first.to_bits() | second.to_bits() >> 16;
        }
    }
}

vectorised! {
    /// Leaves the result in `gates`.
    pub fn gate(kind: Gate, gates: &mut [f32], ups: &[f32]) {
        let pairs = gates.iter_mut().zip(ups);
        match kind {
            Gate::Silu => for (gate, up) in pairs {
                *gate = *gate / (1.0 + exp(-*gate)) * up;
            },
            // `(1 + tanh(x)) / 2` is the sigmoid of `2x`.
            Gate::GeluTanh => for (gate, up) in pairs {
                let doubled = 1.595_769_2 * (*gate + 0.044_715 * *gate * *gate * *gate);
                *gate = *gate / (1.0 + exp(-doubled)) * up;
            },
            Gate::Clamped { alpha, limit } => for (gate, up) in pairs {
                let bounded = if *gate > limit { limit } else { *gate };
                *gate = bounded / (1.0 + exp(-alpha * bounded)) * (up.clamp(-limit, limit) + 1.0);
            },
        }
    }
}

vectorised! {
    /// Each value becomes `cap * tanh(value / cap)`.
    pub fn cap(values: &mut [f32], cap: f32) {
        for value in values.iter_mut() {
            *value = cap * (1.0 - 2.0 / (exp(2.0 * *value / cap) + 1.0));
        }
    }
}

vectorised! {
    /// Rotates dimension `i` of a head against dimension `i + half`.
    pub fn rotate(head: &mut [f32], cosines: &[f32], sines: &[f32]) {
        let (low, high) = head.split_at_mut(head.len() / 2);
        for (((low, high), cos), sin) in low.iter_mut().zip(high).zip(cosines).zip(sines) {
            (*low, *high) = (*low * cos - *high * sin, *high * cos + *low * sin);
        }
    }
}

vectorised! {
    pub fn scale(values: &mut [f32], factor: f32) {
        values.iter_mut().for_each(|value| *value *= factor);
    }
}

vectorised! {
    pub(crate) fn divide(values: &mut [f32], divisors: &[f32]) {
        values.iter_mut().zip(divisors).for_each(|(value, divisor)| *value /= divisor);
    }
}

vectorised! {
    pub fn add_scaled(sums: &mut [f32], values: &[f32], scale: f32) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value * scale;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_and_exact_at_its_ends() {
        for x in (-8600..8600).map(|step| step as f32 / 100.0) {
            assert!((f64::from(exp(x)) / f64::from(x).exp() - 1.0).abs() < 3e-7, "{x}");
        }
        assert_eq!((exp(0.0), exp(f32::NEG_INFINITY)), (1.0, 0.0));
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn gelu_follows_the_normal_distribution() {
        let mut values = [-100.0, -2.0, -0.5, 0.0, 1.0, 3.0, 100.0];
        gelu(&mut values);
        let exact = [0.0, -0.045_500_26, -0.154_268_77, 0.0, 0.841_344_7, 2.995_950_3, 100.0];
        assert!(values.iter().zip(exact).all(|(a, b)| (a - b).abs() < 1e-6), "{values:?}");
    }

    #[test]
    fn rounding_to_bf16_agrees_with_the_library() {
        let mut rng = fastrand::Rng::with_seed(1);
        let ties = [0x3f80_8000, 0x3f81_8000, 0x7f7f_ffff, 0x7f80_0001].into_iter();
        let exact: Vec<_> = ties.chain((0..996).map(|_| rng.u32(..))).map(f32::from_bits).collect();
        let mut rounded = exact.clone();
        round_to_bf16(&mut rounded, &mut [0; 500]);
        for (exact, rounded) in exact.into_iter().zip(rounded) {
            let expected = half::bf16::from_f32(exact).to_f32();
            assert!(rounded == expected || rounded.is_nan() && expected.is_nan(), "{exact}");
        }
    }

    #[test]
    fn quantising_uses_the_whole_range_and_hides_no_nan() {
        let mut steps = [0; 3];
        assert_eq!(quantise(&[-32767.0, 0.6, 32767.0], &mut steps), 1.0);
        assert_eq!(steps, [-32767, 1, 32767]);
        assert_eq!(quantise(&[0.0; 3], &mut steps), 0.0);
        assert_eq!(steps, [0; 3]);
        assert!(quantise(&[1.0, f32::NAN, 2.0], &mut steps).is_nan());
    }
}
