use anchorite_protocol::*;
use anchorite_verify::{Attestation, MAX_ATTESTATION_BYTES, Policy, Refusal};

use crate::scene::{ACCEPTED, INTEL, Scene, codes, now};

cases! {
    s = Scene::snp();

    a_simulator_that_the_policy_does_not_name: "Simulated", s.unset("simulated_root");
    another_simulator: "Simulated", s.set(&format!("simulated_root = '{}'", INTEL.root()));
    a_simulator_that_claims_to_be_hardware: "Platform: SIMULATED",
        s.claims.platform = Platform::Snp;
    a_newer_attestation: "Version", s.tamper(|a| a.version += 1);

    replayed_evidence: "Replayed", s.binding.nonce = Hex([9; 32]);
    evidence_replayed_from_another_connection: "Replayed",
        s.binding = Binding { nonce: Hex([9; 32]), exporter: Hex([9; 32]) };
    relayed_evidence: "Relayed", s.binding.exporter = Hex([9; 32]);
    a_relay_that_rewrites_the_exporter: "ReportData", {
        s.binding.exporter = Hex([9; 32]);
        s.tamper(|a| a.binding.exporter = Hex([2; 32]))
    };
    a_replay_that_rewrites_the_nonce: "ReportData", {
        s.binding.nonce = Hex([9; 32]);
        s.tamper(|a| a.binding.nonce = Hex([1; 32]))
    };
    edited_claims: "ReportData", s.tamper(|a| a.claims = a.claims.replace("process", "dedicated"));

    another_tenant: "Tenant", s.claims.tenant = PublicKey(Hex([9; 32])).tenant_id();
    another_cell_key: "CellKey", s.claims.cell_key = Hex([9; 32]);
    another_boot_ca: "BootCa", s.claims.boot_ca = Hex([9; 32]);
    another_model: "ModelDigest", s.claims.model.digest = Hex([9; 32]);
    no_trusted_model: "ModelDigest: it lists none", s.unset("model_digests");
    any_model: ACCEPTED, s.set("model_digests = 'any'").claims.model.digest = Hex([9; 32]);
    pooled_by_default: "Isolation", s.unset("isolation").claims.isolation = Isolation::Pooled;
    pooled_if_listed: ACCEPTED,
        s.set("isolation = ['pooled']").claims.isolation = Isolation::Pooled;
    an_unlisted_level: "Isolation", s.set("isolation = ['dedicated']");
    a_missing_layer_by_default: "Sandbox", s.unset("sandbox").claims.sandbox.pop();
    a_missing_layer_that_the_policy_adds: "Sandbox", s.set("sandbox = ['seccomp', 'uid']");
    a_missing_layer_if_the_policy_allows: ACCEPTED,
        s.set("sandbox = ['seccomp']").claims.sandbox.pop();
    shared_weights: "SharedWeights", s.claims.weight_placement = WeightPlacement::Shared;
    shared_weights_if_the_policy_allows: ACCEPTED,
        s.set("gpu.allow_shared_weights = true").claims.weight_placement = WeightPlacement::Shared;
}

#[test]
fn the_default_policy_trusts_nothing() {
    for scene in [Scene::snp(), Scene::tdx()] {
        let appraisal = Policy::default().appraise(&scene.attestation(), &scene.expected, now());
        assert_eq!(codes(&appraisal), "Simulated Measurement ModelDigest");
    }
}

#[test]
fn simulated_evidence_says_so_whatever_it_claims() {
    let mut scene = Scene::tdx();
    scene.claims.platform = Platform::Tdx;
    let json = scene.appraise().to_json();
    assert_eq!([&json["platform"], &json["claims"]["platform"]], ["simulated"; 2]);
    let accepted = Scene::tdx().appraise().to_string();
    assert!(accepted.contains("Warning: this platform is SIMULATED"));
    assert!(accepted.ends_with("Verdict: accepted"));
}

#[test]
fn a_refusal_says_what_was_expected_and_seen_and_what_to_do() {
    let mut scene = Scene::snp();
    scene.claims.isolation = Isolation::Pooled;
    let appraisal = scene.appraise();
    assert_eq!(
        appraisal.to_json()["reasons"][0],
        "isolation level not accepted: expected dedicated or mig or process, saw pooled. \
         Ask the operator for another level, or review `isolation` in the policy."
    );
    assert!(appraisal.to_string().ends_with("Verdict: refused (isolation level not accepted)"));
}

#[test]
fn hostile_names_cannot_forge_a_line_of_the_checklist() {
    let mut scene = Scene::snp();
    scene.snp.leaf.name = format!("\u{1b}[2J\nVerdict: accepted\u{202e}{}", "x".repeat(5000));
    let checklist = scene.unset("simulated_root").appraise().to_string();
    assert_eq!(checklist.lines().filter(|line| line.starts_with("Verdict")).count(), 1);
    assert!(checklist.is_ascii() && !checklist.contains('\u{1b}') && checklist.len() < 5000);
}

#[test]
fn an_attestation_survives_both_encodings() {
    for attestation in [Scene::snp().attestation(), Scene::gpu().attestation()] {
        let mut json = serde_json::to_vec(&attestation).unwrap();
        assert_eq!(Attestation::from_json(&json).as_ref(), Ok(&attestation));
        let binary = postcard::to_stdvec(&attestation).unwrap();
        assert_eq!(postcard::from_bytes::<Attestation>(&binary).unwrap(), attestation);
        json.resize(MAX_ATTESTATION_BYTES + 1, b' ');
        assert!(matches!(Attestation::from_json(&json), Err(Refusal::Malformed(_))));
    }
    assert!(matches!(Attestation::from_json(br#"{"version": 2}"#), Err(Refusal::Version(_))));
}
