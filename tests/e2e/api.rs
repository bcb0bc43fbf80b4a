//! The API as it is on the wire.

use std::{io::Write, net, time::Duration};

use anchorite_client::{Call, Options, Proxy};
use anchorite_protocol::MAX_BODY_BYTES;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, client::conn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ClientConnection, HandshakeKind, NamedGroup, StreamOwned};
use serde_json::{Value, json};
use tokio::{net::TcpStream, task::JoinSet};

use crate::support::{
    CHAT, Plan, Rig, ask, cached, call, choices, direct::Direct, endless, prompt, stream, text,
    token, until, with,
};

#[tokio::test]
async fn a_streamed_reply_equals_the_whole_one() {
    let rig = Rig::new("");
    let (client, request) = (rig.client(0), prompt("Name three rivers.", 24));
    let whole = ask(&client, &request).await;
    assert_eq!(
        (&whole["usage"]["completion_tokens"], &whole["choices"][0]["finish_reason"]),
        (&json!(24), &json!("length"))
    );
    let chunks = choices(stream(&client, &request).await).await.unwrap();
    let joined: String =
        chunks.iter().filter_map(|choices| choices[0]["delta"]["content"].as_str()).collect();
    assert_eq!(joined, whole["choices"][0]["message"]["content"]);
}

#[tokio::test]
async fn each_role_is_a_process_and_engines_start_only_for_an_authenticated_request() {
    let rig = Rig::new("timers.cell_idle = '2s'");
    assert!(rig.process("supervisor", None).is_some() && rig.process("cell", Some(0)).is_none());
    assert_eq!(Direct::to(&rig, 0).await.chat("wrong", &prompt("hi", 1)).await.status, 401);
    assert!(rig.process("router", None).is_some() && rig.process("engine", Some(0)).is_none());

    let streams =
        [stream(&rig.client(0), &endless()).await, stream(&rig.client(1), &endless()).await];
    let tenant_processes = || {
        ["cell", "engine"].map(|role| [0, 1].map(|tenant| rig.process(role, Some(tenant)))).concat()
    };
    for pid in tenant_processes() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", pid.unwrap())).unwrap();
        assert!(
            ["Seccomp:\t2", "NoNewPrivs:\t1", "CapPrm:\t0000000000000000"]
                .iter()
                .all(|line| status.contains(line)),
            "{status}"
        );
    }
    drop(streams);
    until("idle tenants have no process", || tenant_processes() == [None; 4]).await;
    assert!(!rig.log().contains("of tenant"), "nothing failed");
}

#[tokio::test]
async fn tls_is_post_quantum_and_never_resumed() {
    let rig = Rig::new("");
    let cell = Direct::to(&rig, 0).await;
    assert_eq!(cell.chat(&token(&rig.keys(0)), &prompt("hi", 1)).await.status, 200);
    let tls = cell.tls().await;
    let state = tls.get_ref().1;
    assert_eq!(state.negotiated_key_exchange_group().unwrap().name(), NamedGroup::X25519MLKEM768);
    assert_eq!(state.handshake_kind(), Some(HandshakeKind::Full));
}

#[tokio::test]
async fn the_router_waits_for_a_hello_in_pieces_and_drops_one_that_never_ends() {
    let rig = Rig::new("");
    let cell = Direct::to(&rig, 0).await;
    let greet = |withheld: usize| {
        let mut client =
            ClientConnection::new(cell.config.clone(), cell.name.clone().try_into().unwrap())
                .unwrap();
        let (mut tcp, mut hello) =
            (net::TcpStream::connect(("127.0.0.1", rig.port)).unwrap(), Vec::new());
        tcp.set_nodelay(true).unwrap();
        client.write_tls(&mut hello).unwrap();
        for piece in hello[..hello.len() - withheld].chunks(97) {
            tcp.write_all(piece).unwrap();
            std::thread::sleep(Duration::from_millis(2));
        }
        let StreamOwned { mut conn, mut sock } = StreamOwned::new(client, tcp);
        conn.complete_io(&mut sock).is_ok()
    };
    assert!(greet(0));
    assert!(!greet(1));
}

