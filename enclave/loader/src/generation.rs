//! What `generation_config.json` and `config.json` say about replies.

use anchorite_wire::chat::SamplingDefaults;
use serde::Deserialize;

use crate::{LoadError, files::read_json};

const FILE: &str = "generation_config.json";
const MAX_STOP_TOKENS: usize = 256;

/// The tokens that end a reply, from both files.
pub fn stop_tokens(
    config: &[u8],
    generation: Option<&[u8]>,
    vocab: usize,
) -> Result<Vec<u32>, LoadError> {
    let mut tokens = stops_in("config.json", config, vocab)?;
    if let Some(json) = generation {
        tokens.extend(stops_in(FILE, json, vocab)?);
    }
    tokens.sort_unstable();
    tokens.dedup();
    Ok(tokens)
}

#[derive(Deserialize)]
struct Stops {
    eos_token_id: Option<OneOrMany>,
    text_config: Option<Box<Stops>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "eos_token_id is neither a token id nor a list of them")]
enum OneOrMany {
    One(u32),
    Many(Vec<u32>),
}

fn stops_in(file: &str, json: &[u8], vocab: usize) -> Result<Vec<u32>, LoadError> {
    let Stops { eos_token_id, text_config } = read_json(file, json)?;
    let tokens = match eos_token_id.or(text_config.and_then(|text| text.eos_token_id)) {
        None => Vec::new(),
        Some(OneOrMany::One(token)) => vec![token],
        Some(OneOrMany::Many(tokens)) => tokens,
    };
    if tokens.len() > MAX_STOP_TOKENS || tokens.iter().any(|&token| token as usize >= vocab) {
        return Err(LoadError::corrupt(file, "eos_token_id is too long or outside the vocabulary"));
    }
    Ok(tokens)
}

#[derive(Deserialize)]
struct Sampling {
    do_sample: Option<bool>,
    temperature: Option<f32>,
    top_p: Option<f32>,
    top_k: Option<i64>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

/// Each must be one that a request could give.
pub fn sampling_defaults(generation: Option<&[u8]>) -> Result<SamplingDefaults, LoadError> {
    let missing = LoadError::MissingFile("generation_config.json, which sampling_defaults needs");
    let given: Sampling = read_json(FILE, generation.ok_or(missing)?)?;
    let usual = SamplingDefaults::default();
    let number = |name, value: Option<f32>, range: std::ops::RangeInclusive<f32>, usual| {
        let value = value.unwrap_or(usual);
        let cause = || format!("{name} is outside {} to {}", range.start(), range.end());
        range.contains(&value).then_some(value).ok_or_else(|| LoadError::corrupt(FILE, cause()))
    };
    let temperature = if given.do_sample == Some(false) { Some(0.0) } else { given.temperature };
    Ok(SamplingDefaults {
        temperature: number(
            "temperature",
            temperature,
            SamplingDefaults::TEMPERATURES,
            usual.temperature,
        )?,
        top_p: number("top_p", given.top_p, 0.0..=1.0, usual.top_p)?,
        top_k: given.top_k.and_then(|top_k| top_k.try_into().ok()).unwrap_or(usual.top_k),
        min_p: number("min_p", given.min_p, 0.0..=1.0, usual.min_p)?,
        repetition_penalty: number(
            "repetition_penalty",
            given.repetition_penalty,
            SamplingDefaults::REPETITION_PENALTIES,
            usual.repetition_penalty,
        )?,
    })
}
