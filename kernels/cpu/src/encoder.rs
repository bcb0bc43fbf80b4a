//! An encoder's forward pass, over one input at a time.

use std::io;

use anchorite_model::{
    Checkpoint,
    encoder::{Affine, Classifier, EncoderLayer, EncoderLayout, LayerNorm},
    format::PANEL,
};

use crate::{
    Isa, MAX_ROWS,
    buffer::Buffer,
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
}

impl<'w> Encoder<'w> {
    /// `layout` is what was read from `weights`.
    pub fn new(
        weights: &'w [u8],
        layout: EncoderLayout,
        isa: Isa,
        threads: usize,
    ) -> io::Result<Self> {
        Ok(Self { weights, isa, layout, pool: Pool::new(threads)? })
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
    /// often, turns false. All working memory is unmapped before this returns.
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
        let Self { weights, isa, ref layout, ref mut pool } = *self;
        let model = &layout.description;
        let widest = model.intermediate.max(3 * model.hidden);
        let mut pass = Pass {
            weights,
            epsilon: model.norm_epsilon,
            threads: PacedPool::new(pool, checkpoint),
            linear: Linear::new(isa, weights, widest)?,
            product: Buffer::new(MAX_ROWS * widest)?,
        };
        let mut attention = FullAttention::new(isa, tokens.len(), model.heads, model.head_dim())?;
        let mut states = Buffer::new(tokens.len() * model.hidden)?;
        pass.embed(layout, tokens, types, &mut states);

        for layer in &layout.layers {
            for (chunk, states) in states.chunks(MAX_ROWS * model.hidden).enumerate() {
                attention.store(chunk * MAX_ROWS, pass.project(&layer.qkv, states));
            }
            for (chunk, states) in states.chunks_mut(MAX_ROWS * model.hidden).enumerate() {
                if !is_wanted() {
                    return Ok(None);
                }
                let rows = states.len() / model.hidden;
                attention.attend(&mut pass.threads, chunk * MAX_ROWS, rows, &mut pass.product);
                pass.finish_layer(layer, rows, states);
            }
        }
        Ok(Some(match &layout.classifier {
            Some(classifier) => vec![pass.classify(classifier, &states[..model.hidden])],
            None => states.to_vec(),
        }))
    }
}

struct Pass<'a> {
    weights: &'a [u8],
    epsilon: f32,
    threads: PacedPool<'a>,
    linear: Linear<'a>,
    /// The rows that the last operation gave.
    product: Buffer<f32>,
}

impl Pass<'_> {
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
            self.norm(&layout.embedding_norm, state);
        }
    }

    fn norm(&self, norm: &LayerNorm, state: &mut [f32]) {
        let (weight, bias) = (norm.weight.of(self.weights), norm.bias.of(self.weights));
        vector::layer_norm(state, weight, bias, self.epsilon);
    }

    fn project(&mut self, affine: &Affine, input: &[f32]) -> &[f32] {
        let columns = affine.weight.columns;
        self.linear.load(&mut self.threads, &affine.weight, input.len() / columns, |row, out| {
            out.copy_from_slice(&input[row * columns..][..columns]);
        });
        self.apply(affine, input.len() / columns)
    }

    /// As `project`, on the last product after `activate`.
    fn project_again(&mut self, affine: &Affine, rows: usize, activate: fn(&mut [f32])) {
        let input = &*self.product;
        self.linear.load(&mut self.threads, &affine.weight, rows, |row, out| {
            out.copy_from_slice(&input[row * out.len()..][..out.len()]);
            activate(out);
        });
        self.apply(affine, rows);
    }

    fn apply(&mut self, Affine { weight, bias }: &Affine, rows: usize) -> &[f32] {
        self.linear.apply(&mut self.threads, weight, Output::Store, &mut self.product);
        let product = &mut self.product[..rows * weight.rows];
        for row in product.chunks_exact_mut(weight.rows) {
            vector::add_scaled(row, bias.of(self.weights), 1.0);
        }
        product
    }

    /// The product holds what attention gave for these rows.
    fn finish_layer(&mut self, layer: &EncoderLayer, rows: usize, states: &mut [f32]) {
        self.project_again(&layer.out, rows, |_| ());
        self.add_and_norm(&layer.attention_norm, states);
        self.project(&layer.up, states);
        self.project_again(&layer.down, rows, vector::gelu);
        self.add_and_norm(&layer.mlp_norm, states);
    }

    fn add_and_norm(&self, norm: &LayerNorm, states: &mut [f32]) {
        vector::add_scaled(states, &self.product, 1.0);
        states.chunks_exact_mut(norm.weight.len).for_each(|state| self.norm(norm, state));
    }

    fn classify(&mut self, classifier: &Classifier, first: &[f32]) -> f32 {
        let (weight, bias) = (classifier.weight.of(self.weights), classifier.bias.of(self.weights));
        let pooled = self.project(&classifier.dense, first).iter();
        pooled.zip(weight).fold(bias[0], |sum, (value, weight)| sum + value.tanh() * weight)
    }
}
