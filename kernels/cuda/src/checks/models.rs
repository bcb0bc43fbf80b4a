//! Whole steps, through the graphs.

use std::os::fd::AsFd;

use anchorite_cpu::{Cpu, Isa};
use anchorite_loader::testing::{Checkpoint, logits_at};
use anchorite_protocol::{
    Device,
    Precision::{Bf16, Q4, Q8},
};
use serde_json::Value;

use super::*;
use crate::{Footprint, SharedWeights};

/// Of the logits' root mean square. Every product's operand is rounded to 8 bits.
pub const TOLERANCE: f32 = 0.03;

/// The root mean square of the difference, relative to that of the logits, in the worst row.
pub fn distance(got: &[f32], expected: &[f32], vocab: usize) -> f32 {
    assert!(got.len() == expected.len() && got.iter().all(|logit| logit.is_finite()));
    let row = |(got, expected): (&[f32], &[f32])| {
        let errors: f32 = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
        (errors / expected.iter().map(|logit| logit * logit).sum::<f32>()).sqrt()
    };
    got.chunks(vocab).zip(expected.chunks(vocab)).map(row).fold(0.0, f32::max)
}

pub fn on_cpu(weights: &[u8]) -> impl FnMut(&Batch) -> Vec<f32> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let mut cpu = Cpu::new(weights, Isa::detect(), threads, 1 << 30).unwrap();
    move |batch| cpu.forward(batch, &mut || threads).unwrap().to_vec()
}

#[test]
#[ignore = "needs a driver"]
fn each_family_gives_the_logits_of_the_cpu() {
    let reference = include_str!("../../../../tests/reference/architectures.json");
    let reference: Value = serde_json::from_str(reference).unwrap();
    let tokens: Vec<u32> = serde_json::from_value(reference["tokens"].clone()).unwrap();
    let positions = [0, 15, 16, 17, 150, 151, 300, 301];
    let mut earlier: Vec<Vec<f32>> = Vec::new();
    for model in reference["models"].as_array().unwrap() {
        let archive = testing::archive(&testing::random_model(&model["config"], 1, "BF16", 1));
        let allocate = |bytes| Ok(vec![0; bytes]);
        let panels =
            anchorite_loader::load(&mut &archive[..], Bf16, Device::Cpu, allocate).unwrap().0;
        let rows =
            anchorite_loader::load(&mut &archive[..], Bf16, Device::Cuda, allocate).unwrap().0;
        let mut rig = Rig::new(rows);
        let expected = logits_at(&tokens, &positions, 96, on_cpu(&panels));
        let got = logits_at(&tokens, &positions, 1024, |batch| rig.forward(batch));
        let error = distance(&got, &expected, 41);
        println!("{}: {error:.4}", model["name"]);
        assert!(error < TOLERANCE, "{} differs from the CPU's by {error}", model["name"]);
        // The control: these models differ in little more than one feature.
        assert!(earlier.iter().all(|other| distance(&got, other, 41) > TOLERANCE));
        earlier.push(expected);
    }
    assert_eq!(earlier.len(), 7);
}

#[test]
#[ignore = "needs a driver"]
fn each_checkpoint_gives_the_logits_of_transformers() {
    for model in Checkpoint::all() {
        let mut rig = Rig::new(model.pack(Bf16, Device::Cuda).unwrap());
        let got = logits_at(&model.tokens, &model.positions, 1024, |batch| rig.forward(batch));
        let error = distance(&got, &model.logits, 41);
        println!("{}: {error:.4}", model.name);
        assert!(error < TOLERANCE, "{} differs from transformers' by {error}", model.name);
    }
}

#[test]
#[ignore = "needs a driver"]
fn q8_and_q4_give_the_logits_of_the_cpu() {
    for (name, precision) in [("granite", Q8), ("llama-yarn", Q4), ("gpt_oss", Q4), ("awq", Q8)] {
        let model = Checkpoint::named(name);
        let mut rig = Rig::new(model.pack(precision, Device::Cuda).unwrap());
        let got = logits_at(&model.tokens, &[0, 40, 41], 1024, |batch| rig.forward(batch));
        let error = |precision| {
            let panels = model.pack(precision, Device::Cpu).unwrap();
            distance(&got, &logits_at(&model.tokens, &[0, 40, 41], 96, on_cpu(&panels)), 41)
        };
        assert!(
            error(precision) < TOLERANCE,
            "{name} differs from the CPU's by {}",
            error(precision)
        );
        // The control: 4 bits show.
        assert!(precision == Q8 || error(Bf16) > TOLERANCE);
    }
}

