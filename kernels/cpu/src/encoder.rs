//! An encoder's forward pass, over one input at a time.

use std::io;

use anchorite_model::{
    Checkpoint,
    encoder::{Classifier, EncoderLayer, EncoderLayout, LayerNorm},
    format::PANEL,
    layout::{Matrix, Vector},
};

use crate::{
    Isa, MAX_ROWS,
    buffer::{Buffer, Split},
    full_attention::FullAttention,
    linear::{Linear, Output},
    paced::PacedPool,
    panel,
    pool::Pool,
    vector,
};

pub struct Encoder<'w> {
    weights: &'w [u8],
    isa: Isa,
    layout: EncoderLayout,
    pool: Pool,
    /// Erased after each input. Mapping them again would take a twentieth of its time.
    linear: Linear<'w>,
    product: Buffer<f32>,
}

impl<'w> Encoder<'w> {
    /// `layout` is what was read from `weights`.
    pub fn new(
        weights: &'w [u8],
        layout: EncoderLayout,
        isa: Isa,
        threads: usize,
    ) -> io::Result<Self> {
        let model = &layout.description;
        let widest = model.intermediate.max(3 * model.hidden);
        let (linear, product) =
            (Linear::new(isa, weights, widest)?, Buffer::new(MAX_ROWS * widest)?);
        Ok(Self { weights, isa, layout, pool: Pool::new(threads)?, linear, product })
    }

    /// Whether `run` takes this input.
    pub fn takes(&self, tokens: &[u32], types: &[u8]) -> bool {
        let model = &self.layout.description;
        (1..=model.context()).contains(&tokens.len())
            && types.len() == tokens.len()
            && tokens.iter().all(|&token| (token as usize) < model.vocab)
    }

    /// The values in each row that `run` gives.
    pub fn width(&self) -> usize {
        if self.layout.classifier.is_some() { 1 } else { self.layout.description.hidden }
    }

    /// Each token's last state, or a cross-encoder's one logit. `None` if `is_wanted`, which is asked
    /// often, turns false. All working memory is erased before this returns.
    pub fn run(
        &mut self,
        tokens: &[u32],
        types: &[u8],
        checkpoint: Checkpoint,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> io::Result<Option<Vec<f32>>> {
        if !self.takes(tokens, types) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "malformed input"));
        }
        let outcome = self.compute(tokens, types, checkpoint, is_wanted);
        let (rows, widest) = (tokens.len().min(MAX_ROWS), self.product.len() / MAX_ROWS);
        self.linear.erase(rows);
        self.product[..rows * widest].fill(0.0);
        outcome
    }

    fn compute(
        &mut self,
        tokens: &[u32],
        types: &[u8],
        checkpoint: Checkpoint,
        is_wanted: &mut dyn FnMut() -> bool,
    ) -> io::Result<Option<Vec<f32>>> {
        let Self { weights, isa, ref layout, ref mut pool, ref mut linear, ref mut product } =
            *self;
        let (model, threads) = (&layout.description, PacedPool::new(pool, checkpoint));
        let mut pass = Pass { weights, epsilon: model.norm_epsilon, threads, linear, product };
        let mut attention = FullAttention::new(isa, tokens.len(), model.heads, model.head_dim())?;
        let mut states = Buffer::new(tokens.len() * model.hidden)?;
        pass.embed(layout, tokens, types, &mut states);

        for layer in &layout.layers {
            for (chunk, states) in states.chunks(MAX_ROWS * model.hidden).enumerate() {
                pass.project(&layer.qkv.weight, states);
                let rows = &mut pass.product[..3 * states.len()];
                attention.store(
                    &mut pass.threads,
                    chunk * MAX_ROWS,
                    rows,
                    layer.qkv.bias.of(weights),
                );
            }
            for (chunk, states) in states.chunks_mut(MAX_ROWS * model.hidden).enumerate() {
                if !is_wanted() {
                    return Ok(None);
                }
                let rows = states.len() / model.hidden;
                attention.attend(&mut pass.threads, chunk * MAX_ROWS, rows, pass.product);
                pass.finish_layer(layer, rows, states);
            }
        }
        Ok(Some(match &layout.classifier {
            Some(classifier) => vec![pass.classify(classifier, &states[..model.hidden])],
            None => states.to_vec(),
        }))
    }
}

