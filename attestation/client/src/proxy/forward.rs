//! Checks an application's request, and passes it on.

use std::{sync::Arc, time::Duration};

use anchorite_protocol::{
    CLOCK_HEADER, Hex, MAX_BODY_BYTES, bearer,
    http::{API_KEY_HEADER, encoding_refusal},
    receipt::RECEIPT_HEADER,
    sha256,
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{Method, Request, StatusCode, body::Incoming, header};
use subtle::ConstantTimeEq;
use tokio::time;

use super::{
    hosts::{Host, Hosts},
    keeping::{Keeper, Pending},
    monitor::{self, HEALTH_PATH, METRICS_PATH},
    reply::{ErrorShape, Reply, boxed, failure, refusal},
    report::Reporter,
};
use crate::{Call, Client, padding::PADDING_HEADER};

pub struct Forwarder {
    pub client: Arc<Client>,
    pub key_hash: Hex<32>,
    pub keeper: Option<Arc<Keeper>>,
    /// `None` on a Unix socket, which no web page can reach.
    pub hosts: Option<Hosts>,
    pub body_wait: Duration,
    pub reporter: Arc<Reporter>,
}

impl Forwarder {
    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let host = self.hosts.as_ref().map_or(Host::Allowed, |hosts| hosts.judge(&request));
        let errors = ErrorShape::at(request.uri().path());
        let reply = match (request.uri().path(), host) {
            (HEALTH_PATH, _) | (METRICS_PATH, Host::Allowed) => {
                return monitor::answer(&self.client, &request);
            }
            (METRICS_PATH, _) | (_, Host::Refused) => {
                discard(request.into_body()).await;
                let message = "the proxy does not answer to the name in `Host`; \
                               use its address, or list the name with --allow-host";
                refusal(StatusCode::FORBIDDEN, "host_not_allowed", message)
            }
            _ if !self.has_key(&request) => {
                discard(request.into_body()).await;
                let message = "this is not the proxy's API key";
                refusal(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
            }
            _ => {
                if host == Host::Unlisted {
                    self.reporter.unlisted_host();
                }
                match read_call(request, self.body_wait).await {
                    Ok(call) => self.forward(call).await,
                    Err(refusal) => refusal,
                }
            }
        };
        self.reporter.follow(errors.apply(reply))
    }

    fn has_key(&self, request: &Request<Incoming>) -> bool {
        let bearer = request.headers().get(header::AUTHORIZATION).and_then(bearer);
        let plain = request.headers().get(API_KEY_HEADER).map(|key| key.as_bytes());
        let mut given = bearer.map(str::as_bytes).into_iter().chain(plain);
        given.any(|key| sha256(key).0.ct_eq(&self.key_hash.0).into())
    }

    async fn forward(&self, mut call: Call) -> Reply {
        let keeper = self.keeper.clone().filter(|_| call.method == Method::POST);
        call.receipt |= keeper.is_some();
        let mut response = match self.client.send(&call).await {
            Ok(response) => response,
            Err(error) => return failure(&error),
        };
        response.headers_mut().remove(header::CONNECTION);
        response.headers_mut().remove(PADDING_HEADER);
        match keeper.filter(|_| response.status().is_success()) {
            Some(keeper) => {
                let boot = response.extensions_mut().remove().expect("a response names its boot");
                let (reporter, errors) = (self.reporter.clone(), ErrorShape::at(&call.path));
                Pending { keeper, boot, request: call.body, errors, reporter }.relay(response).await
            }
            None => response.map(boxed),
        }
    }
}

async fn read_call(request: Request<Incoming>, wait: Duration) -> Result<Call, Reply> {
    let (head, mut body) = request.into_parts();
    let mut encodings = head.headers.get_all(header::CONTENT_ENCODING).iter();
    if let Some(message) = encodings.find_map(|value| encoding_refusal(value.as_bytes())) {
        discard(body).await;
        return Err(refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding", &message));
    }
    let bad = |code, message: &str| refusal(StatusCode::BAD_REQUEST, code, message);
    let Ok(read) = time::timeout(wait, Limited::new(&mut body, MAX_BODY_BYTES).collect()).await
    else {
        let message = "the body did not arrive within a minute";
        return Err(refusal(StatusCode::REQUEST_TIMEOUT, "request_timeout", message));
    };
    let body = match read {
        Ok(body) => body.to_bytes(),
        Err(error) if error.is::<LengthLimitError>() => {
            discard(body).await;
            let message = format!("the body is larger than {MAX_BODY_BYTES} bytes");
            return Err(refusal(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", &message));
        }
        Err(_) => return Err(bad("incomplete_body", "the body ended early")),
    };
    // A base URL works with or without its `/v1`.
    let path = head.uri.path();
    let path = format!("/v1{}", path.strip_prefix("/v1").unwrap_or(path));
    let header = |name| head.headers.get(name).map(|value| value.to_str().unwrap_or_default());
    // What is no number goes on as zero, for the cell to refuse.
    let clock = header(CLOCK_HEADER).map(|text| Duration::from_millis(text.parse().unwrap_or(0)));
    let Ok(receipt) = header(RECEIPT_HEADER).map_or(Ok(false), str::parse) else {
        return Err(bad("invalid_header", &format!("`{RECEIPT_HEADER}` must be true or false")));
    };
    Ok(Call { method: head.method, path, body, clock, receipt })
}

/// Most clients read no reply until they have sent their whole body.
async fn discard(mut body: Incoming) {
    let _ = time::timeout(Duration::from_secs(2), async {
        while let Some(Ok(_)) = body.frame().await {}
    })
    .await;
}
