//! Checks an application's request, and passes it on.

use std::{sync::Arc, time::Duration};

use anchorite_protocol::{
    Hex, MAX_BODY_BYTES,
    http::encoding_refusal,
    receipt_start::{START_HEADER, Start},
};
use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{HeaderMap, Method, Request, StatusCode, body::Incoming, header};
use tokio::time;

use super::{
    callers::Callers,
    cors::{self, Origins},
    hosts::{Host, Hosts},
    keeping::{Keeper, Pending, StreamKeeper},
    monitor::{self, HEALTH_PATH, METRICS_PATH},
    page,
    reply::{ErrorShape, Reply, boxed, failure, refusal},
    report::Reporter,
};
use crate::{Call, Caller, Client, padding::PADDING_HEADER};

pub struct Forwarder {
    pub client: Arc<Client>,
    pub callers: Callers,
    pub keeper: Option<Arc<Keeper>>,
    /// With the series in which this proxy's receipts are numbered.
    pub stream_keeper: Option<(Arc<StreamKeeper>, Hex<16>)>,
    /// `None` where no web page can pose as another: on a Unix socket, or behind a certificate.
    pub hosts: Option<Hosts>,
    pub origins: Origins,
    /// False where others can reach the proxy.
    pub offers_metrics: bool,
    pub body_wait: Duration,
    pub reporter: Arc<Reporter>,
}

impl Forwarder {
    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Reply {
        let host = self.hosts.as_ref().map_or(Host::Allowed, |hosts| hosts.judge(&request));
        let (errors, origin) = (ErrorShape::at(request.uri().path()), self.origins.of(&request));
        let reply = match (request.uri().path(), host) {
            (HEALTH_PATH, _) => return monitor::answer(&self.client, &request),
            (METRICS_PATH, _) if !self.offers_metrics => refusal(
                StatusCode::NOT_FOUND,
                "unknown_url",
                "a gateway offers metrics only on --monitor",
            ),
            (METRICS_PATH, Host::Allowed) => return monitor::answer(&self.client, &request),
            (METRICS_PATH, _) | (_, Host::Refused) => {
                discard(request.into_body()).await;
                let message = "the proxy does not answer to the name in `Host`; \
                               use its address, or list the name with --allow-host";
                refusal(StatusCode::FORBIDDEN, "host_not_allowed", message)
            }
            _ => match page::file(&request).or_else(|| self.origins.preflight(&request)) {
                Some(reply) => reply,
                None => self.admit(request, host).await.unwrap_or_else(|refusal| refusal),
            },
        };
        let mut reply = self.reporter.follow(errors.apply(reply));
        origin.into_iter().for_each(|origin| cors::share(&mut reply, origin));
        reply
    }

    async fn admit(&self, request: Request<Incoming>, host: Host) -> Result<Reply, Reply> {
        let caller = match self.callers.identify(request.headers()).await {
            Ok(caller) => caller,
            Err(refusal) => {
                discard(request.into_body()).await;
                return Err(refusal);
            }
        };
        if host == Host::Unlisted {
            self.reporter.unlisted_host();
        }
        match (request.method(), request.uri().path()) {
            (&Method::GET, page::STATE_PATH) => {
                page::state(&self.client, &caller, self.callers.is_gateway).await
            }
            (&Method::POST, page::RECEIPT_PATH) => {
                let (head, body) = request.into_parts();
                let texts = read_body(&head.headers, body, page::MAX_TEXTS_BYTES, self.body_wait);
                page::receipt(&self.client, texts.await?).await
            }
            _ => Ok(self.forward(&caller, read_call(request, self.body_wait).await?).await),
        }
    }

    async fn forward(&self, caller: &Caller, mut call: Call) -> Reply {
        let keeper = self.keeper.clone().filter(|_| call.method == Method::POST);
        let (stream_keeper, series) =
            self.stream_keeper.clone().filter(|_| keeper.is_some()).unzip();
        call.receipt |= keeper.is_some();
        let mut response = match self.client.send_numbered(caller, series, &call).await {
            Ok(response) => response,
            Err(error) => return failure(&error),
        };
        response.headers_mut().remove(header::CONNECTION);
        response.headers_mut().remove(PADDING_HEADER);
        // The first release's cell signs none.
        let start = response.headers_mut().remove(START_HEADER);
        let numbered = stream_keeper.zip(start.and_then(|it| Start::from_header(it.as_bytes())));
        match keeper.filter(|_| response.status().is_success()) {
            Some(keeper) => {
                let boot = response.extensions_mut().remove().expect("a response names its boot");
                let (reporter, errors) = (self.reporter.clone(), ErrorShape::at(&call.path));
                Pending { keeper, numbered, boot, request: call.body, errors, reporter }
                    .relay(response)
                    .await
            }
            None => response.map(boxed),
        }
    }
}

async fn read_call(request: Request<Incoming>, wait: Duration) -> Result<Call, Reply> {
    let (head, body) = request.into_parts();
    let body = read_body(&head.headers, body, MAX_BODY_BYTES, wait).await?;
    Call::from_http(head.method, head.uri.path(), &head.headers, body)
        .map_err(|message| refusal(StatusCode::BAD_REQUEST, "invalid_header", &message))
}

async fn read_body(
    headers: &HeaderMap,
    mut body: Incoming,
    limit: usize,
    wait: Duration,
) -> Result<Bytes, Reply> {
    let mut encodings = headers.get_all(header::CONTENT_ENCODING).iter();
    if let Some(message) = encodings.find_map(|value| encoding_refusal(value.as_bytes())) {
        discard(body).await;
        return Err(refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unsupported_encoding", &message));
    }
    let Ok(read) = time::timeout(wait, Limited::new(&mut body, limit).collect()).await else {
        let message = "the body did not arrive within a minute";
        return Err(refusal(StatusCode::REQUEST_TIMEOUT, "request_timeout", message));
    };
    match read {
        Ok(body) => Ok(body.to_bytes()),
        Err(error) if error.is::<LengthLimitError>() => {
            discard(body).await;
            let message = format!("the body is larger than {limit} bytes");
            Err(refusal(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", &message))
        }
        Err(_) => Err(refusal(StatusCode::BAD_REQUEST, "incomplete_body", "the body ended early")),
    }
}

/// Most clients read no reply until they have sent their whole body.
async fn discard(mut body: Incoming) {
    let _ = time::timeout(Duration::from_secs(2), async {
        while let Some(Ok(_)) = body.frame().await {}
    })
    .await;
}
