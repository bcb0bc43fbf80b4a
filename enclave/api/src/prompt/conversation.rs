//! A chat request as a template's variables. Every tenant string passes through `guard` here.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use super::{harmony, plain_tools};
use crate::{
    Model,
    model::{THINK_CLOSE, THINK_OPEN},
    request::{Chat, Message, Role},
    template::Template,
    tokenizer::Tokenizer,
};

pub fn variables(chat: &Chat, template: &Template, model: &Model) -> Map<String, Value> {
    let mut writer = Writer { template, tokenizer: &model.tokenizer, short_ids: HashMap::new() };
    let closed = &chat.messages[..chat.messages.len() - usize::from(chat.continues)];
    let mut messages: Vec<_> = closed.iter().map(|one| writer.message(one)).collect();
    let mut tools: Vec<_> = chat.tools.iter().map(|tool| writer.guard(&tool.definition)).collect();
    if !template.has_tools {
        messages =
            plain_tools::spell_out(messages, &std::mem::take(&mut tools), template.has_system_role);
    } else if model.harmony.is_some() {
        messages = harmony::reshape(messages, &mut tools);
    } else if !template.replays_calls {
        messages
            .iter_mut()
            .for_each(|message| plain_tools::inline_calls(message, template.tool_syntax));
    }
    let mut variables = Map::new();
    variables.insert("messages".into(), messages.into());
    variables.insert("tools".into(), (!tools.is_empty()).then_some(tools).into());
    variables.insert("documents".into(), Value::Null);
    if let Some(switch) = &chat.think_switch {
        variables.insert("enable_thinking".into(), switch.on.into());
        variables.extend(template.spells_thinking.then(|| ("thinking".into(), switch.on.into())));
        let effort =
            switch.effort.map(|it| if model.harmony.is_some() { harmony::effort(it) } else { it });
        variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    }
    variables
}

struct Writer<'a> {
    template: &'a Template,
    tokenizer: &'a Tokenizer,
    short_ids: HashMap<&'a str, usize>,
}

impl<'a> Writer<'a> {
    fn message(&mut self, message: &'a Message) -> Value {
        let role = match message.role {
            Role::Developer if self.template.has_developer_role => "developer",
            Role::System | Role::Developer => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };

        let mut written = json!({"role": role, "content": self.content(message)});
        for (key, text) in
            [("name", message.name), ("reasoning_content", message.reasoning.as_deref())]
        {
            if let Some(text) = text {
                written[key] = self.tokenizer.guard(text).into();
            }
        }
        if let Some(id) = message.call_id {
            written["tool_call_id"] = self.call_id(id).into();
        }
        if !message.calls.is_empty() {
            let calls = message.calls.iter().map(|call| {
                let name = self.tokenizer.guard(call.name);
                let function = json!({"name": name, "arguments": self.guard(&call.arguments)});
                json!({"id": self.call_id(call.id), "type": "function", "function": function})
            });
            written["tool_calls"] = calls.collect();
        }
        written
    }

    /// Some templates cut inline thinking out of old answers, and must see its two tags to do so.
    fn content(&self, message: &Message) -> String {
        let guard = |text| self.tokenizer.guard(text);
        if message.role == Role::Assistant
            && message.reasoning.is_none()
            && self.template.cuts_thinking
            && let Some((thinking, answer)) = message.content.split_once(THINK_CLOSE)
        {
            let thinking = thinking.rsplit(THINK_OPEN).next().unwrap_or(thinking);
            return format!("{THINK_OPEN}{}{THINK_CLOSE}{}", guard(thinking), guard(answer));
        }
        guard(&message.content)
    }

    fn call_id(&mut self, id: &'a str) -> String {
        let is_short = id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric());
        if is_short || !self.template.tool_syntax.short_ids {
            return self.tokenizer.guard(id);
        }
        let next = self.short_ids.len();
        format!("c{:08}", self.short_ids.entry(id).or_insert(next))
    }

    fn guard(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.tokenizer.guard(text).into(),
            Value::Array(items) => items.iter().map(|item| self.guard(item)).collect(),
            Value::Object(map) => map
                .iter()
                .map(|(key, item)| (self.tokenizer.guard(key), self.guard(item)))
                .collect(),
            other => other.clone(),
        }
    }
}
