//! With traffic shaping, neither the wire nor the host's reports tell one request from another.

use std::{collections::BTreeSet, fs};

use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::{
    CHAT, Plan, Rig, anchorite, ask, call, direct::Direct, prompt, text, token, until, with,
};

/// The first tenant is shaped, and the second is the control.
fn rig(settings: &str) -> Rig {
    let tenants = vec![Some(""), Some("traffic_shaping = 'none'")];
    Rig::from(Plan { settings: settings.into(), tenants, ..Plan::default() })
}

#[tokio::test]
async fn refusals_and_short_answers_all_have_one_size() {
    let rig = rig("");
    let sizes = async |tenant| {
        let (cell, token) = (Direct::to(&rig, tenant).await, token(&rig.keys(tenant)));
        let (good, mut sizes) =
            (with(prompt("hi", 1), json!({"logprobs": false})), BTreeSet::new());
        for (route, token, body) in [
            (format!("POST {CHAT}"), &*token, good.to_string()),
            (format!("POST {CHAT}"), &token, with(good.clone(), json!({"n": 999})).to_string()),
            (format!("POST {CHAT}"), &token, with(good, json!({"model": "other"})).to_string()),
            (format!("GET {CHAT}"), &token, String::new()),
            ("GET /v1/models".into(), &token, String::new()),
            ("GET /v1/models".into(), "no token", String::new()),
        ] {
            let (mut tls, mut reply) = (cell.tls().await, Vec::new());
            let head =
                format!("{route} HTTP/1.1\r\nauthorization: Bearer {token}\r\nconnection: close");
            let request = format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len());
            tls.write_all(request.as_bytes()).await.unwrap();
            tls.read_to_end(&mut reply).await.unwrap();
            sizes.insert((text(&reply).find("\r\n\r\n").unwrap(), reply.len()));
        }
        sizes.len()
    };
    assert_eq!([sizes(0).await, sizes(1).await], [1, 6]);
}

#[tokio::test]
async fn the_host_cannot_have_reports_often_enough_to_show_single_requests() {
    let mut rig = rig("timers.usage = '10ms'");
    let statements = |rig: &Rig, tenant| {
        let id = rig.keys(tenant).tenant_id().to_string();
        let log = fs::read_to_string(rig.path("usage.jsonl")).unwrap_or_default();
        log.lines().filter(|line| line.contains(&id) && line.contains("\"sequence\"")).count()
    };
    let sealed_bytes = |status: &Value| status["cache"]["sealed_memory"]["bytes"].as_u64().unwrap();
    let mut shaped = BTreeSet::new();
    for round in 1..=4 {
        let sealed = sealed_bytes(&rig.status(1));
        for tenant in [0, 1] {
            ask(&rig.client(tenant), &prompt(&round.to_string().repeat(600), 1)).await;
            assert_eq!(call(&rig.client(tenant), &json!({})).await.0, 400);
        }
        until("the control shows each request", || {
            let status = rig.status(1);
            statements(&rig, 1) >= round
                && status["refusals"]["invalid"] == round
                && sealed_bytes(&status) != sealed
        })
        .await;
        let status = rig.status(0);
        shaped.insert(format!(
            "{} {} {}",
            statements(&rig, 0),
            status["refusals"],
            sealed_bytes(&status)
        ));
    }
    // A minute may end among the rounds.
    assert!(shaped.len() <= 2, "{shaped:?}");

    rig.stop(Signal::TERM).await;
    let check = "usage check usage.jsonl --policy policy.toml --closed --json";
    let bills = text(&anchorite(rig.folder.path(), check).stdout).replace(' ', "");
    assert_eq!(bills.matches("{\"requests\":4").count(), 2, "nothing is lost: {bills}");
}
