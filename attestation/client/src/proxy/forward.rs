//! Checks an application's request, and passes it on.

use std::{sync::Arc, time::Duration};

use anchorite_protocol::{
    CLOCK_HEADER, Hex, MAX_BODY_BYTES,
    http::encoding_refusal,
    receipt::RECEIPT_HEADER,
    receipt_start::{START_HEADER, Start},
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{Method, Request, StatusCode, body::Incoming, header};
use tokio::time;

use super::{
    callers::Callers,
    cors::{self, Origins},
    hosts::{Host, Hosts},
    keeping::{Keeper, Pending, StreamKeeper},
    monitor::{self, HEALTH_PATH, METRICS_PATH},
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
            _ => match self.origins.preflight(&request) {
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
        Ok(self.forward(&caller, read_call(request, self.body_wait).await?).await)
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
