//! One job's sampling settings, random numbers and token counts. The backend does the choosing.

use std::collections::BTreeMap;

use anchorite_model::sampling::{Choice, MAX_BIASES};
use anchorite_wire::engine::Sampling;

pub struct Sampler {
    settings: Sampling,
    rng: fastrand::Rng,
    /// The random number for the next token.
    fraction: f64,
    /// How often the reply has each token. One that only the prompt has counts 0.
    counts: BTreeMap<u32, u32>,
}

impl Sampler {
    pub fn new(settings: Sampling, prompt: &[u32]) -> Self {
        let repeats = if settings.repetition_penalty == 1.0 { &[] } else { prompt };
        let counts = repeats.iter().map(|&token| (token, 0)).collect();
        let mut rng = fastrand::Rng::with_seed(settings.seed);
        Self { fraction: rng.f64(), rng, settings, counts }
    }

    pub fn is_valid(&self, vocab: usize) -> bool {
        let settings = &self.settings;
        (0.0..=f32::MAX).contains(&settings.temperature)
            && (0.0..=1.0).contains(&settings.top_p)
            && (0.0..=1.0).contains(&settings.min_p)
            && settings.presence_penalty.is_finite()
            && settings.frequency_penalty.is_finite()
            && (f32::MIN_POSITIVE..=f32::MAX).contains(&settings.repetition_penalty)
            && settings.logit_bias.len() <= MAX_BIASES
            && settings
                .logit_bias
                .iter()
                .all(|&(token, bias)| (token as usize) < vocab && bias.is_finite())
    }

    pub fn choice<'a>(&'a self, mask: Option<&'a [u32]>, alternatives: Option<u8>) -> Choice<'a> {
        let settings = &self.settings;
        Choice {
            temperature: settings.temperature,
            top_k: settings.top_k,
            top_p: settings.top_p,
            min_p: settings.min_p,
            repetition_penalty: settings.repetition_penalty,
            presence_penalty: settings.presence_penalty,
            frequency_penalty: settings.frequency_penalty,
            counts: &self.counts,
            bias: &settings.logit_bias,
            mask,
            fraction: self.fraction,
            alternatives,
        }
    }

    /// The choice after that one, if it does not depend on which token comes between.
    pub fn choice_ahead(&self, alternatives: Option<u8>) -> Option<Choice<'_>> {
        let fraction = self.rng.clone().f64();
        (!self.has_penalties()).then(|| Choice { fraction, ..self.choice(None, alternatives) })
    }

    fn has_penalties(&self) -> bool {
        let settings = &self.settings;
        settings.repetition_penalty != 1.0
            || settings.presence_penalty != 0.0
            || settings.frequency_penalty != 0.0
    }

    pub fn accept(&mut self, token: u32) {
        self.fraction = self.rng.f64();
        if self.has_penalties() {
            *self.counts.entry(token).or_default() += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use anchorite_cpu::sampling::Scratch;
    use anchorite_model::sampling::Action;
    use anchorite_model::sampling::Candidate;

    use super::*;

    fn choose(sampler: &mut Sampler, logits: &[f32], mask: Option<&[u32]>) -> u32 {
        let action = Action::Choose(sampler.choice(mask, None));
        let token = Scratch::default().answer(logits, &action).unwrap().token;
        sampler.accept(token);
        token
    }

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
        let mut sampler = Sampler::new(settings, &[]);
        let mut seen = [0.0; 5];
        for _ in 0..10_000 {
            let token = choose(&mut sampler, &logits, mask);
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
            [(); 4].map(|()| choose(&mut sampler, &[3.0, 2.0, 1.2], None))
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
        let score = |token| Action::Score { token, alternatives: 2 };
        let scored = scratch.answer(&CHANCES.map(|p| p.ln() + 7.0), &score(4)).unwrap();
        assert!((scored.logprob.unwrap().exp() - 0.15).abs() < 1e-6);
        let percent = |&(token, logprob): &Candidate| (token, (100.0 * logprob.exp()).round());
        assert!(scored.alternatives.iter().map(percent).eq([(1, 40.0), (3, 30.0)]));
        assert!(scratch.answer(&[0.0, f32::NAN], &score(0)).is_none());
    }
}
