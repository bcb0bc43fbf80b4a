//! A request's items, as the messages of a conversation.

use serde_json::Value;

use crate::{
    ApiError,
    dialect::fields,
    json::{Budget, Field},
    limits::MAX_MESSAGES,
    request::{Call, Message, Role},
};

const TEXT: &[&str] = &["input_text", "output_text", "text"];

pub fn read<'a>(body: &Field<'a>, budget: &mut Budget) -> Result<Vec<Message<'a>>, ApiError> {
    let instructions = body.get("instructions").string()?.filter(|text| !text.is_empty());
    let mut messages =
        Vec::from_iter(instructions.map(|text| Message::new(Role::System, text.into())));
    let input = body.get("input");
    match input.value {
        Some(Value::String(text)) => messages.push(Message::new(Role::User, text.clone())),
        _ => input.items(MAX_MESSAGES)?.try_for_each(|item| add(&item, &mut messages, budget))?,
    }
    if messages.is_empty() {
        return Err(input.invalid("must hold at least one message"));
    }
    Ok(messages)
}

fn add<'a>(
    item: &Field<'a>,
    messages: &mut Vec<Message<'a>>,
    budget: &mut Budget,
) -> Result<(), ApiError> {
    item.object()?;
    let kind = item.get("type");
    let untyped = if item.get("id").is_present() && !item.get("role").is_present() {
        "item_reference"
    } else {
        "message"
    };
    match kind.string()?.unwrap_or(untyped) {
        "message" => {
            let (role, content) = (item.get("role"), item.get("content"));
            content.value.ok_or_else(|| content.missing())?;
            let text = fields::text(&content, TEXT)?;
            match role.required_string()? {
                "system" => messages.push(Message::new(Role::System, text)),
                "developer" => messages.push(Message::new(Role::Developer, text)),
                "user" => messages.push(Message::new(Role::User, text)),
                "assistant" => turn(messages, |last| last.content.is_empty()).content = text,
                _ => return Err(role.invalid("must be system, developer, user or assistant")),
            }
        }
        "reasoning" => {
            let text =
                fields::text(&item.get("content"), &["reasoning_text", "output_text", "text"])?;
            if !text.is_empty() {
                turn(messages, |_| false).reasoning = Some(text);
            }
        }
        "function_call" => {
            let (id, name) = (item.get("call_id").required_string()?, fields::name_of(item)?);
            let arguments = fields::arguments(&item.get("arguments"), budget)?;
            turn(messages, |_| true).calls.push(Call { id, name, arguments });
        }
        "function_call_output" => {
            let output = fields::text(&item.get("output"), TEXT)?;
            let call_id = Some(item.get("call_id").required_string()?);
            messages.push(Message { call_id, ..Message::new(Role::Tool, output) });
        }
        // A conversation is whole without its earlier thinking.
        "item_reference" if item.get("id").required_string()?.starts_with("rs_") => {}
        "item_reference" => {
            let advice = "refers to an earlier item, but nothing is stored here: send the item itself, as \
                          SDKs do once `store` is false";
            return Err(item.unsupported(advice));
        }
        _ => {
            return Err(kind
                .unsupported("must be message, reasoning, function_call or function_call_output"));
        }
    }
    Ok(())
}

/// The assistant's turn that an item belongs to: the last message if it `has_room`, or else a new one.
fn turn<'m, 'a>(
    messages: &'m mut Vec<Message<'a>>,
    has_room: fn(&Message) -> bool,
) -> &'m mut Message<'a> {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && has_room(last)) {
        messages.push(Message::new(Role::Assistant, String::new()));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}
