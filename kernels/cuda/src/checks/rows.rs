//! The kernels that work on single rows.

use anchorite_cpu::vector;
use anchorite_model::{
    Gate,
    layout::{DenseMlp, Join, MlpWeights},
};

use super::*;

#[test]
#[ignore = "needs a driver"]
fn embedding_matches_the_cpu() {
    for (config, rig) in Rig::each_shape() {
        let batch = batch_of(&[(0, 3, 0), (config.context - 2, 2, 0)]);
        rig.put(rig.buffers().residual, &random(1, 5 * config.hidden, 1.0));
        rig.embed(&batch);
        let rows = batch.rows().iter();
        let embedded =
            rows.clone().flat_map(|row| rig.row_of(&rig.layout.embedding, row.token as usize));
        assert!(rig.get::<f32>(rig.buffers().product, 5 * config.hidden).into_iter().eq(embedded));
        assert!(rig.get::<u32>(rig.buffers().residual, 5 * config.hidden).iter().all(|&v| v == 0));
        let frequencies = rig.layout.frequencies.of(&rig.weights);
        let rope_cos_sin = rows.flat_map(|row| {
            let angles = frequencies.iter().map(|frequency| row.position as f32 * frequency);
            angles.clone().map(f32::cos).chain(angles.map(f32::sin))
        });
        let rope_cos_sin: Vec<_> = rope_cos_sin.collect();
        assert_close(
            "RoPE's table",
            &rig.get(rig.buffers().rope_cos_sin, rope_cos_sin.len()),
            &rope_cos_sin,
            0.0,
            1e-6,
        );
    }
}

#[test]
#[ignore = "needs a driver"]
fn residual_and_norm_match_the_cpu() {
    for (Uniform { hidden, norm_epsilon, .. }, rig) in Rig::each_shape() {
        let batch = batch_of(&[(0, 5, 2), (9, 1, 0), (3, 1, 1)]);
        let (residual, added) = (random(1, 7 * hidden, 30.0), random(2, 7 * hidden, 3.0));
        let all = [0, 1, 2, 3, 4, 5, 6];
        for (kernel, rows) in [(Kernel::AddNorm, &all[..]), (Kernel::OutputNorm, batch.outputs())] {
            rig.put(rig.buffers().residual, &residual);
            rig.put(rig.buffers().product, &added);
            let norm = rig.layout.layers[1].attention_norm;
            rig.launch(
                &[kernel],
                &batch,
                OpParams::norm(&rig.cuda.model.weights, &Join::scaled(1.0), norm),
            );
            let (mut sums, mut normed) = (residual.clone(), Vec::new());
            for at in rows.iter().map(|&row| row as usize * hidden) {
                vector::add_scaled(&mut sums[at..][..hidden], &added[at..], 1.0);
                let mut row = sums[at..][..hidden].to_vec();
                let norm_weight = norm.weight.of(&rig.weights);
                vector::rms_norm(&mut row, norm_weight, norm_epsilon);
                normed.extend(row);
            }
            assert_close("a norm", &rig.operand(normed.len()), &normed, BF16_ROUNDING, 0.0);
            assert_eq!(rig.get::<f32>(rig.buffers().residual, sums.len()), sums);
        }
    }
}

#[test]
#[ignore = "needs a driver"]
fn each_gate_matches_the_cpu() {
    let gates = [Gate::Silu, Gate::GeluTanh, Gate::Clamped { alpha: 1.702, limit: 7.0 }];
    for ((Uniform { intermediate, .. }, rig), gate) in Rig::each_shape().zip(gates.repeat(3)) {
        let MlpWeights::Dense(mlp) = rig.layout.layers[0].mlp else { unreachable!() };
        let mut product = random(1, 3 * 2 * intermediate, 8.0);
        product[..2].copy_from_slice(&[-200.0, 200.0]);
        rig.put(rig.buffers().product, &product);
        rig.launch(
            &[Kernel::Gate],
            &batch_of(&[(0, 3, 0)]),
            OpParams::dense(&DenseMlp { gate, ..mlp }),
        );
        let mut expected = Vec::new();
        for row in product.chunks_mut(2 * intermediate) {
            let (gates, ups) = row.split_at_mut(intermediate);
            vector::gate(gate, gates, ups);
            expected.extend_from_slice(gates);
        }
        assert_close("a gate", &rig.operand(expected.len()), &expected, BF16_ROUNDING, 1e-30);
    }
}
