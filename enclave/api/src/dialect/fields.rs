//! Readers of the fields that several dialects share.

use std::borrow::Cow;

use anchorite_wire::{chat::SamplingDefaults, engine::Sampling};
use serde_json::{Value, json};

use crate::{
    ApiError, Model,
    json::{self, Budget, Field},
    limits::*,
    request::{Chat, Options, ThinkSwitch, Tool, ToolChoice},
};

/// Fields that would change the reply and that we cannot honour, each with the JSON values that ask
/// for nothing, which clients often send unasked.
pub type Table = &'static [(&'static str, &'static [&'static str])];

pub fn refuse(body: &Field, table: Table, complaint: &str) -> Result<(), ApiError> {
    for (name, harmless) in table {
        let field = body.get(name);
        if field.value.map(Value::to_string).is_some_and(|sent| !harmless.contains(&&*sent)) {
            return Err(field.unsupported(complaint));
        }
    }
    Ok(())
}

/// For one choice, with no stop strings and no log probabilities.
pub fn options(
    body: &Field,
    model: &Model,
    seed: u64,
    max_tokens: u64,
) -> Result<Options, ApiError> {
    let salt = body.get("cache_salt").short_string(MAX_SALT_BYTES)?;
    Ok(Options {
        choices_per_prompt: 1,
        max_tokens: max_tokens.try_into().unwrap_or(u32::MAX),
        sampling: sampling(body, model, seed)?,
        stops: Vec::new(),
        stop_tokens: stop_tokens(body, model)?,
        logprobs: None,
        echo: false,
        stream: body.get("stream").boolean()? == Some(true),
        cache_salt: salt.filter(|salt| !salt.is_empty()).map(str::to_owned),
        end_user: end_user(body),
    })
}

/// All of OpenAI's and Anthropic's names for an application's user, as JSON. Any value will do.
fn end_user(body: &Field) -> Option<String> {
    let names =
        [body.get("user"), body.get("safety_identifier"), body.get("metadata").get("user_id")];
    let given: Vec<_> = names.iter().filter_map(|name| name.value).filter(|it| *it != "").collect();
    (!given.is_empty()).then(|| serde_json::json!(given).to_string())
}

fn sampling(body: &Field, model: &Model, seed: u64) -> Result<Sampling, ApiError> {
    let number = |name, range, default| Ok(body.get(name).number(range)?.unwrap_or(default));
    let seeds = i128::from(i64::MIN)..=i128::from(u64::MAX);
    // Other servers take -1 for no limit.
    let top_k = body.get("top_k").integer(-1..=i64::from(u32::MAX))?;
    let usual = model.sampling;
    Ok(Sampling {
        temperature: number("temperature", SamplingDefaults::TEMPERATURES, usual.temperature)?,
        // A nucleus of 0 holds the best token alone, and so does the smallest one above 0.
        top_p: number("top_p", 0.0..=1.0, usual.top_p)?.max(f32::MIN_POSITIVE),
        top_k: top_k.map_or(usual.top_k, |top_k| top_k.try_into().unwrap_or(0)),
        min_p: number("min_p", 0.0..=1.0, usual.min_p)?,
        presence_penalty: number("presence_penalty", -2.0..=2.0, 0.0)?,
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, 0.0)?,
        repetition_penalty: number(
            "repetition_penalty",
            SamplingDefaults::REPETITION_PENALTIES,
            usual.repetition_penalty,
        )?,
        logit_bias: logit_bias(&body.get("logit_bias"), model.vocab_size)?,
        seed: body.get("seed").integer(seeds)?.map_or(seed, |seed| seed as u64),
    })
}

fn logit_bias(field: &Field, vocab_size: u32) -> Result<Vec<(u32, f32)>, ApiError> {
    let Some(biases) = field.object()? else { return Ok(Vec::new()) };
    if biases.len() > MAX_LOGIT_BIASES {
        return Err(ApiError::over_limit(&field.path, MAX_LOGIT_BIASES, "tokens"));
    }
    let read = |(token, bias): (&String, &Value)| {
        let token = token.parse().ok().filter(|&token| token < vocab_size)?;
        Some((token, bias.as_f64().filter(|bias| bias.abs() <= 100.0)? as f32))
    };
    biases.iter().map(read).collect::<Option<_>>().ok_or_else(|| {
        field.invalid(&format!("must map token ids below {vocab_size} to numbers from -100 to 100"))
    })
}

pub fn stops(field: &Field) -> Result<Vec<String>, ApiError> {
    let stops: Vec<_> = match field.value {
        Some(Value::String(_)) => vec![field.short_string(MAX_STOP_BYTES)?],
        _ => {
            let stops = field.items(MAX_STOPS)?;
            stops.map(|stop| stop.short_string(MAX_STOP_BYTES)).collect::<Result<_, _>>()?
        }
    };
    Ok(stops.into_iter().flatten().filter(|stop| !stop.is_empty()).map(str::to_owned).collect())
}

fn stop_tokens(body: &Field, model: &Model) -> Result<Vec<u32>, ApiError> {
    let mut tokens = token_ids(&body.get("stop_token_ids"), MAX_STOPS, model)?;
    if body.get("ignore_eos").boolean()? != Some(true) {
        tokens.extend(&model.stop_tokens);
    }
    Ok(tokens)
}

pub fn token_ids(field: &Field, limit: usize, model: &Model) -> Result<Vec<u32>, ApiError> {
    let id = |item: Field| item.integer(0..=model.vocab_size - 1).transpose();
    field.items(limit)?.filter_map(id).collect()
}

