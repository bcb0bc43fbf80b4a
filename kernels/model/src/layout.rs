//! Packed weights: a header holding the [`Description`], then tensors at places that follow from it.

use std::{io, ops::Range};

use crate::format::PANEL;
use crate::{Description, Format, Layer, Mlp, NumberFormat, Packing, RmsNorm, Rope};

const MAGIC: &[u8] = b"anchorite weights 2\n";
/// What cuBLASLt assumes of a matrix, and a multiple of the cache line.
const ALIGNMENT: usize = 256;

/// Rows in panels of [`PANEL`], the last one padded with zeros.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub offset: usize,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    pub fn panel_bytes(&self) -> usize {
        self.format.number.panel_bytes(self.columns)
    }

    /// `rows` rows from `start`, which begins a panel.
    pub fn part(&self, start: usize, rows: usize) -> Self {
        Self { offset: self.panel(start / PANEL).start, rows, ..*self }
    }

    pub fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL)
    }

    pub fn panel(&self, index: usize) -> Range<usize> {
        let start = self.offset + index * self.panel_bytes();
        start..start + self.panel_bytes()
    }
}

/// Native `f32`s. Empty where the architecture has no such tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Vector {
    pub offset: usize,
    pub len: usize,
}

impl Vector {
    pub fn part(&self, start: usize, len: usize) -> Self {
        Self { offset: self.offset + start * size_of::<f32>(), len }
    }

    pub fn write(&self, weights: &mut [u8], values: &[f32]) {
        weights[self.bytes()].copy_from_slice(bytemuck::cast_slice(values));
    }

    pub fn scale(&self, weights: &mut [u8], factors: &[f32]) {
        for (bytes, factor) in weights[self.bytes()].as_chunks_mut().0.iter_mut().zip(factors) {
            *bytes = (f32::from_ne_bytes(*bytes) * factor).to_ne_bytes();
        }
    }

    fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.len * size_of::<f32>()
    }

    pub fn of<'a>(&self, weights: &'a [u8]) -> &'a [f32] {
        bytemuck::cast_slice(&weights[self.bytes()])
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Norm {
    pub weight: Vector,
    pub epsilon: f32,
}

#[derive(Debug, Clone)]
pub struct LayerWeights {
    pub attention_norm: Norm,
    pub attention: AttentionWeights,
    pub mlp_norm: Norm,
    pub mlp: MlpWeights,
}

#[derive(Debug, Clone, Copy)]
pub struct AttentionWeights {
    /// Its place among the layers of a KV block.
    pub layer: usize,
    /// See [`Description::window`].
    pub window: usize,
    /// An index into [`Layout::rope_tables`].
    pub rope_table: usize,
    /// The rows of the query, key and value projections, in that order.
    pub qkv: Matrix,
    pub qkv_bias: Vector,
    /// Of queries, and of keys.
    pub qk_norms: Option<[Norm; 2]>,
    pub out: Matrix,
}

#[derive(Debug, Clone)]
pub enum MlpWeights {
    Dense(DenseMlp),
    Experts(ExpertMlp),
}

#[derive(Debug, Clone, Copy)]
pub struct DenseMlp {
    /// The rows of the gate projection, then those of the up projection.
    pub gate_up: Matrix,
    pub down: Matrix,
}

#[derive(Debug, Clone)]
pub struct ExpertMlp {
    /// A row for each expert.
    pub router: Matrix,
    pub experts: Vec<DenseMlp>,
    pub active: usize,
}

/// Where each of a model's tensors lies.
#[derive(Debug, Clone)]
pub struct Layout {
    pub description: Description,
    pub format: Format,
    /// Each distinct RoPE setting. Layers share them, so a step works out few angles.
    pub rope_tables: Vec<Option<Rope>>,
    /// Those of each table in turn. A layer without RoPE has zeros, which rotate nothing.
    pub frequencies: Vector,
    pub layers: Vec<LayerWeights>,
    pub final_norm: Norm,
    pub embedding: Matrix,
    pub output: Matrix,
    pub bytes: usize,
    header: Vec<u8>,
}

impl Layout {
    pub fn new(description: Description, format: Format) -> Result<Self, String> {
        let embedding =
            if description.head.tied { format.number.at_least_8_bits() } else { format.number };
        Self::with_embedding(description, format, embedding)
    }

    /// A tied model with an output matrix of its own after all. No other tensor moves, so the
    /// change can be made once they have been packed.
    pub fn untied(&self) -> Result<Self, String> {
        let mut description = self.description.clone();
        description.head.tied = false;
        Self::with_embedding(description, self.format, self.embedding.format.number)
    }

