//! `/healthz` and `/metrics`. They change nothing, and need no key.

use std::{convert::Infallible, future::ready, io, sync::Arc, time::Duration};

use hyper::{Request, StatusCode};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::Semaphore,
    time,
};

use super::{
    connection,
    listener::{Listener, Stream},
    reply::{Reply, json_reply, refusal, text_reply},
};
use crate::Client;

pub const HEALTH_PATH: &str = "/healthz";
pub const METRICS_PATH: &str = "/metrics";
/// For a probe or a scrape, from start to end.
const WAIT: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS: usize = 64;

pub fn answer<B>(client: &Client, request: &Request<B>) -> Reply {
    match request.uri().path() {
        HEALTH_PATH => json_reply(StatusCode::OK, &json!({"status": "ok"})),
        METRICS_PATH => text_reply(StatusCode::OK, "text/plain; version=0.0.4", client.metrics()),
        _ => refusal(StatusCode::NOT_FOUND, "unknown_url", "try /metrics or /healthz"),
    }
}

/// This listener may face a network, so its connections are few and short.
pub async fn serve(listener: Option<Listener>, client: Arc<Client>) -> Infallible {
    let Some(listener) = listener else { return std::future::pending().await };
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let permit = permits.clone().acquire_owned().await;
        let (stream, client) = (listener.accept().await, client.clone());
        let served =
            connection::serve(stream, WAIT, move |request| ready(answer(&client, &request)));
        tokio::spawn(async move { (time::timeout(WAIT, served).await, drop(permit)) });
    }
}

pub async fn probe(connect: impl Future<Output = io::Result<impl Stream>>) -> io::Result<()> {
    let ask = async {
        let (mut proxy, mut status) = (connect.await?, [0; 12]);
        proxy.write_all(format!("GET {HEALTH_PATH} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        proxy.read_exact(&mut status).await?;
        let stranger = || io::Error::other("something else answers there");
        status.ends_with(b" 200").then_some(()).ok_or_else(stranger)
    };
    time::timeout(WAIT, ask).await?
}
