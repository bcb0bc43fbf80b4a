//! OpenAI's chat completions and text completions.

pub mod chat;
mod logprobs;
mod options;
mod render;
mod unsupported;

use std::sync::Arc;

use self::render::Envelope;
use super::{Context, Dialect, Names, Renderer};
use crate::{
    ApiError, Model,
    json::{Budget, Field},
    request::{FieldNames, Input, Request},
};

pub use self::render::error_json;

/// The two kinds of completion, which share most of their fields.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    Text,
}

impl Dialect for Kind {
    fn parse<'a>(
        &self,
        body: &Field<'a>,
        budget: &mut Budget,
        model: &Arc<Model>,
        context: Context,
        names: Names,
    ) -> Result<(Request<'a>, Box<dyn Renderer>), ApiError> {
        let options = options::read(body, *self, model, context.seed)?;
        let envelope = Envelope {
            model: Arc::clone(model),
            kind: *self,
            id: context.id,
            names,
            created: context.created,
            stream: options.stream,
            include_usage: body.get("stream_options").get("include_usage").boolean()? == Some(true),
            logprobs: options.logprobs.is_some(),
        };
        let (input, input_field) = match self {
            Self::Chat => (Input::Chat(chat::read(body, budget)?), "messages"),
            Self::Text => (Input::Prompts(options::raw_prompts(body, model)?), "prompt"),
        };
        let fields = FieldNames {
            input: input_field,
            choices: "n",
            max_tokens: "max_tokens",
            format: "response_format",
            tools: "tools",
        };
        Ok((Request { input, options, fields }, Box::new(envelope)))
    }
}
