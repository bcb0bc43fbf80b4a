//! One request, from its body to the last chunk of its reply.

use std::sync::Arc;

use anchorite_protocol::usage::Totals;
use anchorite_wire::engine::{Event, Finish, JobSpec, Sampling, Scored};

use crate::grammar::Constraint;
use crate::json::{self, Budget, Field};
use crate::limits::{MAX_BODY_BYTES, MAX_CHOICES, MAX_HELD_TOKENS};
use crate::prompt::Prompt;
use crate::reply::{CallReader, Choice, Envelope, Thinking, Usage};
use crate::request::{self, Chat, Options, RawPrompt, ToolChoice};
use crate::{ApiError, Model};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completions,
}

/// What a request needs from outside, so that this crate reads no clock and no randomness.
#[derive(Clone, Copy)]
pub struct Context {
    pub id: [u8; 16],
    /// Seconds since 1970.
    pub created: u64,
    /// Used if the request has none.
    pub seed: u64,
}

/// What the cell must do next.
#[derive(Clone)]
pub enum Action {
    /// Send this JSON as one server-sent event.
    Chunk(String),
    /// Tell the engine which tokens this choice may have next.
    Mask { choice: usize, allowed: Vec<u32> },
    /// End this choice's job. Its `Finished` event is still awaited.
    Cancel { choice: usize },
}

pub struct Exchange {
    envelope: Envelope,
    options: Options,
    jobs: Vec<JobSpec>,
    runs: Vec<Run>,
    usage: Usage,
}

/// The progress of one choice's job.
struct Run {
    phase: Phase,
    choice: Choice,
    thinking: Thinking,
    constraint: Option<Constraint>,
    /// The mask that the engine's next token must obey.
    mask: Vec<u32>,
    prompt_tokens: usize,
    /// The text to echo, until it has been.
    echo: Option<String>,
    /// The prompt's tokens whose scores are still to come, last first.
    unscored: Vec<u32>,
    tokens_left: u32,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Queued,
    Running,
    /// The reply has ended, but the job has not.
    Ending,
    Finished,
}

impl Exchange {
    pub fn begin(
        model: &Arc<Model>,
        route: Route,
        body: &[u8],
        context: Context,
    ) -> Result<Self, ApiError> {
        if body.len() > MAX_BODY_BYTES {
            let message = format!("The body is over the limit of {MAX_BODY_BYTES} bytes.");
            return Err(ApiError::new(413, "request_too_large", message));
        }
        let mut budget = Budget::default();
        let body = json::parse_body(body, &mut budget)?;
        let body = Field::root(&body);
        let options = Options::read(&body, route, model, context.seed)?;
        let envelope = Envelope {
            model: Arc::clone(model),
            route,
            id: context.id,
            created: context.created,
            stream: options.stream,
            include_usage: options.include_usage,
            logprobs: options.logprobs.is_some(),
        };
        let usage = Usage::default();
        let mut exchange = Self { envelope, options, jobs: Vec::new(), runs: Vec::new(), usage };
        match route {
            Route::Chat => exchange.add_chat(&Chat::read(&body, &mut budget)?, model)?,
            Route::Completions => exchange.add_raw(&request::raw_prompts(&body, model)?, model)?,
        }
        Ok(exchange)
    }

    fn add_chat(&mut self, chat: &Chat, model: &Model) -> Result<(), ApiError> {
        let template = model.template.as_ref().ok_or_else(|| {
            ApiError::unsupported("messages", "need a chat template; use /v1/completions")
        })?;
        let prompt = Prompt::of_chat(chat, model, template, self.envelope.created)?;
        let constraint = Constraint::new(chat, template.tool_syntax, model)?;
        let is_json = chat.format.is_some();
        let beside_json = is_json && chat.tool_choice == ToolChoice::Auto;
        self.add(&prompt, None, constraint, || {
            let calls = CallReader::new(template.tool_syntax, beside_json);
            let calls = (!chat.tools.is_empty()).then_some(calls);
            Choice::new(calls, is_json, model.tokenizer.pads_first_word())
        })
    }

    fn add_raw(&mut self, prompts: &[RawPrompt], model: &Model) -> Result<(), ApiError> {
        if prompts.len() * self.options.choices_per_prompt > MAX_CHOICES {
            return Err(ApiError::over_limit("n", MAX_CHOICES, "choices over all prompts"));
        }
        for raw in prompts {
            let echo = self.options.echo.then(|| match raw {
                RawPrompt::Text(text) => (*text).to_owned(),
                RawPrompt::Tokens(tokens) => {
                    let bytes = tokens.iter().flat_map(|&token| model.tokenizer.bytes(token));
                    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
                }
            });
            self.add(&Prompt::of_raw(raw, model)?, echo, None, || Choice::new(None, false, false))?;
        }
        Ok(())
    }

