//! The operations of the forward pass.

use std::io;

use anchorite_model::{
    Batch, Head, LEAST_OUTPUTS, Operations,
    adapter::Site,
    format::PANEL,
    layout::{AttentionWeights, DenseMlp, ExpertMlp, Join, Layout, Matrix, Norm},
};

use crate::{
    Isa, MAX_ROWS,
    adapters::{self, Adapters, LowRank, Tile},
    attention::Attention,
    buffer::Buffer,
    experts::Mixture,
    linear::{Linear, Output},
    paced::PacedPool,
    panel, vector,
};

/// The KV cache, and the working memory of a step.
pub struct Buffers<'w> {
    pub attention: Attention,
    pub logits: Buffer<f32>,
    linear: Linear<'w>,
    residual: Buffer<f32>,
    /// Of attention or of the MLP, until it joins the residual stream.
    results: Buffer<f32>,
    /// The QKV projections, and later the MLP's inner layer or, with adapters, both its halves.
    inner: Buffer<f32>,
    mixture: Mixture,
    low_rank: LowRank,
}

impl<'w> Buffers<'w> {
    pub fn new(isa: Isa, weights: &'w [u8], layout: &Layout, blocks: usize) -> io::Result<Self> {
        let model = &layout.description;
        let widest =
            model.most(|it| it.mlp.intermediate().max(it.attention.qkv_width())).max(model.hidden);
        Ok(Self {
            attention: Attention::new(isa, layout, blocks)?,
            logits: Buffer::new(LEAST_OUTPUTS * model.vocab.max(model.hidden))?,
            linear: Linear::new(isa, weights, widest)?,
            residual: Buffer::new(MAX_ROWS * model.hidden)?,
            results: Buffer::new(MAX_ROWS * model.hidden)?,
            inner: Buffer::new(MAX_ROWS * 2 * widest)?,
            low_rank: LowRank::new(isa, widest)?,
            mixture: Mixture::new(model)?,
        })
    }
}

/// Which rows of the batch the residual stream holds.
#[derive(Clone, Copy)]
enum Rows {
    All,
    Outputs,
}

/// What a pass leaves in [`Buffers::logits`] for each output.
#[derive(Clone, Copy, PartialEq)]
pub enum Goal {
    Logits,
    /// The norm of its residual stream, which is what an embedding model pools.
    States,
}

/// One forward pass in progress.
pub struct Step<'a, 'w> {
    weights: &'w [u8],
    layout: &'a Layout,
    batch: &'a Batch,
    threads: PacedPool<'a>,
    buffers: &'a mut Buffers<'w>,
    adapters: &'a Adapters,
    /// Of the rows that have an adapter.
    tiles: Vec<Tile<'a>>,
    rows: Rows,
    goal: Goal,
}

impl<'a, 'w> Step<'a, 'w> {
    pub fn new(
        weights: &'w [u8],
        layout: &'a Layout,
        batch: &'a Batch,
        threads: PacedPool<'a>,
        buffers: &'a mut Buffers<'w>,
        adapters: &'a Adapters,
        goal: Goal,
    ) -> Self {
        let tiles = adapters::tiles(adapters, batch.rows().iter().copied());
        Self { weights, layout, batch, threads, buffers, adapters, tiles, rows: Rows::All, goal }
    }

    fn row_count(&self) -> usize {
        match self.rows {
            Rows::All => self.batch.rows().len(),
            Rows::Outputs => self.batch.outputs().len(),
        }
    }

    /// Makes the norm of the residual stream the input of the next product.
    fn load_normed(&mut self, norm: Norm, matrix: &Matrix) {
        let (rows, weight) = (self.row_count(), norm.weight.of(self.weights));
        let Buffers { linear, low_rank, residual, .. } = self.buffers;
        let copy = (!self.tiles.is_empty()).then_some(&mut low_rank.inputs);
        linear.load_and_copy(&mut self.threads, matrix, rows, copy, |row, out| {
            out.copy_from_slice(&residual[row * weight.len()..][..weight.len()]);
            vector::rms_norm(out, weight, norm.epsilon);
        });
    }

    /// Leaves the product of the norm with `matrix`, and with any adapters, in `inner`.
    fn project(&mut self, norm: Norm, matrix: &Matrix, site: Site) {
        self.load_normed(norm, matrix);
        let Buffers { linear, low_rank, inner, .. } = self.buffers;
        let balance = norm.balance.of(self.weights);
        low_rank.apply(&mut self.threads, &self.tiles, (linear, matrix, site), balance, inner);
    }

    /// Leaves the product of the loaded rows with `matrix`, and with any adapters, in `results`.
    fn finish(&mut self, matrix: &Matrix, site: Site) {
        let Buffers { linear, low_rank, results, .. } = self.buffers;
        low_rank.apply(&mut self.threads, &self.tiles, (linear, matrix, site), &[], results);
    }
}

impl Operations for Step<'_, '_> {
    fn embed(&mut self, embedding: &Matrix, scale: f32) -> io::Result<()> {
        let Buffers { attention, residual, .. } = self.buffers;
        attention.turn(self.batch, self.layout.frequencies.of(self.weights));
        for (row, out) in self.batch.rows().iter().zip(residual.chunks_exact_mut(embedding.columns))
        {
            let panel = &self.weights[embedding.panel(row.token as usize / PANEL)];
            panel::unpack_row(embedding.format, panel, row.token as usize % PANEL, out);
            vector::scale(out, scale);
        }
        Ok(())
    }

