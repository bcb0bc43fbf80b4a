//! The oracles on real evidence, where no difference is known.

use std::{fs, time::Duration};

use crate::{
    case::{Case, case, cases, evidence_dir},
    oracles::{compare, ours, theirs},
};

/// With those that lie one folder deeper.
fn cpu_cases() -> Vec<Case> {
    let entries = |folder| fs::read_dir(folder).into_iter().flatten().map(|it| it.unwrap().path());
    let deeper = entries(evidence_dir()).flat_map(entries);
    let deeper = deeper.filter(|folder| folder.join("expected.json").exists());
    let mut cases = cases();
    cases.extend(deeper.map(|folder| case(folder.to_str().unwrap())));
    cases.retain(|case| case.expected["platform"] != "nvidia");
    assert!(cases.len() >= 13, "found only {} cases", cases.len());
    cases
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn sev_and_dcap_qvl_agree_on_every_case() {
    for case in cpu_cases() {
        println!("{}", case.name);
        assert_eq!(compare(&case.files, None, case.time("valid_at")), [""; 0]);
    }
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn they_agree_on_a_changed_report_and_only_sev_accepts_an_expired_one() {
    const DECADE: Duration = Duration::from_secs(10 * 366 * 86_400);
    for case in cpu_cases().into_iter().filter(|case| case.check().accepted()) {
        let (at, is_tdx) = (case.time("valid_at"), case.files.contains_key("quote.bin"));
        let mut changed = case.files.clone();
        changed.get_mut(if is_tdx { "quote.bin" } else { "report.bin" }).unwrap()[0xc0] ^= 1;
        assert_eq!(compare(&changed, None, at), [""; 0], "{}", case.name);
        let control = theirs(&changed, None, at).explain(&ours(&case.files, None, at));
        assert!(control.is_err(), "{}", case.name);

        let expected: &[&str] = if is_tdx { &[] } else { &["sev checks no dates"] };
        assert_eq!(compare(&case.files, None, at + DECADE), expected, "{}", case.name);
    }
}
