//! OpenAI's chat completions, text completions and list of models.

mod chat;
mod logprobs;
mod options;
mod render;
mod unsupported;

use std::sync::Arc;

use anchorite_protocol::{Hex, receipt};
use serde_json::{Value, json};

use self::render::Envelope;
use super::{Context, Dialect, Renderer};
use crate::{
    ApiError, Model,
    json::{Budget, Field},
    model::check_name,
    request::{FieldNames, Input, Request},
};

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
    ) -> Result<(Request<'a>, Box<dyn Renderer>), ApiError> {
        let options = options::read(body, *self, model, context.seed)?;
        let envelope = Envelope {
            model: Arc::clone(model),
            kind: *self,
            id: context.id,
            reply_id: self.receipt_route().reply_id(Hex(context.id)),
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

    fn error_body(&self, error: &ApiError) -> String {
        render::error_body(error)
    }

    fn receipt_route(&self) -> receipt::Route {
        match self {
            Self::Chat => receipt::Route::Chat,
            Self::Text => receipt::Route::Completions,
        }
    }
}

/// The body of `GET /v1/models`.
pub fn models_json(name: &str) -> Value {
    json!({"object": "list", "data": [entry(name)]})
}

/// The body of `GET /v1/models/{requested}`.
pub fn model_json(name: &str, requested: &str) -> Result<Value, ApiError> {
    check_name(name, requested)?;
    Ok(entry(name))
}

fn entry(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "anchorite"})
}