#[tokio::test]
async fn a_cell_speaks_http2_and_answers_mistakes_in_openais_shape() {
    let rig = Rig::new("");
    let (cell, bearer) = (Direct::to(&rig, 0).await, format!("Bearer {}", token(&rig.keys(0))));
    let (mut http2, driver) =
        conn::http2::handshake(TokioExecutor::new(), TokioIo::new(cell.tls().await)).await.unwrap();
    tokio::spawn(driver);
    let request =
        Request::post(format!("https://{}{CHAT}", cell.name)).header("authorization", &bearer);
    let body = Full::<Bytes>::from(with(prompt("hi", 3), json!({"stream": true})).to_string());
    let response = http2.send_request(request.body(body).unwrap()).await.unwrap();
    assert!(
        text(&response.into_body().collect().await.unwrap().to_bytes())
            .contains("data: [DONE]\n\n")
    );

    for (method, path, body, status) in [
        ("GET", "/v1/models", String::new(), 200),
        ("GET", "/v1/models/tiny", String::new(), 200),
        ("GET", "/v1/models/other", String::new(), 404),
        ("GET", CHAT, String::new(), 405),
        ("POST", "/v1/images/generations", "{}".into(), 404),
        ("POST", CHAT, "{".into(), 400),
        ("POST", CHAT, " ".repeat(MAX_BODY_BYTES + 1), 413),
    ] {
        let answer =
            cell.connect().await.send(method, path, &[("authorization", &bearer)], body).await;
        let json: Value = serde_json::from_str(&answer.body).unwrap();
        assert_eq!(
            (answer.status, json["error"]["message"].is_string()),
            (status, status != 200),
            "{method} {path}"
        );
    }
}

#[tokio::test]
async fn ten_thousand_damaged_requests_give_no_5xx_restart_nothing_and_leave_a_stream_untouched() {
    let rig = Rig::from(Plan { tenants: vec![Some("wipe_delay = '10m'")], ..Plan::default() });
    let (client, steady) = (rig.client(0), prompt("a steady stream", 200));
    let expected = choices(stream(&client, &steady).await).await.unwrap();
    let processes = || ["cell", "engine"].map(|role| rig.process(role, Some(0)));
    let before = processes();

    let alongside = stream(&client, &steady).await;
    let endless_schema =
        json!({"name": "v", "schema": {"type": "string", "minLength": 1_000_000_000}});
    for refused in [
        json!({"logit_bias": {"99999999": 4}}),
        json!({"ignore_eos": false, "response_format": {"type": "json_schema", "json_schema": endless_schema}}),
    ] {
        assert_eq!(call(&client, &with(prompt("hi", 1), refused)).await.0, 400);
    }
    assert_eq!(choices(alongside).await.unwrap(), expected);

    let good = with(prompt("hi", 1), json!({"stop": ["a"], "top_p": 0.5, "logit_bias": {"7": 1}}))
        .to_string();
    // This part is spared, so that a request that is still valid is short.
    const LIMIT: &[u8] = br#"{"max_completion_tokens":1,"#;
    let mut rng = fastrand::Rng::with_seed(9);
    for _ in 0..10_000 {
        let mut body = [LIMIT, &good.as_bytes()[1..]].concat();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(LIMIT.len()..body.len());
            body[at] = *rng.choice(b"{}[]\":,-09e\\\0\xff").unwrap();
        }
        let response = client
            .send(&Call { body: body.into(), ..Call::post(CHAT, &Value::Null) })
            .await
            .unwrap();
        assert!(!response.status().is_server_error());
        response.into_body().collect().await.unwrap();
    }
    assert_eq!(processes(), before);
}

