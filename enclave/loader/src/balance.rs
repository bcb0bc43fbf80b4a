//! Evens out the columns of a matrix before it is rounded to 4 bits.
//!
//! A column of small weights tends to meet large inputs, yet shares its scale with its larger
//! neighbours. Dividing each column by its size and multiplying the preceding norm's weight by the
//! same leaves the model as it was, costs no bits, and removes about a fifth of the error.

use std::collections::BTreeMap;

use anchorite_cpu::panel::{self, Source};
use anchorite_model::{
    format::PANEL,
    layout::{Matrix, Vector},
};

/// No column grows or shrinks by more, which keeps every scale within f16.
const MAX_FACTOR: f32 = 8.0;

/// A norm, and how many rows of weights read its output.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SharedNorm {
    pub norm_weight: Vector,
    pub rows: usize,
}

/// A tensor as its file has it, already checked.
pub struct Part {
    pub matrix: Matrix,
    pub source: Source,
    pub bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Balancer {
    /// Tensors wait here for the others that share their norm. Files keep those close together.
    waiting: BTreeMap<SharedNorm, Vec<Part>>,
    factors: Vec<(Vector, Vec<f32>)>,
}

impl Balancer {
    pub fn add(&mut self, norm: SharedNorm, part: Part, weights: &mut [u8]) {
        let mut parts = self.waiting.remove(&norm).unwrap_or_default();
        parts.push(part);
        if parts.iter().map(|part| part.matrix.rows).sum::<usize>() < norm.rows {
            self.waiting.insert(norm, parts);
            return;
        }
        // The sums below must not depend on the order of the files.
        parts.sort_by_key(|part| part.matrix.panel(0).start);
        let mut squares = vec![0.0; norm.norm_weight.len];
        parts.iter().for_each(|part| part.each_row(|_, row| panel::add_squares(&mut squares, row)));
        let mean = squares.iter().map(|square| square.sqrt()).sum::<f32>() / squares.len() as f32;
        let factor = |square: f32| {
            (square.sqrt() / mean.max(f32::MIN_POSITIVE)).clamp(1.0 / MAX_FACTOR, MAX_FACTOR)
        };
        let factors: Vec<f32> = squares.into_iter().map(factor).collect();
        for part in parts {
            part.each_row(|index, row| {
                panel::divide(row, &factors);
                let panel = &mut weights[part.matrix.panel(index / PANEL)];
                panel::pack_row(part.matrix.format, panel, index % PANEL, row);
            });
        }
        self.factors.push((norm.norm_weight, factors));
    }

    /// Call once every tensor is in place.
    pub fn finish(self, weights: &mut [u8]) {
        for (norm_weight, factors) in self.factors {
            norm_weight.scale(weights, &factors);
        }
    }
}

impl Part {
    fn each_row(&self, mut visit: impl FnMut(usize, &mut [f32])) {
        let mut row = vec![0.0; self.matrix.columns];
        for (index, bytes) in self.bytes.chunks_exact(row.len() * self.source.bytes()).enumerate() {
            self.source.widen(bytes, &mut row);
            visit(index, &mut row);
        }
    }
}
