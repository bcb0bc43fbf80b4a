//! The backend against the CPU's, on whichever driver loads: the emulator, or a real one.
//! They need no files. Run them with `--ignored --test-threads=1`.

mod adapters;
mod attention;
mod capacity;
mod experts;
mod models;
mod products;
mod rows;
mod sampling;
mod serving;

use std::{collections::BTreeMap, sync::Mutex};

use anchorite_loader::testing::{self, Uniform};
use anchorite_model::{
    Backend, Batch, Format, NumberFormat,
    format::PANEL,
    layout::{Layout, Matrix, Vector},
};
use bytemuck::Pod;

use crate::{
    Cuda, Gpu, Room, Weights,
    abi::OpParams,
    buffers::Buffers,
    kernels::Kernel,
    params::Tokens,
    plan::{Packed, Shape},
    stream::Span,
};

pub const LLAMA_8B: Uniform = Uniform {
    format: Format::BF16_ROW_MAJOR,
    layers: 32,
    hidden: 4096,
    intermediate: 14336,
    heads: 32,
    kv_heads: 8,
    head_dim: 128,
    vocab: 128_256,
    context: 1 << 17,
    window: 1 << 17,
    norm_epsilon: 1e-5,
    qkv_bias: false,
    qk_norm: false,
    tied: false,
    experts: None,
};
const SMALL: Uniform = Uniform {
    layers: 2,
    hidden: 64,
    intermediate: 96,
    heads: 4,
    kv_heads: 2,
    head_dim: 16,
    vocab: 259,
    ..LLAMA_8B
};
/// Half a step of each type, relative to the value, and a little for the order of sums.
const BF16_ROUNDING: f32 = 1.02 / 256.0;
const F16_ROUNDING: f32 = 1.1 / 2048.0;

/// Each variant of each kernel, at sizes that fill no warp, tile or block evenly.
fn shapes() -> Vec<Uniform> {
    let mut shapes = vec![
        Uniform { hidden: 32, heads: 2, window: 37, ..SMALL },
        Uniform { hidden: 224, heads: 7, kv_heads: 1, head_dim: 64, qkv_bias: true, ..SMALL },
        Uniform { intermediate: 1056, head_dim: 128, qk_norm: true, ..SMALL },
        Uniform { hidden: 1056, heads: 18, kv_heads: 1, head_dim: 48, window: 100, ..SMALL },
        Uniform { heads: 3, kv_heads: 3, head_dim: 256, qk_norm: true, qkv_bias: true, ..SMALL },
        Uniform { heads: 2, kv_heads: 1, head_dim: 512, window: 50, ..SMALL },
    ];
    // The emulator and the sanitizers take minutes over this one.
    let on_a_gpu = Gpu::open().unwrap().name() != "Emulated GPU";
    if std::env::var("CHECK_8B_WIDTH").map_or(on_a_gpu, |choice| choice != "0") {
        shapes.push(Uniform { layers: 2, ..LLAMA_8B });
    }
    shapes
}

/// The widest take seconds to make, and most checks use them.
fn random_weights(config: &Uniform) -> Vec<u8> {
    static MADE: Mutex<BTreeMap<String, Vec<u8>>> = Mutex::new(BTreeMap::new());
    let make = || {
        testing::random_weights(config.describe(), config.format, 1, |bytes| Ok(vec![0; bytes]))
            .unwrap()
    };
    MADE.lock().unwrap().entry(format!("{config:?}")).or_insert_with(make).clone()
}

fn random(seed: u64, count: usize, size: f32) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| size * (2.0 * rng.f32() - 1.0)).collect()
}

/// Sequences as `(start, rows, outputs)`, with their blocks scattered below `BLOCKS`.
fn batch_of(sequences: &[(usize, usize, usize)]) -> Batch {
    let (mut batch, mut used) = (Batch::default(), 0);
    for &(start, rows, outputs) in sequences {
        let pages = used..used + (start + rows).div_ceil(16) as u32;
        used = pages.end;
        let blocks: Vec<_> = pages.map(|page| (page * 7 + 3) % BLOCKS as u32).collect();
        let tokens: Vec<_> = (start..start + rows).map(|at| (at * 37 + 258) as u32 % 259).collect();
        batch.push(&tokens, start, &blocks, outputs);
    }
    batch
}
const BLOCKS: usize = 263;

