//! Packed weights with no files behind them.

use std::{io, ops::DerefMut};

use anchorite_cpu::panel::{self, ZERO_BITS};
use anchorite_model::{
    AttentionKind, Description, Experts, Format, Formats, Head, Heads, Layer, Mlp, NumberFormat,
    RmsNorm, Rope, RopeScaling, format::PANEL, layout::Layout,
};

use super::{tiny_config, weights};
use crate::{
    family::{self, Decoder, LIKE_LLAMA},
    place::Target,
};

/// A model whose layers are all alike, in a form that a test can vary one field of.
#[derive(Debug, Clone, Copy)]
pub struct Uniform {
    pub format: Format,
    pub layers: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub vocab: usize,
    pub context: usize,
    pub window: usize,
    pub norm_epsilon: f32,
    pub qkv_bias: bool,
    pub qk_norm: bool,
    pub tied: bool,
    /// How many there are, and how many are active.
    pub experts: Option<(usize, usize)>,
}

impl Uniform {
    pub fn describe(&self) -> Description {
        let Self { hidden, vocab, context, tied, .. } = *self;
        let norm = RmsNorm { epsilon: self.norm_epsilon };
        let mut layer = Layer::llama(self.all_heads(), Rope::plain(1e4), norm, self.intermediate);
        layer.attention.kind = AttentionKind::Sliding { window: self.window };
        layer.attention.qkv_bias = self.qkv_bias;
        layer.attention.qk_norm = self.qk_norm.then_some(norm);
        if let Some((count, active)) = self.experts {
            let intermediate = self.intermediate;
            layer.mlp = Mlp::Experts(Experts {
                count,
                active,
                intermediate,
                softmax_of_all: false,
                bias: false,
            });
        }
        let (layers, head) = (vec![layer; self.layers], Head { norm, tied, scale: 1.0, cap: None });
        Description { hidden, vocab, context, embedding_scale: 1.0, layers, head }
    }

    fn all_heads(&self) -> Heads {
        Heads { query: self.heads, kv: self.kv_heads, dim: self.head_dim }
    }

    pub fn query_width(&self) -> usize {
        self.all_heads().query_width()
    }

    pub fn qkv_width(&self) -> usize {
        self.query_width() + 2 * self.all_heads().kv_width()
    }

    pub fn group(&self) -> usize {
        self.all_heads().group()
    }

    pub fn block_bytes(&self) -> usize {
        self.describe().block_bytes()
    }
}

/// The tiny model, with four layers that differ in their window, RoPE, norms and MLP.
pub fn varied_layers() -> Description {
    let mut model =
        family::describe(tiny_config().to_string().as_bytes()).expect("a valid config").model;
    let [mut local, mut global, mut experts] = [model.layers[0]; 3];
    local.attention.kind = AttentionKind::Sliding { window: 9 };
    local.attention.rope =
        Some(Rope { scaling: RopeScaling::Linear { factor: 2.0 }, ..Rope::plain(50.0) });
    local.attention.qk_norm = Some(RmsNorm { epsilon: 0.5 });
    local.mlp = Mlp::Dense { intermediate: 160 };
    global.attention.rope = None;
    global.attention.qkv_bias = true;
    global.mlp_norm.epsilon = 0.25;
    experts.mlp = Mlp::Experts(Experts {
        count: 5,
        active: 2,
        intermediate: 32,
        softmax_of_all: false,
        bias: false,
    });
    model.layers = vec![model.layers[0], local, experts, global];
    model
}

/// Of any size. `bf16`, `q8` and `q4` get the same model, and so does each packing.
pub fn random_weights<M: DerefMut<Target = [u8]>>(
    model: Description,
    format: Format,
    seed: u64,
    allocate: impl FnOnce(usize) -> io::Result<M>,
) -> io::Result<M> {
    /// A large matrix repeats itself after this many panels, so that it takes only seconds.
    const PERIOD: usize = 61;
    let mut formats = Formats::uniform(&model, format);
    if !is_our_own(format.number) {
        (formats.embedding, formats.output) = (NumberFormat::Bf16, NumberFormat::Bf16);
    }
    let layout = Layout::new(model.clone(), formats).map_err(io::Error::other)?;
    let mut packed = allocate(layout.bytes)?;
    layout.write_header(&mut packed);
    for norm in layout.layers.iter().flat_map(|layer| [layer.attention_norm, layer.mlp_norm]) {
        norm.balance.write(&mut packed, &vec![1.0; norm.balance.len]);
    }
    let decoder = Decoder {
        family: &LIKE_LLAMA,
        model,
        quantisation: Default::default(),
        bf16_inputs: false,
    };
    for (name, place) in decoder.places(&layout) {
        let mut values = weights(seed, &name);
        let matrix = match place.target {
            Target::Matrix(matrix, ..) => matrix,
            Target::Vector(vector, _) => {
                vector.write(&mut packed, &values.take(vector.len).collect::<Vec<_>>());
                continue;
            }
        };
        // Keeps a product about as large as its input.
        let scale = 0.5f32.powi(matrix.columns.ilog2() as i32 / 2 - 3);
        for row in 0..matrix.rows.min(PERIOD * PANEL) {
            let values: Vec<_> = values.by_ref().take(matrix.columns).map(|v| v * scale).collect();
            let panel = &mut packed[matrix.panel(row / PANEL)];
            match matrix.format.number {
                number if is_our_own(number) => {
                    panel::pack_row(matrix.format, panel, row % PANEL, &values)
                }
                number => put_any_codes(number, panel, row % PANEL, &values, scale / 4.0),
            }
        }
        for index in PERIOD..matrix.panels() {
            packed.copy_within(matrix.panel(index % PERIOD), matrix.panel(index).start);
        }
    }
    Ok(packed)
}

fn is_our_own(number: NumberFormat) -> bool {
    matches!(number, NumberFormat::Bf16 | NumberFormat::Q8 | NumberFormat::Q4)
}

/// Makes codes and scales of the randomness in `values`. Both reach to about `size`.
fn put_any_codes(number: NumberFormat, panel: &mut [u8], row: usize, values: &[f32], size: f32) {
    let code = |value: &f32| (value / size * 128.0 + 128.0) as u8;
    let is_nan = |code: u8| number.bits() == 8 && code & 0x7f == 0x7f;
    let codes: Vec<_> = values.iter().map(code).map(|code| code - u8::from(is_nan(code))).collect();
    panel::put_codes(number, panel, row, &codes);
    for (index, group) in codes.chunks(number.group()).enumerate() {
        let size = size * (0.5 + f32::from(group[0]) / 256.0);
        let bits = match number {
            NumberFormat::Fp8 { .. } => (size / 200.0).to_bits(),
            NumberFormat::Mxfp4 => (size / 4.0).to_bits() >> 23,
            _ => (size / 8.0).to_bits() & !ZERO_BITS | u32::from(6 + group[1] % 4),
        };
        panel::put_scale(number, panel, row, index, bits);
    }
}