    fn with_embedding(
        description: Description,
        format: Format,
        embedding: NumberFormat,
    ) -> Result<Self, String> {
        description.check()?;
        if format.packing == Packing::RowMajor && format.number != NumberFormat::Bf16 {
            return Err("only bf16 can be packed row by row".into());
        }
        let header = postcard::to_extend(&(format, embedding, &description), MAGIC.to_vec());
        let header = header.map_err(|error| error.to_string())?;
        let places = Places::after(&header, format);
        let mut next = Cursor { places, model: &description, rope_tables: Vec::new() };

        let layers = description.layers.iter().enumerate();
        let layers = layers.map(|(index, layer)| next.layer(index, layer)).collect();
        let Description { hidden, vocab, head_dim, head, .. } = description;
        let frequencies = next.places.vector(next.rope_tables.len() * head_dim / 2);
        let final_norm = next.norm(head.norm, hidden);
        let embedding = next.places.matrix(embedding, vocab, hidden);
        // An error in the output matrix lands on the logits undiluted.
        let number = format.number.at_least_8_bits();
        let output = if head.tied { embedding } else { next.places.matrix(number, vocab, hidden) };
        let Cursor { places: Places { offset: bytes, .. }, rope_tables, .. } = next;
        Ok(Self {
            description,
            format,
            rope_tables,
            frequencies,
            layers,
            final_norm,
            embedding,
            output,
            bytes,
            header,
        })
    }

    /// Writes all that follows from the description alone, into memory that began as zeros.
    pub fn write_header(&self, weights: &mut [u8]) {
        weights[..self.header.len()].copy_from_slice(&self.header);
        let dim = self.description.head_dim;
        for (index, rope) in self.rope_tables.iter().enumerate() {
            let Some(rope) = rope else { continue };
            let table = self.frequencies.part(index * dim / 2, dim / 2);
            table.write(weights, &Vec::from_iter(rope.frequencies(dim)));
        }
    }

    pub fn read(weights: &[u8]) -> io::Result<Self> {
        let header = weights.strip_prefix(MAGIC).and_then(|rest| postcard::from_bytes(rest).ok());
        header
            .and_then(|(format, embedding, model)| {
                Self::with_embedding(model, format, embedding).ok()
            })
            .filter(|layout| layout.bytes <= weights.len())
            .filter(|_| weights.as_ptr().cast::<f32>().is_aligned())
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "malformed packed weights"))
    }
}

struct Cursor<'a> {
    places: Places,
    model: &'a Description,
    rope_tables: Vec<Option<Rope>>,
}

impl Cursor<'_> {
    fn layer(&mut self, index: usize, layer: &Layer) -> LayerWeights {
        let (model, format) = (self.model, self.places.format);
        let Layer { attention, .. } = *layer;
        let known = self.rope_tables.iter().position(|table| *table == attention.rope);
        let rope_table = known.unwrap_or(self.rope_tables.len());
        self.rope_tables.extend(known.is_none().then_some(attention.rope));
        LayerWeights {
            attention_norm: self.norm(layer.attention_norm, model.hidden),
            attention: AttentionWeights {
                layer: index,
                window: model.window(layer),
                rope_table,
                qkv: self.places.matrix(format.number, model.qkv_width(), model.hidden),
                qkv_bias: self.places.vector(if attention.qkv_bias {
                    model.qkv_width()
                } else {
                    0
                }),
                qk_norms: attention
                    .qk_norm
                    .map(|norm| [norm; 2].map(|it| self.norm(it, model.head_dim))),
                out: self.places.matrix(format.number, model.hidden, model.query_width()),
            },
            mlp_norm: self.norm(layer.mlp_norm, model.hidden),
            mlp: match layer.mlp {
                Mlp::Dense { intermediate } => MlpWeights::Dense(self.dense_mlp(intermediate)),
                Mlp::Experts(experts) => MlpWeights::Experts(ExpertMlp {
                    // It is small, and an error in it picks another expert.
                    router: self.places.matrix(NumberFormat::Bf16, experts.count, model.hidden),
                    experts: (0..experts.count)
                        .map(|_| self.dense_mlp(experts.intermediate))
                        .collect(),
                    active: experts.active,
                }),
            },
        }
    }

    fn dense_mlp(&mut self, intermediate: usize) -> DenseMlp {
        let (number, hidden) = (self.places.format.number, self.model.hidden);
        DenseMlp {
            gate_up: self.places.matrix(number, 2 * intermediate, hidden),
            down: self.places.matrix(number, hidden, intermediate),
        }
    }

    fn norm(&mut self, norm: RmsNorm, len: usize) -> Norm {
        Norm { weight: self.places.vector(len), epsilon: norm.epsilon }
    }
}

/// Hands out places in order.
pub(crate) struct Places {
    pub offset: usize,
    pub format: Format,
}

impl Places {
    pub fn after(header: &[u8], format: Format) -> Self {
        Self { offset: header.len().next_multiple_of(ALIGNMENT), format }
    }

    pub fn vector(&mut self, len: usize) -> Vector {
        Vector { offset: self.take(len * size_of::<f32>()), len }
    }

    pub fn matrix(&mut self, number: NumberFormat, rows: usize, columns: usize) -> Matrix {
        let offset = self.take(rows.div_ceil(PANEL) * number.panel_bytes(columns));
        Matrix { offset, format: Format { number, ..self.format }, rows, columns }
    }

    fn take(&mut self, bytes: usize) -> usize {
        let offset = self.offset;
        self.offset += bytes.next_multiple_of(ALIGNMENT);
        offset
    }
}
