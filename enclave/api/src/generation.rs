//! Turns a neutral request into the engine's jobs, and the engine's events into neutral ones.

use std::sync::Arc;

use anchorite_wire::engine::{Event as EngineEvent, Finish, JobSpec, Sampling, Scored};

use crate::{
    ApiError, Model,
    grammar::Constraint,
    limits::{MAX_CHOICES, MAX_HELD_TOKENS},
    prompt::Prompt,
    reply::{CallReader, Choice, Delta, Event, FinishReason, Framing, Usage},
    request::{Chat, FieldNames, Input, Options, RawPrompt, Request, ToolChoice},
    run::{Order, Phase, Run, out_of_turn},
};

pub struct Generation {
    model: Arc<Model>,
    pub options: Options,
    fields: FieldNames,
    jobs: Vec<JobSpec>,
    runs: Vec<Run>,
    pub usage: Usage,
}

/// What follows from one event of the engine's.
#[derive(Default)]
pub struct Outcome {
    pub order: Option<Order>,
    /// For a stream. Otherwise each choice's delta grows until it is the whole reply.
    pub events: Vec<Event>,
}

impl Generation {
    /// `now`, in seconds since 1970, is for chat templates that print the date.
    pub fn new(model: &Arc<Model>, request: Request, now: u64) -> Result<Self, ApiError> {
        let Request { input, options, fields } = request;
        let mut generation = Self {
            model: Arc::clone(model),
            options,
            fields,
            jobs: Vec::new(),
            runs: Vec::new(),
            usage: Usage::default(),
        };
        match input {
            Input::Chat(chat) => generation.add_chat(&chat, model, now)?,
            Input::Prompts(prompts) => generation.add_raw(&prompts, model)?,
        }
        Ok(generation)
    }

    fn add_chat(&mut self, chat: &Chat, model: &Model, now: u64) -> Result<(), ApiError> {
        let template = model.template(self.fields.input)?;
        let prompt = Prompt::of_chat(chat, model, now, self.fields.input)?;
        let constraint =
            Constraint::new(chat, template.tool_syntax, &prompt.framing, model, self.fields)?;
        let is_json = chat.format.is_some();
        let beside_json = is_json && chat.tool_choice == ToolChoice::Auto;
        let texts = constraint.as_ref().map(|it| it.texts.clone()).unwrap_or_default();
        self.add(&prompt, None, constraint, || {
            let calls = CallReader::new(template.tool_syntax, texts.clone(), beside_json);
            let calls = (!chat.tools.is_empty()).then_some(calls);
            Choice::new(
                prompt.framing.clone(),
                calls,
                is_json,
                model.tokenizer.pads_first_word() && !chat.continues,
            )
        })
    }

