//! Steps with adapters.

use anchorite_cpu::{Cpu, Isa};
use anchorite_loader::testing::{Checkpoint, SavedAdapter, adapted_logits_at};
use anchorite_protocol::{
    Device,
    Precision::{Bf16, Q4, Q8},
};

use super::{
    models::{TOLERANCE, distance},
    *,
};

#[test]
#[ignore = "needs a driver"]
fn adapters_give_the_logits_of_peft_and_at_each_precision_those_of_the_cpu() {
    for ((name, saved, expected), precision) in
        SavedAdapter::by_peft().into_iter().zip([Q4, Q8, Bf16, Bf16])
    {
        let model = Checkpoint::named(name);
        let mut rig = Rig::with_adapters(model.pack(precision, Device::Cuda).unwrap(), 1 << 20);
        let panels = model.pack(precision, Device::Cpu).unwrap();
        let mut cpu = Cpu::new(&panels, Isa::detect(), 1, 1 << 24).unwrap();
        for backend in [&mut rig.cuda as &mut dyn Backend, &mut cpu] {
            backend.add_adapter(1, saved.pack(backend.description()).unwrap()).unwrap();
        }
        let (tokens, positions) = (&model.tokens, &model.positions[..4]);
        let got = adapted_logits_at(Some(1), tokens, positions, 1024, |batch| rig.forward(batch));
        let mut error = |adapter| {
            let forward = |batch: &Batch| cpu.forward(batch, &mut || 1).unwrap().to_vec();
            distance(&got, &adapted_logits_at(adapter, tokens, positions, 96, forward), 41)
        };
        assert!(error(Some(1)) < TOLERANCE, "{name} differs from the CPU's by {}", error(Some(1)));
        assert!(error(None) > TOLERANCE, "the control: {name}");
        assert!(precision != Bf16 || distance(&got, &expected[..got.len()], 41) < TOLERANCE);
    }
}

#[test]
#[ignore = "needs a driver"]
fn a_row_keeps_its_adapter_in_a_mixed_step_when_others_are_erased_and_when_it_is_moved() {
    let config = Uniform { format: Format { number: NumberFormat::Q8, ..SMALL.format }, ..SMALL };
    let adapter = |rank| {
        SavedAdapter::random(&config.describe(), rank, rank as u64)
            .pack(&config.describe())
            .unwrap()
    };
    let ranks = [3, 16, 256];
    let bytes = ranks.map(|rank| adapter(rank).packed.len());
    let mut rig = Rig::with_adapters(random_weights(&config), bytes.iter().sum::<usize>() as u64);
    ranks.into_iter().for_each(|rank| rig.cuda.add_adapter(rank as u64, adapter(rank)).unwrap());
    let step = |rig: &mut Rig, adapters: &[Option<u64>]| {
        let mut batch = Batch::default();
        for (block, &adapter) in adapters.iter().enumerate() {
            batch.push(&[5, 6, 7], 0, &[block as u32], 1);
            batch.adapt(adapter);
        }
        rig.forward(&batch)
    };
    let all = [Some(3), None, Some(16), Some(256)];
    let solo = all.map(|adapter| step(&mut rig, &[adapter]));
    assert_eq!(step(&mut rig, &all), solo.concat());
    assert!((1..4).all(|at| distance(&solo[at], &solo[at - 1], 259) > TOLERANCE), "the control");

    rig.cuda.erase_adapter(3).unwrap();
    let held = rig.get::<u8>(rig.buffers().adapters, bytes[0] + 1024);
    assert!(held[..bytes[0]].iter().all(|&byte| byte == 0) && held.iter().any(|&byte| byte != 0));
    rig.cuda.add_adapter(4, adapter(3)).unwrap();
    assert_eq!(step(&mut rig, &[Some(4), None, Some(16), Some(256)]), solo.concat());
    assert!(rig.cuda.add_adapter(5, adapter(3)).is_err(), "there is no room");
    let mut batch = batch_of(&[(0, 1, 1)]);
    batch.adapt(Some(3));
    assert!(rig.cuda.step(&batch, &[], &mut || 1).is_err());
}
