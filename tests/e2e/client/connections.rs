//! What the client's connections show to the network, and how long they last.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use anchorite_client::{Call, Client, Lease, Options, Unverified};
use anchorite_protocol::{Grant, MAX_USER_BYTES, Token};
use http_body_util::BodyExt;

use super::{chat, relay::Relay, sample};
use crate::support::{
    CHAT, Plan, Rig, ask, direct::Direct, grant, prompt, proxy::RunningProxy, stand_in::StandIn,
    until,
};

fn patient_rig() -> Rig {
    Rig::from(Plan { tenants: vec![Some("wipe_delay = '1m'")], ..Plan::default() })
}

fn client_through(relay: &Relay, rig: &Rig) -> Arc<Client> {
    Client::new(relay.endpoint(), rig.keys(0), rig.policy(), Options::default())
}

#[tokio::test]
async fn a_requests_length_shows_neither_user_nor_route_nor_options() {
    let rig = patient_rig();
    let (relay, keys) = (Relay::to(rig.port).await, rig.keys(0));
    let sent = || mem::take(&mut relay.seen().records);
    let cell = Unverified::connect(&relay.endpoint(), keys.tenant_id()).await.unwrap();
    let mut cell = cell.verify(&keys, &rig.policy()).await.unwrap();
    let users = ["a".into(), "annabel".into(), "\u{1}".repeat(MAX_USER_BYTES)];

    let plain = Call::post(CHAT, &prompt("hi", 1));
    let calls = [
        Call { receipt: true, ..plain.clone() },
        Call { clock: Some(Duration::from_millis(5)), ..plain.clone() },
        Call::post("/v1/completions", &serde_json::json!({"prompt": "hi", "max_tokens": 1})),
        plain,
    ];
    let (mut shapes, _) = (BTreeSet::new(), sent());
    for (user, call) in users.iter().flat_map(|user| calls.iter().map(move |call| (user, call))) {
        let response = cell.send(&keys, user, call).await.unwrap();
        assert_eq!(response.status(), 200);
        response.collect().await.unwrap();
        shapes.insert(sent());
    }
    // TLS adds a byte of type and a tag to each record.
    assert_eq!(shapes, [vec![4096 + 17, 1024 + 17]].into());

    let mut loans = BTreeSet::new();
    for host_storage in [true, false] {
        cell.lend_key(&keys, Lease { host_storage, ..Lease::default() }).await.unwrap();
        loans.insert(sent().iter().sum::<usize>());
    }
    assert_eq!(loans.len(), 1);

    let stock = Direct { port: relay.port, ..Direct::to(&rig, 0).await };
    let mut lengths = BTreeSet::new();
    for user in users {
        let token = Token::sign(&keys, &Grant { user, ..grant() });
        stock.chat(token.expose(), &prompt("hi", 1)).await;
        lengths.insert(sent().iter().sum::<usize>() / 4);
    }
    assert_eq!(lengths.len(), 3, "the control");
}

#[tokio::test]
async fn the_proxy_does_not_pass_on_the_padding_of_a_response() {
    let rig = Rig::new("");
    let cell = StandIn::impostor(&rig, rig.keys(0).tenant_id(), |_| ()).await;
    let client = Client::new(cell.endpoint.clone(), rig.keys(0), rig.policy(), Options::default());
    let padded = client.send(&Call::post(CHAT, &prompt("hi", 1))).await.unwrap();
    assert!(padded.headers().contains_key("anchorite-padding"), "the control");

    let target = format!("{} --key 0.key --policy policy.toml", cell.endpoint);
    let proxy = RunningProxy::start(&rig, &target).await;
    let passed_on = proxy.post(CHAT, &prompt("hi", 1)).send().await.unwrap();
    assert!(passed_on.status() == 200 && !passed_on.headers().contains_key("anchorite-padding"));
}

#[tokio::test]
async fn few_idle_connections_are_kept() {
    let rig = patient_rig();
    let relay = Relay::to(rig.port).await;
    let client = client_through(&relay, &rig);
    for _ in 0..20 {
        client.verify().await.unwrap();
    }
    assert_eq!(sample(&client.metrics(), "idle_connections"), 16);
    until("the others are closed", || relay.seen().closed_by_client >= 4).await;
}

#[tokio::test]
async fn an_idle_connection_is_closed_with_no_further_call() {
    let rig = Rig::new("");
    let relay = Relay::to(rig.port).await;
    let client = client_through(&relay, &rig);
    ask(&client, &prompt("hi", 1)).await;
    until("the client closes it", || relay.seen().closed_by_client == 1).await;
    assert_eq!(sample(&client.metrics(), "idle_connections"), 0);
}

#[tokio::test]
async fn a_call_on_a_connection_that_has_just_been_closed_is_sent_on_another() {
    let rig = patient_rig();
    let post = Call::post(CHAT, &prompt("hi", 1));
    let get = Call {
        method: hyper::Method::GET,
        path: "/v1/models".into(),
        body: "".into(),
        ..post.clone()
    };
    for call in [post, get] {
        let relay = Relay::to(rig.port).await;
        let client = client_through(&relay, &rig);
        client.verify().await.unwrap();
        relay.seen().cut_next = true;
        assert_eq!(client.send(&call).await.unwrap().status(), 200);
        assert_eq!(relay.seen().opened, 2);
    }
}

#[tokio::test]
async fn an_egress_proxy_is_used_only_when_anchorites_own_variable_names_it() {
    let rig = Rig::new("");
    let egress = Relay::to(rig.port).await;
    let url = format!("http://ann:p%40ss@127.0.0.1:{}", egress.port);
    let arguments = format!("{} --listen 127.0.0.1:0", rig.target(0));
    for (variable, is_used) in [("HTTPS_PROXY", false), ("ANCHORITE_HTTPS_PROXY", true)] {
        let proxy = RunningProxy::start_with(&rig, &arguments, &[(variable, &url)]).await;
        assert_eq!(chat(&proxy).await, "ok");
        assert_eq!(egress.seen().opened > 0, is_used);
    }
    let heads = &egress.seen().tunnels;
    assert!(heads.starts_with(&format!("CONNECT 127.0.0.1:{} ", rig.port)), "{heads}");
    assert!(heads.contains("Basic YW5uOnBAc3M="), "{heads}");
}
