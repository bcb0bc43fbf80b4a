//! Each quota refuses with 429 and `Retry-After`, touches no other tenant, and cannot be spent by strangers.

use std::time::Duration;

use anchorite_protocol::{ATTEST_PATH, Hex, PROOF_HEADER, Proof, Purpose};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
};

use crate::support::{
    CHAT, Plan, Rig, ask, call,
    direct::{Answer, Direct},
    endless, eventually, prompt, stream, text, token, unix_now,
};

/// The first tenant has this quota, and the second is the control.
fn limited(quota: &'static str) -> Rig {
    Rig::from(Plan { tenants: vec![Some(quota), Some("")], ..Plan::default() })
}

fn assert_over(answer: &Answer, quota: &str) -> u64 {
    assert!(
        answer.status == 429 && answer.body.contains(quota),
        "{} {}",
        answer.status,
        answer.body
    );
    answer.headers["retry-after"].to_str().unwrap().parse().unwrap()
}

#[tokio::test]
async fn requests_past_the_running_limit_queue_and_past_the_queue_are_refused() {
    let rig = limited("quota = { concurrent_requests = 1, queued_requests = 1 }");
    let (cell, token) = (Direct::to(&rig, 0).await, token(&rig.keys(0)));
    let running =
        [stream(&rig.client(0), &endless()).await, stream(&rig.client(1), &endless()).await];
    let mut two = JoinSet::new();
    for (cell, token) in vec![(cell, token); 2] {
        two.spawn(async move { cell.chat(&token, &prompt("hi", 1)).await });
    }
    assert_over(&two.join_next().await.unwrap().unwrap(), "running and queued requests");
    ask(&rig.client(1), &prompt("hi", 1)).await;
    assert!(two.try_join_next().is_none());
    drop(running);
    assert_eq!(two.join_next().await.unwrap().unwrap().status, 200);
}

#[tokio::test]
async fn tokens_a_minute_are_counted_in_and_out() {
    let rig = limited("quota.tokens_per_minute = 60");
    for tenant in [0, 1, 1] {
        ask(&rig.client(tenant), &prompt(&"x".repeat(100), 100)).await;
    }
    let answer = Direct::to(&rig, 0).await.chat(&token(&rig.keys(0)), &prompt("hi", 1)).await;
    assert!(assert_over(&answer, "tokens a minute") > 100);
}

#[tokio::test]
async fn a_prompt_past_the_kv_quota_is_refused() {
    let rig = limited("quota.kv_memory = '64KiB'");
    let request = prompt(&"x".repeat(3000), 1);
    let (status, reply) = call(&rig.client(0), &request).await;
    assert!(
        (400..500).contains(&status) && reply["error"]["message"].as_str().unwrap().contains("KV"),
        "{reply}"
    );
    ask(&rig.client(0), &prompt("hi", 1)).await;
    ask(&rig.client(1), &request).await;
}

#[tokio::test]
async fn connections_are_counted_only_once_they_authenticate() {
    let rig = limited("wipe_delay = '1m'\nquota.connections = 2");
    let (cell, bearer) = (Direct::to(&rig, 0).await, format!("Bearer {}", token(&rig.keys(0))));
    let mut held = Vec::new();
    for _ in 0..10 {
        held.push(cell.connect().await);
    }
    let mut answers = Vec::new();
    for connection in &mut held[..3] {
        answers.push(connection.send("GET", "/v1/models", &[("authorization", &bearer)], "").await);
    }
    assert_eq!([answers[0].status, answers[1].status], [200, 200]);
    assert_over(&answers[2], "connections");
    held.clear();
    eventually("a place is free", async || rig.attested(0).await.ok()).await;
}

#[tokio::test]
async fn strangers_and_the_tenant_have_separate_attestation_budgets() {
    let rig = limited("quota.attestations_per_second = 3");
    let (cell, keys) = (Direct::to(&rig, 0).await, rig.keys(0));
    let nonce = json!({"nonce": Hex([1; 32])}).to_string();
    let (mut stranger, mut tenant) = (cell.connect().await, cell.connect().await);
    let proof = Proof::sign(&keys, Purpose::Attest, &tenant.exporter, unix_now()).to_string();
    let refusal = eventually("strangers run out", async || {
        Some(stranger.send("POST", ATTEST_PATH, &[(PROOF_HEADER, &proof)], nonce.clone()).await)
            .filter(|answer| answer.status != 200)
    });
    assert_over(&refusal.await, "attestations");

    let mut attest =
        async || tenant.send("POST", ATTEST_PATH, &[(PROOF_HEADER, &proof)], nonce.clone()).await;
    assert_eq!([attest().await.status, attest().await.status], [200, 200]);
    let refusal = eventually("the tenant runs out", async || {
        Some(attest().await).filter(|answer| answer.status != 200)
    });
    assert_over(&refusal.await, "attestations");
}

#[tokio::test]
async fn silent_strangers_shut_nobody_out_and_their_bodies_are_never_read() {
    let rig = limited("quota = { connections = 2, concurrent_requests = 1, queued_requests = 0 }");
    let cell = Direct::to(&rig, 0).await;
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit, maximum: limit },
    )
    .unwrap();
    // More than the router, and more than the cell, will hold.
    let (mut at_router, mut at_cell) = (Vec::new(), Vec::new());
    for _ in 0..600 {
        at_router.push(TcpStream::connect(("127.0.0.1", rig.port)).await.unwrap());
    }
    for _ in 0..300 {
        at_cell.push(cell.tls().await);
    }
    ask(&rig.client(0), &prompt("hi", 1)).await;

    let (mut stranger, mut answer) = (cell.tls().await, [0; 12]);
    stranger
        .write_all(format!("POST {CHAT} HTTP/1.1\r\ncontent-length: 1000000\r\n\r\n").as_bytes())
        .await
        .unwrap();
    tokio::time::timeout(Duration::from_secs(30), stranger.read_exact(&mut answer))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(text(&answer), "HTTP/1.1 401");
}
