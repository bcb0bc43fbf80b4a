//! Bounded request bodies, and replies.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use anchorite_protocol::{DRAINING_HEADER, http::encoding_refusal};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    StatusCode,
    body::{Body as _, Frame, Incoming},
    header::{self, HeaderValue},
};
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc, time};

use crate::{
    failure::{Failure, whole_seconds},
    memory::Charge,
};

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Body>;

pub const BODY_WAIT: Duration = Duration::from_secs(60);
/// A client that takes nothing of its reply for this long has left.
pub const WRITE_WAIT: Duration = Duration::from_secs(15);

/// An empty piece ends it.
pub struct Body(mpsc::Receiver<Bytes>);

impl hyper::body::Body for Body {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(context).map(|piece| {
            piece.filter(|piece| !piece.is_empty()).map(|piece| Ok(Frame::data(piece)))
        })
    }
}

/// Feeds a reply's body.
pub struct Writer(mpsc::Sender<Bytes>);

impl Writer {
    /// `None` if the client has left.
    pub async fn write(&self, piece: Bytes) -> Option<()> {
        self.0.send_timeout(piece, WRITE_WAIT).await.ok()
    }

    /// Ends the body, and waits until all of it has been taken.
    pub async fn finish(self) -> Option<()> {
        self.write(Bytes::new()).await?;
        time::timeout(WRITE_WAIT, self.abandoned()).await.ok()
    }

    pub async fn abandoned(&self) {
        self.0.closed().await;
    }
}

pub fn open(content_type: &'static str, length: Option<usize>) -> (Writer, Response) {
    let (writer, pieces) = mpsc::channel(1);
    let mut response = Response::new(Body(pieces));
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.extend(length.map(|length| (header::CONTENT_LENGTH, length.into())));
    (Writer(writer), response)
}

pub fn json(body: impl Into<Bytes>) -> Response {
    let body = body.into();
    let (writer, response) = open("application/json", Some(body.len()));
    let _ = writer.0.try_send(body);
    response
}

pub fn refusal(failure: &Failure, body: Bytes) -> Response {
    let mut response = json(body);
    *response.status_mut() =
        StatusCode::from_u16(failure.error.status()).unwrap_or(StatusCode::BAD_REQUEST);
    let seconds = failure.retry_after.map(whole_seconds);
    response.headers_mut().extend(seconds.map(|seconds| (header::RETRY_AFTER, seconds.into())));
    if failure.draining {
        response.headers_mut().insert(DRAINING_HEADER, HeaderValue::from_static("true"));
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

/// With `memory`, the body is charged to that budget as it arrives.
pub async fn read_body(
    request: Request,
    limit: usize,
    mut memory: Option<&mut Charge>,
) -> Result<Vec<u8>, Failure> {
    let too_large =
        || Failure::new(413, "request_too_large", format!("the body is larger than {limit} bytes"));
    let mut encodings = request.headers().get_all(header::CONTENT_ENCODING).iter();
    if let Some(message) = encodings.find_map(|value| encoding_refusal(value.as_bytes())) {
        return Err(Failure::new(415, "unsupported_encoding", message));
    }
    let mut incoming = request.into_body();
    let announced = incoming.size_hint().lower();
    if announced > limit as u64 {
        return Err(too_large());
    }
    let read = async {
        let mut body = Vec::new();
        while let Some(frame) = incoming.frame().await {
            let frame =
                frame.map_err(|_| Failure::new(400, "incomplete_body", "the body ended early"))?;
            let Ok(piece) = frame.into_data() else { continue };
            let length = body.len() + piece.len();
            if length > limit {
                return Err(too_large());
            } else if length > body.capacity() {
                let fits = length <= announced as usize;
                let capacity = if fits { announced as usize } else { length.next_power_of_two() };
                memory.as_mut().map(|memory| memory.resize(capacity)).transpose()?;
                body.reserve_exact(capacity - body.len());
            }
            body.extend_from_slice(&piece);
        }
        Ok(body)
    };
    time::timeout(BODY_WAIT, read).await.unwrap_or_else(|_| {
        Err(Failure::new(408, "request_timeout", "the body did not arrive within a minute"))
    })
}

/// Reads one of Anchorite's own small messages. `shape` is shown if it does not parse.
pub async fn read_json<T: DeserializeOwned>(request: Request, shape: &str) -> Result<T, Failure> {
    serde_json::from_slice(&read_body(request, 1024, None).await?)
        .map_err(|_| Failure::new(400, "invalid_body", format!("the body must be {shape}")))
}
