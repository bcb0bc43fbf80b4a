//! Which path does what, and in which dialect.

use anchorite_protocol::receipt;

use crate::{
    ApiError,
    dialect::{Dialect, openai},
};

/// A route that runs the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completions,
}

impl Route {
    fn at(path: &str) -> Option<Self> {
        match path.trim_end_matches('/') {
            "/v1/chat/completions" => Some(Self::Chat),
            "/v1/completions" => Some(Self::Completions),
            _ => None,
        }
    }

    pub(crate) fn dialect(self) -> &'static dyn Dialect {
        match self {
            Self::Chat => &openai::Kind::Chat,
            Self::Completions => &openai::Kind::Text,
        }
    }

    pub fn in_receipts(self) -> receipt::Route {
        self.dialect().receipt_route()
    }
}

pub enum Endpoint {
    /// For a POST: give its body to an [`Exchange`](crate::Exchange).
    Generate(Route),
    /// For a GET: the body to answer with.
    Fixed(Result<String, ApiError>),
}

impl Endpoint {
    pub fn at(path: &str, model_name: &str) -> Result<Self, ApiError> {
        if let Some(route) = Route::at(path) {
            return Ok(Self::Generate(route));
        }
        let path = path.trim_end_matches('/');
        let json = if path == "/v1/models" {
            Ok(openai::models_json(model_name))
        } else if let Some(requested) = path.strip_prefix("/v1/models/") {
            // SDKs escape the slash in a Hugging Face id.
            let requested = percent_encoding::percent_decode_str(requested).decode_utf8_lossy();
            openai::model_json(model_name, &requested)
        } else {
            let message = "there is no such route; see /v1/chat/completions";
            return Err(ApiError::new(404, "unknown_url", message));
        };
        Ok(Self::Fixed(json.map(|json| json.to_string())))
    }
}

/// The body of a refusal at this path. A path without a dialect of its own gets OpenAI's shape.
pub fn error_body(path: &str, error: &ApiError) -> String {
    Route::at(path).unwrap_or(Route::Chat).dialect().error_body(error)
}
