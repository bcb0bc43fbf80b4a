//! A receipt shows what answered, to someone who trusts neither the tenant nor the operator.

#[path = "../../attestation/client/examples/ask.rs"]
#[expect(dead_code, reason = "its `main` only passes on the command line")]
mod example;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anchorite_client::{
    Call, Client, VerifiedBoot,
    receipt::{Flaw, Record, Texts, Transcript},
};
use anchorite_protocol::{
    receipt::{Receipt, ReceiptKey, Statement},
    usage::Totals,
};
use bytes::Bytes;
use http_body_util::BodyExt;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    CHAT, Plan, Rig, anchorite, direct::Direct, endless, processes, prompt, proxy::RunningProxy,
    text, token, until, with,
};

const SECRET: &str = "the merger closes on Friday";

fn with_receipt(request: &Value) -> Call {
    Call { receipt: true, ..Call::post(CHAT, request) }
}

fn streamed(request: Value) -> Value {
    with(request, json!({"stream": true, "stream_options": {"include_usage": true}}))
}

async fn body_and_boot(client: &Arc<Client>, call: &Call) -> (Bytes, Arc<VerifiedBoot>) {
    let (mut head, body) = client.send(call).await.unwrap().into_parts();
    (body.collect().await.unwrap().to_bytes(), head.extensions.remove().unwrap())
}

async fn record(client: &Arc<Client>, call: &Call) -> (Record, Transcript) {
    let (body, boot) = body_and_boot(client, call).await;
    let reply = Transcript::of(&body).unwrap();
    (Record::new(reply.receipt().unwrap().unwrap(), boot.attestation().clone()), reply)
}

fn flaws(rig: &Rig, record: &Record, texts: Texts) -> Vec<Flaw> {
    let verdict = record.check(texts, &rig.policy(), SystemTime::now());
    assert!(verdict.appraisal().accepted(), "{verdict}");
    verdict.flaws().into()
}

/// The verdict of `receipt check`, which must agree with its exit status.
fn check(rig: &Rig, arguments: &str) -> Value {
    let output = anchorite(rig.folder.path(), &format!("receipt check {arguments} --json"));
    let verdict: Value = serde_json::from_slice(&output.stdout)
        .unwrap_or_else(|_| panic!("{}", text(&output.stderr)));
    assert_eq!(output.status.code(), Some(i32::from(verdict["accepted"] != true)));
    verdict
}

fn assert_refused(verdict: &Value, reason: &str) {
    assert!(
        verdict["accepted"] == false && verdict["reasons"].to_string().contains(reason),
        "{verdict}"
    );
}

#[tokio::test]
async fn the_proxy_keeps_a_receipt_of_each_answer_and_an_auditor_checks_it_offline() {
    for platform in ["simulated", "simulated-tdx"] {
        let mut rig = Rig::from(Plan { platform, ..Plan::default() });
        let arguments = format!("{} --receipts kept --keep-texts", rig.target(0));
        let (proxy, mut answers) = (RunningProxy::start(&rig, &arguments).await, Vec::new());
        let raw = json!({"prompt": SECRET, "max_tokens": 5, "n": 2});
        for (path, request) in [
            (CHAT, prompt(SECRET, 9)),
            (CHAT, streamed(prompt(SECRET, 9))),
            ("/v1/completions", raw.clone()),
            ("/v1/completions", streamed(raw)),
        ] {
            let body = proxy.post(path, &request).send().await.unwrap().bytes().await.unwrap();
            let reply = Transcript::of(&body).unwrap();
            let last: Value = serde_json::from_str(reply.text().lines().last().unwrap()).unwrap();
            answers.push((request, body, last));
        }
        let refused = proxy.post(CHAT, &json!({})).send().await.unwrap();
        assert_eq!(
            (refused.status().as_u16(), fs::read_dir(rig.path("kept")).unwrap().count()),
            (400, 12)
        );
        rig.stop(Signal::TERM).await;

        for (request, body, last) in answers {
            let name = format!("kept/{}", last["id"].as_str().unwrap());
            let file = format!("{name}.json --policy policy.toml");
            let verdict =
                check(&rig, &format!("{file} --request {name}.request --reply {name}.reply"));
            let signed = &verdict["receipt"];
            assert_eq!(verdict["accepted"], true, "{verdict}");
            assert_eq!(signed["model_digest"], rig.ready["model_digest"]);
            for count in ["prompt_tokens", "completion_tokens"] {
                assert_eq!(signed["usage"][count], last["usage"][count]);
            }
            // The application's own copies serve as well.
            fs::write(rig.path("sent"), format!("{request}\n")).unwrap();
            fs::write(rig.path("received"), body).unwrap();
            assert_eq!(
                check(&rig, &format!("{file} --request sent --reply received"))["accepted"],
                true
            );
            assert_refused(&check(&rig, &format!("{file} --request received")), "request is not");
            assert_refused(&check(&rig, &format!("{file} --reply sent")), "reply is not");
            assert_refused(&check(&rig, &format!("{name}.json")), "simulated");
            assert_eq!(
                check(&rig, &format!("{file} --at 1960-01-01T00:00:00Z"))["accepted"],
                false
            );
            for kind in ["json", "request", "reply"] {
                let mode = fs::metadata(rig.path(&format!("{name}.{kind}"))).unwrap().permissions();
                assert_eq!(mode.mode() & 0o777, 0o600);
            }
        }
    }
}

