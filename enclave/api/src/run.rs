//! Follows the job of one choice, and holds the engine to what was asked of it.

use anchorite_wire::engine::{JobSpec, Scored};

use crate::{
    ApiError, Model,
    grammar::Constraint,
    prompt::Prompt,
    reply::{Choice, Delta, FinishReason, Thinking, Usage},
    request::Options,
};

/// What the engine must be told about the job.
pub enum Order {
    /// The tokens that may come next.
    Mask(Vec<u32>),
    Cancel,
}

pub struct Run {
    pub phase: Phase,
    pub choice: Choice,
    thinking: Thinking,
    constraint: Option<Constraint>,
    /// The mask that the engine's next token must obey.
    mask: Vec<u32>,
    pub prompt_tokens: usize,
    /// The text to echo, until it has been.
    echo: Option<String>,
    /// The prompt's tokens whose scores are still to come, last first.
    unscored: Vec<u32>,
    tokens_left: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Queued,
    Running,
    /// The reply has ended, but the job has not.
    Ending,
    Finished,
}

impl Run {
    pub fn new(
        choice: Choice,
        prompt: &Prompt,
        job: &JobSpec,
        constraint: Option<Constraint>,
        echo: Option<String>,
    ) -> Self {
        Self {
            phase: Phase::Queued,
            choice,
            thinking: prompt.thinking,
            constraint,
            mask: Vec::new(),
            prompt_tokens: prompt.tokens.len(),
            echo,
            unscored: prompt.tokens.iter().rev().filter(|_| job.score_prompt).copied().collect(),
            tokens_left: job.max_tokens,
        }
    }

    /// What is new since the last call. An echoed prompt waits, to go out with all its scores.
    pub fn take_delta(&mut self) -> Option<Delta> {
        let is_ready = self.unscored.is_empty() && !self.choice.delta.is_empty();
        is_ready.then(|| std::mem::take(&mut self.choice.delta))
    }

    pub fn start(&mut self, model: &Model) {
        self.phase = Phase::Running;
        // Nothing comes before the first token, so it has no score.
        if let Some(token) = self.unscored.pop() {
            let scored = Scored { token, logprob: None, alternatives: Vec::new() };
            // The tokenizer may have added it, and then it is not in the text.
            let bytes = model.tokenizer.bytes(token);
            let is_hidden = model.tokenizer.is_special(token)
                && self.echo.as_ref().is_some_and(|text| !text.as_bytes().starts_with(&bytes));
            self.choice.score_prompt(scored, if is_hidden { &[] } else { &bytes });
        }
        self.echo_once_scored();
    }

    pub fn score_prompt(&mut self, scored: Scored, model: &Model) -> Result<(), ApiError> {
        let token = self.unscored.pop_if(|token| *token == scored.token).ok_or_else(out_of_turn)?;
        self.choice.score_prompt(scored, &model.tokenizer.bytes(token));
        self.echo_once_scored();
        Ok(())
    }

    fn echo_once_scored(&mut self) {
        if let Some(prompt) = self.echo.take_if(|_| self.unscored.is_empty()) {
            self.choice.echo(&prompt);
        }
    }

    pub fn take_token(
        &mut self,
        scored: Scored,
        options: &Options,
        model: &Model,
        usage: &mut Usage,
    ) -> Result<Option<Order>, ApiError> {
        let token = scored.token;
        if self.tokens_left == 0 || !self.unscored.is_empty() {
            return Err(out_of_turn());
        }
        let word = self.mask.get(token as usize / 32).copied().unwrap_or(0);
        if self.constraint.is_some() && word >> (token % 32) & 1 == 0 {
            return Err(ApiError::engine("chose a token that the grammar forbids"));
        }
        self.tokens_left -= 1;
        usage.completion += 1;
        if options.stop_tokens.contains(&token) {
            self.end(FinishReason::StopToken, options);
            return Ok(None);
        }
        if !self.thinking.step(token) {
            usage.reasoning += 1;
            self.choice.think(token, model);
        } else if self.choice.answer(scored, &options.stops, model) {
            self.choice.delta.finish_reason = Some(FinishReason::StopString);
            self.phase = Phase::Ending;
            return Ok(Some(Order::Cancel));
        } else {
            usage.reasoning += usize::from(self.choice.is_thinking());
            self.constraint.as_mut().map(|constraint| constraint.advance(token)).transpose()?;
        }
        if self.tokens_left == 0 { Ok(None) } else { self.next_mask(model) }
    }

    pub fn next_mask(&mut self, model: &Model) -> Result<Option<Order>, ApiError> {
        let Some(constraint) = &mut self.constraint else { return Ok(None) };
        self.mask = constraint.mask(self.thinking, model)?;
        Ok(Some(Order::Mask(self.mask.clone())))
    }

    pub fn end(&mut self, reason: FinishReason, options: &Options) {
        self.unscored.clear();
        self.echo_once_scored();
        self.choice.finish(reason, self.thinking, &options.stops);
        self.phase = Phase::Ending;
    }
}

pub fn out_of_turn() -> ApiError {
    ApiError::engine("sent an event out of turn")
}
