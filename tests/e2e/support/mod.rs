pub mod balancer;
pub mod direct;
pub mod hub;
pub mod processes;
pub mod proxy;
mod rig;
pub mod stand_in;
pub mod store;

use std::{
    path::Path,
    process::{Command, Output},
    sync::Arc,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anchorite_client::{Call, Client, Events, TenantKeys};
use anchorite_protocol::{Grant, Isolation, Token};
use http_body_util::BodyExt;
pub use rig::{Plan, Rig};
use serde_json::{Value, json};

pub const PROGRAM: &str = env!("CARGO_BIN_EXE_anchorite");
pub const CHAT: &str = "/v1/chat/completions";

/// Runs `anchorite` in a folder. The arguments are split at spaces.
pub fn anchorite(folder: &Path, arguments: &str) -> Output {
    Command::new(PROGRAM).current_dir(folder).args(arguments.split(' ')).output().unwrap()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// A greedy request for exactly this many tokens.
pub fn prompt(content: &str, max_tokens: u32) -> Value {
    json!({
        "model": "tiny", "messages": [{"role": "user", "content": content}],
        "temperature": 0, "max_tokens": max_tokens, "ignore_eos": true, "logprobs": true,
    })
}

/// A request that keeps an engine busy for far longer than any test waits.
pub fn endless() -> Value {
    with(
        prompt("go on", 16000),
        json!({"n": 16, "stream": true, "temperature": 1, "logprobs": false}),
    )
}

/// A request with this text for each route other than the two of completions. It takes a rig
/// that has had [`Rig::add_encoders`].
pub fn other_routes(text: &str) -> Vec<(&'static str, Value)> {
    let messages = json!({"model": "tiny", "messages": [{"role": "user", "content": text}], "max_tokens": 30, "temperature": 0});
    let response = json!({"model": "tiny", "input": text, "instructions": text, "max_output_tokens": 30, "temperature": 0});
    let streamed = |request: &Value| with(request.clone(), json!({"stream": true}));
    let tokens = Vec::from_iter(text.bytes().map(|byte| u32::from(byte) + 3));
    vec![
        ("/v1/responses", streamed(&response)),
        ("/v1/responses", response),
        ("/v1/messages", streamed(&messages)),
        ("/v1/messages", messages.clone()),
        ("/v1/messages/count_tokens", messages),
        ("/v1/embeddings", json!({"model": "embedder", "input": [text, text]})),
        ("/v1/rerank", json!({"model": "reranker", "query": text, "documents": [text]})),
        ("/tokenize", json!({"model": "tiny", "prompt": text})),
        ("/detokenize", json!({"model": "tiny", "tokens": tokens})),
    ]
}

/// Sends each of [`other_routes`] as it is, and then with a fault.
pub async fn use_other_routes(client: &Arc<Client>, text: &str) {
    let faults =
        json!({"input": {text: text}, "messages": text, "documents": text, "tokens": text});
    for (path, request) in other_routes(text) {
        let response = client.send(&Call::post(path, &request)).await.unwrap();
        assert_eq!(response.status(), 200, "{path}");
        response.into_body().collect().await.unwrap();
        let (status, refusal) = post(client, path, &with(request, faults.clone())).await;
        assert!(status == 400 && !refusal.to_string().contains(text), "{path}: {refusal}");
    }
}

pub fn with(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

pub async fn call(client: &Arc<Client>, request: &Value) -> (u16, Value) {
    post(client, CHAT, request).await
}

pub async fn post(client: &Arc<Client>, path: &str, request: &Value) -> (u16, Value) {
    let response = client.send(&Call::post(path, request)).await.unwrap();
    let status = response.status().as_u16();
    (
        status,
        serde_json::from_slice(&response.into_body().collect().await.unwrap().to_bytes()).unwrap(),
    )
}

pub async fn ask(client: &Arc<Client>, request: &Value) -> Value {
    let (status, reply) = call(client, request).await;
    assert_eq!(status, 200, "{reply}");
    reply
}

/// Returns once the engine has taken the request.
pub async fn stream(client: &Arc<Client>, request: &Value) -> Events {
    let request = with(request.clone(), json!({"stream": true}));
    Events::new(client.send(&Call::post(CHAT, &request)).await.unwrap()).await.unwrap()
}

/// The choices of every chunk: all of a stream but its id and time.
pub async fn choices(mut events: Events) -> Result<Vec<Value>, anchorite_client::Error> {
    let mut all = Vec::new();
    while let Some(mut chunk) = events.next().await? {
        all.push(chunk["choices"].take());
    }
    Ok(all)
}

pub fn cached(reply: &Value) -> u64 {
    reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

pub fn unix_now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

pub fn grant() -> Grant {
    let (issued, isolation) = (unix_now(), Isolation::UNSHARED.into());
    Grant { user: "default".into(), issued, expires: issued + 600, isolation, boot: None }
}

pub fn token(keys: &TenantKeys) -> String {
    Token::sign(keys, &grant()).expose().into()
}

pub fn token_for(keys: &TenantKeys, user: &str) -> String {
    Token::sign(keys, &Grant { user: user.into(), ..grant() }).expose().into()
}

/// The limit only keeps a broken test from hanging; it is no measure of speed.
pub async fn eventually<T>(what: &str, mut found: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = found().await {
            return value;
        }
        assert!(started.elapsed() < Duration::from_secs(90), "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

pub async fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, async || holds().then_some(())).await;
}
