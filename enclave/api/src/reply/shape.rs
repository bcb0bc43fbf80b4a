//! The JSON of replies and of their chunks.

use std::{io, sync::Arc};

use serde::Serialize;
use serde_json::{Value, json};

use super::logprobs::Logprobs;
use super::{CallDelta, Delta};
use crate::{Model, Route};

/// What every chunk of one reply has in common.
pub struct Envelope {
    pub model: Arc<Model>,
    pub route: Route,
    pub id: [u8; 16],
    pub created: u64,
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
}

#[derive(Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub completion: usize,
    pub reasoning: usize,
}

#[derive(Serialize)]
struct Body<'a> {
    id: String,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<ChoiceBody<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl Body<'_> {
    fn to_json(&self) -> String {
        // Writing to a string fails only on a map whose keys are not strings.
        serde_json::to_string(self).unwrap_or_default()
    }
}

struct Counter(usize);

impl io::Write for Counter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Serialize)]
struct ChoiceBody<'a> {
    index: usize,
    #[serde(flatten)]
    payload: Value,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

impl Envelope {
    /// The first chunk of a chat's choice.
    pub fn opening(&self, index: usize) -> String {
        let payload = json!({"delta": {"role": "assistant", "content": ""}});
        let choice = ChoiceBody { index, payload, logprobs: None, finish_reason: None };
        self.body(vec![choice], None).to_json()
    }

    pub fn write<'a>(
        &'a self,
        deltas: impl IntoIterator<Item = (usize, &'a Delta)>,
        usage: Option<&Usage>,
    ) -> String {
        self.body(self.choices(deltas), usage).to_json()
    }

    /// How many bytes `write` would give.
    pub fn length<'a>(
        &'a self,
        deltas: impl IntoIterator<Item = (usize, &'a Delta)>,
        usage: &Usage,
    ) -> usize {
        let mut counter = Counter(0);
        let _ = serde_json::to_writer(&mut counter, &self.body(self.choices(deltas), Some(usage)));
        counter.0
    }

    fn choices<'a>(
        &'a self,
        deltas: impl IntoIterator<Item = (usize, &'a Delta)>,
    ) -> Vec<ChoiceBody<'a>> {
        let choices = deltas.into_iter().map(|(index, delta)| {
            let scored = self.logprobs && !(self.stream && delta.scores.is_empty());
            let logprobs =
                Logprobs { route: self.route, scores: &delta.scores, model: &self.model };
            ChoiceBody {
                index,
                payload: match self.route {
                    Route::Completions => json!({"text": delta.content}),
                    Route::Chat if self.stream => json!({"delta": self.message(index, delta)}),
                    Route::Chat => json!({"message": self.message(index, delta)}),
                },
                logprobs: scored.then_some(logprobs),
                finish_reason: delta.finish_reason,
            }
        });
        choices.collect()
    }

    fn body<'a>(&'a self, choices: Vec<ChoiceBody<'a>>, usage: Option<&Usage>) -> Body<'a> {
        let (prefix, object) = match self.route {
            Route::Chat if self.stream => ("chatcmpl", "chat.completion.chunk"),
            Route::Chat => ("chatcmpl", "chat.completion"),
            Route::Completions => ("cmpl", "text_completion"),
        };
        let usage = usage.map(|usage| {
            json!({
                "prompt_tokens": usage.prompt,
                "completion_tokens": usage.completion,
                "total_tokens": usage.prompt + usage.completion,
                "prompt_tokens_details": {"cached_tokens": usage.cached},
                "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
            })
        });
        Body {
            id: format!("{prefix}-{:032x}", u128::from_be_bytes(self.id)),
            object,
            created: self.created,
            model: &self.model.name,
            choices,
            usage: usage.or(self.include_usage.then_some(Value::Null)),
        }
    }

    fn message(&self, choice: usize, delta: &Delta) -> Value {
        let mut message = json!({});
        if !self.stream {
            let content = delta.calls.is_empty().then_some("");
            message = json!({"role": "assistant", "content": content, "refusal": null});
        }
        for (key, text) in [("content", &delta.content), ("reasoning_content", &delta.reasoning)] {
            if !text.is_empty() {
                message[key] = text.as_str().into();
            }
        }
        if !delta.calls.is_empty() {
            message["tool_calls"] =
                delta.calls.iter().map(|call| self.call(choice, call)).collect();
        }
        message
    }

    fn call(&self, choice: usize, CallDelta { index, name, arguments }: &CallDelta) -> Value {
        let Some(name) = name else {
            return json!({"index": index, "function": {"arguments": arguments}});
        };
        let id =
            format!("call_{:016x}{choice:02x}{index:06x}", u128::from_be_bytes(self.id) as u64);
        let function = json!({"name": name, "arguments": arguments});
        let mut call = json!({"id": id, "type": "function", "function": function});
        if self.stream {
            call["index"] = (*index).into();
        }
        call
    }
}
