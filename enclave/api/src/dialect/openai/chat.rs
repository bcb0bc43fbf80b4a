//! The fields of a chat request: messages, tools and the format of the answer.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::{
    ApiError,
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
    let mut tools = tools(&body.get("tools"))?;
    let tool_choice = tool_choice(&body.get("tool_choice"), &tools)?;
    if tool_choice == ToolChoice::None {
        tools.clear();
    }
    let format = format(&body.get("response_format"))?;
    let ignore_eos = body.get("ignore_eos");
    if ignore_eos.boolean()? == Some(true) && (format.is_some() || !tools.is_empty()) {
        return Err(ignore_eos.unsupported("cannot go with `tools` or `response_format`"));
    }
    Ok(Chat {
        messages,
        tools,
        tool_choice,
        parallel_calls: body.get("parallel_tool_calls").boolean()? != Some(false),
        format,
        think_switch: think_switch(body)?,
    })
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
        reasoning: message.get("reasoning_content").or(message.get("reasoning")).string()?,
        calls,
        call_id: call_id.transpose()?,
    })
}

fn content(field: &Field) -> Result<String, ApiError> {
    match field.value {
        None => Ok(String::new()),
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Array(_)) => {
            let parts = field.items(MAX_VALUES)?.map(|part| text_of_part(&part));
            Ok(parts.collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        Some(_) => Err(field.invalid("must be a string or an array of parts")),
    }
}

fn text_of_part<'a>(part: &Field<'a>) -> Result<&'a str, ApiError> {
    const MEDIA: &str = "image_url input_audio file image input_image input_file audio audio_url \
                         video video_url image_embeds document";
    part.object()?;
    let kind = part.get("type");
    match kind.required_string()? {
        "text" => part.get("text").required_string(),
        "refusal" => part.get("refusal").required_string(),
        other => {
            // Only a name from our own list is repeated.
            let name = MEDIA.split(' ').find(|&name| name == other).unwrap_or("unknown");
            Err(kind.unsupported(&format!("is {name}, but this model takes only text")))
        }
    }
}

fn read_call<'a>(call: &Field<'a>, budget: &mut Budget) -> Result<Call<'a>, ApiError> {
    let function = function_of(call)?;
    let field = function.get("arguments");
    let arguments = match field.value {
        Some(object @ Value::Object(_)) => object.clone(),
        _ => match field.string()?.unwrap_or_default() {
            "" => json!({}),
            text => {
                budget.spend(text.as_bytes(), &field.path)?;
                // A call that `max_tokens` cut short comes back as it was sent.
                serde_json::from_str(text).unwrap_or_else(|_| text.into())
            }
        },
    };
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

/// Names need no escaping in JSON or in a grammar.
fn name_of<'a>(function: &Field<'a>) -> Result<&'a str, ApiError> {
    let field = function.get("name");
    let name = field.short_string(MAX_NAME_BYTES)?.ok_or_else(|| field.missing())?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c)) {
        return Err(field.invalid("must be made of letters, digits and _ - . : /"));
    }
    Ok(name)
}

fn tools<'a>(field: &Field<'a>) -> Result<Vec<Tool<'a>>, ApiError> {
    let mut tools: Vec<Tool> = Vec::new();
    for tool in field.items(MAX_TOOLS)? {
        let function = function_of(&tool)?;
        let name = name_of(&function)?;
        if tools.iter().any(|earlier| earlier.name == name) {
            return Err(function.get("name").invalid("repeats an earlier tool's name"));
        }
        function.get("description").string()?;
        let parameters = function.get("parameters");
        parameters.object()?;
        tools.push(Tool {
            definition: Cow::Borrowed(tool.value.ok_or_else(|| tool.missing())?),
            name,
            parameters: parameters.value,
            parameters_field: parameters.path,
            strict: function.get("strict").boolean()? == Some(true),
        });
    }
    Ok(tools)
}

fn tool_choice(field: &Field, tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    if let Some(Value::Object(_)) = field.value {
        let name = name_of(&function_of(field)?)?;
        let index = tools.iter().position(|tool| tool.name == name);
        return index.map(ToolChoice::Named).ok_or_else(|| field.invalid("names none of `tools`"));
    }
    match (field.value.map_or(Some("auto"), Value::as_str), tools) {
        (Some("none"), _) | (Some("auto"), []) => Ok(ToolChoice::None),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("required"), []) => Err(field.invalid("needs `tools`")),
        (Some("required"), _) => Ok(ToolChoice::Required),
        _ => Err(field.invalid("must be none, auto, required or a function")),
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
    if arguments.object()?.is_some_and(|map| map.keys().any(|key| key != "enable_thinking")) {
        return Err(arguments.unsupported("may hold only `enable_thinking`"));
    }
    let (switch, effort) = (arguments.get("enable_thinking"), body.get("reasoning_effort"));
    let (on, field) = match effort.string()? {
        None => (switch.boolean()?, switch.path),
        Some("none") => (Some(false), effort.path),
        // These models think or do not, so every effort is the same.
        Some("minimal" | "low" | "medium" | "high" | "xhigh") => (Some(true), effort.path),
        Some(_) => {
            return Err(effort.unsupported("must be none, minimal, low, medium, high or xhigh"));
        }
    };
    Ok(on.map(|on| ThinkSwitch { on, field }))
}
