//! One request and its reply. Its only way out is the client, which sends nothing unverified.

use std::{collections::BTreeMap, sync::Arc};

use anchorite_client::{Call, Caller, Error};
use anchorite_protocol::{bearer, http::API_KEY_HEADER};
use anyhow::{Context, anyhow};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{HeaderMap, Method, body::Incoming, header::AUTHORIZATION};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::{Mutex, watch};

use crate::{Failure, Session, parse};

#[derive(Deserialize)]
struct Head {
    method: String,
    path: String,
    headers: BTreeMap<String, String>,
}

#[derive(Clone, Default)]
pub struct Exchange {
    body: Arc<Mutex<Option<Incoming>>>,
    cancelled: watch::Sender<bool>,
}

impl Exchange {
    /// `head` has the request's `method`, `path` and `headers`. Returns the reply's `status` and `headers`.
    pub async fn send(
        self,
        session: Session,
        head: String,
        body: Vec<u8>,
    ) -> Result<String, Failure> {
        let Head { method, path, headers } = parse(&head)?;
        let method = Method::try_from(&*method).context("the request's method")?;
        let headers: HeaderMap = headers
            .into_iter()
            .filter_map(|(name, value)| {
                Some((name.parse::<hyper::header::HeaderName>().ok()?, value.parse().ok()?))
            })
            .collect();
        let call = Call::from_http(method, &path, &headers, body.into())
            .map_err(|cause| anyhow!(cause))?;
        // An SDK insists on an API key. Only one of the tenant's tokens means anything, or leaves here.
        let given = [
            headers.get(AUTHORIZATION).and_then(bearer),
            headers.get(API_KEY_HEADER).and_then(|it| it.to_str().ok()),
        ];
        let token = given
            .into_iter()
            .flatten()
            .find(|key| key.starts_with("anc1.") || key.starts_with("anc2."));
        self.unless_cancelled(async {
            let (mut slot, client) = (self.body.lock().await, &session.client);
            let response = match token {
                Some(token) => client.send_as(&Caller::Token(token.into()), &call).await?,
                None => client.send(&call).await?,
            };
            let (head, body) = response.into_parts();
            *slot = Some(body);
            let headers = head
                .headers
                .iter()
                .filter(|(name, _)| !["connection", "anchorite-padding"].contains(&name.as_str()));
            let headers = Vec::from_iter(
                headers.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?))),
            );
            Ok(json!({"status": head.status.as_u16(), "headers": headers}).to_string())
        })
        .await
    }

    /// The reply's next bytes, or none at its end.
    pub async fn read(self) -> Result<Bytes, Failure> {
        self.unless_cancelled(async {
            let mut slot = self.body.lock().await;
            while let Some(body) = &mut *slot
                && let Some(frame) = body.frame().await
            {
                match frame.map_err(Error::Interrupted)?.into_data() {
                    Ok(bytes) if !bytes.is_empty() => return Ok(bytes),
                    _ => {}
                }
            }
            Ok(Bytes::new())
        })
        .await
    }

    /// Closes the connection unless the reply is whole, which stops the work in the cell.
    pub fn cancel(&self) {
        self.cancelled.send_replace(true);
        self.drop_body();
    }

    /// If a read has the body, that read comes here next.
    fn drop_body(&self) {
        drop(self.body.try_lock().map(|mut slot| slot.take()));
    }

    async fn unless_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let mut cancelled = self.cancelled.subscribe();
        let outcome = tokio::select! {
            biased;
            _ = cancelled.wait_for(|&it| it) => Err(Failure::cancelled()),
            outcome = work => outcome,
        };
        if *cancelled.borrow() {
            self.drop_body();
        }
        outcome
    }
}
