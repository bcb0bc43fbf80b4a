//! Each quota refuses with 429 and `Retry-After`, touches no other tenant, and cannot be spent by strangers.
//! Quotas change, usage is counted and cells drain while requests run.

use std::time::Duration;

use anchorite_client::{Call, Events};
use anchorite_protocol::{ATTEST_PATH, DRAINING_HEADER, Hex, PROOF_HEADER, Proof, Purpose};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
};

use crate::support::{
    CHAT, Plan, Rig, anchorite, ask, call, choices,
    direct::{Answer, Connection, Direct},
    endless, eventually, prompt, stream, text, token, unix_now, until,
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
        ask(&rig.client(tenant), &prompt(&"x".repeat(150), 150)).await;
    }
    let answer = Direct::to(&rig, 0).await.chat(&token(&rig.keys(0)), &prompt("hi", 1)).await;
    let wait = assert_over(&answer, "tokens a minute");
    assert!(wait > 100 && answer.body.contains(&format!("try again in {wait} s")));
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
async fn a_reply_that_outgrows_the_kv_quota_ends_in_an_error_and_never_as_length() {
    // Room for 256 tokens.
    let rig = limited("quota.kv_memory = '64KiB'");
    let (status, reply) = call(&rig.client(0), &prompt("hi", 300)).await;
    assert_eq!((status, &reply["error"]["code"]), (400, &json!("kv_quota_exceeded")));
    let error = choices(stream(&rig.client(0), &prompt("hi", 300)).await).await.unwrap_err();
    assert!(error.to_string().contains("KV memory"), "{error}");
    for (tenant, tokens) in [(0, 200), (1, 300)] {
        let reply = ask(&rig.client(tenant), &prompt("hi", tokens)).await;
        assert_eq!(reply["choices"][0]["finish_reason"], "length");
    }
}