/// A string, or parts of these `kinds` with a `text` each.
pub fn text(field: &Field, kinds: &[&str]) -> Result<String, ApiError> {
    let text_of = |part: Field| {
        part.object()?;
        let kind = part.get("type");
        match kind.required_string()? {
            "refusal" => part.get("refusal").required_string().map(str::to_owned),
            name if kinds.contains(&name) => part.get("text").required_string().map(str::to_owned),
            _ => Err(not_text(&kind)),
        }
    };
    match field.value {
        None => Ok(String::new()),
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Array(_)) => {
            Ok(field.items(MAX_VALUES)?.map(text_of).collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        Some(_) => Err(field.invalid("must be a string or an array of parts")),
    }
}

/// Refuses a part by its `type`.
pub fn not_text(kind: &Field) -> ApiError {
    const MEDIA: &str = "image_url input_audio file image input_image input_file audio audio_url \
                         video video_url input_video image_embeds document";
    // Only a name from our own list is repeated.
    let name = MEDIA.split(' ').find(|name| kind.value.is_some_and(|sent| sent == name));
    kind.unsupported(&format!("is {}, but this model takes only text", name.unwrap_or("unknown")))
}

/// Of an earlier call, as an object or as its JSON.
pub fn arguments(field: &Field, budget: &mut Budget) -> Result<Value, ApiError> {
    if let Some(object @ Value::Object(_)) = field.value {
        return Ok(object.clone());
    }
    match field.string()?.unwrap_or_default() {
        "" => Ok(json!({})),
        text => {
            budget.spend(text.as_bytes(), &field.path)?;
            // A call that `max_tokens` cut short comes back as it was sent.
            Ok(json::parse(text.as_bytes()).unwrap_or_else(|_| text.into()))
        }
    }
}

/// Names need no escaping in JSON or in a grammar.
pub fn name_of<'a>(function: &Field<'a>) -> Result<&'a str, ApiError> {
    let field = function.get("name");
    let name = field.short_string(MAX_NAME_BYTES)?.ok_or_else(|| field.missing())?;
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:/".contains(c)) {
        return Err(field.invalid("must be made of letters, digits and _ - . : /"));
    }
    Ok(name)
}

pub fn tools<'a>(
    field: &Field<'a>,
    read: impl Fn(&Field<'a>) -> Result<Tool<'a>, ApiError>,
) -> Result<Vec<Tool<'a>>, ApiError> {
    let mut tools: Vec<Tool> = Vec::new();
    for item in field.items(MAX_TOOLS)? {
        item.object()?;
        let tool = read(&item)?;
        if tools.iter().any(|earlier| earlier.name == tool.name) {
            let holder =
                if item.get("function").is_present() { item.get("function") } else { item };
            return Err(holder.get("name").invalid("repeats an earlier tool's name"));
        }
        tools.push(tool);
    }
    Ok(tools)
}

/// `function` has a name, a description, and a schema under `schema_key`.
pub fn tool<'a>(function: &Field<'a>, schema_key: &'static str) -> Result<Tool<'a>, ApiError> {
    let (name, description) = (name_of(function)?, function.get("description").string()?);
    let parameters = function.get(schema_key);
    parameters.object()?;
    let schema =
        parameters.value.cloned().unwrap_or_else(|| json!({"type": "object", "properties": {}}));
    let written =
        json!({"name": name, "description": description.unwrap_or_default(), "parameters": schema});
    Ok(Tool {
        definition: Cow::Owned(json!({"type": "function", "function": written})),
        name,
        parameters: parameters.value,
        parameters_field: parameters.path,
        strict: function.get("strict").boolean()? == Some(true),
    })
}

/// `holder` has the name, and `choice` is the field to blame.
pub fn named_tool(holder: &Field, choice: &Field, tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    let name = name_of(holder)?;
    let index = tools.iter().position(|tool| tool.name == name);
    index.map(ToolChoice::Named).ok_or_else(|| choice.invalid("names none of `tools`"))
}

pub fn tool_mode(field: &Field, tools: &[Tool]) -> Result<ToolChoice, ApiError> {
    match (field.value.map_or(Some("auto"), Value::as_str), tools) {
        (Some("none"), _) | (Some("auto"), []) => Ok(ToolChoice::None),
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("required" | "any"), []) => Err(field.invalid("needs `tools`")),
        (Some("required" | "any"), _) => Ok(ToolChoice::Required),
        _ => Err(field.invalid("must be none, auto, required or a function")),
    }
}

pub fn effort(field: &Field) -> Result<Option<ThinkSwitch>, ApiError> {
    let Some(sent) = field.string()? else { return Ok(None) };
    let mut known = ["none", "minimal", "low", "medium", "high", "xhigh", "max"].into_iter();
    let refusal = || field.unsupported("must be none, minimal, low, medium, high, xhigh or max");
    let effort = known.find(|known| *known == sent).ok_or_else(refusal)?;
    Ok(Some(ThinkSwitch {
        on: effort != "none",
        effort: Some(effort),
        field: Some(field.path.clone()),
    }))
}

/// Drops tools that may not be called, and refuses what a grammar could not follow.
pub fn finish_chat<'a>(mut chat: Chat<'a>, body: &Field) -> Result<Chat<'a>, ApiError> {
    if chat.tool_choice == ToolChoice::None {
        chat.tools.clear();
    }
    let ignore_eos = body.get("ignore_eos");
    if ignore_eos.boolean()? == Some(true) && (chat.format.is_some() || !chat.tools.is_empty()) {
        return Err(ignore_eos.unsupported("cannot go with `tools` or `response_format`"));
    }
    Ok(chat)
}
