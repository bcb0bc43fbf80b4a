//! Anthropic's Messages.

mod render;

use std::sync::Arc;

use serde_json::Value;

use self::render::Reply;
use super::{
    Context, Dialect, Names, Renderer,
    fields::{self, Table},
};
use crate::{
    ApiError, Model,
    json::{Budget, Field},
    limits::{MAX_MESSAGES, MAX_VALUES},
    request::{
        Call, Chat, FieldNames, Input, Message, Options, Request, Role, ThinkSwitch, Tool,
        ToolChoice,
    },
};

const UNSUPPORTED: Table = &[("container", &[]), ("mcp_servers", &["[]"])];

pub struct Messages;

impl Dialect for Messages {
    fn parse<'a>(
        &self,
        body: &Field<'a>,
        _: &mut Budget,
        model: &Arc<Model>,
        context: Context,
        names: Names,
    ) -> Result<(Request<'a>, Box<dyn Renderer>), ApiError> {
        let field = body.get("max_tokens");
        let max_tokens = field.integer(1..=u64::MAX)?.ok_or_else(|| field.missing())?;
        let options = Options {
            stops: fields::stops(&body.get("stop_sequences"))?,
            ..fields::options(body, model, context.seed, max_tokens)?
        };
        let fields = FieldNames {
            input: "messages",
            choices: "messages",
            max_tokens: "max_tokens",
            format: "output_config.format",
            tools: "tools",
        };
        let request = Request { input: Input::Chat(chat(body)?), options, fields };
        Ok((request, Box::new(Reply::new(context, names.reply, names.model))))
    }
}

pub fn chat<'a>(body: &Field<'a>) -> Result<Chat<'a>, ApiError> {
    fields::refuse(body, UNSUPPORTED, "is not supported")?;
    let (system, field) = (fields::text(&body.get("system"), &["text"])?, body.get("messages"));
    let mut messages = Vec::new();
    field.items(MAX_MESSAGES)?.try_for_each(|message| add(&message, &mut messages))?;
    let last = messages.last().ok_or_else(|| field.invalid("must hold at least one message"))?;
    let continues = last.role == Role::Assistant && last.calls.is_empty();
    if !system.is_empty() {
        messages.insert(0, Message::new(Role::System, system));
    }

    let (tools, choice) = (fields::tools(&body.get("tools"), tool)?, body.get("tool_choice"));
    let output = body.get("output_config");
    choice.object().and(output.object())?;
    let tool_choice = match choice.get("type").string()? {
        Some("tool") => fields::named_tool(&choice, &choice, &tools)?,
        None | Some("auto" | "any" | "none") => fields::tool_mode(&choice.get("type"), &tools)?,
        Some(_) => return Err(choice.get("type").invalid("must be auto, any, tool or none")),
    };
    let format = format(&output.get("format").or(body.get("output_format")))?;
    if continues
        && (format.is_some() || !matches!(tool_choice, ToolChoice::None | ToolChoice::Auto))
    {
        return Err(field.unsupported(
            "cannot end with the assistant's words if a format or a tool is required",
        ));
    }
    let chat = Chat {
        messages,
        tools,
        tool_choice,
        parallel_calls: choice.get("disable_parallel_tool_use").boolean()? != Some(true),
        format,
        think_switch: think_switch(&body.get("thinking"), &output.get("effort"))?,
        continues,
    };
    fields::finish_chat(chat, body)
}

/// The results of tools come as blocks of the user's message, and each becomes a message before it.
fn add<'a>(field: &Field<'a>, messages: &mut Vec<Message<'a>>) -> Result<(), ApiError> {
    field.object()?;
    let role = match field.get("role").required_string()? {
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "system" => Role::System,
        _ => return Err(field.get("role").invalid("must be user or assistant")),
    };
    let (content, before) = (field.get("content"), messages.len());
    let (mut message, mut texts) = (Message::new(role, String::new()), Vec::new());
    if !matches!(content.value, Some(Value::Array(_))) {
        texts.push(content.required_string()?);
    } else {
        for block in content.items(MAX_VALUES)? {
            block.object()?;
            let kind = block.get("type");
            match (kind.required_string()?, role) {
                ("text", _) => texts.push(block.get("text").required_string()?),
                ("thinking", Role::Assistant) => {
                    message
                        .reasoning
                        .get_or_insert_default()
                        .push_str(block.get("thinking").required_string()?);
                }
                ("redacted_thinking", Role::Assistant) => {}
                ("tool_use", Role::Assistant) => {
                    let arguments =
                        block.get("input").object()?.cloned().unwrap_or_default().into();
                    let (id, name) = (block.get("id").required_string()?, fields::name_of(&block)?);
                    message.calls.push(Call { id, name, arguments });
                }
                ("tool_result", Role::User) => messages.push(tool_result(&block)?),
                ("thinking" | "redacted_thinking" | "tool_use" | "tool_result", _) => {
                    return Err(kind.invalid("belongs in a message of another role"));
                }
                _ => return Err(fields::not_text(&kind)),
            }
        }
    }
    message.content = texts.join("\n");
    if !texts.is_empty() || messages.len() == before {
        messages.push(message);
    }
    if messages.len() > MAX_MESSAGES {
        return Err(ApiError::over_limit(
            "messages",
            MAX_MESSAGES,
            "messages and results of tools",
        ));
    }
    Ok(())
}

fn tool_result<'a>(block: &Field<'a>) -> Result<Message<'a>, ApiError> {
    // Chat templates have no place for the flag.
    let mark = if block.get("is_error").boolean()? == Some(true) { "Error: " } else { "" };
    let content = format!("{mark}{}", fields::text(&block.get("content"), &["text"])?);
    let call_id = Some(block.get("tool_use_id").required_string()?);
    Ok(Message { call_id, ..Message::new(Role::Tool, content) })
}

fn tool<'a>(field: &Field<'a>) -> Result<Tool<'a>, ApiError> {
    match field.get("type").string()? {
        None | Some("custom") => fields::tool(field, "input_schema"),
        Some(_) => Err(field.get("type").unsupported("must be custom: no tool runs on the server")),
    }
}

fn format(field: &Field) -> Result<Option<Value>, ApiError> {
    let (kind, schema) = (field.get("type"), field.get("schema"));
    match field.object()? {
        None => Ok(None),
        Some(_) if kind.required_string()? != "json_schema" => {
            Err(kind.invalid("must be json_schema"))
        }
        Some(_) => Ok(Some(schema.object()?.ok_or_else(|| schema.missing())?.clone().into())),
    }
}

/// Unless a request asks for thinking, its reader expects the answer in the first block.
fn think_switch(thinking: &Field, effort: &Field) -> Result<Option<ThinkSwitch>, ApiError> {
    let (effort, kind) = (fields::effort(effort)?.and_then(|it| it.effort), thinking.get("type"));
    let (on, is_demanded) = match thinking.object()?.map(|_| kind.required_string()).transpose()? {
        None => (false, false),
        Some("disabled") => (false, true),
        Some("enabled") => (true, true),
        Some("adaptive") => (true, false),
        Some(_) => return Err(kind.unsupported("must be enabled, disabled or adaptive")),
    };
    Ok(Some(ThinkSwitch { on, effort, field: is_demanded.then_some(kind.path) }))
}
