//! Evidence that real hardware signed. `EVIDENCE_DIR` names a folder of cases, each of which has
//! the files that `evidence check` reads and an `expected.json`.
//!
//! Every byte of each report and quote is changed in turn, and a sample of the collateral's.
//! `EVIDENCE_EVERY_BYTE=1` changes all of those too, which takes about half an hour of CPU time.

mod case;
mod more;
#[path = "../oracles/mod.rs"]
mod oracles;
mod second_opinion;

use std::time::Duration;

use anchorite_verify::{
    Appraisal, Check, Files, PolicySeed, check_evidence,
    nvidia::{self, Rim},
    pki::{Chain, ocsp, to_pem},
    policy_template, tdx,
};
use case::{Case, accepted_cases, case, cases};
use data_encoding::{BASE64, HEXLOWER};
use serde_json::{Value, json};

impl Case {
    /// Flips a bit at each offset in turn, with `store` putting the bytes back into the case.
    fn refuses_each_change(
        &self,
        what: &str,
        bytes: &[u8],
        offsets: impl Iterator<Item = usize>,
        store: impl Fn(&mut Files, Vec<u8>),
    ) -> usize {
        let mut files = self.files.clone();
        store(&mut files, bytes.to_vec());
        let accepted =
            |files: &Files| check_evidence(files, None, self.time("valid_at")).accepted();
        assert!(accepted(&files), "{}: {what} is refused even unchanged", self.name);
        let every_byte =
            what.ends_with(".bin") || std::env::var_os("EVIDENCE_EVERY_BYTE").is_some();
        let stride = if every_byte { 1 } else { 53 };
        let changes = offsets.step_by(stride).inspect(|&offset| {
            let mut changed = bytes.to_vec();
            changed[offset] ^= 1 << (offset % 5);
            store(&mut files, changed);
            assert!(!accepted(&files), "{}: byte {offset} of {what} can be changed", self.name);
        });
        changes.count()
    }
}

fn codes(appraisal: &Appraisal) -> Vec<&'static str> {
    appraisal.refusals().iter().map(|refusal| refusal.code()).collect()
}

fn der(chain: &[u8]) -> Vec<u8> {
    Chain::parse(chain).unwrap().iter().flat_map(|it| it.der()).copied().collect()
}

