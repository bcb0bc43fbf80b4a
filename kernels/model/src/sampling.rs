//! What an engine asks a backend to do with logits.
//!
//! A choice applies penalties, bias and mask, then temperature, `top_k`, `top_p` and `min_p`.

use std::collections::BTreeMap;

/// A token, and its logit or weight.
pub type Candidate = (u32, f32);

/// The most entries in a choice's `bias`.
pub const MAX_BIASES: usize = 4096;

pub struct LogitsRequest<'a> {
    pub logits: Logits,
    pub action: Action<'a>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Logits {
    /// Of this step, counted as in [`crate::Batch::outputs`].
    Output(u32),
    /// Of an earlier step, by the slot that they were saved in. Each cell of an engine has
    /// [`crate::lane_jobs`] slots.
    Saved(u32),
}

pub enum Action<'a> {
    /// Keeps the logits in this slot, until the cell has sent the grammar's mask for them.
    Save(u32),
    Score {
        token: u32,
        alternatives: u8,
    },
    Choose(Choice<'a>),
}

pub struct Choice<'a> {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is no limit.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// How often the reply has each token. One that only the prompt has counts 0.
    pub counts: &'a BTreeMap<u32, u32>,
    pub bias: &'a [(u32, f32)],
    /// A token is allowed if bit `t % 32` of word `t / 32` is set.
    pub mask: Option<&'a [u32]>,
    /// The random number, from 0 up to 1.
    pub fraction: f64,
    /// Whether to report log probabilities, and for how many other tokens.
    pub alternatives: Option<u8>,
}

/// A token, with log probabilities from the model's own logits if they were asked for.
pub struct Scored {
    pub token: u32,
    pub logprob: Option<f32>,
    pub alternatives: Vec<Candidate>,
}

impl LogitsRequest<'_> {
    /// Whether every index is within these bounds.
    pub fn fits(&self, vocab: usize, outputs: usize, saved_logits: usize) -> bool {
        let known = |token: &u32| (*token as usize) < vocab;
        let source = match self.logits {
            Logits::Output(index) => (index as usize) < outputs,
            Logits::Saved(slot) => (slot as usize) < saved_logits,
        };
        source
            && match &self.action {
                Action::Save(slot) => (*slot as usize) < saved_logits,
                Action::Score { token, .. } => known(token),
                Action::Choose(Choice { counts, bias, .. }) => {
                    counts.keys().next_back().is_none_or(known)
                        && bias.len() <= MAX_BIASES
                        && bias.iter().all(|(token, _)| known(token))
                }
            }
    }
}
