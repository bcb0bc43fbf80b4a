//! The fields of a chat request: messages, tools and the format of the answer.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::{
    ApiError,
    dialect::fields::{self, name_of},
    json::{Budget, Field},
    limits::*,
    request::{Call, Chat, Message, Role, ThinkSwitch, Tool, ToolChoice},
};

pub fn read<'a>(body: &Field<'a>, budget: &mut Budget) -> Result<Chat<'a>, ApiError> {
    let field = body.get("messages");
    let messages = field.items(MAX_MESSAGES)?.map(|message| read_message(&message, budget));
    let messages: Vec<_> = messages.collect::<Result<_, _>>()?;
    if messages.is_empty() {
        return Err(field.invalid("must hold at least one message"));
    }
    let tools = fields::tools(&body.get("tools"), |tool| {
        let definition = Cow::Borrowed(tool.value.ok_or_else(|| tool.missing())?);
        Ok(Tool { definition, ..fields::tool(&function_of(tool)?, "parameters")? })
    })?;
    let chat = Chat {
        messages,
        tool_choice: tool_choice(&body.get("tool_choice"), &tools)?,
        tools,
        parallel_calls: body.get("parallel_tool_calls").boolean()? != Some(false),
        format: format(&body.get("response_format"))?,
        think_switch: think_switch(body)?,
        continues: false,
    };
    fields::finish_chat(chat, body)
}

fn read_message<'a>(message: &Field<'a>, budget: &mut Budget) -> Result<Message<'a>, ApiError> {
    message.object()?;
    let field = message.get("role");
    let role = match field.required_string()? {
        "system" => Role::System,
        "developer" => Role::Developer,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => return Err(field.invalid("must be system, developer, user, assistant or tool")),
    };
    for field in [message.get("function_call"), message.get("audio")] {
        if field.is_present() {
            return Err(field.unsupported("is not supported"));
        }
    }
    let field = message.get("tool_calls");
    let calls = field.items(MAX_MESSAGES)?.map(|call| read_call(&call, budget));
    let calls: Vec<_> = calls.collect::<Result<_, _>>()?;
    if role != Role::Assistant && !calls.is_empty() {
        return Err(field.invalid("belongs in an assistant's message"));
    }
    let field = message.get("content");
    let content = match role {
        Role::Assistant => content(&field.or(message.get("refusal")))?,
        _ if field.is_present() => content(&field)?,
        _ => return Err(field.missing()),
    };
    let call_id = (role == Role::Tool).then(|| message.get("tool_call_id").required_string());
    Ok(Message {
        role,
        content,
        name: message.get("name").string()?,
        reasoning: message
            .get("reasoning_content")
            .or(message.get("reasoning"))
            .string()?
            .map(Into::into),
        calls,
        call_id: call_id.transpose()?,
    })
}

fn content(field: &Field) -> Result<String, ApiError> {
    fields::text(field, &["text"])
}

fn read_call<'a>(call: &Field<'a>, budget: &mut Budget) -> Result<Call<'a>, ApiError> {
    let function = function_of(call)?;
    let arguments = fields::arguments(&function.get("arguments"), budget)?;
    Ok(Call { id: call.get("id").required_string()?, name: name_of(&function)?, arguments })
}

/// The `function` of a tool, a call or a choice.
fn function_of<'a>(holder: &Field<'a>) -> Result<Field<'a>, ApiError> {
    holder.object()?;
    let kind = holder.get("type");
    if kind.string()?.is_some_and(|kind| kind != "function") {
        return Err(kind.unsupported("must be function"));
    }
    let function = holder.get("function");
    function.object()?.ok_or_else(|| function.missing())?;
    Ok(function)
}

fn tool_choice(field: &Field, tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    match field.value {
        Some(Value::Object(_)) => fields::named_tool(&function_of(field)?, field, tools),
        _ => fields::tool_mode(field, tools),
    }
}

fn format(field: &Field) -> Result<Option<Value>, ApiError> {
    if field.object()?.is_none() {
        return Ok(None);
    }
    let kind = field.get("type");
    let schema = match kind.required_string()? {
        "text" => return Ok(None),
        // Some servers take a schema here.
        "json_object" => field.get("schema"),
        "json_schema" => {
            let holder = field.get("json_schema");
            holder.object()?.ok_or_else(|| holder.missing())?;
            holder.get("strict").boolean()?;
            holder.get("schema")
        }
        _ => return Err(kind.invalid("must be text, json_object or json_schema")),
    };
    schema.object()?;
    Ok(Some(schema.value.cloned().unwrap_or_else(|| json!({"type": "object"}))))
}

fn think_switch(body: &Field) -> Result<Option<ThinkSwitch>, ApiError> {
    let arguments = body.get("chat_template_kwargs");
    let is_known =
        |key: &String| ["enable_thinking", "thinking", "reasoning_effort"].contains(&&**key);
    if arguments.object()?.is_some_and(|map| !map.keys().all(is_known)) {
        return Err(arguments
            .unsupported("may hold only `enable_thinking`, `thinking` and `reasoning_effort`"));
    }
    let switch = arguments.get("enable_thinking").or(arguments.get("thinking"));
    let by_switch =
        switch.boolean()?.map(|on| ThinkSwitch { on, effort: None, field: Some(switch.path) });
    let effort = body.get("reasoning_effort").or(arguments.get("reasoning_effort"));
    Ok(fields::effort(&effort)?.or(by_switch))
}
