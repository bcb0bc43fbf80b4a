//! OpenAI's embeddings, and reranking as Cohere and Jina have it.

use std::io;

use anchorite_wire::{engine::Pooling, model::Task};
use data_encoding::BASE64;
use serde_json::{Value, json};

use super::fields;
use crate::{
    ApiError, Model,
    encoding::{self, Batch, Length},
    json::Field,
    limits::{MAX_INPUTS, MAX_VALUES},
};

pub struct Reply {
    id: String,
    model: String,
    shape: Shape,
}

enum Shape {
    Embeddings {
        dimensions: usize,
        normalize: bool,
        base64: bool,
    },
    /// `documents` is empty unless they are to be returned.
    Ranking {
        top_n: usize,
        documents: Vec<String>,
    },
}

/// Servers differ in how a request asks to truncate.
fn length(body: &Field, model: &Model) -> Result<Length, ApiError> {
    let (context, field) =
        (model.context_tokens as usize, body.get("truncate").or(body.get("truncation")));
    let truncates = match field.value.and_then(Value::as_str) {
        Some("END") => true,
        Some("NONE") => false,
        _ => field.boolean()? == Some(true),
    };
    fields::refuse(
        body,
        &[("truncation_direction", &["\"Right\"", "\"right\""])],
        "is not supported",
    )?;
    let field = body.get("truncate_prompt_tokens");
    Ok(match field.integer(-1..=context as i64)? {
        Some(0) => return Err(field.invalid("must be -1, or at least 1")),
        Some(most) => Length { most: most.try_into().unwrap_or(context), truncates: true },
        None => Length { most: context, truncates },
    })
}

pub fn embeddings(body: &Field, model: &Model, id: String) -> Result<(Batch, Reply), ApiError> {
    let Task::Embed(settings) = &model.task else {
        return Err(body.get("model").invalid("gives no embeddings"));
    };
    fields::refuse(
        body,
        &[("add_special_tokens", &["true"]), ("messages", &[])],
        "is not supported",
    )?;
    let (width, format) = (settings.dimensions as usize, body.get("encoding_format"));
    let shape = Shape::Embeddings {
        dimensions: body.get("dimensions").integer(1..=width)?.unwrap_or(width),
        normalize: body.get("normalize").boolean()?.unwrap_or(settings.normalize),
        base64: match format.string()? {
            None | Some("float") => false,
            Some("base64") => true,
            Some(_) => return Err(format.invalid("must be float or base64")),
        },
    };
    let field = body.get("prompt_name");
    let prefix =
        field.string()?.map_or(Some(&settings.default_prompt), |name| settings.prompts.get(name));
    let prefix = prefix.ok_or_else(|| field.invalid("names none of this model's prompts"))?;

    let mut batch = Batch::new(length(body, model)?, settings.pooling, width);
    let mut add = |field: &Field| match field.value {
        Some(Value::String(text)) => batch.add_text(
            batch.read(&format!("{prefix}{text}"), model, field)?,
            None,
            model,
            field,
        ),
        Some(Value::Array(_)) => {
            batch.add_tokens(fields::token_ids(field, MAX_VALUES, model)?, field)
        }
        Some(_) => Err(field.invalid("must be a string or an array of token ids")),
        None => Err(field.missing()),
    };
    let input = body.get("input");
    match input.value.and_then(|input| input.get(0)) {
        None | Some(Value::Number(_)) => add(&input)?,
        Some(_) => input.items(MAX_INPUTS)?.try_for_each(|item| add(&item))?,
    }
    Ok((batch, Reply { id, model: model.name.clone(), shape }))
}

pub fn rerank(body: &Field, model: &Model, id: String) -> Result<(Batch, Reply), ApiError> {
    fields::refuse(
        body,
        &[("rank_fields", &["[\"text\"]"]), ("max_chunks_per_doc", &["1"])],
        "is not supported",
    )?;
    let (mut length, list) = (length(body, model)?, body.get("documents"));
    let each = body.get("max_tokens_per_doc").integer(1..=u32::MAX as usize)?;
    length.truncates |= each.is_some();
    let (mut batch, field) = (Batch::new(length, Pooling::First, 1), body.get("query"));
    let mut query = batch.read(field.required_string()?, model, &field)?;
    // It is copied for each document.
    encoding::truncate(&mut query, length.most + 1);

    let (returns_documents, mut documents) =
        (body.get("return_documents").boolean()? != Some(false), Vec::new());
    for item in list.items(MAX_INPUTS)? {
        let field = if item.value.is_some_and(Value::is_object) { item.get("text") } else { item };
        let text = field.required_string()?;
        let mut document = batch.read(text, model, &field)?;
        encoding::truncate(&mut document, each.unwrap_or(usize::MAX));
        batch.add_text(query.clone(), Some(document), model, &field)?;
        documents.extend(returns_documents.then(|| text.to_owned()));
    }
    if batch.vectors.is_empty() {
        return Err(list.invalid("must hold at least one document"));
    }
    let top_n = body.get("top_n").integer(1..=u32::MAX as usize)?.unwrap_or(usize::MAX);
    Ok((batch, Reply { id, model: model.name.clone(), shape: Shape::Ranking { top_n, documents } }))
}

impl Reply {
    /// An item at a time, since a JSON tree of them all would be many times the text's size.
    pub fn write(&self, batch: &Batch, out: &mut dyn io::Write) -> io::Result<()> {
        write!(out, r#"{{"id":{},"object":"list","model":{},"#, json!(self.id), json!(self.model))?;
        let comma = |place| if place == 0 { "" } else { "," };
        match &self.shape {
            &Shape::Embeddings { dimensions, normalize, base64 } => {
                out.write_all(br#""data":["#)?;
                for (index, vector) in batch.vectors.iter().enumerate() {
                    write!(
                        out,
                        r#"{}{{"object":"embedding","index":{index},"embedding":"#,
                        comma(index)
                    )?;
                    write_vector(&vector[..dimensions], normalize, base64, out)?;
                    out.write_all(b"}")?;
                }
            }
            Shape::Ranking { top_n, documents } => {
                out.write_all(br#""results":["#)?;
                let mut ranked: Vec<_> = batch.vectors.concat().into_iter().enumerate().collect();
                ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
                for (place, &(index, logit)) in ranked.iter().take(*top_n).enumerate() {
                    let score = 1.0 / (1.0 + (-f64::from(logit)).exp());
                    let mut result = json!({"index": index, "relevance_score": score});
                    if let Some(text) = documents.get(index) {
                        result["document"] = json!({"text": text});
                    }
                    write!(out, "{}{result}", comma(place))?;
                }
            }
        }
        let tokens = batch.usage.prompt;
        write!(out, r#"],"usage":{{"prompt_tokens":{tokens},"total_tokens":{tokens}}}}}"#)
    }
}

/// A vector that is cut short is normalised after the cut, as OpenAI's are.
fn write_vector(
    vector: &[f32],
    normalize: bool,
    base64: bool,
    out: &mut dyn io::Write,
) -> io::Result<()> {
    let norm = vector.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let divisor = if normalize { norm.max(1e-12) } else { 1.0 };
    let values = vector.iter().map(|&value| (f64::from(value) / divisor) as f32);
    match base64 {
        true => {
            write!(out, "\"{}\"", BASE64.encode(&Vec::from_iter(values.flat_map(f32::to_le_bytes))))
        }
        false => Ok(serde_json::to_writer(out, &Vec::from_iter(values))?),
    }
}
