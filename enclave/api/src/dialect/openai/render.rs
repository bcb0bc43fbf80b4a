//! The JSON of replies and of their chunks.

use std::{io, sync::Arc};

use serde::Serialize;
use serde_json::{Value, json};

use super::{Kind, logprobs::Logprobs};
use crate::{
    ApiError, Model,
    dialect::{Renderer, ServerEvent},
    reply::{CallDelta, Delta, Event, FinishReason, Usage},
};

/// What every chunk of one reply has in common.
pub struct Envelope {
    pub model: Arc<Model>,
    pub kind: Kind,
    pub id: [u8; 16],
    pub names: crate::dialect::Names,
    pub created: u64,
    pub stream: bool,
    pub include_usage: bool,
    pub logprobs: bool,
}

#[derive(Serialize)]
struct Body<'a> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Vec<ChoiceBody<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

#[derive(Serialize)]
struct ChoiceBody<'a> {
    index: usize,
    #[serde(flatten)]
    payload: Value,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

impl Renderer for Envelope {
    fn event(&mut self, event: &Event) -> Vec<ServerEvent> {
        let choices = match event {
            Event::Started { .. } if self.kind == Kind::Text => return Vec::new(),
            &Event::Started { choice: index, .. } => {
                let payload = json!({"delta": {"role": "assistant", "content": ""}});
                vec![ChoiceBody { index, payload, logprobs: None, finish_reason: None }]
            }
            Event::Delta { choice, delta } => self.choices([(*choice, delta)]),
        };
        vec![self.chunk(choices, None)]
    }

    fn last_events(&mut self, usage: &Usage) -> Vec<ServerEvent> {
        Vec::from_iter(self.include_usage.then(|| self.chunk(Vec::new(), Some(usage))))
    }

    fn terminator(&self) -> ServerEvent {
        ServerEvent::done()
    }

    fn error_events(&mut self, error: &ApiError) -> Vec<ServerEvent> {
        vec![ServerEvent { name: None, data: error_json(error).to_string() }]
    }

    fn write_whole(
        &self,
        choices: &[&Delta],
        usage: &Usage,
        out: &mut dyn io::Write,
    ) -> io::Result<()> {
        let choices = self.choices(choices.iter().copied().enumerate());
        Ok(serde_json::to_writer(out, &self.body(choices, Some(usage)))?)
    }
}

pub fn error_json(error: &ApiError) -> Value {
    let kind = match error.status() {
        401 => "authentication_error",
        403 => "permission_error",
        429 => "rate_limit_error",
        500.. => "server_error",
        _ => "invalid_request_error",
    };
    let ApiError { code, message, param, .. } = error;
    json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
}

fn finish_reason(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::StopToken | FinishReason::StopString => "stop",
        FinishReason::Length => "length",
        FinishReason::ToolCalls => "tool_calls",
    }
}

impl Envelope {
    fn chunk(&self, choices: Vec<ChoiceBody>, usage: Option<&Usage>) -> ServerEvent {
        let data = serde_json::to_string(&self.body(choices, usage));
        ServerEvent { name: None, data: data.expect("every key of a chunk is a string") }
    }

    fn choices<'a>(
        &'a self,
        deltas: impl IntoIterator<Item = (usize, &'a Delta)>,
    ) -> Vec<ChoiceBody<'a>> {
        let choices = deltas.into_iter().map(|(index, delta)| {
            let scored = self.logprobs && !(self.stream && delta.scores.is_empty());
            let logprobs = Logprobs { kind: self.kind, scores: &delta.scores, model: &self.model };
            ChoiceBody {
                index,
                payload: match self.kind {
                    Kind::Text => json!({"text": delta.content}),
                    Kind::Chat if self.stream => json!({"delta": self.message(index, delta)}),
                    Kind::Chat => json!({"message": self.message(index, delta)}),
                },
                logprobs: scored.then_some(logprobs),
                finish_reason: delta.finish_reason.map(finish_reason),
            }
        });
        choices.collect()
    }

    fn body<'a>(&'a self, choices: Vec<ChoiceBody<'a>>, usage: Option<&Usage>) -> Body<'a> {
        let object = match self.kind {
            Kind::Chat if self.stream => "chat.completion.chunk",
            Kind::Chat => "chat.completion",
            Kind::Text => "text_completion",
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
            id: &self.names.reply,
            object,
            created: self.created,
            model: &self.names.model,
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
