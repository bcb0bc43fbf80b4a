//! What an auditor does: save a connection, and check the folder later.

use std::time::{Duration, UNIX_EPOCH};

use anchorite_simulator::SnpPlan;
use anchorite_verify::{
    Files, Policy, check_evidence, save_evidence,
    snp::{Generation, Signer},
};

use crate::scene::{ACCEPTED, AMD, INTEL, Scene, codes, now};

/// A policy that says nothing but which test root to accept.
fn silent(root: impl std::fmt::Display) -> Policy {
    Policy::from_file(format!("simulated_root = '{root}'").as_bytes()).unwrap()
}

fn bare(scene: &Scene) -> Files {
    let mut files = save_evidence(&scene.attestation());
    files.remove("connection.json");
    files
}

#[test]
fn a_saved_connection_gets_the_same_verdict_but_opens_nothing() {
    let mut vlek = Scene::snp();
    vlek.set("snp.signers = ['vlek']").snp = SnpPlan::new(Generation::Turin, Signer::Vlek);
    for mut scene in [Scene::snp(), vlek, Scene::tdx(), Scene::gpu()] {
        let files = save_evidence(&scene.attestation());
        let again = check_evidence(&files, Some(&scene.policy()), now());
        assert_eq!(codes(&again), ACCEPTED, "{again}");
        assert_eq!(again.claims().unwrap().tenant, scene.claims.tenant);
        assert!(again.verified().is_none());

        assert_eq!(codes(&check_evidence(&files, None, now())), "Simulated");
        let stricter = scene.set("isolation = ['dedicated']").policy();
        assert_eq!(codes(&check_evidence(&files, Some(&stricter), now())), "Isolation");
    }
}

#[test]
fn every_saved_file_is_needed_or_checked() {
    for scene in [Scene::snp(), Scene::gpu()] {
        let (files, policy) = (save_evidence(&scene.attestation()), scene.policy());
        for name in files.keys() {
            let mut cut = files.clone();
            cut.get_mut(name).unwrap().truncate(files[name].len() / 2);
            assert!(!check_evidence(&cut, Some(&policy), now()).accepted(), "half of {name}");
            cut.remove(name);
            let optional = ["ccel.bin", "connection.json"].contains(&name.as_str());
            assert_eq!(check_evidence(&cut, Some(&policy), now()).accepted(), optional, "{name}");
        }
    }
}

#[test]
fn saved_claims_cannot_be_edited() {
    let scene = Scene::snp();
    let mut files = save_evidence(&scene.attestation());
    let edited = str::from_utf8(&files["connection.json"]).unwrap().replace("process", "mig");
    files.insert("connection.json".into(), edited.into());
    assert_eq!(codes(&check_evidence(&files, Some(&scene.policy()), now())), "ReportData");
}

#[test]
fn a_bare_report_says_what_was_not_required() {
    let mut scene = Scene::snp();
    scene.snp.crl = None;
    let (files, silent) = (bare(&scene), silent(AMD.root()));
    let appraisal = check_evidence(&files, Some(&silent), now());
    assert!(appraisal.accepted());
    for words in
        ["no measurement was required", "no minimum SNP TCB was required", "unchecked  revocation"]
    {
        assert!(appraisal.to_string().contains(words), "{appraisal}");
    }
    assert_eq!(appraisal.to_json()["measurement"], AMD.measurement().to_string());

    scene.set(&format!("snp.measurements = ['{}']\ngpu.required = true", "00".repeat(48)));
    let strict = check_evidence(&files, Some(&scene.policy()), now());
    assert_eq!(codes(&strict), "RevocationUnknown Measurement GpuMissing");
    let connection = check_evidence(&save_evidence(&scene.attestation()), Some(&silent), now());
    assert_eq!(codes(&connection), "RevocationUnknown Measurement ModelDigest");
}

#[test]
fn a_gpus_folder_is_checked_by_itself() {
    let scene = Scene::gpu();
    let of_gpu = |(name, bytes): (String, _)| Some((name.strip_prefix("gpu/")?.to_owned(), bytes));
    let files: Files = bare(&scene).into_iter().filter_map(of_gpu).collect();
    let json = check_evidence(&files, Some(&silent(INTEL.root())), now()).to_json();
    assert_eq!(json["accepted"], true);
    assert_eq!(json["nonce"], data_encoding::HEXLOWER.encode(&files["report.bin"][4..36]));

    let appraisal = check_evidence(&files, Some(&scene.policy()), now());
    assert_eq!(codes(&appraisal), ACCEPTED);
    assert!(appraisal.to_string().contains("no CPU evidence"));
}

#[test]
fn an_empty_folder_and_absurd_times_are_refused() {
    assert_eq!(codes(&check_evidence(&Files::new(), None, now())), "Missing");
    let (files, policy) = (bare(&Scene::tdx()), silent(INTEL.root()));
    for time in [UNIX_EPOCH - Duration::from_secs(5), UNIX_EPOCH + Duration::from_secs(1 << 50)] {
        assert_eq!(codes(&check_evidence(&files, Some(&policy), time)), "Validity");
    }
}
