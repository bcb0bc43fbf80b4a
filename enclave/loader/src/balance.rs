//! Evens out the columns of a matrix before it is rounded to 4 bits.
//!
//! A column of small weights tends to meet large inputs, yet shares its scale with its larger
//! neighbours. Dividing each column by its size and multiplying the preceding norm's weight by the
//! same leaves the model as it was, costs no bits, and removes about a fifth of the error.

use std::collections::BTreeMap;

use anchorite_cpu::panel;
use anchorite_model::layout::Vector;

use crate::slab::Slab;

/// No column grows or shrinks by more, which keeps every scale within f16.
const MAX_FACTOR: f32 = 8.0;

/// A norm, and how many rows of weights read its output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SharedNorm {
    pub norm_weight: Vector,
    /// Where the factors are kept.
    pub balance: Vector,
    pub rows: usize,
}

#[derive(Default)]
pub struct Balancer {
    /// Tensors wait here for the others that share their norm. Files keep those close together.
    waiting: BTreeMap<SharedNorm, Vec<(Slab, Vec<u8>)>>,
    factors: Vec<(SharedNorm, Vec<f32>)>,
}

impl Balancer {
    /// `None` if a weight is out of bounds.
    pub fn add(
        &mut self,
        norm: SharedNorm,
        part: Slab,
        bytes: Vec<u8>,
        weights: &mut [u8],
    ) -> Option<()> {
        each_row(&part, &bytes, |_| ())?;
        let mut parts = self.waiting.remove(&norm).unwrap_or_default();
        parts.push((part, bytes));
        if parts.iter().map(|(part, _)| part.matrix.rows).sum::<usize>() < norm.rows {
            self.waiting.insert(norm, parts);
            return Some(());
        }
        // The sums below must not depend on the order of the files.
        parts.sort_by_key(|(part, _)| part.matrix.offset);
        let mut squares = vec![0.0; norm.norm_weight.len];
        for (part, bytes) in &parts {
            each_row(part, bytes, |row| panel::add_squares(&mut squares, row))?;
        }
        let mean = squares.iter().map(|square| square.sqrt()).sum::<f32>() / squares.len() as f32;
        let factor = |square: f32| {
            (square.sqrt() / mean.max(f32::MIN_POSITIVE)).clamp(1.0 / MAX_FACTOR, MAX_FACTOR)
        };
        let factors: Vec<f32> = squares.into_iter().map(factor).collect();
        let is_packed = parts.iter().all(|(part, bytes)| part.pack(bytes, &factors, weights));
        self.factors.push((norm, factors));
        is_packed.then_some(())
    }

    /// Call once every tensor is in place.
    pub fn finish(self, weights: &mut [u8]) {
        for (norm, factors) in self.factors {
            norm.norm_weight.scale(weights, &factors);
            norm.balance.write(weights, &factors);
        }
    }
}

fn each_row(part: &Slab, bytes: &[u8], mut visit: impl FnMut(&[f32])) -> Option<()> {
    let mut row = vec![0.0; part.matrix.columns];
    let mut rows = bytes.chunks_exact(row.len() * part.source.bytes());
    rows.try_for_each(|bytes| part.source.widen(bytes, &mut row).then(|| visit(&row)))
}
