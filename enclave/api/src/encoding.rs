//! Turns texts into jobs for a model that gives vectors, and collects those.

use anchorite_wire::engine::{Encoding, Event, Finish, JobSpec, Pooling};
use tokenizers::utils::truncation::{TruncationDirection, TruncationParams, truncate_encodings};

use crate::{
    ApiError, Model, json::Field, limits::MAX_INPUT_TOKENS, reply::Usage, run::out_of_turn,
};

/// How long an input may be, the tokenizer's own tokens included, and what happens to a longer one.
#[derive(Clone, Copy)]
pub struct Length {
    pub most: usize,
    pub truncates: bool,
}

impl Length {
    fn refusal(self, field: &Field) -> ApiError {
        // Client libraries recognise the first sentence.
        let message = format!(
            "This model's maximum context length is {} tokens. `{}` has more: shorten it, or set \
             `truncate` to true.",
            self.most, field.path
        );
        ApiError::new(400, "context_length_exceeded", message).at(&field.path)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Queued { tokens: usize },
    Running,
    Answered,
    Finished,
}

/// The inputs of one request.
pub struct Batch {
    length: Length,
    pooling: Pooling,
    width: usize,
    jobs: Vec<JobSpec>,
    tokens: usize,
    phases: Vec<Phase>,
    finished: usize,
    pub vectors: Vec<Vec<f32>>,
    pub usage: Usage,
}

/// Cuts a text's tokens, and keeps nothing of the rest.
pub fn truncate(tokens: &mut tokenizers::Encoding, most: usize) {
    tokens.truncate(most, 0, TruncationDirection::Right);
    tokens.take_overflowing();
}

impl Batch {
    /// Each vector will have `width` values.
    pub fn new(length: Length, pooling: Pooling, width: usize) -> Self {
        let (jobs, phases, vectors, usage) = Default::default();
        Self { length, pooling, width, jobs, tokens: 0, phases, finished: 0, vectors, usage }
    }

    pub fn read(
        &self,
        text: &str,
        model: &Model,
        field: &Field,
    ) -> Result<tokenizers::Encoding, ApiError> {
        model
            .tokenizer
            .head(text, self.length.most)
            .ok_or_else(|| field.invalid("cannot be tokenized"))
    }

    /// Adds one text, or a pair. Of a pair, the longer is cut first.
    pub fn add_text(
        &mut self,
        first: tokenizers::Encoding,
        second: Option<tokenizers::Encoding>,
        model: &Model,
        field: &Field,
    ) -> Result<(), ApiError> {
        let room = self.length.most.saturating_sub(model.tokenizer.frame_tokens(second.is_some()));
        if !self.length.truncates && first.len() + second.as_ref().map_or(0, |it| it.len()) > room {
            return Err(self.length.refusal(field));
        }
        let cut = TruncationParams { max_length: room, ..TruncationParams::default() };
        let framed =
            truncate_encodings(first, second, &cut).ok().and_then(|(mut first, mut second)| {
                first.take_overflowing();
                second.as_mut().map(tokenizers::Encoding::take_overflowing);
                model.tokenizer.frame(first, second)
            });
        let framed = framed.ok_or_else(|| field.invalid("cannot be tokenized"))?;
        let types = framed.get_type_ids().iter().map(|&kind| kind as u8).collect();
        self.add(framed.get_ids().to_vec(), types, field)
    }

    /// Adds tokens as they are, without the tokenizer's own.
    pub fn add_tokens(&mut self, mut tokens: Vec<u32>, field: &Field) -> Result<(), ApiError> {
        if self.length.truncates {
            tokens.truncate(self.length.most);
        }
        let types = vec![0; tokens.len()];
        self.add(tokens, types, field)
    }

    fn add(
        &mut self,
        prompt: Vec<u32>,
        token_types: Vec<u8>,
        field: &Field,
    ) -> Result<(), ApiError> {
        self.tokens += prompt.len();
        if prompt.is_empty() {
            return Err(field.invalid("must not be empty"));
        } else if prompt.len() > self.length.most {
            return Err(self.length.refusal(field));
        } else if self.tokens > MAX_INPUT_TOKENS {
            return Err(ApiError::over_limit(
                &field.path,
                MAX_INPUT_TOKENS,
                "tokens in all inputs",
            ));
        }
        self.phases.push(Phase::Queued { tokens: prompt.len() });
        self.vectors.push(Vec::new());
        let encoding = Some(Encoding { token_types, pooling: self.pooling });
        self.jobs.push(JobSpec { prompt, encoding, ..JobSpec::default() });
        Ok(())
    }

    pub fn take_jobs(&mut self) -> Vec<JobSpec> {
        std::mem::take(&mut self.jobs)
    }

    pub fn on_event(&mut self, input: usize, event: Event) -> Result<(), ApiError> {
        let phase = self.phases.get_mut(input).ok_or_else(out_of_turn)?;
        *phase = match (*phase, event) {
            (Phase::Queued { tokens }, Event::Started { .. }) => {
                self.usage.prompt += tokens;
                Phase::Running
            }
            (Phase::Running, Event::Vector(vector)) => {
                if vector.len() != self.width || !vector.iter().all(|value| value.is_finite()) {
                    return Err(ApiError::engine("gave a malformed vector"));
                }
                self.vectors[input] = vector;
                Phase::Answered
            }
            (Phase::Answered, Event::Finished(Finish::Stop)) => {
                self.finished += 1;
                Phase::Finished
            }
            (_, Event::Finished(Finish::TooLarge)) => {
                let message = "An input needs more KV memory than this tenant may have.";
                return Err(ApiError::new(400, "context_length_exceeded", message));
            }
            (_, Event::Finished(_)) => return Err(ApiError::engine("failed on the request")),
            _ => return Err(out_of_turn()),
        };
        Ok(())
    }

    pub fn is_done(&self) -> bool {
        self.finished == self.phases.len()
    }
}
