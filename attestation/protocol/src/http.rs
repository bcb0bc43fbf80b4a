//! What a cell and a proxy must do alike, so that an application cannot tell them apart.

use serde_json::{Value, json};

/// The header in which Anthropic's SDKs send an API key.
pub const API_KEY_HEADER: &str = "x-api-key";

/// A route's path without its version. SDKs differ in whether their base URL holds the `/v1`.
pub fn bare_path(path: &str) -> &str {
    let path = path.trim_end_matches('/').trim_start_matches("/v1");
    // Cohere's SDK.
    path.strip_prefix("/v2").filter(|rest| *rest == "/rerank").unwrap_or(path)
}

/// Why a body with this `Content-Encoding` is refused, if it is. A compressed body's length would
/// tell the host about its text.
pub fn encoding_refusal(header: &[u8]) -> Option<String> {
    let codings = header.split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    let coding =
        codings.into_iter().find(|it| !it.is_empty() && !it.eq_ignore_ascii_case(b"identity"))?;
    // Only a name from our own list is repeated.
    let mut known = ["gzip", "x-gzip", "deflate", "br", "zstd", "compress"].into_iter();
    let name = known.find(|name| coding.eq_ignore_ascii_case(name.as_bytes())).unwrap_or("unknown");
    Some(format!("the body's `Content-Encoding` is {name}; send it uncompressed"))
}

/// An error in the shape of Anthropic's API, with our own `code` beside its type.
pub fn messages_error(status: u16, code: &str, message: &str) -> Value {
    let kind = match status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    json!({"type": "error", "error": {"type": kind, "message": message, "code": code}})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_real_encoding_is_refused_and_only_a_known_one_is_named() {
        assert_eq!([&b""[..], b"Identity"].map(encoding_refusal), [None, None]);
        assert!(encoding_refusal(b"identity, GZIP").unwrap().contains("is gzip"));
        assert!(encoding_refusal(b"s3cr3t").unwrap().contains("is unknown"));
    }
}
