//! The verdicts of `audit` that do not rest on timing, and `bench`.

use anchorite_client::Proxy;
use serde_json::Value;

use crate::support::{Plan, Rig, anchorite, text};

/// The verdict of each test, with these two tenants as the targets.
async fn audit(rig: &Rig, tenants: [usize; 2], only: &str) -> Vec<String> {
    let mut arguments = format!("audit --json --trials 20 --only {only}");
    for tenant in tenants {
        let proxy = Proxy::bind("127.0.0.1:0".parse().unwrap(), None).await.unwrap();
        arguments += &format!(" --target {},{}", proxy.base_url(), proxy.api_key());
        tokio::spawn(proxy.serve(rig.client(tenant)));
    }
    let folder = rig.folder.path().to_owned();
    let output = tokio::task::spawn_blocking(move || anchorite(&folder, &arguments)).await.unwrap();
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    assert_eq!(output.status.success(), report["passed"] == true);
    let tests = report["tests"].as_array().unwrap().iter();
    tests.map(|test| format!("{}: {}", test["test"], test["verdict"]).replace('"', "")).collect()
}

#[tokio::test]
async fn separate_tenants_pass_and_a_shared_cache_or_unshaped_stream_fails() {
    let rig = Rig::from(Plan {
        tenants: vec![Some(""), Some("traffic_shaping = 'none'")],
        ..Plan::default()
    });
    let separate = audit(&rig, [0, 1], "cache,frames,independence").await;
    assert_eq!(
        separate[1..],
        ["cached-token counts: pass", "token length: pass", "output independence: pass"]
    );
    let shared = audit(&rig, [1, 1], "cache,frames").await;
    assert_eq!(shared[1..], ["cached-token counts: fail", "token length: fail"]);
}

#[test]
fn a_bad_target_is_a_usage_error_that_does_not_show_the_key() {
    let output =
        anchorite(".".as_ref(), "audit --target ftp://a,sk-secret --target http://b,sk-secret");
    assert!(
        output.status.code() == Some(2) && !text(&output.stderr).contains("sk-secret"),
        "{output:?}"
    );
}

#[test]
fn bench_reports_each_round() {
    let rig = Rig::prepare(Plan::default());
    let output = anchorite(
        rig.folder.path(),
        "bench --model tiny --tenants 2 --max-tokens 8 --rounds 2 --json",
    );
    let report: Value =
        serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let rounds = report["output_tokens_per_second"].as_array().unwrap();
    assert!(rounds.len() == 2 && rounds.iter().all(|rate| rate.as_f64().unwrap() > 0.0));
}
