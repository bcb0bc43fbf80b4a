//! The page at `/`: its files, which anyone may fetch, and its two routes, which need a key.

use std::{sync::Arc, time::SystemTime};

use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::{
    Method, Request, StatusCode,
    header::{self, HeaderValue},
};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::task;

use super::reply::{Reply, boxed, failure, json_reply, refusal, text_reply};
use crate::{
    Call, Caller, Client, Error,
    client::Overview,
    receipt::{Flaw, Record, Texts, Transcript},
};

pub const STATE_PATH: &str = "/page/state";
pub const RECEIPT_PATH: &str = "/page/receipt";
pub const MAX_TEXTS_BYTES: usize = 32 << 20;
const MAX_LIST_BYTES: usize = 1 << 20;

/// With no trusted type, a string can never become markup or a script.
const CONTENT_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($kind:literal: $($name:literal)+;)+) => {
        &[$($((concat!("/page/", $name), $kind, include_str!(concat!("../../page/", $name))),)+)+]
    };
}

/// Each one's path, type and text.
const FILES: &[(&str, &str, &str)] = files! {
    "text/html; charset=utf-8": "index.html";
    "text/css; charset=utf-8": "style.css";
    "image/svg+xml": "icon.svg";
    "text/javascript; charset=utf-8":
        "account.js" "api.js" "chat.js" "dom.js" "main.js" "markdown.js" "proof.js" "reply.js";
};

pub fn file<B>(request: &Request<B>) -> Option<Reply> {
    let (_, kind, text) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => return None,
        "/" => &FILES[0],
        path => FILES[1..].iter().find(|file| file.0 == path)?,
    };
    Some(guarded(text_reply(StatusCode::OK, kind, (*text).into())))
}

fn guarded(mut reply: Reply) -> Reply {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    reply.headers_mut().extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
    reply
}

/// `page/state.d.ts` gives its fields.
pub async fn state(
    client: &Arc<Client>,
    caller: &Caller,
    is_gateway: bool,
) -> Result<Reply, Reply> {
    let user = caller.user(&client.keys());
    let mut state = match client.overview().await {
        Ok(Overview { boot, key, usage }) => {
            // The cell judges the caller here, so one who is revoked is shown nothing.
            let models = models(client, caller).await?;
            let (mut key, mut usage) = (json!(key), usage.map(|it| it.users));
            // These would show what a gateway's other users do.
            if is_gateway {
                key.as_object_mut().map(|key| key.remove("blocks"));
                usage
                    .iter_mut()
                    .for_each(|rows| rows.retain(|row| row.user.is_some() && row.user == user));
            }
            json!({
                "verdict": "verified", "appraisal": boot.appraisal().to_json(),
                "models": models, "key": key, "usage": usage,
            })
        }
        Err(Error::Refused(it)) => json!({"verdict": "refused", "appraisal": it.to_json()}),
        Err(error) => {
            let verdict = if error.is_distrust() { "refused" } else { "unreachable" };
            json!({"verdict": verdict, "message": error.to_string()})
        }
    };
    state["endpoint"] = client.endpoint.to_string().into();
    state["tenant"] = json!(client.keys().tenant_id());
    state["user"] = user.into();
    Ok(guarded(json_reply(StatusCode::OK, &state)))
}

async fn models(client: &Arc<Client>, caller: &Caller) -> Result<Value, Reply> {
    let list =
        Call { method: Method::GET, body: Bytes::new(), ..Call::post("/v1/models", &Value::Null) };
    let response = client.send_as(caller, &list).await.map_err(|error| failure(&error))?;
    if !response.status().is_success() {
        return Err(response.map(boxed));
    }
    let body = Limited::new(response.into_body(), MAX_LIST_BYTES).collect().await.ok();
    let list = body.and_then(|body| serde_json::from_slice::<Value>(&body.to_bytes()).ok());
    let models = list.and_then(|mut list| list.get_mut("data").map(Value::take));
    models.ok_or_else(|| failure(&Error::Malformed("a list of models")))
}

#[derive(Deserialize)]
struct Exchange {
    request: String,
    reply: String,
}

/// Checks a reply's receipt as `receipt check` would, and gives the file to save.
pub async fn receipt(client: &Client, body: Bytes) -> Result<Reply, Reply> {
    let bad = |message: &str| refusal(StatusCode::BAD_REQUEST, "invalid_receipt", message);
    let flawed = |flaw: Flaw| bad(&flaw.to_string());
    let Exchange { request, reply } = serde_json::from_slice(&body)
        .map_err(|_| bad("expected JSON with the text of a `request` and its `reply`"))?;
    let reply = Transcript::of(reply.as_bytes()).map_err(flawed)?;
    let receipt = reply.receipt_any().unwrap_or(Err(Flaw::Missing)).map_err(flawed)?;
    let (id, verdicts) = (receipt.statement.reply_id(), client.verdicts());
    let boot = verdicts.boot(receipt.statement.boot_ca).await;
    let boot =
        boot.ok_or_else(|| bad("the receipt is from a boot that this proxy has not verified"))?;
    let checked = task::spawn_blocking(move || {
        let record = Record::new(receipt, boot.attestation().clone());
        let texts = Texts { request: Some(request.as_bytes()), reply: Some(&reply) };
        let verdict = record.check(texts, &verdicts.policy, SystemTime::now());
        json!({
            "id": id, "accepted": verdict.accepted(), "simulated": verdict.appraisal().simulated(),
            "reasons": verdict.to_json()["reasons"], "record": format!("{:#}\n", json!(record)),
        })
    });
    let checked = checked.await.map_err(|_| bad("the receipt could not be checked"))?;
    Ok(guarded(json_reply(StatusCode::OK, &checked)))
}
