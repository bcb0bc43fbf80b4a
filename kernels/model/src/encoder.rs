//! BERT's architecture, in which every token attends to all others, and where its packed weights lie.

use serde::{Deserialize, Serialize};

use crate::{
    MAX_HEAD_DIM, NumberFormat, Packing, check_layer_count,
    description::check_size,
    format::RUN,
    tensor::{Matrix, Places, Vector},
};

const MAGIC: &[u8] = b"anchorite encoder 1\n";

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct EncoderDescription {
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub vocab: usize,
    /// Rows of the position table.
    pub positions: usize,
    /// RoBERTa gives this token the position of its own id, and counts the others from there on.
    pub padding_token: Option<u32>,
    pub token_types: usize,
    pub norm_epsilon: f32,
    /// A cross-encoder, which turns its first token's state into one logit.
    pub scores: bool,
}

impl EncoderDescription {
    fn check(&self) -> Result<(), String> {
        check_layer_count(self.layers)?;
        check_size("hidden size", self.hidden, RUN, 1 << 13)?;
        check_size("intermediate size", self.intermediate, RUN, 1 << 15)?;
        check_size("number of heads", self.heads, 1, 256)?;
        check_size("head size", self.head_dim(), 1, MAX_HEAD_DIM)?;
        check_size("vocabulary size", self.vocab, 1, 1 << 20)?;
        check_size("context length", self.context(), 1, 1 << 14)?;
        check_size("number of positions", self.positions, 1, 1 << 15)?;
        check_size("number of token types", self.token_types, 1, 256)?;
        if !self.hidden.is_multiple_of(self.heads) {
            return Err("the hidden size does not divide evenly among the heads".into());
        }
        crate::RmsNorm { epsilon: self.norm_epsilon }.check()
    }

    pub fn head_dim(&self) -> usize {
        self.hidden / self.heads
    }

    pub fn first_position(&self) -> usize {
        self.padding_token.map_or(0, |token| token as usize + 1)
    }

    /// The most tokens in one input.
    pub fn context(&self) -> usize {
        self.positions.saturating_sub(self.first_position())
    }
}

/// A matrix and its bias.
#[derive(Debug, Clone, Copy)]
pub struct Affine {
    pub weight: Matrix,
    pub bias: Vector,
}

#[derive(Debug, Clone, Copy)]
pub struct LayerNorm {
    pub weight: Vector,
    pub bias: Vector,
}

/// Attention and then an MLP. Each adds its result to its input, and norms the sum.
#[derive(Debug, Clone, Copy)]
pub struct EncoderLayer {
    /// The rows of the query, key and value projections, in that order.
    pub qkv: Affine,
    pub out: Affine,
    pub attention_norm: LayerNorm,
    pub up: Affine,
    pub down: Affine,
    pub mlp_norm: LayerNorm,
}

/// `weight · tanh(dense(first token)) + bias`.
#[derive(Debug, Clone, Copy)]
pub struct Classifier {
    pub dense: Affine,
    pub weight: Vector,
    pub bias: Vector,
}

#[derive(Debug, Clone)]
pub struct EncoderLayout {
    pub description: EncoderDescription,
    pub words: Matrix,
    /// Small tables, which are kept exact: a row of `hidden` values for each position or type.
    pub positions: Vector,
    pub token_types: Vector,
    pub embedding_norm: LayerNorm,
    pub layers: Vec<EncoderLayer>,
    pub classifier: Option<Classifier>,
    pub bytes: usize,
    header: Vec<u8>,
}

impl EncoderLayout {
    pub fn new(description: EncoderDescription, number: NumberFormat) -> Result<Self, String> {
        description.check()?;
        let header = postcard::to_extend(&(number, description), MAGIC.to_vec());
        let header = header.map_err(|error| error.to_string())?;
        let EncoderDescription { hidden, intermediate, .. } = description;
        let next = &mut Places::after(&header, Packing::Interleaved);
        let affine = |next: &mut Places, rows, columns| Affine {
            weight: next.matrix(number, rows, columns),
            bias: next.vector(rows),
        };
        let norm = |next: &mut Places| LayerNorm {
            weight: next.vector(hidden),
            bias: next.vector(hidden),
        };
        let layer = |next: &mut Places| EncoderLayer {
            qkv: affine(next, 3 * hidden, hidden),
            out: affine(next, hidden, hidden),
            attention_norm: norm(next),
            up: affine(next, intermediate, hidden),
            down: affine(next, hidden, intermediate),
            mlp_norm: norm(next),
        };
        Ok(Self {
            words: next.matrix(number.at_least_8_bits(), description.vocab, hidden),
            positions: next.vector(description.positions * hidden),
            token_types: next.vector(description.token_types * hidden),
            embedding_norm: norm(next),
            layers: (0..description.layers).map(|_| layer(next)).collect(),
            classifier: description.scores.then(|| Classifier {
                dense: affine(next, hidden, hidden),
                weight: next.vector(hidden),
                bias: next.vector(1),
            }),
            bytes: next.offset,
            description,
            header,
        })
    }

    pub fn write_header(&self, weights: &mut [u8]) {
        weights[..self.header.len()].copy_from_slice(&self.header);
    }

    /// `None` unless these are an encoder's weights, and whole.
    pub fn read(weights: &[u8]) -> Option<Self> {
        let (number, description) = postcard::from_bytes(weights.strip_prefix(MAGIC)?).ok()?;
        let layout = Self::new(description, number).ok()?;
        (layout.bytes <= weights.len() && weights.as_ptr().cast::<f32>().is_aligned())
            .then_some(layout)
    }
}