#[tokio::test]
async fn connections_are_counted_only_once_they_authenticate_and_idle_ones_make_way() {
    let rig = limited("wipe_delay = '1m'\nquota.connections = 2");
    let (cell, token) = (Direct::to(&rig, 0).await, token(&rig.keys(0)));
    until("the attested connection is gone", || rig.status(0)["connections"] == 0).await;
    let mut held = Vec::new();
    for _ in 0..10 {
        held.push(cell.connect().await);
    }
    let bearer = format!("Bearer {token}");
    for connection in &mut held[..3] {
        let answer = connection.send("GET", "/v1/models", &[("authorization", &bearer)], "").await;
        assert_eq!(answer.status, 200);
    }
    until("the one that was idle longest is closed", || held[0].is_closed()).await;
    let busy = [held[1].chat(&token, &endless()).await, held[2].chat(&token, &endless()).await];
    assert_over(&cell.chat(&token, &prompt("hi", 1)).await, "connections");
    drop((busy, held));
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

/// Gives the first tenant this quota, and returns once its cell, which stays, has been sent it.
async fn change(rig: &mut Rig, quota: &'static str) {
    let cell = rig.process("cell", Some(0));
    rig.plan.tenants[0] = Some(quota);
    rig.reload().await;
    assert!(cell.is_some() && rig.process("cell", Some(0)) == cell);
}

async fn shows(rig: &Rig, running: u32, queued: u32) {
    until("the status shows it", || {
        let status = rig.status(0);
        status["running"] == running && status["queued"] == queued
    })
    .await;
}

#[tokio::test]
async fn new_limits_on_requests_apply_at_once_and_stop_nothing_that_runs() {
    let mut rig = limited("quota = { concurrent_requests = 1, queued_requests = 1 }");
    let (cell, token) = (Direct::to(&rig, 0).await, token(&rig.keys(0)));
    let read =
        |client| tokio::spawn(async move { choices(stream(&client, &endless()).await).await });
    let streams = [read(rig.client(0)), read(rig.client(0))];
    shows(&rig, 1, 1).await;
    change(&mut rig, "quota = { concurrent_requests = 2, queued_requests = 0 }").await;
    shows(&rig, 2, 0).await;
    assert_over(&cell.chat(&token, &prompt("hi", 1)).await, "running and queued requests");

    change(&mut rig, "quota = { concurrent_requests = 1, queued_requests = 2 }").await;
    let third = tokio::spawn(async move { cell.chat(&token, &prompt("hi", 1)).await.status });
    shows(&rig, 2, 1).await;
    assert!(!streams.iter().any(|stream| stream.is_finished()));
    streams[0].abort();
    shows(&rig, 1, 1).await;
    streams[1].abort();
    assert_eq!(third.await.unwrap(), 200);
}

#[tokio::test]
async fn a_new_limit_on_tokens_applies_at_once_and_forgives_no_debt() {
    let mut rig = limited("");
    let (cell, token) = (Direct::to(&rig, 0).await, token(&rig.keys(0)));
    change(&mut rig, "quota.tokens_per_minute = 10").await;
    assert_eq!(cell.chat(&token, &prompt(&"x".repeat(520), 1)).await.status, 200);
    for (quota, least_wait) in
        [("quota.tokens_per_minute = 20", 1000), ("quota.tokens_per_minute = 5", 5000)]
    {
        change(&mut rig, quota).await;
        let answer = cell.chat(&token, &prompt("hi", 1)).await;
        assert!(assert_over(&answer, "tokens a minute") > least_wait);
    }
    change(&mut rig, "").await;
    assert_eq!(cell.chat(&token, &prompt("hi", 1)).await.status, 200);
}

#[tokio::test]
async fn new_limits_on_connections_and_attestations_apply_at_once() {
    let mut rig = limited("wipe_delay = '1m'");
    let (cell, keys) = (Direct::to(&rig, 0).await, rig.keys(0));
    let bearer = format!("Bearer {}", token(&keys));
    let models = async |connection: &mut Connection| {
        connection.send("GET", "/v1/models", &[("authorization", &bearer)], "").await
    };
    let mut held = [cell.connect().await, cell.connect().await];
    assert_eq!(models(&mut held[0]).await.status, 200);
    let _busy = held[1].chat(&token(&keys), &endless()).await;
    let tight = "wipe_delay = '1m'\nquota = { connections = 1, attestations_per_second = 1 }";
    change(&mut rig, tight).await;
    assert_over(&models(&mut cell.connect().await).await, "connections");
    assert_eq!(models(&mut held[0]).await.status, 200, "those that are open stay");

    let proof = Proof::sign(&keys, Purpose::Attest, &held[0].exporter, unix_now()).to_string();
    let mut refusals_in = async |attempts| {
        let mut refusals = 0;
        for _ in 0..attempts {
            let nonce = json!({"nonce": Hex([1; 32])}).to_string();
            let answer = held[0].send("POST", ATTEST_PATH, &[(PROOF_HEADER, &proof)], nonce).await;
            refusals += u32::from(answer.status == 429);
        }
        refusals
    };
    assert!(refusals_in(8).await > 0);
    change(&mut rig, "wipe_delay = '1m'\nquota.attestations_per_second = 100").await;
    assert_eq!(models(&mut cell.connect().await).await.status, 200);
    assert_eq!(refusals_in(30).await, 0);
}

#[tokio::test]
async fn a_new_kv_quota_applies_from_the_next_engine() {
    let mut rig = limited("wipe_delay = '1m'");
    let (client, large) = (rig.client(0), prompt(&"x".repeat(3000), 1));
    let running = stream(&client, &prompt(&"x".repeat(3000), 500)).await;
    change(&mut rig, "wipe_delay = '1m'\nquota.kv_memory = '64KiB'").await;
    assert!(choices(running).await.unwrap().len() > 100);
    until("the old engine ends", || rig.process("engine", Some(0)).is_none()).await;
    assert_eq!(call(&client, &large).await.0, 400);
}

#[tokio::test]
async fn each_request_is_billed_once_however_it_ends() {
    let tenants = vec![Some("quota.kv_memory = '64KiB'"), Some(""), Some("")];
    let settings = "timers.drain = '10ms'".into();
    let mut rig = Rig::from(Plan { settings, tenants, ..Plan::default() });
    // Tokens are billed in steps of 256.
    let request = |prompt_tokens, max_tokens, stream| {
        let body = json!({
            "prompt": vec![65; prompt_tokens], "max_tokens": max_tokens, "stream": stream,
            "ignore_eos": true, "logprobs": 0, "n": if max_tokens > 256 { 16 } else { 1 },
        });
        Call::post("/v1/completions", &body)
    };
    assert_eq!(rig.client(0).send(&request(3000, 1, false)).await.unwrap().status(), 400);
    for stream in [false, true, false] {
        let response = rig.client(1).send(&request(256, 256, stream)).await.unwrap();
        response.into_body().collect().await.unwrap();
    }
    let begun = async || {
        let response = rig.client(2).send(&request(256, 3000, true)).await.unwrap();
        let mut events = Events::new(response).await.unwrap();
        for _ in 0..256 {
            events.next().await.unwrap().unwrap();
        }
        events
    };
    drop(begun().await);
    let cut_short = begun().await;
    let (_, rest) = tokio::join!(rig.stop(Signal::TERM), choices(cut_short));
    assert!(rest.is_err());

    let output =
        anchorite(rig.folder.path(), "usage check usage.jsonl --policy policy.toml --json");
    let verdict: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(verdict["accepted"], true, "{verdict}");
    let billed = |tenant| {
        let bill = &verdict["tenants"][rig.keys(tenant).tenant_id().to_string()];
        let totals = bill.get("totals").unwrap_or(bill);
        ["requests", "prompt_tokens", "completion_tokens"].map(|name| totals[name].as_u64())
    };
    assert_eq!(billed(0)[0].unwrap_or(0), 0, "what never ran is free");
    assert_eq!(billed(1), [3, 768, 768].map(Some));
    assert!(billed(2)[..2] == [2, 512].map(Some) && billed(2)[2] >= Some(512), "{verdict}");
}

#[tokio::test]
async fn a_stop_finishes_what_runs_and_refuses_the_rest_as_safe_to_send_again() {
    let settings = "quota.concurrent_requests = 1\ntimers.drain = '10m'";
    let mut rig = Rig::new(settings);
    let (cell, token) = (Direct::to(&rig, 0).await, token(&rig.keys(0)));
    let bearer = format!("Bearer {token}");
    let mut running = stream(&rig.client(0), &endless()).await;
    let queued = tokio::spawn({
        let cell = cell.clone();
        async move { cell.chat(&token, &prompt("hi", 1)).await }
    });
    shows(&rig, 1, 1).await;
    let mut opened = cell.connect().await;
    tokio::join!(rig.stop(Signal::TERM), async {
        let queued = queued.await.unwrap();
        let late = opened.send("GET", "/v1/models", &[("authorization", &bearer)], "").await;
        for answer in [queued, late] {
            assert!(
                answer.status == 503 && answer.body.contains("\"draining\""),
                "{}",
                answer.body
            );
            assert!(
                [DRAINING_HEADER, "retry-after"].iter().all(|it| answer.headers.contains_key(*it))
            );
        }
        // More than any buffer holds.
        for _ in 0..20_000 {
            running.next().await.unwrap().unwrap();
        }
        drop(running);
    });
}

#[tokio::test]
async fn a_stop_tells_an_http2_client_to_go_away_and_lets_its_stream_go_on() {
    let mut rig = Rig::new("timers.drain = '10m'");
    let (cell, bearer) = (Direct::to(&rig, 0).await, format!("Bearer {}", token(&rig.keys(0))));
    let (mut http, driver) =
        http2::handshake(TokioExecutor::new(), TokioIo::new(cell.tls().await)).await.unwrap();
    tokio::spawn(driver);
    let mut post = async |body: Value| {
        let head =
            Request::post(format!("https://{}{CHAT}", cell.name)).header("authorization", &bearer);
        http.send_request(head.body(Full::<Bytes>::from(body.to_string())).unwrap()).await
    };
    let mut running = post(endless()).await.unwrap().into_body();
    tokio::join!(rig.stop(Signal::TERM), async move {
        eventually("no new stream opens", async || {
            running.frame().await.unwrap().unwrap();
            post(json!({})).await.err()
        })
        .await;
        let mut bytes = 0;
        // More than the client's window holds.
        while bytes < 4 << 20 {
            bytes += running.frame().await.unwrap().unwrap().into_data().unwrap().len();
        }
    });
}
