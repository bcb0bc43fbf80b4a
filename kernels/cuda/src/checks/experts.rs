//! Routing on the device.

use anchorite_model::{MAX_ACTIVE_EXPERTS, MAX_EXPERTS, Packing, layout::MlpWeights};

use super::{
    models::{TOLERANCE, distance, on_cpu},
    *,
};
use crate::{abi::BUNDLE, plan::MAX_ROWS};

const MIXTURE: Uniform = Uniform { hidden: 32, intermediate: 32, experts: Some((6, 2)), ..SMALL };

#[test]
#[ignore = "needs a driver"]
fn every_pick_is_bundled_once_however_the_scores_fall() {
    for (count, active, rows) in
        [(1, 1, 33), (37, 3, MAX_ROWS), (MAX_EXPERTS, MAX_ACTIVE_EXPERTS, 9)]
    {
        let rig = Rig::new(random_weights(&Uniform {
            layers: 1,
            experts: Some((count, active)),
            ..MIXTURE
        }));
        let MlpWeights::Experts(mlp) = rig.layout.layers[0].mlp else { unreachable!() };
        let (stride, batch) = (count.next_multiple_of(PANEL), batch_of(&[(0, rows, 0)]));
        // Spread out, all on the first experts, and ruined.
        for size in [4.0, 0.0, f32::NAN] {
            let scores: Vec<_> = random(1, rows * stride, size).iter().map(|it| it + 0.0).collect();
            rig.put(rig.buffers().product, &scores);
            let op = OpParams::experts(&mlp, rows);
            rig.launch(&[Kernel::Route, Kernel::GroupPicks], &batch, op);
            let picks: Vec<[u32; 2]> = rig.get(rig.buffers().picks, rows * active);
            for (picks, scores) in
                picks.chunks(active).zip(scores.chunks(stride)).filter(|_| !size.is_nan())
            {
                let mut best: Vec<_> = (0..count).collect();
                best.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
                assert!(picks.iter().map(|it| it[0] as usize).eq(best[..active].iter().copied()));
                let total: f32 = best[..active].iter().map(|&at| scores[at].exp()).sum();
                let expected: Vec<_> =
                    best[..active].iter().map(|&at| scores[at].exp() / total).collect();
                let got: Vec<_> = picks.iter().map(|it| f32::from_bits(it[1])).collect();
                assert_close("a pick's weight", &got, &expected, 1e-5, 0.0);
            }
            let (grouped, mut seen) =
                (rig.get::<u32>(rig.buffers().grouped, picks.len()), Vec::new());
            for [expert, first, count] in
                rig.get::<[u32; 3]>(rig.buffers().bundles, op.mlp.bundles as usize)
            {
                let bundle = &grouped[first as usize..][..count as usize];
                assert!(
                    bundle.len() <= BUNDLE
                        && bundle.iter().all(|&at| picks[at as usize][0] == expert)
                );
                assert!((expert as usize) < mlp.experts.count);
                seen.extend_from_slice(bundle);
            }
            seen.sort_unstable();
            assert!(seen.into_iter().eq(0..picks.len() as u32));
        }
    }
}

#[test]
#[ignore = "needs a driver"]
fn a_row_among_experts_does_not_depend_on_its_neighbours() {
    let number = NumberFormat::Fp8 { group: 32 };
    let config = Uniform { format: Format { number, packing: Packing::RowMajor }, ..MIXTURE };
    let mut rig = Rig::new(random_weights(&config));
    let step = |own: &[u32], neighbour: &[u32]| {
        let mut batch = Batch::default();
        batch.push(neighbour, 0, &[1, 2, 3, 4, 5, 6], 0);
        batch.push(own, 0, &[0], own.len());
        batch
    };
    let alone = rig.forward(&step(&[5, 6, 7], &[]));
    // The last two crowd the very experts that the first row picks.
    for neighbour in [&Vec::from_iter(100..190)[..], &[5; 31], &[5; 90]] {
        assert_eq!(rig.forward(&step(&[5, 6, 7], neighbour)), alone);
    }
    assert_ne!(rig.forward(&step(&[5, 8, 7], &[]))[2 * 259..], alone[2 * 259..]);
    let panels = random_weights(&Uniform { format: Format::interleaved(number), ..config });
    assert!(distance(&alone, &on_cpu(&panels)(&step(&[5, 6, 7], &[])), 259) < TOLERANCE);
}
