//! What the policy from `policy init` demands, beside one of version 1.

use std::fs;

use serde_json::Value;

use crate::support::{Plan, Rig, anchorite, proxy::RunningProxy, text};

fn codes(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().filter_map(|entry| entry["code"].as_str()).collect()
}

#[tokio::test]
async fn the_policy_from_init_refuses_each_weak_term_and_version_1_only_warns() {
    let tenants = vec![Some(""), Some("traffic_shaping = 'none'"), Some("wipe_delay = '1h'")];
    let rig = Rig::from(Plan { tenants, ..Plan::default() });
    let run = |arguments: &str| anchorite(rig.folder.path(), arguments);
    let [root, measurement] =
        ["simulated_root", "measurement"].map(|name| rig.ready[name].as_str().unwrap());
    let trusted = format!("--simulated-root {root} --measurement {measurement} --any-model");
    assert!(run(&format!("policy init {trusted} --out new.toml")).status.success());
    let old = format!(
        "version = 1\nsimulated_root = '{root}'\nmodel_digests = 'any'\n\
         snp.measurements = ['{measurement}']\n"
    );
    fs::write(rig.path("old.toml"), old).unwrap();
    assert!(fs::read_to_string(rig.path("policy.toml")).unwrap().contains("\nversion = 1\n"));

    for (tenant, refusals, warnings, lines) in [
        (0, &[][..], &["Simulated"][..], ["wipe delay: 2s", "shaping: fixed-size"]),
        (
            1,
            &["TrafficShaping"],
            &["UnshapedTraffic", "Simulated"],
            ["shaping: none", "NOT SHAPED"],
        ),
        (2, &["WipeDelay"], &["LongWipeDelay", "Simulated"], ["wipe delay: 1h", "for up to 1h"]),
    ] {
        let verify = |policy: &str| {
            run(&format!("verify {} --key {tenant}.key --policy {policy}", rig.endpoint()))
        };
        let new = verify("new.toml --json");
        let verdict: Value = serde_json::from_slice(&new.stdout).unwrap();
        assert_eq!(codes(&verdict["checks"]), refusals);
        assert_eq!(new.status.success(), refusals.is_empty());

        let verdict: Value = serde_json::from_slice(&verify("old.toml --json").stdout).unwrap();
        assert_eq!(verdict["accepted"], true, "{verdict}");
        assert_eq!(codes(&verdict["warnings"]), warnings);
        assert!(verify("policy.toml").status.success(), "the appliance's own policy");
        let checklist = text(&verify("old.toml").stdout);
        assert!(lines.iter().all(|line| checklist.contains(line)), "{checklist}");
    }
}

#[tokio::test]
async fn the_proxy_and_chat_warn_of_weak_terms_and_only_of_those() {
    let tenants = vec![Some(""), Some("traffic_shaping = 'none'\nwipe_delay = '1h'")];
    let rig = Rig::from(Plan { tenants, ..Plan::default() });
    for (tenant, weak) in [(0, false), (1, true)] {
        let chat = anchorite(rig.folder.path(), &format!("chat {}", rig.target(tenant)));
        assert!(chat.status.success());
        let _proxy = RunningProxy::start(&rig, &rig.target(tenant)).await;
        for said in [text(&chat.stderr), fs::read_to_string(rig.path("proxy.log")).unwrap()] {
            let warnings = ["SIMULATED", "NOT SHAPED", "for up to 1h"];
            assert_eq!(warnings.map(|words| said.contains(words)), [true, weak, weak], "{said}");
        }
    }
}