#[test]
#[ignore = "needs a driver"]
fn mixed_steps_of_odd_shapes_give_the_logits_of_the_cpu() {
    for (config, mut rig) in Rig::each_shape() {
        // Nothing that a block held before may show.
        rig.put(rig.buffers().cache, &vec![u8::MAX; rig.buffers().cache.bytes]);
        let panels =
            random_weights(&Uniform { format: Format::interleaved(NumberFormat::Bf16), ..config });
        let mut cpu = on_cpu(&panels);
        // Each sequence keeps its number of pages, and so its blocks, until those after it end.
        for step in [
            &[(0, 17, 1), (0, 1, 1), (0, 14, 3)][..],
            &[(17, 1, 1), (1, 1, 1), (14, 1, 1)],
            &[(18, 1, 1), (2, 9, 0), (15, 30, 2)],
        ] {
            let batch = batch_of(step);
            let error = distance(&rig.forward(&batch), &cpu(&batch), config.vocab);
            assert!(error < TOLERANCE, "{config:?} differs from the CPU's by {error}");
        }
    }
}

#[test]
#[ignore = "needs a driver"]
fn layers_that_differ_give_the_logits_of_the_cpu() {
    let pack =
        |model, format| testing::random_weights(model, format, 1, |bytes| Ok(vec![0; bytes]));
    let mut model = testing::varied_layers();
    let mut rig = Rig::new(pack(model.clone(), SMALL.format).unwrap());
    let tokens: Vec<u32> = (0..302).map(|at| at * 37 % 259).collect();
    let positions = [0, 17, 299, 300, 301];
    let got = logits_at(&tokens, &positions, 1024, |batch| rig.forward(batch));
    let error = |model| {
        let panels = pack(model, Format::interleaved(NumberFormat::Bf16)).unwrap();
        distance(&got, &logits_at(&tokens, &positions, 96, on_cpu(&panels)), 259)
    };
    assert!(error(model.clone()) < TOLERANCE);
    // The controls: the first layer's window or RoPE in the second.
    let (first, mut other) = (model.layers[0].attention, model.clone());
    model.layers[1].attention.kind = first.kind;
    other.layers[1].attention.rope = first.rope;
    assert!(error(model) > TOLERANCE && error(other) > TOLERANCE);
}

#[test]
#[ignore = "needs a driver"]
fn the_largest_steps_give_the_logits_of_the_cpu() {
    let config =
        Uniform { hidden: 32, intermediate: 32, heads: 2, kv_heads: 1, window: 90, ..SMALL };
    let mut rig = Rig::new(random_weights(&config));
    let panels =
        random_weights(&Uniform { format: Format::interleaved(NumberFormat::Bf16), ..config });
    let tokens: Vec<u32> = (0..1024).map(|at| at * 37 % 259).collect();
    let expected = logits_at(&tokens, &[1023], 96, on_cpu(&panels));
    let got = logits_at(&tokens, &[1023], 1024, |batch| rig.forward(batch));
    assert!(distance(&got, &expected, 259) < TOLERANCE);
    let mut cpu = on_cpu(&panels);
    for position in 0..2 {
        let of = |sequences: std::ops::Range<u32>| {
            let mut batch = Batch::default();
            sequences.for_each(|at| batch.push(&[at + position], position as usize, &[at], 1));
            batch
        };
        // The CPU takes a quarter as many at once.
        let expected: Vec<_> =
            (0..4).flat_map(|part| cpu(&of(64 * part..64 * (part + 1)))).collect();
        // The worst of so many rows, in so narrow a model.
        assert!(distance(&rig.forward(&of(0..256)), &expected, 259) < 2.0 * TOLERANCE);
    }
    assert!(rig.cuda.step(&batch_of(&[(0, 1025, 1)]), &[], &mut || 1).is_err());
    assert!(rig.cuda.step(&batch_of(&[(0, 257, 257)]), &[], &mut || 1).is_err());
}

