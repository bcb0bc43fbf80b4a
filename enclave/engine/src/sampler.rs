//! Chooses a token: penalties, bias and mask, then temperature, `top_k`, `top_p` and `min_p`.

use std::collections::BTreeMap;

use anchorite_kernels::logits::{self, Candidate};
use anchorite_wire::engine::{Sampling, Scored};

/// Working memory that all of an engine's jobs use in turn.
#[derive(Default)]
pub struct Scratch {
    values: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Scratch {
    /// Reports on `token` from the model's own logits, unless they are not all numbers.
    pub fn score(
        &mut self,
        logits: &[f32],
        token: u32,
        alternatives: Option<u8>,
    ) -> Option<Scored> {
        let mut scored = Scored { token, logprob: None, alternatives: Vec::new() };
        if let Some(count) = alternatives {
            let total = logits::log_sum_exp(logits);
            logits::top(logits, count.into(), f32::MIN, &mut self.candidates);
            scored.logprob = Some(logits[token as usize] - total);
            scored
                .alternatives
                .extend(self.candidates.iter().map(|&(token, logit)| (token, logit - total)));
        }
        logits::all_finite(logits).then_some(scored)
    }
}

pub struct Sampler {
    settings: Sampling,
    rng: fastrand::Rng,
    /// How often the reply has each token. One that only the prompt has counts 0.
    counts: BTreeMap<u32, u32>,
}

impl Sampler {
    pub fn new(settings: Sampling, prompt: &[u32]) -> Self {
        let repeats = if settings.repetition_penalty == 1.0 { &[] } else { prompt };
        let counts = repeats.iter().map(|&token| (token, 0)).collect();
        Self { rng: fastrand::Rng::with_seed(settings.seed), settings, counts }
    }

    pub fn is_valid(&self, vocab: usize) -> bool {
        let settings = &self.settings;
        (0.0..=f32::MAX).contains(&settings.temperature)
            && (0.0..=1.0).contains(&settings.top_p)
            && (0.0..=1.0).contains(&settings.min_p)
            && settings.presence_penalty.is_finite()
            && settings.frequency_penalty.is_finite()
            && (f32::MIN_POSITIVE..=f32::MAX).contains(&settings.repetition_penalty)
            && settings
                .logit_bias
                .iter()
                .all(|&(token, bias)| (token as usize) < vocab && bias.is_finite())
    }

    /// `None` if no token is left to choose.
    pub fn choose(
        &mut self,
        logits: &[f32],
        mask: Option<&[u32]>,
        scratch: &mut Scratch,
    ) -> Option<u32> {
        scratch.values.clear();
        scratch.values.extend_from_slice(logits);
        self.adjust(&mut scratch.values);
        if let Some(allowed) = mask {
            logits::mask(&mut scratch.values, allowed);
        }
        let (mut token, most) = logits::best(&scratch.values)?;
        if self.settings.temperature > 0.0 {
            token = self.draw(most, scratch)?;
        }
        if self.settings.repetition_penalty != 1.0
            || self.settings.presence_penalty != 0.0
            || self.settings.frequency_penalty != 0.0
        {
            *self.counts.entry(token).or_default() += 1;
        }
        Some(token)
    }

