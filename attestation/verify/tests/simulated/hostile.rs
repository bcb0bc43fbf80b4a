//! Truncated, oversized and random input, for every parser.

use anchorite_verify::{
    Attestation, Files, MAX_EVIDENCE_FILE_BYTES, Policy, PolicySeed, check_evidence,
    nvidia::{self, Rim},
    pki::{Certificate, Chain, Crl, ocsp},
    policy_template, save_evidence, snp,
    tdx::{EventLog, Heading, Quote},
};
use fastrand::Rng;

use crate::scene::{Scene, codes, now};

type Parser = fn(&[u8]) -> bool;

/// Each parser with a sample that it accepts, and whether it must refuse every prefix of that.
fn samples() -> Vec<(&'static str, Parser, Vec<u8>, bool)> {
    let attestation = Scene::gpu().attestation();
    let (amd, rest) = (save_evidence(&Scene::snp().attestation()), save_evidence(&attestation));
    let file = |name: &str| amd.get(name).unwrap_or_else(|| &rest[name]).clone();
    let tcb_info = attestation.evidence.collateral.intel.clone().unwrap().tcb_info.text.0;
    vec![
        ("SNP report", |b| snp::Report::parse(b).is_ok(), file("report.bin"), true),
        ("certificate", |b| Certificate::parse(b).is_ok(), file("vcek.der"), true),
        ("chain", |b| Chain::parse(b).is_ok(), file("chain.pem"), false),
        ("CRL", |b| Crl::parse(b).is_ok(), file("crl.der"), true),
        ("quote", |b| Quote::parse(b).is_ok_and(|it| it.wanted().is_ok()), file("quote.bin"), true),
        ("event log", |b| EventLog::replay(b).is_ok(), file("ccel.bin"), false),
        ("TCB info", |b| Heading::parse(b).is_ok(), tcb_info, true),
        (
            "GPU report",
            |b| nvidia::Report::parse(b).is_ok_and(|it| it.rim_ids().is_ok()),
            file("gpu/report.bin"),
            true,
        ),
        ("RIM", |b| Rim::parse(b).is_ok(), file("gpu/vbios-rim.xml"), true),
        ("OCSP reply", |b| ocsp::Reply::parse(b).is_ok(), file("gpu/ocsp/00.der"), true),
        (
            "attestation",
            |b| Attestation::from_json(b).is_ok(),
            serde_json::to_vec(&attestation).unwrap(),
            true,
        ),
        (
            "policy",
            |b| Policy::from_file(b).is_ok(),
            policy_template(&PolicySeed::default()).into(),
            false,
        ),
    ]
}

fn noise(rng: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    rng.fill(&mut bytes);
    bytes
}

#[test]
fn truncated_input_is_refused() {
    for (name, parses, sample, self_delimiting) in samples() {
        assert!(parses(&sample), "{name}");
        for length in (0..sample.len()).rev().step_by(1 + sample.len() / 500) {
            assert!(!(parses(&sample[..length]) && self_delimiting), "{length} bytes of {name}");
        }
    }
}

#[test]
fn random_input_is_refused_and_damaged_input_never_panics() {
    let mut rng = Rng::with_seed(4);
    for (name, parses, sample, _) in samples() {
        let mut refused = 0;
        for _ in 0..400 {
            assert!(!parses(&noise(&mut rng, sample.len())), "{name}");
            let mut damaged = sample.clone();
            for _ in 0..rng.usize(1..5) {
                let at = rng.usize(..damaged.len());
                match rng.u8(..8) {
                    0 => damaged.insert(at, rng.u8(..)),
                    1 => drop(damaged.remove(at)),
                    2..5 => damaged[at] = rng.choice([0, 0x7f, 0x80, 0xff]).unwrap(),
                    _ => damaged[at] ^= 1 << rng.u8(..8),
                }
            }
            refused += usize::from(!parses(&damaged));
        }
        assert!(refused > 0, "{name} takes anything");
    }
}

#[test]
fn an_oversized_or_random_file_is_refused() {
    let mut rng = Rng::with_seed(5);
    for scene in [Scene::snp(), Scene::gpu()] {
        let (files, policy) = (save_evidence(&scene.attestation()), scene.policy());
        let check = |files: &Files| codes(&check_evidence(files, Some(&policy), now()));
        for (name, good) in &files {
            let mut padded = good.clone();
            padded.resize(MAX_EVIDENCE_FILE_BYTES + 1, 0);
            for bytes in
                [padded, noise(&mut rng, good.len()), noise(&mut rng, MAX_EVIDENCE_FILE_BYTES)]
            {
                let mut files = files.clone();
                files.insert(name.clone(), bytes);
                let codes = check(&files);
                assert!(
                    codes.starts_with("Malformed") || codes.starts_with("Version"),
                    "{name}: {codes}"
                );
            }
        }
    }
}

#[test]
fn input_built_to_waste_time_or_stack_is_refused() {
    let refusal = |xml: String| Rim::parse(xml.as_bytes()).err().unwrap().to_string();
    let attributes =
        |name: &str, count| String::from_iter((0..count).map(|n| format!(" {name}{n}='u'")));
    assert!(refusal("<a>".repeat(1000) + &"</a>".repeat(1000)).contains("nesting"));
    assert!(refusal("<a>".repeat(40_000)).contains("limit"));
    assert!(refusal(format!("<a{}/>", attributes("a", 5000))).contains("too large"));
    assert!(refusal(format!("<a{}/>", attributes("xmlns:a", 300))).contains("too large"));
    assert!(Attestation::from_json(&[b'['; 100_000]).is_err());
    assert!(Policy::from_file(format!("a = {}", "[".repeat(100_000)).as_bytes()).is_err());

    let files = save_evidence(&Scene::tdx().attestation());
    let (header, events) = files["ccel.bin"].split_at(48);
    assert!(EventLog::replay(&[header, &events.repeat(10)].concat()).is_ok());
    assert!(EventLog::replay(&[header, &events.repeat(1000)].concat()).is_err());
}
