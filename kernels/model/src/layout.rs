//! Packed weights: a header holding the [`Description`], then tensors at places that follow from it.

use std::io;

use crate::adapter::Site;
use crate::tensor::Places;
pub use crate::tensor::{Matrix, Vector};
use crate::{
    Description, Experts, Format, Formats, Gate, Heads, Layer, LayerFormats, Mlp, NumberFormat,
    RmsNorm, Rope,
};

const MAGIC: &[u8] = b"anchorite weights 3\n";

#[derive(Debug, Clone, Copy)]
pub struct Norm {
    pub weight: Vector,
    pub epsilon: f32,
    /// What the loader has multiplied the weight by, to suit a `q4` matrix, or empty. An adapter
    /// divides its input by the same.
    pub balance: Vector,
}

#[derive(Debug, Clone)]
pub struct LayerWeights {
    pub attention_norm: Norm,
    pub attention: AttentionWeights,
    pub mlp_norm: Norm,
    pub mlp: MlpWeights,
    /// For the result of attention, and for that of the MLP.
    pub joins: [Join; 2],
    pub sites: [Site; 4],
}

/// How a result joins the residual stream: in the order of these fields.
#[derive(Debug, Clone, Copy)]
pub struct Join {
    pub bias: Vector,
    pub norm: Option<Norm>,
    pub scale: f32,
    /// One number or none, which multiplies the sum.
    pub stream_scale: Vector,
}

impl Join {
    /// The result is only scaled and added.
    pub fn scaled(scale: f32) -> Self {
        Self { bias: Vector::NONE, norm: None, scale, stream_scale: Vector::NONE }
    }
}

/// What decides which KV each query reads. Layers share these, so a step plans for few.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Reach {
    pub heads: Heads,
    /// See [`Description::window`].
    pub window: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct AttentionWeights {
    /// One of [`Layout::reaches`].
    pub reach: Reach,
    /// Where its keys and values start in a KV block, in halves.
    pub kv_at: usize,
    /// Where its frequencies start in [`Layout::frequencies`].
    pub rope_at: usize,
    pub score_scale: f32,
    /// The rows of the query, key and value projections, in that order.
    pub qkv: Matrix,
    /// The row at which the values start. It may be that of the keys.
    pub values_at: usize,
    pub qkv_bias: Vector,
    /// Of queries, and of keys.
    pub qk_norms: Option<[Norm; 2]>,
    pub value_norm: Option<RmsNorm>,
    pub sinks: Vector,
    pub out: Matrix,
}

#[derive(Debug, Clone, Copy)]
pub enum MlpWeights {
    Dense(DenseMlp),
    Experts(ExpertMlp),
}

#[derive(Debug, Clone, Copy)]
pub struct DenseMlp {
    /// The rows of the gate projection, then those of the up projection.
    pub gate_up: Matrix,
    pub down: Matrix,
    pub gate: Gate,
    /// Only experts have these.
    pub gate_up_bias: Vector,
    pub down_bias: Vector,
}

#[derive(Debug, Clone, Copy)]
pub struct ExpertMlp {
    pub experts: Experts,
    /// A row for each expert.
    pub router: Matrix,
    pub router_bias: Vector,
    /// Each of its tensors holds that of one expert after another.
    pub stack: DenseMlp,
}

impl ExpertMlp {
    pub fn expert(&self, index: usize) -> DenseMlp {
        let (count, stack) = (self.experts.count, self.stack);
        let matrix = |all: Matrix| all.part(index * (all.rows / count), all.rows / count);
        let vector = |all: Vector| all.part(index * (all.len / count), all.len / count);
        DenseMlp {
            gate_up: matrix(stack.gate_up),
            down: matrix(stack.down),
            gate: stack.gate,
            gate_up_bias: vector(stack.gate_up_bias),
            down_bias: vector(stack.down_bias),
        }
    }
}

/// Where each of a model's tensors lies.
#[derive(Debug, Clone)]
pub struct Layout {
    pub description: Description,
    pub formats: Formats,
    pub reaches: Vec<Reach>,
    /// Each distinct RoPE setting and head size. Layers share them, so a step works out few angles.
    rope_tables: Vec<(Option<Rope>, usize)>,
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
    pub fn uniform(description: Description, format: Format) -> Result<Self, String> {
        let formats = Formats::uniform(&description, format);
        Self::new(description, formats)
    }

    /// A tied model with an output matrix of its own after all. No other tensor moves, so the
    /// change can be made once they have been packed.
    pub fn untied(&self) -> Result<Self, String> {
        let mut description = self.description.clone();
        description.head.tied = false;
        Self::new(description, self.formats.clone())
    }