    fn adjust(&self, logits: &mut [f32]) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } =
            self.settings;
        for (&token, &count) in &self.counts {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 {
                *logit / repetition_penalty
            } else {
                *logit * repetition_penalty
            };
            if count > 0 {
                *logit -= presence_penalty + frequency_penalty * count as f32;
            }
        }
        for &(token, bias) in &self.settings.logit_bias {
            logits[token as usize] += bias;
        }
    }

    fn draw(&mut self, most: f32, Scratch { values, candidates }: &mut Scratch) -> Option<u32> {
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.settings;
        let mut total = logits::weigh(values, most, temperature);
        let limited = (1..values.len()).contains(&(top_k as usize));
        if !limited && top_p == 1.0 {
            logits::cut(values, min_p);
            return logits::draw(values, self.rng.f64()).map(|token| token as u32);
        }
        if limited {
            logits::top(values, top_k as usize, f32::MIN_POSITIVE, candidates);
            total = candidates.iter().map(|(_, weight)| weight).sum();
        } else {
            // Even all together, the tokens below this weigh less than `top_p` leaves out.
            let floor = (1.0 - top_p) * total / values.len() as f32 / 2.0;
            logits::top(values, values.len(), floor.max(min_p), candidates);
        }
        values.clear();
        let mut sum = 0.0;
        for &(_, weight) in candidates.iter().take_while(|(_, weight)| *weight >= min_p) {
            values.push(weight);
            sum += f64::from(weight);
            if sum >= f64::from(top_p * total) {
                break;
            }
        }
        logits::draw(values, self.rng.f64()).map(|index| candidates[index].0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CHANCES: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];

    /// Draws often, and compares how often each token came with its share of `weights`.
    #[track_caller]
    fn assert_draws(settings: Sampling, mask: Option<&[u32]>, weights: [f32; 5]) {
        // Spread out, so that the draw crosses chunks.
        let mut logits = vec![-100.0; 1000];
        logits
            .iter_mut()
            .step_by(224)
            .zip(CHANCES)
            .for_each(|(logit, chance)| *logit = chance.ln());
        let (mut sampler, mut scratch) = (Sampler::new(settings, &[]), Scratch::default());
        let mut seen = [0.0; 5];
        for _ in 0..10_000 {
            let token = sampler.choose(&logits, mask, &mut scratch).unwrap();
            assert_eq!(token % 224, 0);
            seen[token as usize / 224] += 1e-4;
        }
        for (got, weight) in seen.into_iter().zip(weights) {
            let share = weight / weights.iter().sum::<f32>();
            assert!((got - share).abs() <= 0.04 * share.sqrt(), "{seen:?}");
        }
    }

    #[test]
    fn draws_follow_each_setting() {
        let plain = Sampling::default;
        let only = |kept: [u8; 5]| std::array::from_fn(|at| CHANCES[at] * f32::from(kept[at]));
        assert_draws(plain(), None, CHANCES);
        assert_draws(Sampling { temperature: 0.5, ..plain() }, None, CHANCES.map(|p| p * p));
        assert_draws(Sampling { top_k: 2, ..plain() }, None, only([0, 1, 0, 1, 0]));
        assert_draws(Sampling { top_p: 0.8, ..plain() }, None, only([0, 1, 0, 1, 1]));
        assert_draws(Sampling { top_k: 3, top_p: 0.8, ..plain() }, None, only([0, 1, 0, 1, 0]));
        assert_draws(Sampling { min_p: 0.2, ..plain() }, None, only([1, 1, 0, 1, 1]));
        assert_draws(Sampling { min_p: 0.5, top_p: 0.9, ..plain() }, None, only([0, 1, 0, 1, 0]));
        for greedy in [
            Sampling { temperature: 0.0, ..plain() },
            Sampling { temperature: 1e-45, ..plain() },
            Sampling { top_p: 0.0, ..plain() },
            Sampling { min_p: 1.0, ..plain() },
        ] {
            assert_draws(greedy, None, only([0, 1, 0, 0, 0]));
        }
        let biased = Sampling { logit_bias: vec![(0, 4f32.ln()), (224, -100.0)], ..plain() };
        assert_draws(biased, None, [0.4, 0.0, 0.05, 0.3, 0.15]);
        let mut mask = [0; 15];
        (mask[0], mask[14]) = (1, 1);
        assert_draws(plain(), Some(&mask), only([1, 0, 1, 0, 0]));
    }

    #[test]
    fn penalties_count_the_right_tokens() {
        let reply = |settings: Sampling| {
            let mut sampler = Sampler::new(Sampling { temperature: 0.0, ..settings }, &[0]);
            [(); 4]
                .map(|()| sampler.choose(&[3.0, 2.0, 1.2], None, &mut Scratch::default()).unwrap())
        };
        assert_eq!(reply(Sampling::default()), [0, 0, 0, 0]);
        assert_eq!(reply(Sampling { presence_penalty: 1.5, ..Sampling::default() }), [0, 1, 0, 0]);
        assert_eq!(reply(Sampling { frequency_penalty: 1.5, ..Sampling::default() }), [0, 1, 0, 2]);
        assert_eq!(
            reply(Sampling { repetition_penalty: 3.0, ..Sampling::default() }),
            [1, 2, 0, 0]
        );
    }

    #[test]
    fn scores_are_log_probabilities_and_nan_is_no_score() {
        let mut scratch = Scratch::default();
        let scored = scratch.score(&CHANCES.map(|p| p.ln() + 7.0), 4, Some(2)).unwrap();
        assert!((scored.logprob.unwrap().exp() - 0.15).abs() < 1e-6);
        let percent = |&(token, logprob): &Candidate| (token, (100.0 * logprob.exp()).round());
        assert!(scored.alternatives.iter().map(percent).eq([(1, 40.0), (3, 30.0)]));
        assert!(scratch.score(&[0.0, f32::NAN], 0, None).is_none());
    }
}