struct Pass<'a, 'w> {
    weights: &'w [u8],
    epsilon: f32,
    threads: PacedPool<'a>,
    linear: &'a mut Linear<'w>,
    /// The rows that the last operation gave.
    product: &'a mut Buffer<f32>,
}

impl Pass<'_, '_> {
    fn embed(&self, layout: &EncoderLayout, tokens: &[u32], types: &[u8], states: &mut [f32]) {
        let (model, words) = (&layout.description, &layout.words);
        let mut next_position = model.first_position();
        for ((&token, &kind), state) in
            tokens.iter().zip(types).zip(states.chunks_mut(model.hidden))
        {
            let is_padding = model.padding_token == Some(token);
            let position = if is_padding { token as usize } else { next_position };
            next_position += usize::from(!is_padding);
            // A model with one type reads both texts of a pair as that type.
            let kind = usize::from(kind).min(model.token_types - 1);
            let packed = &self.weights[words.panel(token as usize / PANEL)];
            panel::unpack_row(words.format, packed, token as usize % PANEL, state);
            for (table, row) in [(layout.token_types, kind), (layout.positions, position)] {
                vector::add_scaled(state, &table.of(self.weights)[row * model.hidden..], 1.0);
            }
            let LayerNorm { weight, bias } = layout.embedding_norm;
            vector::layer_norm(state, weight.of(self.weights), bias.of(self.weights), self.epsilon);
        }
    }

    /// Leaves the product without its bias, which the next pass over its rows adds.
    fn project(&mut self, matrix: &Matrix, input: &[f32]) {
        let columns = matrix.columns;
        self.linear.load(&mut self.threads, matrix, input.len() / columns, |row, out| {
            out.copy_from_slice(&input[row * columns..][..columns]);
        });
        self.linear.apply(&mut self.threads, matrix, Output::Store, self.product);
    }

    /// As `project`, on the last product after `activate`.
    fn project_again(
        &mut self,
        matrix: &Matrix,
        rows: usize,
        activate: impl Fn(&mut [f32]) + Sync,
    ) {
        let input = &**self.product;
        self.linear.load(&mut self.threads, matrix, rows, |row, out| {
            out.copy_from_slice(&input[row * out.len()..][..out.len()]);
            activate(out);
        });
        self.linear.apply(&mut self.threads, matrix, Output::Store, self.product);
    }

    /// The product holds what attention gave for these rows.
    fn finish_layer(&mut self, layer: &EncoderLayer, rows: usize, states: &mut [f32]) {
        self.project_again(&layer.out.weight, rows, |_| ());
        self.add_and_norm(layer.out.bias, &layer.attention_norm, states);
        self.project(&layer.up.weight, states);
        let bias = layer.up.bias.of(self.weights);
        self.project_again(&layer.down.weight, rows, |row| {
            vector::add_scaled(row, bias, 1.0);
            vector::gelu(row);
        });
        self.add_and_norm(layer.down.bias, &layer.mlp_norm, states);
    }

    fn add_and_norm(&mut self, bias: Vector, norm: &LayerNorm, states: &mut [f32]) {
        let (weights, epsilon, width) = (self.weights, self.epsilon, bias.len);
        let (rows, states, product) =
            (states.len() / width, Split::of(states), self.product.split());
        self.threads.rows(rows, |row| {
            // SAFETY: each row is visited once.
            let [state, product] =
                [&states, &product].map(|it| unsafe { it.part(row * width, width) });
            vector::add_scaled(product, bias.of(weights), 1.0);
            vector::add_scaled(state, product, 1.0);
            vector::layer_norm(state, norm.weight.of(weights), norm.bias.of(weights), epsilon);
        });
    }

    fn classify(&mut self, classifier: &Classifier, first: &[f32]) -> f32 {
        let (weight, bias) = (classifier.weight.of(self.weights), classifier.bias.of(self.weights));
        self.project(&classifier.dense.weight, first);
        self.linear.add_bias(classifier.dense.bias, self.product);
        self.product
            .iter()
            .zip(weight)
            .fold(bias[0], |sum, (value, weight)| sum + value.tanh() * weight)
    }
}
