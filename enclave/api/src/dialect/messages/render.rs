//! A message's blocks, and the events that build them.

use std::io;

use anchorite_protocol::http::messages_error;
use serde_json::{Value, json};

use crate::{
    ApiError,
    dialect::{Context, Renderer, ServerEvent, merged},
    reply::{Delta, Event, FinishReason, Part, Usage},
};

pub struct Reply {
    context: Context,
    id: String,
    model: String,
    /// The block that is open, and its index.
    open: Option<(Part, usize)>,
    ending: Value,
}

fn ending(delta: &Delta) -> Value {
    let reason = delta.finish_reason.map(|reason| match reason {
        FinishReason::StopToken => "end_turn",
        FinishReason::StopString => "stop_sequence",
        FinishReason::Length => "max_tokens",
        FinishReason::ToolCalls => "tool_use",
    });
    let stop = delta
        .stop_string
        .as_ref()
        .filter(|_| delta.finish_reason == Some(FinishReason::StopString));
    json!({"stop_reason": reason, "stop_sequence": stop})
}

/// Here the input's tokens are those that were not cached.
fn usage_json(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached, "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0, "output_tokens": usage.completion,
    })
}

impl Reply {
    pub fn new(context: Context, id: String, model: String) -> Self {
        Self { context, id, model, open: None, ending: ending(&Delta::default()) }
    }

    fn message(&self, content: Vec<Value>, usage: &Usage) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content,
            "stop_reason": null, "stop_sequence": null, "usage": usage_json(usage),
        })
    }

    fn block(&self, part: &Part, text: &str) -> Value {
        match part {
            Part::Reasoning => json!({"type": "thinking", "thinking": text, "signature": ""}),
            Part::Text => json!({"type": "text", "text": text}),
            Part::Call { index, name } => {
                // Arguments that `max_tokens` cut short are no object.
                let input = serde_json::from_str(text).unwrap_or(json!({}));
                json!({"type": "tool_use", "id": self.context.part_id("toolu", *index), "name": name, "input": input})
            }
        }
    }

    fn stop_block(&self) -> Option<ServerEvent> {
        let (_, index) = self.open.as_ref()?;
        Some(ServerEvent::named("content_block_stop", [json!({"index": index})]))
    }

    fn start_block(&mut self, part: Part) -> impl Iterator<Item = ServerEvent> + use<> {
        let (stop, index) = (self.stop_block(), self.open.as_ref().map_or(0, |(_, last)| last + 1));
        let fields = json!({"index": index, "content_block": self.block(&part, "")});
        self.open = Some((part, index));
        stop.into_iter().chain([ServerEvent::named("content_block_start", [fields])])
    }
}

impl Renderer for Reply {
    fn event(&mut self, event: &Event) -> Vec<ServerEvent> {
        let delta = match event {
            Event::Started { usage, .. } => {
                let message = json!({"message": self.message(Vec::new(), usage)});
                return vec![ServerEvent::named("message_start", [message])];
            }
            Event::Delta { delta, .. } => delta,
        };
        let mut events = Vec::new();
        for (opens, piece) in delta.pieces(self.open.clone().map(|(part, _)| part)) {
            events.extend(opens.map(|part| self.start_block(part)).into_iter().flatten());
            let Some((part, index)) = self.open.as_ref().filter(|_| !piece.is_empty()) else {
                continue;
            };
            let delta = match part {
                Part::Reasoning => json!({"type": "thinking_delta", "thinking": piece}),
                Part::Text => json!({"type": "text_delta", "text": piece}),
                Part::Call { .. } => json!({"type": "input_json_delta", "partial_json": piece}),
            };
            events.push(ServerEvent::named(
                "content_block_delta",
                [json!({"index": index, "delta": delta})],
            ));
        }
        self.ending = ending(delta);
        events
    }

    fn last_events(&mut self, usage: &Usage) -> Vec<ServerEvent> {
        let mut events = Vec::new();
        if self.open.is_none() {
            events.extend(self.start_block(Part::Text));
        }
        events.extend(self.stop_block());
        let fields = json!({"delta": self.ending, "usage": usage_json(usage)});
        events.push(ServerEvent::named("message_delta", [fields]));
        events
    }

    fn terminator(&self) -> ServerEvent {
        ServerEvent::named("message_stop", [])
    }

    fn error_events(&mut self, error: &ApiError) -> Vec<ServerEvent> {
        vec![ServerEvent::named(
            "error",
            [messages_error(error.status(), error.code, &error.message)],
        )]
    }

    fn write_whole(
        &self,
        choices: &[&Delta],
        usage: &Usage,
        out: &mut dyn io::Write,
    ) -> io::Result<()> {
        let delta = choices.first().ok_or(io::ErrorKind::InvalidInput)?;
        let pieces = delta.pieces(None).into_iter();
        let mut blocks: Vec<_> =
            pieces.filter_map(|(part, text)| Some(self.block(&part?, text))).collect();
        if blocks.is_empty() {
            blocks.push(self.block(&Part::Text, ""));
        }
        Ok(serde_json::to_writer(out, &merged(self.message(blocks, usage), ending(delta)))?)
    }
}
