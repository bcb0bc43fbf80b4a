//! The tenant's side: the library, the proxy and the one-off commands.

mod commands;
mod connections;
mod listening;
mod relay;
mod reloading;
mod trust;

use std::fs;

use anchorite_protocol::KeyStatus;
use serde_json::Value;

use crate::support::{CHAT, Rig, prompt, proxy::RunningProxy};

const SECRET: &str = "the merger closes on Friday";

fn proxy_log(rig: &Rig) -> String {
    fs::read_to_string(rig.path("proxy.log")).unwrap_or_default()
}

/// `ok`, or the error's code.
async fn outcome(request: reqwest::RequestBuilder) -> String {
    let body = request.send().await.unwrap().bytes().await.unwrap();
    let reply: Value = serde_json::from_slice(&body).unwrap();
    reply["error"]["code"].as_str().unwrap_or("ok").into()
}

async fn chat(proxy: &RunningProxy) -> String {
    outcome(proxy.post(CHAT, &prompt(SECRET, 1))).await
}

fn http() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

async fn scrape(address: &str) -> String {
    http().get(format!("http://{address}/metrics")).send().await.unwrap().text().await.unwrap()
}

fn sample(page: &str, name: &str) -> u64 {
    let value =
        page.lines().find_map(|line| line.strip_prefix(&format!("anchorite_proxy_{name} ")));
    value.unwrap_or_else(|| panic!("no {name} in {page}")).parse().unwrap()
}

async fn key_status(rig: &Rig) -> KeyStatus {
    rig.attested(0).await.unwrap().key_status(&rig.keys(0)).await.unwrap()
}

/// The rig's policy, but for another model.
fn other_models_policy(rig: &Rig) -> String {
    let policy = fs::read_to_string(rig.path("policy.toml")).unwrap();
    policy.replace(rig.ready["model_digest"].as_str().unwrap(), &"ab".repeat(32))
}
