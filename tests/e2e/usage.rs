//! Signed usage totals, from the cell to an offline check.

mod losses;

use std::fs;

use anchorite_protocol::usage::{MeterKey, Signed, Statement};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn records(rig: &Rig) -> Vec<Value> {
    let log = fs::read_to_string(rig.path("usage.jsonl")).unwrap();
    log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

fn check(rig: &Rig, records: &[Value], flags: &str) -> Value {
    fs::write(rig.path("copy"), records.iter().map(|line| format!("{line}\n")).collect::<String>())
        .unwrap();
    let output = anchorite(rig.folder.path(), format!("usage check copy --json {flags}").trim());
    let verdict: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(verdict["accepted"], output.status.success());
    verdict
}

/// With traffic shaping, usage is signed only once a minute.
fn signing_often() -> Plan {
    let tenants = vec![Some("traffic_shaping = 'none'"); 2];
    Plan { settings: "timers.usage = '20ms'".into(), tenants, ..Plan::default() }
}

/// `None` if the verdict has no totals for this tenant.
fn requests(rig: &Rig, verdict: &Value, tenant: usize) -> Option<u64> {
    verdict["tenants"][rig.keys(tenant).tenant_id().to_string()]["requests"].as_u64()
}

#[tokio::test]
async fn totals_add_up_over_boots_and_are_coarse_where_traffic_is_shaped() {
    let tenants = vec![Some("traffic_shaping = 'none'"), Some("")];
    let mut rig = Rig::from(Plan { tenants, ..Plan::default() });
    let (request, mut prompt_tokens) = (prompt("hello", 300), 0);
    for _ in 0..2 {
        prompt_tokens +=
            ask(&rig.client(0), &request).await["usage"]["prompt_tokens"].as_u64().unwrap();
        ask(&rig.client(1), &request).await;
        rig.restart().await;
    }
    let verdict = check(&rig, &records(&rig), "--policy policy.toml --closed");
    let bill = |tenant| {
        let bill = &verdict["tenants"][rig.keys(tenant).tenant_id().to_string()];
        ["boots", "requests", "prompt_tokens", "completion_tokens"]
            .map(|key| bill[key].as_u64().unwrap())
    };
    assert_eq!([bill(0), bill(1)], [[2, 2, prompt_tokens, 600], [2, 2, 0, 512]], "{verdict}");
    let earlier = check(&rig, &records(&rig), "--policy policy.toml --until 2020-01-01T00:00:00Z");
    assert_eq!(requests(&rig, &earlier, 0), Some(0));
}

#[tokio::test]
async fn an_altered_missing_or_forged_statement_is_refused() {
    let mut rig = Rig::from(signing_often());
    for lines in [2, 3] {
        ask(&rig.client(0), &prompt("hello", 2)).await;
        until("a statement", || records(&rig).len() == lines).await;
    }
    rig.stop(Signal::TERM).await;
    let log = records(&rig);
    let refusal =
        |log: &[Value]| check(&rig, log, "--policy policy.toml --closed")["reasons"][0].to_string();
    assert_eq!(refusal(&log), "null");
    assert!(check(&rig, &log, "")["reasons"][0].to_string().contains("attestation is refused"));

    for (field, value) in [
        ("totals/requests", json!(9)),
        ("totals/prompt_tokens", json!(4096)),
        ("totals/cached_tokens", json!(4096)),
        ("totals/completion_tokens", json!(4096)),
        ("sequence", json!(4)),
        ("time", json!(1)),
        ("last", json!(true)),
        ("tenant", json!(rig.keys(1).tenant_id())),
    ] {
        let mut altered = log.clone();
        *altered[2].pointer_mut(&format!("/record/usage/statement/{field}")).unwrap() = value;
        assert!(refusal(&altered).contains("line 3: the signature does not match"), "{field}");
    }
    let causes = [
        "no accepted attestation",
        "statement 1 is missing",
        "statement 2 is missing",
        "no last statement",
    ];
    for (line, cause) in causes.into_iter().enumerate() {
        let mut shorter = log.clone();
        shorter.remove(line);
        assert!(refusal(&shorter).contains(cause), "{cause}");
    }

    let torn = fs::read_to_string(rig.path("usage.jsonl")).unwrap() + "{\"version\":1,\"rec";
    fs::write(rig.path("torn"), torn).unwrap();
    let output = anchorite(rig.folder.path(), "usage check torn --policy policy.toml");
    assert!(output.status.success() && text(&output.stderr).contains("line 5 is cut short"));

    // The operator signs all of it again, with a key of its own beside the real attestation.
    let (key, mut forged) = (MeterKey::generate(), log.clone());
    forged[0]["record"]["meter"]["meter"] = json!(key.public());
    for line in &mut forged[1..] {
        let signed: Signed = serde_json::from_value(line["record"]["usage"].take()).unwrap();
        line["record"]["usage"] =
            json!(key.sign(Statement { meter: key.public(), ..signed.statement }));
    }
    assert!(refusal(&forged).contains("line 1: the meter's attestation is refused"));
}

#[tokio::test]
async fn one_tenants_refused_records_withhold_only_its_own_totals() {
    let tenants = vec![Some(""), Some("isolation = 'pooled'")];
    let mut rig = Rig::from(Plan { tenants, ..Plan::default() });
    fs::copy(rig.path("policy.toml"), rig.path("strict.toml")).unwrap();
    rig.accept_pooled();
    for tenant in [0, 1] {
        ask(&rig.client(tenant), &prompt("hello", 2)).await;
    }
    rig.stop(Signal::TERM).await;
    let totals = |log: &[Value], flags: &str| {
        let verdict = check(&rig, log, flags);
        (verdict["accepted"] == true, [0, 1].map(|tenant| requests(&rig, &verdict, tenant)))
    };
    let mut log = records(&rig);
    assert_eq!(totals(&log, "--policy strict.toml"), (false, [Some(1), None]));
    assert_eq!(totals(&log, "--policy strict.toml --any-terms"), (true, [Some(1); 2]));
    assert_eq!(totals(&log, "--any-terms"), (false, [None; 2]), "the image is still checked");

    let output = anchorite(rig.folder.path(), "usage check usage.jsonl --policy strict.toml");
    let ([ann, bob], errors) = ([0, 1].map(|n| rig.keys(n).tenant_id()), text(&output.stderr));
    assert!(output.status.code() == Some(1) && text(&output.stdout).contains(&ann.to_string()));
    assert!(errors.contains(&format!("no totals for tenant {bob}")), "{errors}");
    assert!(errors.contains("--any-terms") && !errors.contains("Ask the operator"), "{errors}");

    // More bad lines than are ever listed stand before all the good ones.
    let mut altered =
        log.iter().rfind(|line| line.to_string().contains(&ann.to_string())).unwrap().clone();
    altered["record"]["usage"]["statement"]["totals"]["requests"] = 9.into();
    log.splice(..0, vec![altered; 150]);
    assert_eq!(totals(&log, "--policy policy.toml"), (false, [None, Some(1)]));
}

#[tokio::test]
async fn a_log_is_billed_across_a_change_of_model() {
    let mut rig = Rig::new("");
    ask(&rig.client(0), &prompt("hello", 2)).await;
    rig.stop(Signal::TERM).await;
    let upgraded = unix_now() + 1;
    fs::rename(rig.path("policy.toml"), rig.path("old.toml")).unwrap();
    anchorite_loader::testing::write_tiny_model(rig.path("tiny"), 2).unwrap();
    until("the next second", || unix_now() >= upgraded).await;
    rig.start();
    ask(&rig.client(0), &prompt("hello", 2)).await;
    rig.stop(Signal::TERM).await;

    let from = chrono::DateTime::from_timestamp(upgraded as i64, 0).unwrap().to_rfc3339();
    for (flags, billed, left_out) in [
        ("", None, 0),
        (" --from 2020-12-01", None, 0),
        (&format!(" --from {from}"), Some(1), 1),
        (" --from 2020-12-01 --policy old.toml", Some(2), 0),
    ] {
        let verdict = check(&rig, &records(&rig), &format!("--policy policy.toml{flags}"));
        assert_eq!(requests(&rig, &verdict, 0), billed, "{verdict}");
        assert_eq!(verdict["accepted"], billed.is_some());
        assert_eq!(verdict["left_out"], left_out);
    }
}
