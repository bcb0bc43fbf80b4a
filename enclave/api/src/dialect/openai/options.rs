//! The fields that chat and text completions share, and the prompts of the latter.

use serde_json::Value;

use super::{Kind, unsupported};
use crate::{
    ApiError, Model,
    dialect::fields::{self, token_ids},
    json::Field,
    limits::*,
    request::{Options, RawPrompt},
};

pub fn read(body: &Field, kind: Kind, model: &Model, seed: u64) -> Result<Options, ApiError> {
    unsupported::refuse(body, kind)?;

    let choices_per_prompt = body.get("n").integer(1..=MAX_CHOICES)?.unwrap_or(1);
    let best_of = body.get("best_of");
    if best_of.integer(1..=MAX_CHOICES)?.is_some_and(|best| best != choices_per_prompt) {
        return Err(best_of.unsupported("is not supported, unless it equals `n`"));
    }
    let (least, default) = match kind {
        Kind::Chat => (1, u64::MAX),
        Kind::Text => (0, 16),
    };
    let max_tokens = body.get("max_completion_tokens").or(body.get("max_tokens"));
    let max_tokens = max_tokens.integer(least..=u64::MAX)?.unwrap_or(default);
    body.get("stream_options").object()?;
    Ok(Options {
        choices_per_prompt,
        stops: fields::stops(&body.get("stop"))?,
        logprobs: logprobs(body, kind)?,
        echo: body.get("echo").boolean()? == Some(true),
        ..fields::options(body, model, seed, max_tokens)?
    })
}

fn logprobs(body: &Field, kind: Kind) -> Result<Option<u8>, ApiError> {
    if kind == Kind::Text {
        return body.get("logprobs").integer(0..=MAX_TOP_LOGPROBS);
    }
    let top = body.get("top_logprobs");
    match (body.get("logprobs").boolean()?, top.integer(0..=MAX_TOP_LOGPROBS)?) {
        (Some(true), alternatives) => Ok(Some(alternatives.unwrap_or(0))),
        (_, None | Some(0)) => Ok(None),
        _ => Err(top.invalid("needs `logprobs` to be true")),
    }
}

pub fn raw_prompts<'a>(body: &Field<'a>, model: &Model) -> Result<Vec<RawPrompt<'a>>, ApiError> {
    let one = |field: &Field<'a>| match field.value {
        Some(Value::String(text)) => Ok(RawPrompt::Text(text)),
        Some(Value::Array(_)) => token_ids(field, MAX_VALUES, model).map(RawPrompt::Tokens),
        Some(_) => Err(field.invalid("must be a string or an array of token ids")),
        None => Err(field.missing()),
    };
    let field = body.get("prompt");
    match field.value.and_then(|prompt| prompt.get(0)) {
        None | Some(Value::Number(_)) => Ok(vec![one(&field)?]),
        Some(_) => field.items(MAX_CHOICES)?.map(|prompt| one(&prompt)).collect(),
    }
}
