//! Pads requests, since TLS shows the length of what it carries.

use anchorite_protocol::MAX_BODY_BYTES;
use bytes::Bytes;
use hyper::{Request, header::HeaderValue};

const SMALLEST_BODY: usize = 1024;
/// Room for a token with the longest user name, each byte of it escaped.
const HEAD_BYTES: usize = 4096;
/// A cell ignores it in a request, and pads the heads of its own responses with it.
pub const PADDING_HEADER: &str = "anchorite-padding";

/// Trailing spaces leave JSON as it is, and leave only a power of two to be seen on the wire.
pub fn padded_body(body: &[u8]) -> Bytes {
    let mut padded = body.to_vec();
    if (1..MAX_BODY_BYTES).contains(&body.len()) {
        padded.resize(body.len().next_power_of_two().clamp(SMALLEST_BODY, MAX_BODY_BYTES), b' ');
    }
    padded.into()
}

/// A head travels alone, and its length would show the route, the options and the user's name.
/// The request must have all its other headers, `Content-Length` included.
pub fn pad_head<B>(request: &mut Request<B>) {
    let line = format!("{} {} HTTP/1.1\r\n", request.method(), request.uri());
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    let headers: usize = headers.chain([PADDING_HEADER.len()]).map(|it| it + ": \r\n".len()).sum();
    let length = line.len() + headers + "\r\n".len();
    let padding = "0".repeat(length.next_multiple_of(HEAD_BYTES) - length);
    let padding = HeaderValue::try_from(padding).expect("digits are a header's value");
    request.headers_mut().insert(PADDING_HEADER, padding);
}
