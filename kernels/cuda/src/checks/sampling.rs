//! The sampling kernel against the CPU's sampler, on the same logits and random numbers.

use std::collections::BTreeMap;

use anchorite_cpu::sampling::Scratch;
use anchorite_model::sampling::{Action, Choice, Logits, LogitsRequest, Scored};

use super::*;

static NO_COUNTS: BTreeMap<u32, u32> = BTreeMap::new();

fn plain(fraction: f64) -> Choice<'static> {
    Choice {
        temperature: 1.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        counts: &NO_COUNTS,
        bias: &[],
        mask: None,
        fraction,
        alternatives: None,
    }
}

fn rig_for(vocab: usize) -> Rig {
    Rig::new(random_weights(&Uniform { layers: 1, hidden: 32, vocab, tied: true, ..SMALL }))
}

/// Returns the tokens on which both agree.
fn compare<'a>(
    rig: &mut Rig,
    logits: &[f32],
    actions: impl IntoIterator<Item = Action<'a>>,
) -> Vec<Option<u32>> {
    rig.put(rig.buffers().saved_logits, logits);
    let request = |action| LogitsRequest { logits: Logits::Saved(0), action };
    let requests: Vec<_> = actions.into_iter().map(request).collect();
    let answers = rig.cuda.step(&Batch::default(), &requests, &mut || 1).unwrap();
    let parts = |scored: &Option<Scored>| {
        let others = scored.iter().flat_map(|scored| scored.alternatives.clone());
        let (mut tokens, mut logprobs): (Vec<u32>, Vec<f32>) = others.unzip();
        tokens.extend(scored.iter().map(|scored| scored.token));
        logprobs.extend(scored.iter().flat_map(|scored| scored.logprob));
        (tokens, logprobs)
    };
    for (index, (request, answer)) in requests.iter().zip(&answers).enumerate() {
        let (got, expected) =
            (parts(answer), parts(&Scratch::default().answer(logits, &request.action)));
        assert_eq!(got.0, expected.0, "ask {index} differs from the CPU's");
        assert_close("a log probability", &got.1, &expected.1, 1e-5, 2e-5);
    }
    answers.into_iter().map(|answer| Some(answer?.token)).collect()
}

#[test]
#[ignore = "needs a driver"]
fn every_mix_of_settings_chooses_as_the_cpu_does() {
    let mut rng = fastrand::Rng::with_seed(1);
    for (vocab, rounds, requests) in [(1, 1, 8), (41, 2, 64), (1003, 4, 64), (151_936, 2, 8)] {
        let mut rig = rig_for(vocab);
        for round in 0..rounds {
            // As in a real model, a few tokens hold most of the weight. Odd rounds are full of ties.
            let step = if round % 2 == 1 { 0.5 } else { 1e-5 };
            let mut logit = || (-3.0 * (1.0 - rng.f32()).ln() / step).round() * step - 4.0;
            let logits: Vec<f32> = (0..vocab).map(|_| logit()).collect();
            let mut likely: Vec<u32> = (0..vocab as u32).collect();
            likely.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
            let some = likely.iter().step_by(2).take(300);
            let counts = some.map(|&token| (token, rng.u32(..3))).collect();
            let bias: Vec<_> = (0..9).map(|at| (likely[at % 7 % vocab], at as f32 - 5.0)).collect();
            let mask: Vec<_> = (0..vocab.div_ceil(32) + 1).map(|_| rng.u32(..)).collect();
            let choice = |_| {
                let fraction = rng.f64();
                let mut pick = |options: &[f32]| options[rng.usize(..options.len())];
                Action::Choose(Choice {
                    temperature: pick(&[0.0, 0.3, 1.0, 1.0, 2.0]),
                    top_k: pick(&[0.0, 0.0, 0.0, 1.0, 7.0, 40.0, 900.0, 2e6]) as u32,
                    top_p: pick(&[1.0, 1.0, 0.0, 0.51, 0.93]),
                    min_p: pick(&[0.0, 0.0, 0.05, 1.0]),
                    repetition_penalty: pick(&[1.0, 0.75, 1.25]),
                    presence_penalty: pick(&[0.0, 1.5]),
                    frequency_penalty: pick(&[0.0, -0.5, 1.0]),
                    counts: if rng.bool() { &counts } else { &NO_COUNTS },
                    bias: if rng.bool() { &bias } else { &[] },
                    mask: [None, Some(&mask[..]), Some(&mask[..mask.len() / 2])][rng.usize(..3)],
                    fraction,
                    alternatives: [None, Some(0), Some(5), Some(20)][rng.usize(..4)],
                })
            };
            let mut tokens = compare(&mut rig, &logits, (0..requests).map(choice));
            tokens.dedup();
            assert!(vocab == 1 || tokens.len() > requests / 3, "the settings hardly matter");
        }
    }
}

#[test]
#[ignore = "needs a driver"]
fn extremes_and_broken_logits_are_answered_as_the_cpu_does() {
    const LAST: f64 = 1.0 - f64::EPSILON;
    let (mut rig, mut logits) = (rig_for(259), random(1, 259, 2.0));
    let counts = (0..259).map(|token| (token, 1)).collect();
    let choices = [
        plain(0.0),
        plain(LAST),
        Choice { top_p: 0.9, ..plain(LAST) },
        Choice { top_k: 258, min_p: -0.0, ..plain(LAST) },
        Choice { temperature: 1e-45, ..plain(0.7) },
        Choice { temperature: f32::MAX, top_p: 0.5, ..plain(0.71) },
        Choice { mask: Some(&[0, 0, 0, 0, 0, 0, 0, 0, 4]), ..plain(0.1) },
        Choice { mask: Some(&[]), ..plain(0.1) },
        Choice {
            repetition_penalty: f32::MIN_POSITIVE,
            counts: &counts,
            bias: &[(0, f32::MAX), (0, f32::MAX)],
            ..plain(0.1)
        },
    ];
    let tokens = compare(&mut rig, &logits, choices.map(Action::Choose));
    assert_eq!(
        (&tokens[..2], &tokens[6..]),
        (&[Some(0), Some(258)][..], &[Some(258), None, None][..])
    );
    let score = |alternatives| Action::Score { token: 258, alternatives };
    assert_eq!(compare(&mut rig, &logits, [score(0), score(255)]), [Some(258); 2]);
    assert_eq!(
        compare(&mut rig, &[0.0; 259], [score(3), Action::Choose(plain(0.5))]),
        [Some(258), Some(129)]
    );
    let half = Action::Choose(Choice { top_k: 4, top_p: 0.5, ..plain(LAST) });
    assert_eq!(compare(&mut rig, &[0.0; 259], [half]), [Some(1)]);
    for broken in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        logits[200] = broken;
        assert_eq!(compare(&mut rig, &logits, [score(1), Action::Choose(plain(0.5))]), [None; 2]);
    }
    let stray = [LogitsRequest { logits: Logits::Saved(256), action: score(0) }];
    assert!(rig.cuda.step(&Batch::default(), &stray, &mut || 1).is_err());
}
