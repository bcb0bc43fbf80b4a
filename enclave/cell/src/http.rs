//! Bounded request bodies, and replies.

use std::{
    convert::Infallible,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use anchorite_api::ApiError;
use anchorite_protocol::DRAINING_HEADER;
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    StatusCode,
    body::{Body as _, Frame, Incoming},
    header::{self, HeaderValue},
};
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc, time};

use crate::memory::Charge;

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<Body>;

const BODY_WAIT: Duration = Duration::from_secs(60);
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

/// An error, and what its response's headers say about trying again.
pub struct Failure {
    pub error: ApiError,
    pub draining: bool,
    retry_after: Option<Duration>,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self { error, draining: false, retry_after: None }
    }
}

impl Failure {
    pub fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        ApiError::new(status, code, message).into()
    }

    pub fn over_quota(quota: &str, wait: Duration) -> Self {
        let seconds = whole_seconds(wait);
        let message = format!("the tenant is over its quota of {quota}; try again in {seconds} s");
        Self { retry_after: Some(wait), ..Self::new(429, "rate_limit_exceeded", message) }
    }

    pub fn unavailable(code: &'static str, message: &str) -> Self {
        Self { retry_after: Some(Duration::ZERO), ..Self::new(503, code, message) }
    }

    pub fn internal() -> Self {
        Self::new(500, "internal_error", "the request could not be prepared")
    }

    /// Only for a request that has not started.
    pub fn draining() -> Self {
        let message = "this cell is ending, and has not started the request; send it again";
        Self { draining: true, ..Self::unavailable("draining", message) }
    }

    pub fn response(&self, body: Bytes) -> Response {
        let mut response = json(body);
        *response.status_mut() =
            StatusCode::from_u16(self.error.status()).unwrap_or(StatusCode::BAD_REQUEST);
        let seconds = self.retry_after.map(whole_seconds);
        response.headers_mut().extend(seconds.map(|seconds| (header::RETRY_AFTER, seconds.into())));
        if self.draining {
            response.headers_mut().insert(DRAINING_HEADER, HeaderValue::from_static("true"));
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }
}

fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs() + 1
}

/// A body that may be large is charged as it comes.
pub async fn read_body(
    request: Request,
    limit: usize,
    mut memory: Option<&mut Charge>,
) -> Result<Vec<u8>, Failure> {
    let too_large =
        || Failure::new(413, "request_too_large", format!("the body is larger than {limit} bytes"));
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