    fn project_qkv(&mut self, norm: Norm, qkv: &Matrix, site: Site) -> io::Result<()> {
        self.threads.checkpoint();
        self.project(norm, qkv, site);
        Ok(())
    }

    fn store_kv(&mut self, layer: &AttentionWeights) -> io::Result<()> {
        let Buffers { attention, inner, .. } = self.buffers;
        attention.store(&mut self.threads, self.batch, layer, self.weights, inner);
        Ok(())
    }

    fn keep_output_rows(&mut self) -> bool {
        let (outputs, hidden) = (self.batch.outputs(), self.layout.description.hidden);
        for (to, from) in outputs.iter().map(|&row| row as usize * hidden).enumerate() {
            self.buffers.residual.copy_within(from..from + hidden, to * hidden);
        }
        self.rows = Rows::Outputs;
        let rows = outputs.iter().map(|&row| self.batch.rows()[row as usize]);
        self.tiles = adapters::tiles(self.adapters, rows);
        !outputs.is_empty()
    }

    fn attend(&mut self, layer: &AttentionWeights, site: Site) -> io::Result<()> {
        let (count, rows, batch) = (self.row_count(), self.rows, self.batch);
        let Buffers { attention, linear, low_rank, .. } = self.buffers;
        let sinks = layer.sinks.of(self.weights);
        attention.attend(&mut self.threads, batch, layer);
        let copy = (!self.tiles.is_empty()).then_some(&mut low_rank.inputs);
        linear.load_and_copy(&mut self.threads, &layer.out, count, copy, |row, out| {
            let row = if matches!(rows, Rows::All) { row } else { batch.outputs()[row] as usize };
            attention.merge(batch, layer, sinks, row, out);
        });
        self.finish(&layer.out, site);
        Ok(())
    }

    fn dense_mlp(
        &mut self,
        norm: Norm,
        mlp: &DenseMlp,
        [gate_up, down]: [Site; 2],
    ) -> io::Result<()> {
        if self.tiles.is_empty() {
            self.load_normed(norm, &mlp.gate_up);
            let Buffers { linear, inner, results, .. } = self.buffers;
            linear.apply_mlp(&mut self.threads, mlp, inner, results);
            return Ok(());
        }
        // Adapters add before the gate, so it is not fused into the product. Its bits are the same.
        self.project(norm, &mlp.gate_up, gate_up);
        let (rows, Buffers { linear, low_rank, inner, .. }) =
            (self.row_count(), &mut *self.buffers);
        linear.load_and_copy(
            &mut self.threads,
            &mlp.down,
            rows,
            Some(&mut low_rank.inputs),
            |row, out| {
                let (gates, ups) = inner[2 * row * out.len()..].split_at(out.len());
                out.copy_from_slice(gates);
                vector::gate(mlp.gate, out, ups);
            },
        );
        self.finish(&mlp.down, down);
        Ok(())
    }

    fn expert_mlp(&mut self, norm: Norm, mlp: &ExpertMlp) -> io::Result<()> {
        let values = self.row_count() * self.layout.description.hidden;
        let Buffers { mixture, linear, inner, residual, results, .. } = self.buffers;
        mixture.load(&residual[..values], norm.weight.of(self.weights), norm.epsilon);
        mixture.run(&mut results[..values], mlp, linear, inner, &mut self.threads);
        Ok(())
    }

    fn join(&mut self, join: &Join) -> io::Result<()> {
        let (rows, hidden, weights) =
            (self.row_count(), self.layout.description.hidden, self.weights);
        let (residual, results) = (self.buffers.residual.split(), self.buffers.results.split());
        self.threads.rows(rows, |row| {
            // SAFETY: each row is visited once.
            let [residual, result] =
                [&residual, &results].map(|it| unsafe { it.part(row * hidden, hidden) });
            vector::add_scaled(result, join.bias.of(weights), 1.0);
            if let Some(norm) = join.norm {
                vector::rms_norm(result, norm.weight.of(weights), norm.epsilon);
            }
            vector::add_scaled(residual, result, join.scale);
            if let &[scale] = join.stream_scale.of(weights) {
                vector::scale(residual, scale);
            }
        });
        Ok(())
    }

    fn logits(&mut self, norm: Norm, output: &Matrix, head: &Head) -> io::Result<()> {
        if self.goal == Goal::States {
            let (values, weight) =
                (self.row_count() * output.columns, norm.weight.of(self.weights));
            let states = &mut self.buffers.logits[..values];
            states.copy_from_slice(&self.buffers.residual[..values]);
            for state in states.chunks_exact_mut(output.columns) {
                vector::rms_norm(state, weight, norm.epsilon);
            }
            return Ok(());
        }
        self.threads.checkpoint();
        self.load_normed(norm, output);
        let values = self.row_count() * output.rows;
        let Buffers { linear, logits, .. } = self.buffers;
        linear.apply(&mut self.threads, output, Output::Store, logits);
        if head.scale != 1.0 {
            vector::scale(&mut logits[..values], head.scale);
        }
        if let Some(cap) = head.cap {
            vector::cap(&mut logits[..values], cap);
        }
        Ok(())
    }
}
