//! Chooses and scores tokens on the CPU.

use anchorite_model::sampling::{Action, Candidate, Choice, Scored};

use crate::logits;

/// Working memory that all of an engine's jobs use in turn.
#[derive(Default)]
pub struct Scratch {
    values: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Scratch {
    /// `None` if the logits are not all numbers, or no token is left to choose.
    pub fn answer(&mut self, logits: &[f32], action: &Action) -> Option<Scored> {
        let (token, alternatives) = match *action {
            Action::Save(_) => return None,
            Action::Score { token, alternatives } => (token, Some(alternatives)),
            Action::Choose(ref choice) => (self.choose(logits, choice)?, choice.alternatives),
        };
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

    fn choose(&mut self, logits: &[f32], choice: &Choice) -> Option<u32> {
        self.values.clear();
        self.values.extend_from_slice(logits);
        adjust(&mut self.values, choice);
        if let Some(allowed) = choice.mask {
            logits::mask(&mut self.values, allowed);
        }
        let (token, most) = logits::best(&self.values)?;
        if choice.temperature > 0.0 { self.draw(most, choice) } else { Some(token) }
    }

    fn draw(&mut self, most: f32, choice: &Choice) -> Option<u32> {
        let Self { values, candidates } = self;
        let Choice { temperature, top_k, top_p, min_p, fraction, .. } = *choice;
        let mut total = logits::weigh(values, most, temperature);
        let limited = (1..values.len()).contains(&(top_k as usize));
        if !limited && top_p == 1.0 {
            logits::cut(values, min_p);
            return logits::draw(values, fraction).map(|token| token as u32);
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
        logits::draw(values, fraction).map(|index| candidates[index].0)
    }
}

fn adjust(logits: &mut [f32], choice: &Choice) {
    let Choice { repetition_penalty, presence_penalty, frequency_penalty, .. } = *choice;
    for (&token, &count) in choice.counts {
        let logit = &mut logits[token as usize];
        *logit =
            if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty };
        if count > 0 {
            *logit -= presence_penalty + frequency_penalty * count as f32;
        }
    }
    for &(token, bias) in choice.bias {
        logits[token as usize] += bias;
    }
}
