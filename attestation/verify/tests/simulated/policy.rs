//! Reading policy files.

use std::time::Duration;

use anchorite_protocol::{Isolation, TrafficShaping};
use anchorite_verify::{Policy, PolicySeed, policy_template, simulator_policy};

fn error(text: &str) -> String {
    Policy::from_file(text.as_bytes()).unwrap_err().to_string()
}

#[test]
fn an_empty_file_is_the_default() {
    let policy = Policy::from_file(b"").unwrap();
    assert_eq!(policy, Policy::default());
    assert_eq!(policy.isolation(), Isolation::UNSHARED);
    assert_eq!(policy.max_age(), Duration::from_secs(3600));
    assert_eq!(Policy::from_file(b"max_age = 0").unwrap().max_age(), Duration::ZERO);
}

#[test]
fn every_setting_that_the_template_suggests_is_a_real_one() {
    let template = policy_template(&PolicySeed::default());
    let plain = Policy::from_file(template.as_bytes()).unwrap();
    let mut table = "";
    let enable = |line: &'_ str| {
        let setting =
            line.strip_prefix("# ").filter(|it| it.contains(" = ") || it.starts_with("[["));
        if line.starts_with('[') {
            table = if line == "[snp]" { "snp" } else { "" };
        }
        let bytes = match setting.and_then(|it| it.split(' ').next()) {
            Some("simulated_root" | "key") => 32,
            Some("chip_ids") if table == "snp" => 64,
            Some("chip_ids" | "min_tee_tcb_svn") => 16,
            Some("fmspcs") => 6,
            _ => 48,
        };
        setting.unwrap_or(line).replace("HEX", &"ab".repeat(bytes)) + "\n"
    };
    let enabled: String = template.lines().map(enable).collect();
    assert_ne!(Policy::from_file(enabled.as_bytes()).unwrap(), plain);
}

/// Released clients refuse a key that they do not know, so this list never grows.
#[test]
fn a_simulators_policy_has_only_the_keys_of_the_first_release() {
    let policy: toml::Table = simulator_policy(&PolicySeed::default(), []).parse().unwrap();
    let mut keys = Vec::new();
    for (key, value) in &policy {
        match value.as_table() {
            Some(table) => keys.extend(table.keys().map(|inner| format!("{key}.{inner}"))),
            None => keys.push(key.clone()),
        }
    }
    keys.sort();
    assert_eq!(
        keys.join(" "),
        "gpu.allow_shared_weights gpu.allow_unattested gpu.required isolation max_age \
         max_wipe_delay model_digests platforms revocation sandbox snp.measurements tdx.rtmr0 \
         traffic_shaping version"
    );
    assert_eq!(policy["version"].as_integer(), Some(1));
}

#[test]
fn a_simulators_policy_spells_out_the_weakest_of_its_tenants_terms() {
    use TrafficShaping::{FixedSize, None};
    for (terms, expected) in [
        (&[][..], ["1m", "fixed-size"]),
        (&[(2, FixedSize)], ["1m", "fixed-size"]),
        (&[(2, FixedSize), (2, None), (2, FixedSize)], ["1m", "none"]),
        (&[(61, FixedSize), (3600, FixedSize), (2, FixedSize)], ["1h", "fixed-size"]),
    ] {
        let terms = terms.iter().map(|&(seconds, shaping)| (Duration::from_secs(seconds), shaping));
        let policy: toml::Table = simulator_policy(&PolicySeed::default(), terms).parse().unwrap();
        let written =
            ["max_wipe_delay", "traffic_shaping"].map(|key| policy[key].as_str().unwrap());
        assert_eq!(written, expected);
    }
}

#[test]
fn an_unknown_key_is_an_error_in_every_table() {
    for table in [
        "",
        "[snp]",
        "[snp.min_tcb]",
        "[snp.min_tcb.milan]",
        "[tdx]",
        "[gpu]",
        "[[publishers]]",
        "[[tdx.exceptions]]",
        "[[tdx.measurements]]",
    ] {
        let error = error(&format!("{table}\nsurprise = 1"));
        assert!(error.starts_with("line 2: unknown key `surprise`"), "{error}");
    }
}

#[test]
fn mistakes_are_named() {
    for (text, words) in [
        ("version = 0", "policies of version 1 to 2, not 0"),
        ("version = 3\nnew = 1", "policies of version 1 to 2, not 3"),
        ("max_wipe_delay = 60", "line 1: expected a duration with its unit"),
        ("max_wipe_delay = 'none'", "or \"any\""),
        ("gpu.min_vbios = '96.00.9F.00'", "expected a VBIOS version"),
        ("gpu.min_vbios = '96.00.9G.00.01'", "expected a VBIOS version"),
        ("isolaton = []", "the nearest is `isolation`"),
        ("isolation = ['proces']", "the nearest is `process`"),
        ("model_digests = 'all'", "a list of model digests, or \"any\""),
        ("model_digests = ['ab']", "expected 64 hexadecimal digits"),
        ("snp.measurements = ['ab']", "expected 96 hexadecimal digits"),
        ("snp.min_tcb.milan.fmc = 1", "only turin"),
        ("tdx.tcb_statuses = ['Revoked']", "cannot allow Revoked"),
        ("tdx.exceptions = [{ advisory = 'A' }]", "missing key `expires`"),
        ("tdx.exceptions = [{ advisory = 'A', expires = 'never' }]", "expected a date"),
        ("gpu = { required = true, allow_unattested = true }", "contradict"),
    ] {
        assert!(error(text).contains(words), "{}", error(text));
    }
    let publisher = format!("[[publishers]]\nkey = '{}'\n", "ab".repeat(32));
    assert!(error(&publisher).contains("missing key `min_release`"));
    assert!(error(&format!("{publisher}min_release = 1\n").repeat(2)).contains("a key twice"));
    let firmware_only = format!("tdx.measurements = [{{ mrtd = '{}' }}]", "ab".repeat(48));
    assert!(error(&firmware_only).contains("missing key `rtmr0`"));
}
