//! Passes over a whole vocabulary, for the sampler.

use std::cmp::Ordering;

use anchorite_model::sampling::Candidate;

use crate::vector::{exp, exponentiate, largest, magnitude, reduce, vectorised};

vectorised! {
    pub fn all_finite(logits: &[f32]) -> bool {
        magnitude(logits).is_finite()
    }
}

vectorised! {
    /// What to subtract from a logit to get its log probability.
    pub fn log_sum_exp(logits: &[f32]) -> f32 {
        let most = largest(logits);
        most + reduce(logits, 0.0, |logit| exp(logit - most), |a, b| a + b).ln()
    }
}

/// The first token with the largest logit, unless every token is ruled out.
pub fn best(logits: &[f32]) -> Option<Candidate> {
    let most = Some(largest(logits)).filter(|most| most.is_finite())?;
    let chunk = 64 * logits.chunks(64).position(|chunk| chunk.contains(&most))?;
    let token = chunk + logits[chunk..].iter().position(|&logit| logit == most)?;
    Some((token as u32, most))
}

/// Rules out each token whose bit is clear or missing.
pub fn mask(logits: &mut [f32], allowed: &[u32]) {
    for (index, logits) in logits.chunks_mut(32).enumerate() {
        let word = allowed.get(index).copied().unwrap_or(0);
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
        }
    }
}

/// The `count` largest values from `floor` up, largest first and ties by token.
pub fn top(values: &[f32], count: usize, floor: f32, found: &mut Vec<Candidate>) {
    fn order(a: &Candidate, b: &Candidate) -> Ordering {
        b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
    }
    found.clear();
    if count == 0 {
        return;
    }
    let mut floor = floor;
    for (token, &value) in values.iter().enumerate() {
        if value >= floor {
            found.push((token as u32, value));
            if found.len() / 2 > count {
                floor = found.select_nth_unstable_by(count - 1, order).1.1;
                found.truncate(count);
            }
        }
    }
    found.sort_unstable_by(order);
    found.truncate(count);
}

/// Turns logits into weights of which the largest is 1, and returns their sum.
pub fn weigh(logits: &mut [f32], most: f32, temperature: f32) -> f32 {
    exponentiate(logits, most, (1.0 / temperature).min(f32::MAX))
}

/// Zeroes the weights below `floor`.
pub fn cut(weights: &mut [f32], floor: f32) {
    for weight in weights {
        *weight = if *weight < floor { 0.0 } else { *weight };
    }
}

/// The index at which the running sum passes `fraction` of the total. Its weight is never 0.
pub fn draw(weights: &[f32], fraction: f64) -> Option<usize> {
    const CHUNK: usize = 256;
    let sum = |chunk| f64::from(reduce(chunk, 0.0, |weight| weight, |a, b| a + b));
    let mut left = fraction * weights.chunks(CHUNK).map(sum).sum::<f64>();
    let start = CHUNK * pass(weights.chunks(CHUNK).map(sum), &mut left)?;
    let chunk = weights[start..].iter().take(CHUNK).map(|&weight| f64::from(weight));
    Some(start + pass(chunk, &mut left)?)
}

/// Spends `left` on the weights that it covers, and stops at the last if rounding leaves some over.
fn pass(weights: impl Iterator<Item = f64>, left: &mut f64) -> Option<usize> {
    let mut weights = weights.enumerate().filter(|(_, weight)| *weight > 0.0).peekable();
    loop {
        let (index, weight) = weights.next()?;
        if *left < weight || weights.peek().is_none() {
            return Some(index);
        }
        *left -= weight;
    }
}
