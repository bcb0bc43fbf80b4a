//! The CPU backend's own guards, which need packed weights to test.

use anchorite_cpu::{Cpu, Isa, MAX_ROWS};
use anchorite_loader::testing;
use anchorite_model::{Backend, Batch, LEAST_OUTPUTS};
use anchorite_protocol::{Device, Precision};

fn tiny() -> Vec<u8> {
    let mut config = testing::tiny_config();
    config["max_position_embeddings"] = 65_536.into();
    let archive = testing::archive(&testing::random_model(&config, 1, "BF16", 1));
    anchorite_loader::load(&mut &archive[..], Precision::Q8, Device::Cpu, |bytes| {
        Ok(vec![0; bytes])
    })
    .unwrap()
    .0
}

#[test]
fn a_batch_that_would_stray_or_race_is_refused() {
    let weights = tiny();
    let mut cpu = Cpu::new(&weights, Isa::detect(), 2, 20 * 4096).unwrap();
    let mut runs = |sequences: &[(&[u32], &[u32], usize)]| {
        let mut batch = Batch::default();
        sequences
            .iter()
            .for_each(|&(tokens, blocks, outputs)| batch.push(tokens, 0, blocks, outputs));
        cpu.forward(&batch, &mut || 2).is_ok()
    };
    let all = Vec::from_iter(0..20);
    assert!(runs(&[(&[258], &[0], 1), (&[1], &[19], 0)]));
    assert!(runs(&[(&[1; MAX_ROWS], &all, LEAST_OUTPUTS)]));
    assert!(!runs(&[(&[1], &[0], 1), (&[1], &[0], 1)]), "one slot for two rows");
    assert!(!runs(&[(&[259], &[0], 1)]), "no such token");
    assert!(!runs(&[(&[1], &[20], 1)]), "no such block");
    assert!(!runs(&[(&[1; 17], &[0], 1)]), "too few blocks");
    assert!(!runs(&[(&[1; MAX_ROWS + 1], &all, 1)]));
    assert!(!runs(&[(&[1; MAX_ROWS], &all, LEAST_OUTPUTS + 1)]));
    assert!(cpu.write_block(20, &[0; 4096]).is_err() && cpu.write_block(0, &[0; 4095]).is_err());
}

#[test]
fn deep_attention_is_cut_by_checkpoints() {
    let weights = tiny();
    let mut cpu = Cpu::new(&weights, Isa::detect(), 2, 1 << 30).unwrap();
    let blocks: Vec<u32> = (0..4096).collect();
    let mut checkpoints = |start| {
        let (mut batch, mut count) = (Batch::default(), 0);
        batch.push(&[1; MAX_ROWS], start, &blocks, 1);
        let mut checkpoint = || {
            count += 1;
            2
        };
        cpu.forward(&batch, &mut checkpoint).unwrap();
        count
    };
    assert_eq!(checkpoints(0), 3);
    assert!(checkpoints(65_000) >= 12);
}

#[test]
fn a_reused_block_shows_nothing_of_its_past() {
    let weights = tiny();
    let logits = |past: u8| {
        let mut cpu = Cpu::new(&weights, Isa::detect(), 1, 1 << 20).unwrap();
        cpu.write_block(0, &[past; 4096]).unwrap();
        let mut batch = Batch::default();
        batch.push(&[5, 6, 7], 0, &[0], 3);
        cpu.forward(&batch, &mut || 1).unwrap().to_vec()
    };
    // All ones is NaN.
    assert_eq!(logits(0), logits(0xff));
}

#[test]
fn weights_for_cuda_have_their_own_kv_layout() {
    let archive = testing::archive(&testing::random_model(&testing::tiny_config(), 1, "BF16", 1));
    let allocate = |bytes| Ok(vec![0; bytes]);
    let cuda =
        |precision| anchorite_loader::load(&mut &archive[..], precision, Device::Cuda, allocate);
    let (_, cpu) =
        anchorite_loader::load(&mut &archive[..], Precision::Bf16, Device::Cpu, allocate).unwrap();
    let (weights, text) = cuda(Precision::Bf16).unwrap();
    assert_ne!(text.kv_layout, cpu.kv_layout);
    // Sealed blocks are bound to these names.
    assert_eq!(text.kv_layout, "cuda-1/sm_90/bf16rows/f16-2x2x16");
    assert_eq!(cpu.kv_layout, format!("cpu-1/{}/bf16/f16-2x2x16", Isa::detect().name()));
    assert!(Cpu::new(&weights, Isa::detect(), 1, 0).is_err());
    assert_eq!(cuda(Precision::Q4).unwrap().1.kv_layout, "cuda-1/sm_90/q4rows/f16-2x2x16");
}