#[tokio::test]
async fn by_default_no_text_is_kept_and_an_answer_whose_receipt_is_lost_does_not_end_well() {
    let rig = Rig::new("");
    let proxy = RunningProxy::start(&rig, &format!("{} --receipts kept", rig.target(0))).await;
    let send = async |request| proxy.post(CHAT, &request).send().await.unwrap();
    assert!(send(streamed(prompt(SECRET, 2))).await.text().await.unwrap().contains("[DONE]"));
    let kept = Vec::from_iter(fs::read_dir(rig.path("kept")).unwrap().map(|it| it.unwrap().path()));
    assert!(kept.len() == 1 && !fs::read_to_string(&kept[0]).unwrap().contains("merger"));

    fs::remove_dir_all(rig.path("kept")).unwrap();
    fs::write(rig.path("kept"), "").unwrap();
    assert_eq!(send(prompt(SECRET, 2)).await.status(), 500);
    let stream = send(streamed(prompt(SECRET, 2))).await.text().await.unwrap();
    assert!(stream.contains("receipt_failed") && !stream.contains("[DONE]"));

    drop(send(endless()).await);
    until("leaving stops the work", || rig.process("engine", Some(0)).is_none()).await;
    let output = anchorite(
        rig.folder.path(),
        &format!("proxy {} --receipts kept --listen 127.0.0.1:0", rig.target(0)),
    );
    assert!(!output.status.success() && text(&output.stderr).contains("cannot keep receipts"));
}

/// The JSON pointer of every number and string.
fn fields(json: &Value, path: String) -> Vec<String> {
    match json {
        Value::Object(members) => {
            members.iter().flat_map(|(key, value)| fields(value, format!("{path}/{key}"))).collect()
        }
        Value::Array(items) => {
            (0..).zip(items).flat_map(|(at, item)| fields(item, format!("{path}/{at}"))).collect()
        }
        Value::Null => Vec::new(),
        _ => vec![path],
    }
}

/// Another value of the same form, so that more than the parser has to notice.
fn spoilt(value: &Value) -> Value {
    match value.as_str() {
        None => (value.as_u64().unwrap() + 1).into(),
        Some(CHAT) => "/v1/completions".into(),
        Some(text) => {
            let (mut bytes, at) = (text.as_bytes().to_vec(), text.len() / 8);
            bytes[at] = if bytes[at] == b'a' { b'b' } else { b'a' };
            String::from_utf8(bytes).unwrap().into()
        }
    }
}