#[track_caller]
fn assert_close(what: &str, got: &[f32], expected: &[f32], relative: f32, absolute: f32) {
    assert_eq!(got.len(), expected.len());
    for (at, (got, expected)) in got.iter().zip(expected).enumerate() {
        let close = (got - expected).abs() <= relative * expected.abs() + absolute;
        assert!(close, "{what} differs from the CPU's at {at}: {got}, not {expected}");
    }
}

/// A started backend, with its buffers open to view.
struct Rig {
    cuda: Cuda,
    weights: Vec<u8>,
    layout: Layout,
}

impl Rig {
    fn new(weights: Vec<u8>) -> Self {
        Self::with_adapters(weights, 0)
    }

    fn with_adapters(weights: Vec<u8>, adapter_bytes: u64) -> Self {
        let layout = Layout::read(&weights).unwrap();
        let uploaded = Weights::upload(&Gpu::open().unwrap(), &weights).unwrap();
        let kv_bytes = BLOCKS * layout.description.block_bytes();
        let room = Room { lanes: 1, lane_bytes: kv_bytes as u64, adapter_bytes };
        Self { cuda: Cuda::start(uploaded, room).unwrap(), weights, layout }
    }

    fn each_shape() -> impl Iterator<Item = (Uniform, Self)> {
        shapes().into_iter().map(|config| (config, Self::new(random_weights(&config))))
    }

    fn buffers(&self) -> &Buffers {
        &self.cuda.model.buffers
    }

    fn put<T: Pod>(&self, span: Span, values: &[T]) {
        self.cuda.stream.upload(span, bytemuck::cast_slice(values)).unwrap();
    }

    fn get<T: Pod>(&self, span: Span, count: usize) -> Vec<T> {
        let mut values = vec![T::zeroed(); count];
        self.cuda.stream.download(span, bytemuck::cast_slice_mut(&mut values)).unwrap();
        values
    }

    fn attention_params(&self, layer: usize) -> OpParams {
        OpParams::attention(&self.cuda.model.weights, &self.layout.layers[layer].attention)
    }

    fn embed(&self, batch: &Batch) {
        let (weights, product) = (&self.cuda.model.weights, self.buffers().product);
        let op =
            OpParams::product(weights, &self.layout.embedding, Vector::NONE, Tokens::Rows, product);
        self.launch(&[Kernel::Embed], batch, op);
    }

    /// As the CPU reads it.
    fn row_of(&self, matrix: &Matrix, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; matrix.columns];
        let panel = &self.weights[matrix.panel(row / PANEL)];
        anchorite_cpu::panel::unpack_row(matrix.format, panel, row % PANEL, &mut values);
        values
    }

    fn operand(&self, count: usize) -> Vec<f32> {
        self.get(self.buffers().operand, count).into_iter().map(half::bf16::to_f32).collect()
    }

    fn launch(&self, kernels: &[Kernel], batch: &Batch, op: OpParams) -> Shape {
        let (mut packed, loaded) = (Packed::default(), &self.cuda.model.kernels);
        let shape =
            packed.pack(&self.layout, loaded.decode_warps(), &Default::default(), batch, &[]);
        self.put(self.buffers().input, packed.bytes());
        kernels.iter().for_each(|&kernel| loaded.launch(kernel, shape, op).unwrap());
        self.cuda.stream.wait().unwrap();
        shape
    }

    /// As `Cpu::forward`.
    fn forward(&mut self, batch: &Batch) -> Vec<f32> {
        self.cuda.step(batch, &[], &mut || 1).unwrap();
        let (vocab, stride) =
            (self.layout.description.vocab, crate::buffers::logit_stride(&self.layout.description));
        let logits: Vec<f32> = self.get(self.buffers().logits, batch.outputs().len() * stride);
        logits.chunks(stride).flat_map(|row| &row[..vocab]).copied().collect()
    }
}
