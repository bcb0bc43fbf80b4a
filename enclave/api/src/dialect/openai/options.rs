//! The fields that chat and text completions share, and the prompts of the latter.

use anchorite_wire::engine::Sampling;
use serde_json::Value;

use super::{Kind, unsupported};
use crate::{
    ApiError, Model,
    json::Field,
    limits::*,
    model,
    request::{Options, RawPrompt},
};

pub fn read(body: &Field, kind: Kind, model: &Model, seed: u64) -> Result<Options, ApiError> {
    if let Some(requested) = body.get("model").string()? {
        model::check_name(&model.name, requested)?;
    }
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
    let salt = body.get("cache_salt").short_string(MAX_SALT_BYTES)?;
    Ok(Options {
        choices_per_prompt,
        max_tokens: max_tokens.try_into().unwrap_or(u32::MAX),
        sampling: sampling(body, model, seed)?,
        stops: stops(&body.get("stop"))?,
        stop_tokens: stop_tokens(body, model)?,
        logprobs: logprobs(body, kind)?,
        echo: body.get("echo").boolean()? == Some(true),
        stream: body.get("stream").boolean()? == Some(true),
        cache_salt: salt.filter(|salt| !salt.is_empty()).map(str::to_owned),
    })
}

fn sampling(body: &Field, model: &Model, seed: u64) -> Result<Sampling, ApiError> {
    let number = |name, range, default| Ok(body.get(name).number(range)?.unwrap_or(default));
    let seeds = i128::from(i64::MIN)..=i128::from(u64::MAX);
    // Other servers take -1 for no limit.
    let top_k = body.get("top_k").integer(-1..=i64::from(u32::MAX))?;
    Ok(Sampling {
        temperature: number("temperature", 0.0..=2.0, 1.0)?,
        // A nucleus of 0 holds the best token alone, and so does the smallest one above 0.
        top_p: number("top_p", 0.0..=1.0, 1.0)?.max(f32::MIN_POSITIVE),
        top_k: top_k.map_or(0, |top_k| top_k.try_into().unwrap_or(0)),
        min_p: number("min_p", 0.0..=1.0, 0.0)?,
        presence_penalty: number("presence_penalty", -2.0..=2.0, 0.0)?,
        frequency_penalty: number("frequency_penalty", -2.0..=2.0, 0.0)?,
        repetition_penalty: number("repetition_penalty", 0.01..=10.0, 1.0)?,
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

fn stops(field: &Field) -> Result<Vec<String>, ApiError> {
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

fn token_ids(field: &Field, limit: usize, model: &Model) -> Result<Vec<u32>, ApiError> {
    let id = |item: Field| item.integer(0..=model.vocab_size - 1).transpose();
    field.items(limit)?.filter_map(id).collect()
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