    /// Adds the `n` choices of one prompt.
    fn add(
        &mut self,
        prompt: &Prompt,
        echo: Option<String>,
        constraint: Option<Constraint>,
        new_choice: impl Fn() -> Choice,
    ) -> Result<(), ApiError> {
        let options = &self.options;
        let room = self.envelope.model.context_tokens - prompt.tokens.len() as u32;
        let job = JobSpec {
            prompt: prompt.tokens.clone(),
            max_tokens: options.max_tokens.min(room),
            stop_tokens: options.stop_tokens.clone(),
            sampling: options.sampling.clone(),
            logprobs: options.logprobs,
            score_prompt: options.echo && options.logprobs.is_some(),
            constrained: constraint.is_some(),
        };
        let held = self.jobs.iter().map(held_tokens).sum::<usize>();
        if held + held_tokens(&job) * options.choices_per_prompt > MAX_HELD_TOKENS {
            let unit = "prompt tokens and log probabilities in all; lower it or `max_tokens`";
            return Err(ApiError::over_limit("n", MAX_HELD_TOKENS, unit));
        }
        self.usage.prompt += prompt.tokens.len();
        for index in 0..options.choices_per_prompt {
            let unscored = prompt.tokens.iter().rev().filter(|_| job.score_prompt);
            self.runs.push(Run {
                phase: Phase::Queued,
                choice: new_choice(),
                thinking: prompt.thinking,
                constraint: constraint.clone(),
                mask: Vec::new(),
                prompt_tokens: prompt.tokens.len(),
                echo: echo.clone(),
                unscored: unscored.copied().collect(),
                tokens_left: job.max_tokens,
            });
            // Far apart, so that neighbouring seeds share no choice.
            let step = (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let seed = job.sampling.seed.wrapping_add(step);
            let sampling = Sampling { seed, ..job.sampling.clone() };
            self.jobs.push(JobSpec { sampling, ..job.clone() });
        }
        Ok(())
    }

    /// One job for each choice, in order.
    pub fn take_jobs(&mut self) -> Vec<JobSpec> {
        std::mem::take(&mut self.jobs)
    }

    pub fn streams(&self) -> bool {
        self.options.stream
    }

    pub fn cache_salt(&self) -> Option<&str> {
        self.options.cache_salt.as_deref()
    }

    /// The masks that constrained jobs wait for before their first token.
    pub fn first_masks(&mut self) -> Result<Vec<Action>, ApiError> {
        let model = &self.envelope.model;
        let runs = self.runs.iter_mut().enumerate();
        runs.filter_map(|(choice, run)| run.next_mask(choice, model).transpose()).collect()
    }

    /// After an error the reply cannot go on, and the cell cancels every job.
    pub fn on_event(&mut self, choice: usize, event: Event) -> Result<Vec<Action>, ApiError> {
        let Self { envelope, options, runs, usage, .. } = self;
        let model = &*envelope.model;
        let run = runs.get_mut(choice).ok_or_else(out_of_turn)?;
        let mut actions = Vec::new();
        match (run.phase, event) {
            (Phase::Queued, Event::Started { cached_tokens }) => {
                run.start(model);
                // A prompt counts once, however many choices share it.
                if choice.is_multiple_of(options.choices_per_prompt) {
                    usage.cached += run.prompt_tokens.min(cached_tokens as usize);
                }
                if envelope.stream && envelope.route == Route::Chat {
                    actions.push(Action::Chunk(envelope.opening(choice)));
                }
            }
            (Phase::Running, Event::PromptToken(scored)) => {
                run.score_prompt(checked(scored, options, model)?, model)?;
            }
            (Phase::Running, Event::Token(scored)) => {
                let scored = checked(scored, options, model)?;
                actions.extend(run.take_token(choice, scored, options, model, usage)?);
            }
            (Phase::Queued | Phase::Running, Event::Finished(finish)) => {
                run.end(finish_reason(finish)?, options);
                run.phase = Phase::Finished;
            }
            (Phase::Ending, Event::Token(_)) => {}
            (Phase::Ending, Event::Finished(_)) => run.phase = Phase::Finished,
            _ => return Err(out_of_turn()),
        }
        // An echoed prompt goes out in one chunk with its scores.
        if envelope.stream && run.unscored.is_empty() && !run.choice.delta.is_empty() {
            let delta = std::mem::take(&mut run.choice.delta);
            actions.push(Action::Chunk(envelope.write([(choice, &delta)], None)));
        }
        Ok(actions)
    }

    /// What the request has used so far.
    pub fn usage(&self) -> Totals {
        Totals {
            requests: 1,
            prompt_tokens: self.usage.prompt as u64,
            cached_tokens: self.usage.cached as u64,
            completion_tokens: self.usage.completion as u64,
        }
    }

    pub fn is_done(&self) -> bool {
        self.runs.iter().all(|run| run.phase == Phase::Finished)
    }

    /// The length of the body of a reply that is not streamed, without making it.
    pub fn reply_bytes(&self) -> usize {
        let deltas = self.runs.iter().map(|run| &run.choice.delta).enumerate();
        self.envelope.length(deltas, &self.usage)
    }

    /// A stream's last chunks, without `[DONE]`; otherwise the reply's one body.
    pub fn finish(self) -> Vec<String> {
        let deltas = self.runs.iter().map(|run| &run.choice.delta).enumerate();
        match (self.envelope.stream, self.envelope.include_usage) {
            (false, _) => vec![self.envelope.write(deltas, Some(&self.usage))],
            (true, true) => vec![self.envelope.write([], Some(&self.usage))],
            (true, false) => Vec::new(),
        }
    }
}

impl Run {
    fn start(&mut self, model: &Model) {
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

    fn score_prompt(&mut self, scored: Scored, model: &Model) -> Result<(), ApiError> {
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

    fn take_token(
        &mut self,
        choice: usize,
        scored: Scored,
        options: &Options,
        model: &Model,
        usage: &mut Usage,
    ) -> Result<Option<Action>, ApiError> {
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
            self.end("stop", options);
            return Ok(None);
        }
        if !self.thinking.step(token) {
            usage.reasoning += 1;
            self.choice.think(token, model);
        } else if self.choice.answer(scored, &options.stops, model) {
            self.choice.delta.finish_reason = Some("stop");
            self.phase = Phase::Ending;
            return Ok(Some(Action::Cancel { choice }));
        } else if let Some(constraint) = &mut self.constraint {
            constraint.advance(token)?;
        }
        if self.tokens_left == 0 { Ok(None) } else { self.next_mask(choice, model) }
    }

    fn next_mask(&mut self, choice: usize, model: &Model) -> Result<Option<Action>, ApiError> {
        let Some(constraint) = &mut self.constraint else { return Ok(None) };
        self.mask = constraint.mask(self.thinking, model)?;
        Ok(Some(Action::Mask { choice, allowed: self.mask.clone() }))
    }

    fn end(&mut self, reason: &'static str, options: &Options) {
        self.unscored.clear();
        self.echo_once_scored();
        self.choice.finish(reason, self.thinking, &options.stops);
        self.phase = Phase::Ending;
    }
}

fn held_tokens(job: &JobSpec) -> usize {
    let scored = job.max_tokens as usize + if job.score_prompt { job.prompt.len() } else { 0 };
    job.prompt.len() + job.logprobs.map_or(0, |top| scored * (1 + usize::from(top)))
}

/// Holds the engine to the vocabulary, and to the scores that were asked for.
fn checked(mut scored: Scored, options: &Options, model: &Model) -> Result<Scored, ApiError> {
    scored.alternatives.truncate(options.logprobs.map_or(0, usize::from));
    scored.alternatives.shrink_to_fit();
    scored.logprob = scored.logprob.filter(|_| options.logprobs.is_some());
    let mut tokens = scored.alternatives.iter().map(|&(token, _)| token).chain([scored.token]);
    if tokens.any(|token| token >= model.vocab_size) {
        return Err(ApiError::engine("chose a token outside the vocabulary"));
    }
    if options.logprobs.is_some() && scored.logprob.is_none() {
        return Err(ApiError::engine("left out a log probability"));
    }
    Ok(scored)
}

fn finish_reason(finish: Finish) -> Result<&'static str, ApiError> {
    match finish {
        Finish::Length => Ok("length"),
        Finish::TooLarge => {
            let message = "The prompt needs more KV memory than this tenant may have.";
            Err(ApiError::new(400, "context_length_exceeded", message))
        }
        // The operator sets the quota, so this must never pass for a reply that is whole.
        Finish::OverQuota => {
            let message = "The reply outgrew the KV memory that this tenant may have. Shorten the \
                           prompt, lower `max_tokens`, or ask the operator for more `kv_memory`.";
            Err(ApiError::new(400, "kv_quota_exceeded", message))
        }
        Finish::Stop => Ok("stop"),
        Finish::Cancelled => Err(ApiError::engine("gave up on the request")),
        Finish::Failed => Err(ApiError::engine("failed on the request")),
    }
}

fn out_of_turn() -> ApiError {
    ApiError::engine("sent an event out of turn")
}