#[test]
#[ignore = "needs a driver"]
fn blocks_cross_in_batches_and_a_wipe_leaves_nothing() {
    let mut rig = Rig::new(random_weights(&SMALL));
    rig.forward(&batch_of(&[(0, 20, 1), (0, 1, 1)]));
    let content = |block: u32| vec![(block % 255) as u8 + 1; SMALL.block_bytes()];
    // More than one copy holds, in runs and out of order.
    let blocks: Vec<u32> = (40..BLOCKS as u32).chain((0..40).rev()).collect();
    blocks.iter().for_each(|&block| rig.cuda.write_block(block, &content(block)).unwrap());
    let read = |cuda: &mut Cuda| {
        let mut all = vec![Vec::new(); BLOCKS];
        cuda.read_blocks(&blocks, &mut |at, bytes| all[blocks[at] as usize] = bytes.into())
            .unwrap();
        all
    };
    assert!(read(&mut rig.cuda).into_iter().eq((0..BLOCKS as u32).map(content)));
    let blank =
        |rig: &Rig, span: Span| rig.get::<u32>(span, span.bytes / 4).iter().all(|&word| word == 0);
    assert!(blank(&rig, rig.buffers().transit) && !blank(&rig, rig.buffers().residual));

    // Blocks that leave beside a step are as they were when that began.
    let mut left = Vec::new();
    rig.cuda.begin_reading(&[5, 6, 200]).unwrap();
    rig.cuda.wipe(5..6, 0..0).unwrap();
    rig.forward(&batch_of(&[(0, 1, 1)]));
    rig.cuda.end_reading(&mut |_, bytes| left.push(bytes.to_vec())).unwrap();
    assert_eq!(left, [5, 6, 200].map(content));
    assert!(blank(&rig, rig.buffers().leaving.part(0, 3 * SMALL.block_bytes()).unwrap()));

    rig.put(rig.buffers().saved_logits, &[1f32; 3 * SMALL.vocab]);
    rig.cuda.wipe(3..7, 1..2).unwrap();
    assert!(rig.buffers().working.iter().all(|&span| blank(&rig, span)));
    let saved_logits = rig.get::<f32>(rig.buffers().saved_logits, 3 * SMALL.vocab);
    assert_eq!(saved_logits, [[1.0; SMALL.vocab], [0.0; SMALL.vocab], [1.0; SMALL.vocab]].concat());
    let left =
        |block| if (3..7).contains(&block) { vec![0; SMALL.block_bytes()] } else { content(block) };
    assert!(read(&mut rig.cuda).into_iter().eq((0..BLOCKS as u32).map(left)));
    assert!(rig.cuda.write_block(BLOCKS as u32, &content(0)).is_err());
    assert!(rig.cuda.write_block(0, &content(0)[1..]).is_err());
    assert!(rig.cuda.read_blocks(&[BLOCKS as u32], &mut |_, _| {}).is_err());
}

#[test]
#[ignore = "needs a driver"]
fn shared_weights_give_the_same_logits_and_a_change_is_found() {
    let (mut rig, gpu) = (Rig::new(random_weights(&SMALL)), Gpu::open().unwrap());
    let (batch, sealed) = (batch_of(&[(0, 20, 2)]), rig.weights.clone());
    let private = rig.forward(&batch);
    let holder = SharedWeights::upload(&gpu, &sealed).unwrap();
    let weights = Weights::import(&gpu, &sealed, holder.export().unwrap().as_fd()).unwrap();
    rig.cuda =
        Cuda::start(weights, Room::for_kv(1, (BLOCKS * SMALL.block_bytes()) as u64)).unwrap();
    assert_eq!(rig.forward(&batch), private);
    assert!(holder.matches(&sealed).unwrap());
    // A driver that refuses the write has kept the weights safe too.
    let last = sealed.len() - 1;
    let written = rig.cuda.model.weights.overwrite(last, &[!sealed[last]]).is_ok();
    println!("an importer can write: {written}");
    assert_eq!(holder.matches(&sealed).unwrap(), !written);
}

#[test]
fn the_footprint_follows_the_quota_and_cpu_weights_are_refused() {
    let sealed = random_weights(&SMALL);
    let engine = |lanes, bytes| Footprint::of(&sealed, lanes, bytes).unwrap().engine;
    assert!((1 << 30..(1 << 30) + (16 << 20)).contains(&(engine(1, 1 << 30) - engine(1, 0))));
    assert!(engine(5, 1 << 30) > engine(1, 5 << 30) && engine(9, u64::MAX) < 2 << 40);
    let for_cpu =
        random_weights(&Uniform { format: Format::interleaved(NumberFormat::Q8), ..SMALL });
    assert!(Footprint::of(&for_cpu, 1, 0).unwrap_err().to_string().contains("packed for the CPU"));
}
