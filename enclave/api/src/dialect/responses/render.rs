//! A response's items, and the events that build them.

use std::io;

use serde_json::{Value, json};

use crate::{
    ApiError,
    dialect::{Context, Renderer, ServerEvent, merged, openai},
    reply::{Delta, Event, FinishReason, Part, Usage},
};

pub struct Response {
    context: Context,
    /// The members that do not change.
    settings: Value,
    /// Each with its text so far. The last is open until the reply has finished.
    items: Vec<(Part, String)>,
    finish_reason: Option<FinishReason>,
    sequence: u64,
    unsent: Vec<ServerEvent>,
}

/// The part of a message or of reasoning. A call has none.
fn content(part: &Part, text: &str) -> Option<Value> {
    match part {
        Part::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Part::Text => {
            Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}))
        }
        Part::Call { .. } => None,
    }
}

impl Response {
    pub fn new(context: Context, settings: Value) -> Self {
        Self {
            context,
            settings,
            items: Vec::new(),
            finish_reason: None,
            sequence: 0,
            unsent: Vec::new(),
        }
    }

    fn emit(&mut self, name: &'static str, fields: Value) {
        self.unsent
            .push(ServerEvent::named(name, [json!({"sequence_number": self.sequence}), fields]));
        self.sequence += 1;
    }

    fn is_cut_short(&self) -> bool {
        self.finish_reason == Some(FinishReason::Length)
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match self.items[index].0 {
            Part::Reasoning => "rs",
            Part::Text => "msg",
            Part::Call { .. } => "fc",
        };
        self.context.part_id(prefix, index)
    }

    fn item(&self, index: usize, status: &str) -> Value {
        let (part, text) = &self.items[index];
        let content = Vec::from_iter(content(part, text).filter(|_| status != "in_progress"));
        let own = match part {
            Part::Reasoning => json!({"type": "reasoning", "summary": [], "content": content}),
            Part::Text => json!({"type": "message", "role": "assistant", "content": content}),
            Part::Call { index, name } => {
                let id = self.context.part_id("call", *index);
                json!({"type": "function_call", "call_id": id, "name": name, "arguments": text})
            }
        };
        merged(own, json!({"id": self.item_id(index), "status": status}))
    }

    /// An event about the open item's text.
    fn emit_within(&mut self, name: &'static str, fields: Value) {
        let index = self.items.len() - 1;
        let mut place = json!({"item_id": self.item_id(index), "output_index": index});
        if !matches!(self.items[index].0, Part::Call { .. }) {
            place["content_index"] = 0.into();
        }
        self.emit(name, merged(place, fields));
    }

    fn open(&mut self, part: Part) {
        self.close("completed");
        let (index, empty) = (self.items.len(), content(&part, ""));
        self.items.push((part, String::new()));
        let item = self.item(index, "in_progress");
        self.emit("response.output_item.added", json!({"output_index": index, "item": item}));
        if let Some(part) = empty {
            self.emit_within("response.content_part.added", json!({"part": part}));
        }
    }

    fn append(&mut self, piece: &str) {
        let Some((part, text)) = self.items.last_mut().filter(|_| !piece.is_empty()) else {
            return;
        };
        text.push_str(piece);
        let (name, fields) = match part {
            Part::Reasoning => ("response.reasoning_text.delta", json!({"delta": piece})),
            Part::Text => ("response.output_text.delta", json!({"delta": piece, "logprobs": []})),
            Part::Call { .. } => {
                ("response.function_call_arguments.delta", json!({"delta": piece}))
            }
        };
        self.emit_within(name, fields);
    }

    fn close(&mut self, status: &str) {
        let Some((part, text)) = self.items.last() else { return };
        let (index, whole) = (self.items.len() - 1, content(part, text));
        let (name, fields) = match part {
            Part::Reasoning => ("response.reasoning_text.done", json!({"text": text})),
            Part::Text => ("response.output_text.done", json!({"text": text, "logprobs": []})),
            Part::Call { name, .. } => {
                ("response.function_call_arguments.done", json!({"name": name, "arguments": text}))
            }
        };
        self.emit_within(name, fields);
        if let Some(part) = whole {
            self.emit_within("response.content_part.done", json!({"part": part}));
        }
        let item = self.item(index, status);
        self.emit("response.output_item.done", json!({"output_index": index, "item": item}));
    }

    fn take(&mut self, delta: &Delta) {
        for (opens, piece) in delta.pieces(self.items.last().map(|(part, _)| part.clone())) {
            opens.into_iter().for_each(|part| self.open(part));
            self.append(piece);
        }
        self.finish_reason = delta.finish_reason;
    }

    fn finish(&mut self, usage: &Usage) -> Value {
        if self.items.is_empty() {
            self.open(Part::Text);
        }
        let status = if self.is_cut_short() { "incomplete" } else { "completed" };
        self.close(status);
        let usage = json!({
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.completion,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.completion,
        });
        merged(self.snapshot(status), json!({"usage": usage}))
    }

    fn snapshot(&self, status: &str) -> Value {
        let is_whole = |index| status == "completed" || index + 1 < self.items.len();
        let item =
            |index| self.item(index, if is_whole(index) { "completed" } else { "incomplete" });
        let state = json!({
            "status": status,
            // This crate reads no clock.
            "completed_at": (status == "completed").then_some(self.context.created),
            "incomplete_details": self.is_cut_short().then(|| json!({"reason": "max_output_tokens"})),
            "error": null,
            "output": Vec::from_iter((0..self.items.len()).map(item)),
            "usage": null,
        });
        merged(self.settings.clone(), state)
    }
}

impl Renderer for Response {
    fn event(&mut self, event: &Event) -> Vec<ServerEvent> {
        match event {
            Event::Started { .. } => {
                for name in ["response.created", "response.in_progress"] {
                    self.emit(name, json!({"response": self.snapshot("in_progress")}));
                }
            }
            Event::Delta { delta, .. } => self.take(delta),
        }
        std::mem::take(&mut self.unsent)
    }

    fn last_events(&mut self, usage: &Usage) -> Vec<ServerEvent> {
        let response = self.finish(usage);
        let name = if self.is_cut_short() { "response.incomplete" } else { "response.completed" };
        self.emit(name, json!({"response": response}));
        std::mem::take(&mut self.unsent)
    }

    fn terminator(&self) -> ServerEvent {
        ServerEvent::done()
    }

    fn error_events(&mut self, error: &ApiError) -> Vec<ServerEvent> {
        // The specification nests the error, and OpenAI's types do not.
        let ApiError { code, message, param, .. } = error;
        let flat = json!({"code": code, "message": message, "param": param});
        self.emit("error", merged(flat, openai::error_json(error)));
        let failure = json!({"error": {"code": "server_error", "message": message}});
        self.emit("response.failed", json!({"response": merged(self.snapshot("failed"), failure)}));
        std::mem::take(&mut self.unsent)
    }

    fn write_whole(
        &self,
        choices: &[&Delta],
        usage: &Usage,
        out: &mut dyn io::Write,
    ) -> io::Result<()> {
        let mut whole = Self::new(self.context, self.settings.clone());
        choices.iter().for_each(|delta| whole.take(delta));
        Ok(serde_json::to_writer(out, &whole.finish(usage))?)
    }
}
