//! The replies that the proxy writes itself.

use anchorite_protocol::http::{bare_path, messages_error};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::BoxBody};
use hyper::{
    Response, StatusCode,
    body::Body,
    header::{self, HeaderValue},
};
use serde_json::{Value, json};

use crate::Error;

pub const CUT_SHORT: &str = "the connection to the appliance failed during the reply";

pub type Failure = Box<dyn std::error::Error + Send + Sync>;
pub type Reply = Response<BoxBody<Bytes, Failure>>;

/// Among a reply's extensions, it marks the proxy's own refusal. It never quotes the request.
#[derive(Clone)]
pub struct Refused {
    pub code: &'static str,
    pub message: String,
}

pub fn failure(error: &Error) -> Reply {
    let (status, code) = match error {
        _ if error.is_distrust() => (StatusCode::BAD_GATEWAY, "attestation_refused"),
        Error::Interrupted(_) => (StatusCode::BAD_GATEWAY, "request_interrupted"),
        Error::UnknownTenant(_) => (StatusCode::BAD_GATEWAY, "tenant_not_served"),
        Error::AdapterNotAllowed => (StatusCode::FORBIDDEN, "permission_denied"),
        Error::AdapterBase(_) => (StatusCode::NOT_FOUND, "model_not_found"),
        Error::Status { status: 429, .. } => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded"),
        Error::Status { status: 401, .. } => (StatusCode::UNAUTHORIZED, "credential_refused"),
        _ => (StatusCode::BAD_GATEWAY, "appliance_unreachable"),
    };
    refusal(status, code, &error.to_string())
}

fn error_json(status: StatusCode, code: &str, message: &str) -> Value {
    let kind = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
    json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
}

pub fn refusal(status: StatusCode, code: &'static str, message: &str) -> Reply {
    let mut reply = json_reply(status, &error_json(status, code, message));
    if status == StatusCode::TOO_MANY_REQUESTS {
        reply.headers_mut().insert(header::RETRY_AFTER, 1.into());
    }
    reply.extensions_mut().insert(Refused { code, message: message.into() });
    reply
}

/// Whose SDK reads the errors at a path.
#[derive(Clone, Copy, PartialEq)]
pub enum ErrorShape {
    OpenAi,
    Anthropic,
}

impl ErrorShape {
    pub fn at(path: &str) -> Self {
        if bare_path(path).starts_with("/messages") { Self::Anthropic } else { Self::OpenAi }
    }

    /// Gives one of the proxy's own refusals this shape.
    pub fn apply(self, mut reply: Reply) -> Reply {
        if self == Self::Anthropic
            && let Some(Refused { code, message }) = reply.extensions().get()
        {
            let error = messages_error(reply.status().as_u16(), code, message);
            *reply.body_mut() = boxed(Full::from(error.to_string()));
        }
        reply
    }

    /// Ends a stream.
    pub fn event(self, code: &str, message: &str) -> String {
        let status = StatusCode::INTERNAL_SERVER_ERROR;
        match self {
            Self::OpenAi => format!("data: {}\n\n", error_json(status, code, message)),
            Self::Anthropic => {
                format!(
                    "event: error\ndata: {}\n\n",
                    messages_error(status.as_u16(), code, message)
                )
            }
        }
    }
}

pub fn json_reply(status: StatusCode, json: &Value) -> Reply {
    text_reply(status, "application/json", json.to_string())
}

pub fn text_reply(status: StatusCode, content_type: &'static str, text: String) -> Reply {
    let mut reply = Response::new(boxed(Full::from(text)));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

pub fn boxed<B>(body: B) -> BoxBody<Bytes, Failure>
where
    B: Body<Data = Bytes, Error: Into<Failure>> + Send + Sync + 'static,
{
    body.map_err(Into::into).boxed()
}