    fn add_raw(&mut self, prompts: &[RawPrompt], model: &Model) -> Result<(), ApiError> {
        if prompts.len() * self.options.choices_per_prompt > MAX_CHOICES {
            return Err(ApiError::over_limit(
                self.fields.choices,
                MAX_CHOICES,
                "choices over all prompts",
            ));
        }
        for raw in prompts {
            let echo = self.options.echo.then(|| match raw {
                RawPrompt::Text(text) => (*text).to_owned(),
                RawPrompt::Tokens(tokens) => {
                    let bytes = tokens.iter().flat_map(|&token| model.tokenizer.bytes(token));
                    String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned()
                }
            });
            self.add(&Prompt::of_raw(raw, model, self.fields.input)?, echo, None, || {
                Choice::new(Framing::Plain, None, false, false)
            })?;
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
        let room = self.model.context_tokens - prompt.tokens.len() as u32;
        let job = JobSpec {
            adapter: None,
            prompt: prompt.tokens.clone(),
            max_tokens: options.max_tokens.min(room),
            stop_tokens: options.stop_tokens.clone(),
            sampling: options.sampling.clone(),
            logprobs: options.logprobs,
            score_prompt: options.echo && options.logprobs.is_some(),
            constrained: constraint.is_some(),
            encoding: None,
        };
        let held = self.jobs.iter().map(held_tokens).sum::<usize>();
        if held + held_tokens(&job) * options.choices_per_prompt > MAX_HELD_TOKENS {
            let max_tokens = self.fields.max_tokens;
            let unit =
                format!("prompt tokens and log probabilities in all; lower it or `{max_tokens}`");
            return Err(ApiError::over_limit(self.fields.choices, MAX_HELD_TOKENS, &unit));
        }
        self.usage.prompt += prompt.tokens.len();
        for index in 0..options.choices_per_prompt {
            self.runs.push(Run::new(new_choice(), prompt, &job, constraint.clone(), echo.clone()));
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

    /// For each choice, the mask that its job waits for before its first token, if it has a grammar.
    pub fn first_masks(&mut self) -> Result<Vec<Option<Order>>, ApiError> {
        self.runs.iter_mut().map(|run| run.next_mask(&self.model)).collect()
    }

    pub fn on_event(&mut self, choice: usize, event: EngineEvent) -> Result<Outcome, ApiError> {
        let Self { model, options, runs, usage, .. } = self;
        let run = runs.get_mut(choice).ok_or_else(out_of_turn)?;
        let mut outcome = Outcome::default();
        match (run.phase, event) {
            (Phase::Queued, EngineEvent::Started { cached_tokens }) => {
                run.start(model);
                // A prompt counts once, however many choices share it.
                if choice.is_multiple_of(options.choices_per_prompt) {
                    usage.cached += run.prompt_tokens.min(cached_tokens as usize);
                }
                outcome
                    .events
                    .extend(options.stream.then_some(Event::Started { choice, usage: *usage }));
            }
            (Phase::Running, EngineEvent::PromptToken(scored)) => {
                run.score_prompt(checked(scored, options, model)?, model)?;
            }
            (Phase::Running, EngineEvent::Token(scored)) => {
                let scored = checked(scored, options, model)?;
                outcome.order = run.take_token(scored, options, model, usage)?;
            }
            (Phase::Queued | Phase::Running, EngineEvent::Finished(finish)) => {
                run.end(finish_reason(finish, self.fields)?, options);
                run.phase = Phase::Finished;
            }
            (Phase::Ending, EngineEvent::Token(_)) => {}
            (Phase::Ending, EngineEvent::Finished(_)) => run.phase = Phase::Finished,
            _ => return Err(out_of_turn()),
        }
        if options.stream {
            outcome.events.extend(run.take_delta().map(|delta| Event::Delta { choice, delta }));
        }
        Ok(outcome)
    }

    pub fn is_done(&self) -> bool {
        self.runs.iter().all(|run| run.phase == Phase::Finished)
    }

    /// Each choice of a reply that is not streamed.
    pub fn choices(&self) -> Vec<&Delta> {
        self.runs.iter().map(|run| &run.choice.delta).collect()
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

fn finish_reason(finish: Finish, fields: FieldNames) -> Result<FinishReason, ApiError> {
    match finish {
        Finish::Length => Ok(FinishReason::Length),
        Finish::TooLarge => {
            let message = "The prompt needs more KV memory than this tenant may have.";
            Err(ApiError::new(400, "context_length_exceeded", message))
        }
        // The operator sets the quota, so this must never pass for a reply that is whole.
        Finish::OverQuota => {
            let message = format!(
                "The reply outgrew the KV memory that this tenant may have. Shorten the prompt, \
                 lower `{}`, or ask the operator for more `kv_memory`.",
                fields.max_tokens
            );
            Err(ApiError::new(400, "kv_quota_exceeded", message))
        }
        Finish::Stop => Ok(FinishReason::StopToken),
        Finish::Cancelled => Err(ApiError::engine("gave up on the request")),
        Finish::Failed => Err(ApiError::engine("failed on the request")),
    }
}
