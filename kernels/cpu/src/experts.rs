//! A mixture of experts. Rows are gathered by expert, so that each expert's weights are read once.
//!
//! A row adds its experts' results in the order of their numbers, whatever else is in the batch.

use std::io;

use anchorite_model::{Description, Experts, MAX_EXPERTS, layout::ExpertMlp};

use crate::{
    MAX_ROWS,
    buffer::Buffer,
    linear::{Linear, Output},
    logits,
    paced::PacedPool,
    vector,
};

pub struct Mixture {
    /// The norm of each row, which the router and every expert read.
    normed: Buffer<f32>,
    /// The router's scores, and then the result of one expert at a time.
    product: Buffer<f32>,
}

impl Mixture {
    pub fn new(model: &Description) -> io::Result<Self> {
        Ok(Self {
            normed: Buffer::new(MAX_ROWS * model.hidden)?,
            product: Buffer::new(MAX_ROWS * model.hidden.max(MAX_EXPERTS))?,
        })
    }

    pub fn load(&mut self, residual: &[f32], norm_weight: &[f32], epsilon: f32) {
        let normed = &mut self.normed[..residual.len()];
        normed.copy_from_slice(residual);
        for row in normed.chunks_exact_mut(norm_weight.len()) {
            vector::rms_norm(row, norm_weight, epsilon);
        }
    }

    pub fn run(
        &mut self,
        results: &mut [f32],
        mlp: &ExpertMlp,
        linear: &mut Linear,
        inner: &mut Buffer<f32>,
        threads: &mut PacedPool,
    ) {
        let hidden = mlp.router.columns;
        let rows = results.len() / hidden;
        results.fill(0.0);
        let normed = |row: usize| &self.normed[row * hidden..][..hidden];
        linear.load(threads, &mlp.router, rows, |row, out| out.copy_from_slice(normed(row)));
        linear.apply(threads, &mlp.router, Output::Store, &mut self.product);
        linear.add_bias(mlp.router_bias, &mut self.product);
        let routes = route(&self.product[..rows * mlp.experts.count], mlp.experts);

        for (index, routed) in routes.iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
            let expert = &mlp.expert(index);
            linear.load(threads, &expert.gate_up, routed.len(), |index, out| {
                out.copy_from_slice(normed(routed[index].0));
            });
            linear.apply_mlp(threads, expert, inner, &mut self.product);
            for (&(row, weight), result) in routed.iter().zip(self.product.chunks_exact(hidden)) {
                vector::add_scaled(&mut results[row * hidden..][..hidden], result, weight);
            }
        }
    }
}

/// For each expert, the rows that it gets and its weight in each.
fn route(scores: &[f32], experts: Experts) -> Vec<Vec<(usize, f32)>> {
    let (mut routes, mut chosen) = (vec![Vec::new(); experts.count], Vec::new());
    for (row, scores) in scores.chunks_exact(experts.count).enumerate() {
        logits::top(scores, experts.active, f32::MIN, &mut chosen);
        // A row that has gone to NaN has no best.
        let Some(&(_, best)) = chosen.first() else { continue };
        let weight = |score: f32| vector::exp(score - best);
        let total: f32 = match experts.softmax_of_all {
            true => scores.iter().map(|&score| weight(score)).sum(),
            false => chosen.iter().map(|&(_, score)| weight(score)).sum(),
        };
        for &(expert, score) in &chosen {
            routes[expert as usize].push((row, weight(score) / total));
        }
    }
    routes
}