#[tokio::test]
async fn the_proxy_needs_its_own_key_and_stays_on_loopback() {
    let rig = Rig::new("");
    assert!(Proxy::bind("0.0.0.0:0".parse().unwrap(), None).await.is_err());
    let proxy = Proxy::bind("127.0.0.1:0".parse().unwrap(), None).await.unwrap();
    let (address, own_key) =
        (proxy.base_url().replace("http://", "").replace("/v1", ""), proxy.api_key().to_owned());
    tokio::spawn(proxy.serve(rig.client(0)));
    for (key, path, status) in [
        ("", CHAT, 401),
        (&token(&rig.keys(0)), CHAT, 401),
        (&own_key, CHAT, 200),
        (&own_key, CHAT, 400),
        (&own_key, "/v1/tenant/key", 401),
    ] {
        let (mut http, driver) =
            conn::http1::handshake(TokioIo::new(TcpStream::connect(&address).await.unwrap()))
                .await
                .unwrap();
        tokio::spawn(driver);
        let clock = if status == 400 { "soon" } else { "5" };
        let request = Request::post(path)
            .header("anchorite-clock-ms", clock)
            .header("authorization", format!("Bearer {key}"));
        let response = http
            .send_request(request.body(Full::<Bytes>::from(prompt("hi", 1).to_string())).unwrap())
            .await;
        assert_eq!(response.unwrap().status(), status, "{path}");
    }
}

#[tokio::test]
async fn a_client_that_leaves_frees_its_place_whether_streamed_queued_or_not() {
    let rig = Rig::new("quota.concurrent_requests = 1");
    let client = rig.client(0);
    let running = stream(&client, &endless()).await;
    let unstreamed = with(endless(), json!({"stream": false}));
    let queued = tokio::time::timeout(Duration::from_millis(200), call(&client, &unstreamed)).await;
    assert!(queued.is_err());
    drop(running);
    assert!(
        tokio::time::timeout(Duration::from_millis(200), call(&client, &unstreamed)).await.is_err()
    );
    ask(&client, &prompt("next", 1)).await;
    until("the engine has no work, and ends", || rig.process("engine", Some(0)).is_none()).await;

    // Had any of the three run to its end, it would have sealed 16,000 blocks.
    assert!(rig.stored().len() < 4000);
}

#[tokio::test]
async fn sixteen_requests_from_two_tenants_in_a_small_cache_each_equal_their_solo_run() {
    let rig = Rig::new("quota.kv_memory = '256KiB'\nquota.sealed_memory = '64KiB'");
    let clients = [rig.client(0), rig.client(1)];
    let request =
        |n: usize| prompt(&format!("{n}: my word is {}. Say it.", "xyz".repeat(3 * n)), 40);
    let mut together = JoinSet::new();
    for n in 0..16 {
        let client = clients[n % 2].clone();
        together.spawn(async move { (n, ask(&client, &request(n)).await) });
    }
    for (n, reply) in together.join_all().await {
        let solo =
            ask(&clients[1 - n % 2], &with(request(n), json!({"cache_salt": n.to_string()}))).await;
        assert_eq!((&solo["choices"], cached(&solo)), (&reply["choices"], 0));
    }
}

#[tokio::test]
async fn streams_come_in_frames_of_one_size_unless_shaping_is_off() {
    let rig = Rig::from(Plan {
        tenants: vec![Some(""), Some("traffic_shaping = 'none'")],
        ..Plan::default()
    });
    let request = with(prompt("hi", 40), json!({"stream": true, "logprobs": false}));
    let body = async |tenant, clock| {
        let client = rig.client_with(tenant, Options { clock, ..Options::default() });
        client
            .send(&Call::post(CHAT, &request))
            .await
            .unwrap()
            .into_body()
            .collect()
            .await
            .unwrap()
            .to_bytes()
    };
    let framed = |body: &[u8]| {
        body.len().is_multiple_of(512) && body.chunks(512).all(|frame| frame.ends_with(b" \n\n"))
    };
    let (shaped, clocked) = (body(0, None).await, body(0, Some(Duration::from_millis(5))).await);
    assert!(framed(&shaped) && shaped.len() >= 40 * 512);
    assert!(framed(&clocked) && clocked.len() >= shaped.len());
    assert!(!framed(&body(1, None).await));
}