    pub fn new(description: Description, formats: Formats) -> Result<Self, String> {
        description.check()?;
        if !formats.fit(&description) {
            return Err("the number formats do not fit the model".into());
        }
        let header = postcard::to_extend(&(&formats, &description), MAGIC.to_vec());
        let header = header.map_err(|error| error.to_string())?;
        let places = Places::after(&header, formats.packing);
        let (reaches, rope_tables, kv_at) = Default::default();
        let mut next = Cursor { places, model: &description, reaches, rope_tables, kv_at };

        let layers = description.layers.iter().zip(&formats.layers).enumerate();
        let layers = layers.map(|(at, (layer, formats))| next.layer(at, layer, formats)).collect();
        let Description { hidden, vocab, head, .. } = description;
        let frequencies = next.places.vector(pairs(&next.rope_tables));
        let final_norm = next.norm(head.norm, hidden);
        let embedding = next.places.matrix(formats.embedding, vocab, hidden);
        let output =
            if head.tied { embedding } else { next.places.matrix(formats.output, vocab, hidden) };
        let Cursor { places: Places { offset: bytes, .. }, reaches, rope_tables, .. } = next;
        Ok(Self {
            description,
            formats,
            reaches,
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
        for (index, &(rope, dim)) in self.rope_tables.iter().enumerate() {
            let Some(rope) = rope else { continue };
            let table = self.frequencies.part(pairs(&self.rope_tables[..index]), dim / 2);
            table.write(weights, &Vec::from_iter(rope.frequencies(dim)));
        }
    }

    pub fn read(weights: &[u8]) -> io::Result<Self> {
        let header = weights.strip_prefix(MAGIC).and_then(|rest| postcard::from_bytes(rest).ok());
        header
            .and_then(|(formats, model)| Self::new(model, formats).ok())
            .filter(|layout| layout.bytes <= weights.len())
            .filter(|_| weights.as_ptr().cast::<f32>().is_aligned())
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidData, "malformed packed weights"))
    }
}

fn pairs(rope_tables: &[(Option<Rope>, usize)]) -> usize {
    rope_tables.iter().map(|(_, dim)| dim / 2).sum()
}

/// Adds the item if it is new.
fn index_in<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

struct Cursor<'a> {
    places: Places,
    model: &'a Description,
    reaches: Vec<Reach>,
    rope_tables: Vec<(Option<Rope>, usize)>,
    kv_at: usize,
}

impl Cursor<'_> {
    fn layer(&mut self, index: usize, layer: &Layer, formats: &LayerFormats) -> LayerWeights {
        let (hidden, is_dense) = (self.model.hidden, matches!(layer.mlp, Mlp::Dense { .. }));
        let is_q4 = |format| format == NumberFormat::Q4;
        LayerWeights {
            sites: Site::of(hidden, index, layer),
            attention_norm: self.input_norm(layer.attention_norm, is_q4(formats.qkv)),
            attention: self.attention(layer, formats),
            // The router and all experts read one norm, so none can rescale it for itself.
            mlp_norm: self.input_norm(layer.mlp_norm, is_dense && is_q4(formats.gate_up)),
            mlp: match layer.mlp {
                Mlp::Dense { .. } => MlpWeights::Dense(self.mlps(layer, formats, 1, false)),
                Mlp::Experts(experts @ Experts { count, bias, .. }) => {
                    MlpWeights::Experts(ExpertMlp {
                        experts,
                        // It is small, and an error in it picks another expert.
                        router: self.places.matrix(NumberFormat::Bf16, count, hidden),
                        router_bias: self.vector_if(bias, count),
                        stack: self.mlps(layer, formats, count, bias),
                    })
                }
            },
            joins: [(layer.attention.out_bias, false), (false, layer.scales_stream)].map(
                |(bias, scales_stream)| Join {
                    bias: self.vector_if(bias, hidden),
                    norm: layer.result_norm.map(|norm| self.norm(norm, hidden)),
                    scale: layer.result_scale,
                    stream_scale: self.vector_if(scales_stream, 1),
                },
            ),
        }
    }

    fn attention(&mut self, layer: &Layer, formats: &LayerFormats) -> AttentionWeights {
        let (attention, hidden) = (layer.attention, self.model.hidden);
        let (heads, width) = (attention.heads, attention.qkv_width());
        let reach = Reach { heads, window: self.model.window(layer) };
        index_in(&mut self.reaches, reach);
        let rope_table = index_in(&mut self.rope_tables, (attention.rope, heads.dim));
        let kv_at = self.kv_at;
        self.kv_at += heads.block_halves();
        AttentionWeights {
            reach,
            kv_at,
            rope_at: pairs(&self.rope_tables[..rope_table]),
            score_scale: attention.score_scale(),
            qkv: self.places.matrix(formats.qkv, width, hidden),
            values_at: width - heads.kv_width(),
            qkv_bias: self.vector_if(attention.qkv_bias, width),
            qk_norms: attention.qk_norm.map(|norm| [norm; 2].map(|it| self.norm(it, heads.dim))),
            value_norm: attention.value_norm,
            sinks: self.vector_if(attention.sinks, heads.query),
            out: self.places.matrix(formats.out, hidden, heads.query_width()),
        }
    }

    fn mlps(
        &mut self,
        layer: &Layer,
        formats: &LayerFormats,
        count: usize,
        bias: bool,
    ) -> DenseMlp {
        let (hidden, intermediate) = (self.model.hidden, layer.mlp.intermediate());
        DenseMlp {
            gate_up: self.places.matrix(formats.gate_up, count * 2 * intermediate, hidden),
            down: self.places.matrix(formats.down, count * hidden, intermediate),
            gate: layer.gate,
            gate_up_bias: self.vector_if(bias, count * 2 * intermediate),
            down_bias: self.vector_if(bias, count * hidden),
        }
    }

    fn vector_if(&mut self, exists: bool, len: usize) -> Vector {
        self.places.vector(if exists { len } else { 0 })
    }

    fn norm(&mut self, norm: RmsNorm, len: usize) -> Norm {
        Norm { weight: self.places.vector(len), epsilon: norm.epsilon, balance: Vector::NONE }
    }

    fn input_norm(&mut self, norm: RmsNorm, is_balanced: bool) -> Norm {
        let hidden = self.model.hidden;
        Norm { balance: self.vector_if(is_balanced, hidden), ..self.norm(norm, hidden) }
    }
}