#[tokio::test]
async fn a_receipt_with_any_field_spoilt_is_refused() {
    let rig = Rig::new("");
    let genuine = json!(record(&rig.client(0), &with_receipt(&prompt(SECRET, 3))).await.0);
    let judge = |json: &Value| {
        fs::write(rig.path("receipt.json"), json.to_string()).unwrap();
        check(&rig, "receipt.json --policy policy.toml")
    };
    assert_eq!(judge(&genuine)["accepted"], true, "the control");
    let fields = fields(&genuine, String::new());
    assert!(fields.len() >= 26, "{fields:?}");
    for field in fields {
        let mut changed = genuine.clone();
        *changed.pointer_mut(&field).unwrap() = spoilt(genuine.pointer(&field).unwrap());
        assert_eq!(judge(&changed)["accepted"], false, "{field}");
    }
    for object in ["", "/receipt", "/receipt/statement", "/receipt/statement/usage"] {
        let mut changed = genuine.clone();
        changed.pointer_mut(object).unwrap()["note"] = "unsigned words".into();
        assert_refused(&judge(&changed), "damaged");
    }
    assert_refused(&judge(&with(genuine, json!({"version": 2}))), "has version 2");
}

#[tokio::test]
async fn a_receipt_passes_only_with_its_own_tenant_boot_signer_and_texts() {
    let mut rig = Rig::new("");
    let call = with_receipt(&streamed(prompt(SECRET, 3)));
    let (ours, reply) = record(&rig.client(0), &call).await;
    let (again, other_reply) = record(&rig.client(0), &call).await;
    let (neighbours, _) = record(&rig.client(1), &call).await;
    rig.restart().await;
    let (later, _) = record(&rig.client(0), &call).await;
    let both = Texts { request: Some(&call.body), reply: Some(&reply) };
    assert_eq!(flaws(&rig, &ours, both), []);
    assert_ne!(ours.receipt.statement.request, again.receipt.statement.request, "salts differ");

    let under = |other: &Record| Record::new(ours.receipt.clone(), other.attestation.clone());
    assert_eq!(flaws(&rig, &under(&neighbours), both), [Flaw::Certificate, Flaw::Tenant]);
    assert_eq!(flaws(&rig, &under(&later), both), [Flaw::Certificate, Flaw::Boot]);
    let cut = reply.text().split_once('\n').unwrap().1;
    for other in [other_reply, Transcript::of(cut.as_bytes()).unwrap()] {
        assert_eq!(flaws(&rig, &ours, Texts { reply: Some(&other), ..both }), [Flaw::Reply]);
    }

    // A tenant that signs for itself has no certificate to show.
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let name = rig.keys(0).tenant_id().server_name();
    let own = rcgen::CertificateParams::new([name]).unwrap().self_signed(&key).unwrap();
    let forger = ReceiptKey::new(key.serialized_der(), [own.der(); 2].map(|der| &der[..])).unwrap();
    let statement = Statement { usage: Totals::default(), ..ours.receipt.statement };
    let forged = forger.sign(statement, ours.receipt.salts.unwrap());
    let ([own, _], [cell, ca]) = (forged.certificates.clone(), ours.receipt.certificates.clone());
    for (certificates, flaw) in [
        ([own.clone(), own.clone()], Flaw::Certificate),
        ([own, ca.clone()], Flaw::Certificate),
        ([cell, ca], Flaw::Signature),
    ] {
        let receipt = Receipt { certificates, ..forged.clone() };
        let record = Record::new(receipt, ours.attestation.clone());
        assert_eq!(flaws(&rig, &record, Texts::default()), [flaw]);
    }

    let mut unsalted = ours.clone();
    unsalted.receipt.salts = None;
    assert_eq!(flaws(&rig, &unsalted, Texts::default()), []);
    assert_eq!(flaws(&rig, &unsalted, both), [Flaw::NoSalts]);
}

