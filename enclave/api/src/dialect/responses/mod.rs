//! OpenAI's Responses, as the Open Responses specification has them, without stored state.

mod input;
mod render;

use std::sync::Arc;

use serde_json::{Value, json};

use self::render::Response;
use super::{
    Context, Dialect, Names, Renderer,
    fields::{self, Table},
    merged,
};
use crate::{
    ApiError, Model,
    json::{Budget, Field},
    limits::MAX_TOOLS,
    request::{Chat, FieldNames, Input, Request, Tool, ToolChoice},
};

const NEEDS_STATE: Table = &[("previous_response_id", &[]), ("conversation", &[])];
const UNSUPPORTED: Table = &[
    ("background", &["false"]),
    ("context_management", &["[]"]),
    ("moderation", &[]),
    ("prompt", &[]),
    ("prompt_cache_retention", &["\"in_memory\"", "\"in-memory\""]),
    ("service_tier", &["\"auto\"", "\"default\""]),
];
const NO_LOGPROBS: &str = "asks for log probabilities, which only /v1/chat/completions gives";

pub struct Responses;

impl Dialect for Responses {
    fn parse<'a>(
        &self,
        body: &Field<'a>,
        budget: &mut Budget,
        model: &Arc<Model>,
        context: Context,
        names: Names,
    ) -> Result<(Request<'a>, Box<dyn Renderer>), ApiError> {
        refuse_unsupported(body)?;
        let max_tokens = body.get("max_output_tokens").integer(1..=u64::MAX)?;
        let options = fields::options(body, model, context.seed, max_tokens.unwrap_or(u64::MAX))?;
        let mut tools = fields::tools(&body.get("tools"), function)?;
        let described: Vec<_> = tools.iter().map(describe).collect();
        let (reasoning, text) = (body.get("reasoning"), body.get("text"));
        reasoning.object().and(text.object())?;
        let parallel = body.get("parallel_tool_calls").boolean()? != Some(false);
        let max_calls = body.get("max_tool_calls").integer(1..=u64::MAX)?;
        let chat = Chat {
            messages: input::read(body, budget)?,
            tool_choice: tool_choice(&body.get("tool_choice"), &mut tools)?,
            tools,
            // One call at a time keeps to any limit.
            parallel_calls: parallel && max_calls.is_none(),
            format: format(&text.get("format"))?,
            think_switch: fields::effort(&reasoning.get("effort"))?,
            continues: false,
        };

        let sent = |field: Field, default: Value| field.value.cloned().unwrap_or(default);
        // By way of its text, or 0.6 would be 0.6000000238.
        let number = |name, default: f32| {
            sent(body.get(name), default.to_string().parse::<f64>().ok().into())
        };
        let settings = json!({
            "id": names.reply, "object": "response", "created_at": context.created, "model": names.model,
            "instructions": body.get("instructions").string()?, "previous_response_id": null,
            "tools": described, "tool_choice": sent(body.get("tool_choice"), "auto".into()),
            "parallel_tool_calls": parallel, "max_tool_calls": max_calls, "max_output_tokens": max_tokens,
            "text": {"format": sent(text.get("format"), json!({"type": "text"}))},
            "reasoning": {"effort": reasoning.get("effort").string()?, "summary": null},
            "temperature": number("temperature", model.sampling.temperature), "top_p": number("top_p", model.sampling.top_p), "top_logprobs": 0,
            "presence_penalty": number("presence_penalty", 0.0), "frequency_penalty": number("frequency_penalty", 0.0),
            "truncation": "disabled", "store": false, "background": false, "service_tier": "default",
            "metadata": body.get("metadata").object()?.cloned().unwrap_or_default(),
            "safety_identifier": body.get("safety_identifier").string()?,
            "prompt_cache_key": body.get("prompt_cache_key").string()?,
        });
        let fields = FieldNames {
            input: "input",
            choices: "input",
            max_tokens: "max_output_tokens",
            format: "text.format",
            tools: "tools",
        };
        let request =
            Request { input: Input::Chat(fields::finish_chat(chat, body)?), options, fields };
        Ok((request, Box::new(Response::new(context, settings))))
    }
}

fn refuse_unsupported(body: &Field) -> Result<(), ApiError> {
    let advice = "cannot be used, since nothing is stored here: send the whole conversation in `input`, with \
                  the `output` items of each earlier response";
    fields::refuse(body, NEEDS_STATE, advice)?;
    fields::refuse(body, UNSUPPORTED, "is not supported")?;
    fields::refuse(&body.get("text"), &[("verbosity", &["\"medium\""])], "is not supported")?;
    fields::refuse(body, &[("top_logprobs", &["0"])], NO_LOGPROBS)?;
    body.get("store").boolean()?;
    for item in body.get("include").items(MAX_TOOLS)? {
        if item.string()? == Some("message.output_text.logprobs") {
            return Err(item.unsupported(NO_LOGPROBS));
        }
    }
    Ok(())
}

fn function<'a>(tool: &Field<'a>) -> Result<Tool<'a>, ApiError> {
    match tool.get("type").string()? {
        None | Some("function") => fields::tool(tool, "parameters"),
        Some(_) => Err(tool.get("type").unsupported("must be function")),
    }
}

/// A tool as a response repeats it.
fn describe(tool: &Tool) -> Value {
    merged(json!({"type": "function", "strict": tool.strict}), tool.definition["function"].clone())
}

fn tool_choice(field: &Field, tools: &mut Vec<Tool>) -> Result<ToolChoice, ApiError> {
    if !matches!(field.value, Some(Value::Object(_))) {
        return fields::tool_mode(field, tools);
    }
    match field.get("type").required_string()? {
        "function" => fields::named_tool(field, field, tools),
        "allowed_tools" => {
            let list = field.get("tools");
            let names = list
                .items(MAX_TOOLS)?
                .map(|tool| fields::named_tool(&tool, &tool, tools).and(fields::name_of(&tool)));
            let names: Vec<_> = names.collect::<Result<_, _>>()?;
            tools.retain(|tool| names.contains(&tool.name));
            fields::tool_mode(&field.get("mode"), tools)
        }
        _ => Err(field.get("type").unsupported("must be function or allowed_tools")),
    }
}

fn format(field: &Field) -> Result<Option<Value>, ApiError> {
    if field.object()?.is_none() {
        return Ok(None);
    }
    let (kind, schema) = (field.get("type"), field.get("schema"));
    match kind.required_string()? {
        "text" => Ok(None),
        "json_object" => Ok(Some(json!({"type": "object"}))),
        "json_schema" => Ok(Some(schema.object()?.ok_or_else(|| schema.missing())?.clone().into())),
        _ => Err(kind.invalid("must be text, json_object or json_schema")),
    }
}
