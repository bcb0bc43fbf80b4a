//! The proxy's log, its metrics and its policy file.

use std::{fs, os::unix::fs::symlink, time::Duration};

use anchorite_client::Options;
use rustix::process::Signal;
use serde_json::json;

use super::{SECRET, chat, other_models_policy, outcome, proxy_log, sample, scrape};
use crate::support::{
    CHAT, Plan, Rig, choices, endless, processes, prompt, proxy::RunningProxy, stream, until, with,
};

/// Does `change`, and waits for one more line with this code.
async fn logs(rig: &Rig, code: &str, change: impl FnOnce()) {
    let lines = || proxy_log(rig).matches(&format!("[{code}]")).count();
    let before = lines();
    change();
    until(code, || lines() > before).await;
}

#[tokio::test]
async fn the_proxy_follows_its_policy_file_and_logs_and_counts_what_it_refuses() {
    let rig = Rig::new("");
    let (path, strict) = (rig.path("policy.toml"), other_models_policy(&rig));
    let proxy = RunningProxy::start(&rig, &rig.target(0)).await;
    assert_eq!(chat(&proxy).await, "ok");

    fs::copy(&path, rig.path("first.toml")).unwrap();
    logs(&rig, "policy_reloaded", || fs::write(&path, strict).unwrap()).await;
    let began = std::time::Instant::now();
    for _ in 0..5 {
        assert_eq!(chat(&proxy).await, "attestation_refused");
    }
    let most_lines = 1 + began.elapsed().as_secs() as usize / 10;

    // As Kubernetes replaces a file.
    symlink("first.toml", rig.path("link")).unwrap();
    logs(&rig, "policy_reloaded", || fs::rename(rig.path("link"), &path).unwrap()).await;
    assert_eq!(chat(&proxy).await, "ok");
    logs(&rig, "policy_reloaded", || processes::send(proxy.pid(), Signal::HUP)).await;
    assert_eq!(chat(&proxy).await, "ok");
    let misrouted = proxy.post(&format!("/{}", SECRET.replace(' ', "-")), &prompt(SECRET, 1));
    assert_eq!(outcome(misrouted).await, "unknown_url");

    let (log, page) = (proxy_log(&rig), scrape(&proxy.address).await);
    assert!((1..=most_lines).contains(&log.matches("[attestation_refused]").count()), "{log}");
    assert!(log.contains("untrusted model digest") && log.matches("SIMULATED").count() == 1);
    assert!(!log.contains("merger") && !page.contains("merger"));
    for (name, count) in [
        (r#"requests_total{outcome="ok"}"#, 3),
        (r#"requests_total{outcome="attestation_refused"}"#, 5),
        (r#"requests_total{outcome="request_rejected"}"#, 1),
        (r#"attestations_total{outcome="accepted"}"#, 3),
        (r#"policy_reloads_total{outcome="ok"}"#, 3),
    ] {
        assert_eq!(sample(&page, name), count, "{name}");
    }
    assert!(sample(&page, r#"attestation_refusals_total{code="ModelDigest"}"#) > 0);
}

#[tokio::test]
async fn a_bad_or_missing_policy_leaves_the_old_one_in_force_and_says_so() {
    let rig = Rig::new("");
    let (path, strict) = (rig.path("policy.toml"), other_models_policy(&rig));
    let proxy = RunningProxy::start(&rig, &rig.target(0)).await;
    for bad in [Some("max_age = \n"), Some(""), None] {
        let spoil = || bad.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text));
        logs(&rig, "policy_invalid", || spoil().unwrap()).await;
        logs(&rig, "policy_invalid", || processes::send(proxy.pid(), Signal::HUP)).await;
        assert_eq!(chat(&proxy).await, "ok");
        assert_eq!(sample(&scrape(&proxy.address).await, "policy_stale"), 1);
    }

    logs(&rig, "policy_reloaded", || fs::write(&path, strict.trim_end()).unwrap()).await;
    assert_eq!(chat(&proxy).await, "attestation_refused", "the control");
    assert_eq!(sample(&scrape(&proxy.address).await, "policy_stale"), 0);
}

#[tokio::test]
async fn a_reply_that_is_cut_short_is_logged_and_counted() {
    let mut rig = Rig::new("");
    let proxy = RunningProxy::start(&rig, &rig.target(0)).await;
    let reply = proxy.post(CHAT, &endless()).send().await.unwrap();
    rig.stop(Signal::KILL).await;
    assert!(reply.bytes().await.is_err() && proxy_log(&rig).contains("[request_interrupted]"));
    let page = scrape(&proxy.address).await;
    assert_eq!(sample(&page, r#"broken_replies_total{cause="request_interrupted"}"#), 1);
}

#[tokio::test]
async fn a_proxy_that_meets_a_full_quota_at_its_start_waits() {
    let rig = Rig::from(Plan { tenants: vec![Some("quota.connections = 1")], ..Plan::default() });
    // At a frame a second it outlasts the test, however fast the engine is.
    let paced = Options { clock: Some(Duration::from_secs(1)), ..Options::default() };
    let long = with(prompt("go on", 1000), json!({"stream": true}));
    let busy = tokio::spawn(choices(stream(&rig.client_with(0, paced), &long).await));
    let target = rig.target(0);
    let (proxy, ()) = tokio::join!(RunningProxy::start(&rig, &target), async {
        until("it waits", || proxy_log(&rig).contains("[start_delayed]")).await;
        busy.abort();
    });
    assert_eq!(chat(&proxy).await, "ok");
}
