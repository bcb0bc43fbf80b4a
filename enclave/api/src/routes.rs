//! Which path does what, and in which dialect.

use anchorite_protocol::{
    ModelKind,
    http::{bare_path, messages_error},
    receipt::{self, AnyRoute},
};

use crate::{ApiError, Catalog, dialect::openai};

/// A route that takes a body.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completions,
    Responses,
    Messages,
    CountTokens,
    Embeddings,
    Rerank,
    Tokenize,
    Detokenize,
}

impl Route {
    fn at(path: &str) -> Option<Self> {
        Some(match bare_path(path) {
            "/chat/completions" => Self::Chat,
            "/completions" => Self::Completions,
            "/responses" => Self::Responses,
            "/messages" => Self::Messages,
            "/messages/count_tokens" => Self::CountTokens,
            "/embeddings" => Self::Embeddings,
            "/rerank" => Self::Rerank,
            "/tokenize" => Self::Tokenize,
            "/detokenize" => Self::Detokenize,
            _ => return None,
        })
    }

    pub(crate) fn is_for(self, kind: ModelKind) -> bool {
        match self {
            Self::Tokenize | Self::Detokenize => true,
            Self::Embeddings => kind == ModelKind::Embedding,
            Self::Rerank => kind == ModelKind::Rerank,
            _ => kind == ModelKind::Chat,
        }
    }

    pub fn in_receipts(self) -> AnyRoute {
        match self {
            Self::Chat => receipt::Route::Chat.into(),
            Self::Completions => receipt::Route::Completions.into(),
            Self::Responses => AnyRoute::Responses,
            Self::Messages => AnyRoute::Messages,
            Self::CountTokens => AnyRoute::CountTokens,
            Self::Embeddings => AnyRoute::Embeddings,
            Self::Rerank => AnyRoute::Rerank,
            Self::Tokenize => AnyRoute::Tokenize,
            Self::Detokenize => AnyRoute::Detokenize,
        }
    }
}

pub enum Endpoint {
    /// For a POST: give its body to an [`Exchange`](crate::Exchange).
    Exchange(Route),
    /// For a GET: the body to answer with.
    Fixed(Result<String, ApiError>),
}

impl Endpoint {
    pub fn at(path: &str, catalog: &Catalog) -> Result<Self, ApiError> {
        if let Some(route) = Route::at(path) {
            return Ok(Self::Exchange(route));
        }
        let path = bare_path(path);
        let json = if path == "/models" {
            Ok(catalog.list())
        } else if let Some(requested) = path.strip_prefix("/models/") {
            // SDKs escape the slash in a Hugging Face id.
            catalog.describe(&percent_encoding::percent_decode_str(requested).decode_utf8_lossy())
        } else {
            let message = match path.starts_with("/responses/") {
                true => "no response is stored, so there is none to fetch, cancel or delete",
                false => "there is no such route; see /v1/chat/completions",
            };
            return Err(ApiError::new(404, "unknown_url", message));
        };
        Ok(Self::Fixed(json.map(|json| json.to_string())))
    }
}

/// The body of a refusal at this path. All but Anthropic's routes have OpenAI's shape.
pub fn error_body(path: &str, error: &ApiError) -> String {
    match bare_path(path).starts_with("/messages") {
        true => messages_error(error.status(), error.code, &error.message).to_string(),
        false => openai::error_json(error).to_string(),
    }
}