fn find(bytes: &[u8], part: &str) -> usize {
    bytes.windows(part.len()).position(|window| window == part.as_bytes()).unwrap()
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn each_case_gets_its_verdict_for_its_reasons() {
    for case in cases() {
        let (appraisal, name) = (case.check(), &case.name);
        let json = appraisal.to_json();
        assert_eq!(json["accepted"], case.reasons().is_empty(), "{name}\n{appraisal}");
        for key in ["platform", "measurement", "report_data", "nonce", "rtmr"] {
            assert_eq!(json[key], case.expected[key], "{key} of {name}");
        }
        let mut expected: Vec<_> = case.reasons().into_iter().map(code_for).collect();
        // A manifest whose signature fails is not compared with anything.
        if expected.contains(&"Signature") {
            expected.retain(|&code| code != "GpuMeasurement");
        }
        assert_eq!(codes(&appraisal), expected, "{name}\n{appraisal}");
        for advisory in case.expected["advisory_ids"].as_array().into_iter().flatten() {
            let named = appraisal.to_string().contains(advisory.as_str().unwrap());
            assert!(named || appraisal.accepted(), "{name} does not name {advisory}");
        }
    }
}

fn code_for(reason: &str) -> &'static str {
    let known = [
        ("debug", "Debug"),
        ("VMPL", "Vmpl"),
        ("TCB is", "TcbStatus"),
        ("no TCB level", "TcbLevel"),
        ("FWID", "Fwid"),
        ("signature", "Signature"),
        ("no driver RIM", "Missing"),
        ("measurements differ", "GpuMeasurement"),
    ];
    known.iter().find(|(words, _)| reason.contains(words)).expect(reason).1
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn the_period_of_validity_is_exact() {
    const SECOND: Duration = Duration::from_secs(1);
    for case in accepted_cases() {
        let at = |time| codes(&check_evidence(&case.files, None, time));
        let (from, until) = (case.time("valid_from"), case.time("valid_until"));
        assert_eq!([at(from), at(until)], [[""; 0]; 2], "{}", case.name);
        for outside in [from - SECOND, until + SECOND] {
            assert!(at(outside).contains(&"Validity"), "{}", case.name);
        }
    }
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn changing_any_signed_byte_is_refused() {
    let cases: Vec<Case> = accepted_cases().collect();
    let count: usize = std::thread::scope(|scope| {
        let files = cases.iter().flat_map(|case| case.files.keys().map(move |name| (case, name)));
        let threads: Vec<_> =
            files.map(|(case, name)| scope.spawn(|| change_file(case, name))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    println!("{count} changes to {} cases were refused", cases.len());
    assert!(count > 0);
}

fn change_file(case: &Case, name: &str) -> usize {
    let bytes = &case.files[name];
    let store = |files: &mut Files, bytes| drop(files.insert(name.into(), bytes));
    match name {
        "chain.pem" => case.refuses_each_change(name, &der(bytes), 0..der(bytes).len(), store),
        "quote.bin" => {
            let start = find(bytes, "-----BEGIN");
            let chain = der(&bytes[start..]);
            let store_chain = |files: &mut Files, changed: Vec<u8>| {
                let pem = reencode(&bytes[start..], &changed, "CERTIFICATE-----\n", "-----END");
                store(files, [&bytes[..start], &pem].concat());
            };
            case.refuses_each_change(name, bytes, 0..start, store)
                + case.refuses_each_change("the PCK chain", &chain, 0..chain.len(), store_chain)
        }
        "collateral.json" => change_intel_collateral(case),
        _ if name.ends_with(".xml") => {
            let chain: Vec<u8> =
                Rim::parse(bytes).unwrap().chain.iter().flat_map(|it| it.der()).copied().collect();
            let store_chain = |files: &mut Files, changed: Vec<u8>| {
                store(files, reencode(bytes, &changed, "<ds:X509Certificate>", "<"));
            };
            case.refuses_each_change(name, bytes, 0..find(bytes, "<ds:KeyInfo"), store)
                + case.refuses_each_change("a RIM's chain", &chain, 0..chain.len(), store_chain)
        }
        _ if name.ends_with(".der") || name == "report.bin" => {
            case.refuses_each_change(name, bytes, 0..bytes.len(), store)
        }
        _ => 0,
    }
}

/// Overwrites the base64 between each `open` and `close` with the next bytes of `der`.
fn reencode(text: &[u8], mut der: &[u8], open: &str, close: &str) -> Vec<u8> {
    let (mut out, text) = (text.to_vec(), std::str::from_utf8(text).unwrap());
    for (at, _) in text.match_indices(open) {
        let start = at + open.len();
        let Some(length) = text[start..].find(close) else { continue };
        let old: String = text[start..][..length].split_whitespace().collect();
        let Ok(old) = BASE64.decode(old.as_bytes()) else { continue };
        let new = BASE64.encode(der.split_off(..old.len()).unwrap());
        let slots = out[start..][..length].iter_mut().filter(|byte| !byte.is_ascii_whitespace());
        slots.zip(new.bytes()).for_each(|(slot, byte)| *slot = byte);
    }
    assert!(der.is_empty());
    out
}

fn change_intel_collateral(case: &Case) -> usize {
    let json: Value = serde_json::from_slice(&case.files["collateral.json"]).unwrap();
    let entries = json.as_object().unwrap().iter().map(|(key, text)| {
        let text = text.as_str().unwrap().as_bytes();
        let bytes = match HEXLOWER.decode(text) {
            _ if key.ends_with("chain") => der(text),
            decoded => decoded.unwrap_or_else(|_| text.to_vec()),
        };
        case.refuses_each_change(key, &bytes, 0..bytes.len(), |files, changed| {
            let mut json = json.clone();
            json[key] = HEXLOWER.encode(&changed).into();
            files.insert("collateral.json".into(), json.to_string().into());
        })
    });
    entries.sum()
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn certificates_are_taken_as_pem_or_der() {
    for mut case in accepted_cases().filter(|case| case.files.contains_key("chain.pem")) {
        let chain = der(&case.files.remove("chain.pem").unwrap());
        case.files.insert("chain.der".into(), chain);
        if let Some(vcek) = case.files.remove("vcek.der") {
            case.files.insert("vcek.pem".into(), to_pem(&vcek).replace('\n', "\r\n").into());
        }
        assert!(case.check().accepted(), "{}\n{}", case.name, case.check());
    }
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn a_policy_admits_a_vlek_and_a_vmpl_only_by_naming_both() {
    let case = case("snp-vlek");
    assert_eq!(codes(&case.check_under("snp.vmpl = 1")), ["Signer"]);
    assert_eq!(codes(&case.check_under("snp.signers = ['vlek']")), ["Vmpl"]);
    assert!(case.check_under("snp = { vmpl = 1, signers = ['vlek'] }").accepted());
}

/// Nobody can make these reports cover our claims, so that must be all that a connection lacks.
#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn hardware_that_was_current_satisfies_the_policy_that_init_writes() {
    for (name, platform) in [("snp-milan-v5-crl", "snp"), ("tdx-v5", "tdx")] {
        let mut case = case(name);
        let measurements = vec![case.check().measurement().unwrap()];
        let policy =
            policy_template(&PolicySeed { measurements, any_model: true, ..Default::default() });
        let hash = "00".repeat(32);
        for (platform, refusals) in
            [(platform, &["ReportData"][..]), ("simulated", &["ReportData", "Platform"])]
        {
            let claims = json!({
                "version": 1, "tenant": "a".repeat(32), "cell_key": hash, "boot_ca": hash,
                "release": "", "platform": platform, "isolation": "process", "wipe_delay_ms": 0,
                "model": {"name": "", "precision": "q8", "digest": hash},
                "sandbox": ["seccomp", "landlock"], "traffic_shaping": "fixed-size",
                "device": "cpu", "weight_placement": "sealed",
            });
            let binding = json!({"nonce": hash, "exporter": hash});
            let connection =
                json!({"version": 1, "binding": binding, "claims": claims.to_string()});
            case.files.insert("connection.json".into(), connection.to_string().into());
            assert_eq!(codes(&case.check_under(&policy)), refusals, "{name}");
        }
    }
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn exceptions_admit_an_outdated_machine_only_for_all_its_advisories() {
    let case = case("tdx-v4-out-of-date");
    let advisories = case.expected["advisory_ids"].as_array().unwrap();
    let exception = |id| format!("[[tdx.exceptions]]\nadvisory = {id}\nexpires = 2099-01-01\n");
    let exceptions: Vec<String> = advisories.iter().map(exception).collect();
    assert!(case.check_under(&exceptions.concat()).accepted());
    assert_eq!(codes(&case.check_under(&exceptions[1..].concat())), ["TcbStatus"]);
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn real_event_logs_replay_and_only_to_their_own_quote() {
    let (mut ours, theirs) = (case("event-logs/tdx-direct-boot"), case("tdx-v4-out-of-date"));
    for case in [&ours, &theirs] {
        assert!(case.check().to_string().contains("replay to RTMR0 to RTMR3"), "{}", case.check());
    }
    assert_eq!(codes(&ours.check()), ["Missing"]);
    ours.files.insert("ccel.bin".into(), theirs.files["ccel.bin"].clone());
    assert_eq!(codes(&ours.check()), ["EventLog", "Missing"]);
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn ocsp_replies_count_only_while_they_are_current() {
    let case = case("nvidia-h100");
    let unchecked = |at| {
        let appraisal = check_evidence(&case.files, None, humantime::parse_rfc3339(at).unwrap());
        assert!(appraisal.accepted());
        let open =
            |check: &&Check| matches!(check, Check::Unchecked(text) if text.contains("OCSP"));
        appraisal.checks().iter().filter(open).count()
    };
    // The two manifests' signers have the same name, and so share a line.
    assert_eq!([unchecked("2025-10-24T12:00:00Z"), unchecked("2025-08-21T12:00:00Z")], [3, 3]);
    assert_eq!(unchecked("2025-01-01T00:00:00Z"), 6);
    assert_eq!(codes(&case.check_under("revocation = 'required'")), ["RevocationUnknown"; 3]);
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn our_ocsp_requests_name_a_certificate_as_nvidia_does() {
    let case = case("nvidia-h100");
    let chain = Chain::parse(&case.files["chain.pem"]).unwrap();
    for (index, (certificate, issuer)) in chain.links().enumerate().skip(1) {
        let id = ocsp::certificate_id(certificate, issuer);
        let reply = &case.files[&format!("ocsp/device-{index}.der")];
        assert!(reply.windows(id.len()).any(|window| window == id), "certificate {index}");
        assert!(ocsp::request(certificate, issuer).ends_with(&id));
    }
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn manifests_and_requests_for_collateral_agree_with_other_tools() {
    for Case { name, files, expected } in cases() {
        if let Some(quote) = files.get("quote.bin") {
            let wanted = tdx::Quote::parse(quote).unwrap().wanted().unwrap();
            assert_eq!(wanted.fmspc.to_string(), expected["fmspc"], "{name}");
        }
        if expected["platform"] != "nvidia" {
            continue;
        }
        let (driver, vbios) =
            nvidia::Report::parse(&files["report.bin"]).unwrap().rim_ids().unwrap();
        for (kind, id) in [("driver", driver), ("vbios", vbios)] {
            assert_eq!(id, expected[format!("{kind}_rim_id")], "{name}");
            let Some(xml) = files.get(&format!("{kind}-rim.xml")) else { continue };
            let rim = Rim::parse(xml).unwrap();
            let hash =
                aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA384, rim.signed_info.as_bytes());
            let known = &expected[format!("{kind}_rim_canonical_signed_info_sha384")];
            assert_eq!(HEXLOWER.encode(hash.as_ref()), *known, "{name}");
            let active: Value = rim.active.keys().copied().collect();
            assert_eq!(active, expected[format!("{kind}_rim_active_indexes")], "{name}");
        }
    }
}