#[tokio::test]
async fn a_later_cells_receipt_is_good_under_either_attestation_of_its_boot() {
    let rig = Rig::new("");
    let (client, call) = (rig.client(0), with_receipt(&prompt("hi", 1)));
    let (first, _) = record(&client, &call).await;
    let cell = rig.process("cell", Some(0)).unwrap();
    processes::send(cell, Signal::KILL);
    until("the cell ends", || !processes::is_alive(cell)).await;
    let (second, _) = record(&client, &call).await;
    assert_ne!(first.attestation, second.attestation);
    assert_ne!(first.receipt.certificates[0], second.receipt.certificates[0]);
    for attestation in [first.attestation, second.attestation] {
        let record = Record::new(second.receipt.clone(), attestation);
        assert_eq!(flaws(&rig, &record, Texts::default()), []);
    }
}

#[tokio::test]
async fn a_stock_client_gets_a_receipt_with_one_header() {
    let rig = Rig::new("");
    let verify = format!("verify {} --save-evidence evidence", rig.target(0));
    assert!(anchorite(rig.folder.path(), &verify).status.success());
    let (cell, bearer) = (Direct::to(&rig, 0).await, format!("Bearer {}", token(&rig.keys(0))));
    let saved = async |wanted| {
        let headers = [("authorization", &*bearer), ("anchorite-receipt", wanted)];
        let request = prompt("hi", 3).to_string();
        let answer = cell.connect().await.send("POST", CHAT, &headers, request).await;
        fs::write(rig.path("reply"), &answer.body).unwrap();
        answer
    };
    let arguments = "reply --evidence evidence --policy policy.toml";
    assert_eq!(saved("please").await.status, 400);
    saved("false").await;
    assert_refused(&check(&rig, arguments), "carries no receipt");
    let body = saved("true").await.body;
    assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["anchorite_receipt"]["version"], 1);
    assert_eq!(check(&rig, arguments)["accepted"], true);
    assert_refused(&check(&rig, "reply --policy policy.toml"), "needs --evidence");
    fs::write(rig.path("reply"), body.replace("\"length\"", "\"stop\"")).unwrap();
    assert_refused(&check(&rig, arguments), "reply is not");
}

#[tokio::test]
async fn a_receipt_adds_the_same_size_to_every_reply_unless_shaping_is_off() {
    // The longest domain makes the largest certificate.
    let domain = vec!["d".repeat(49); 4].join(".") + "d";
    let tenants = vec![Some(""), Some("traffic_shaping = 'none'")];
    let rig =
        Rig::from(Plan { settings: format!("domain = '{domain}'"), tenants, ..Plan::default() });
    let added = async |tenant| {
        let (client, mut sizes) = (rig.client(tenant), Vec::new());
        for request in [prompt("hi", 1), prompt(&"x".repeat(1000), 100)] {
            for request in [streamed(request.clone()), request] {
                let (without, _) = body_and_boot(&client, &Call::post(CHAT, &request)).await;
                let (with, _) = body_and_boot(&client, &with_receipt(&request)).await;
                sizes.push(with.len() - without.len());
            }
        }
        sizes
    };
    assert_eq!(added(0).await, [3072; 4]);
    let unshaped = added(1).await;
    assert!(unshaped[0] != unshaped[2] && unshaped[1] != unshaped[3], "the control");

    let clock = Some(Duration::from_millis(5));
    let call = Call { clock, ..with_receipt(&streamed(prompt("hi", 20))) };
    let (body, _) = body_and_boot(&rig.client(0), &call).await;
    assert!(body.len().is_multiple_of(512));
    let (record, reply) = record(&rig.client(0), &call).await;
    assert_eq!(flaws(&rig, &record, Texts { request: Some(&call.body), reply: Some(&reply) }), []);
}

#[tokio::test]
async fn the_client_librarys_example_gets_an_answer_and_checks_its_receipt() {
    let rig = Rig::new("");
    let path = |name| rig.path(name).display().to_string();
    let arguments = [rig.endpoint().to_string(), path("0.key"), path("policy.toml"), "hi".into()];
    assert!(example::ask(&arguments).await.unwrap().ends_with("Verdict: accepted"));
    rig.edit_policy(rig.ready["measurement"].as_str().unwrap(), &"ab".repeat(48));
    assert!(example::ask(&arguments).await.is_err());
}
