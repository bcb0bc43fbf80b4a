//! A plain OpenAI endpoint on loopback, for programs that know nothing of attestation.

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use anchorite_protocol::{CLOCK_HEADER, Hex, MAX_BODY_BYTES, random, sha256};
use bytes::Bytes;
use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use hyper::{
    Request, Response, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
    service::service_fn,
};
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto,
};
use serde_json::json;
use subtle::ConstantTimeEq;
use tokio::{net::TcpListener, time};

use crate::{Call, Client, Error};

type Reply = Response<Either<Incoming, Full<Bytes>>>;

pub struct Proxy {
    listener: TcpListener,
    address: SocketAddr,
    api_key: String,
}

impl Proxy {
    /// Any user of a machine can reach its loopback, so the proxy has an API key of its own.
    /// Without one given, it makes one.
    pub async fn bind(address: SocketAddr, api_key: Option<String>) -> io::Result<Self> {
        if !address.ip().is_loopback() {
            return Err(io::Error::other(
                "the proxy speaks plain HTTP, so it listens only on loopback",
            ));
        }
        let listener = TcpListener::bind(address).await?;
        let api_key = api_key.unwrap_or_else(|| format!("sk-proxy-{}", Hex(random::<16>())));
        Ok(Self { address: listener.local_addr()?, listener, api_key })
    }

    pub fn base_url(&self) -> String {
        format!("http://{}/v1", self.address)
    }

    pub fn api_key(&self) -> &str {
        &self.api_key
    }

    pub async fn serve(self, client: Arc<Client>) -> Infallible {
        let key_hash = sha256(self.api_key.as_bytes());
        loop {
            let Ok((stream, _)) = self.listener.accept().await else {
                time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let _ = stream.set_nodelay(true);
            let client = client.clone();
            let service = service_fn(move |request| {
                let client = client.clone();
                async move { Ok::<_, Infallible>(forward(&client, key_hash, request).await) }
            });
            tokio::spawn(async move {
                let mut builder = auto::Builder::new(TokioExecutor::new());
                builder
                    .http1()
                    .timer(TokioTimer::new())
                    .header_read_timeout(Duration::from_secs(120));
                let _ = builder.serve_connection(TokioIo::new(stream), service).await;
            });
        }
    }
}

async fn forward(client: &Arc<Client>, key_hash: Hex<32>, request: Request<Incoming>) -> Reply {
    let (head, mut body) = request.into_parts();
    let given = head
        .headers
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.split_once(' '));
    let given = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    if !given.is_some_and(|(_, key)| sha256(key.trim().as_bytes()).0.ct_eq(&key_hash.0).into()) {
        discard(body).await;
        return refusal(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            "this is not the proxy's API key",
        );
    }
    let body = match Limited::new(&mut body, MAX_BODY_BYTES).collect().await {
        Ok(body) => body.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => {
            discard(body).await;
            let message = format!("the body is larger than {MAX_BODY_BYTES} bytes");
            return refusal(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", &message);
        }
        Err(_) => {
            return refusal(StatusCode::BAD_REQUEST, "incomplete_body", "the body ended early");
        }
    };
    // A base URL works with or without its `/v1`.
    let path = head.uri.path();
    let path = format!("/v1{}", path.strip_prefix("/v1").unwrap_or(path));
    // What is no number goes on as zero, for the cell to refuse.
    let milliseconds = |value: &HeaderValue| value.to_str().ok()?.parse().ok();
    let clock = head
        .headers
        .get(CLOCK_HEADER)
        .map(|value| Duration::from_millis(milliseconds(value).unwrap_or(0)));
    match client.send(&Call { method: head.method, path, body, clock }).await {
        Ok(mut response) => {
            response.headers_mut().remove(header::CONNECTION);
            response.map(Either::Left)
        }
        Err(error) => {
            let (status, code) = match error {
                Error::Refused(_) | Error::Certificate => {
                    (StatusCode::BAD_GATEWAY, "attestation_refused")
                }
                Error::Status { status: 429, .. } => {
                    (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded")
                }
                _ => (StatusCode::BAD_GATEWAY, "appliance_unreachable"),
            };
            refusal(status, code, &error.to_string())
        }
    }
}

/// Most clients read no reply until they have sent their whole body.
async fn discard(mut body: Incoming) {
    let _ = time::timeout(Duration::from_secs(2), async {
        while let Some(Ok(_)) = body.frame().await {}
    })
    .await;
}

fn refusal(status: StatusCode, code: &str, message: &str) -> Reply {
    let kind = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
    let body = json!({"error": {"message": message, "type": kind, "param": null, "code": code}});
    let mut reply = Response::new(Either::Right(Full::from(body.to_string())));
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if status == StatusCode::TOO_MANY_REQUESTS {
        reply.headers_mut().insert(header::RETRY_AFTER, 1.into());
    }
    reply
}
