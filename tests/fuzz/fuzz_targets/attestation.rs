//! A whole attestation, judged live and again from its saved files.
#![no_main]

use std::time::{Duration, UNIX_EPOCH};

use anchorite_protocol::{Hex, PublicKey};
use anchorite_verify::{Attestation, Expected, Policy, check_evidence, save_evidence};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(attestation) = Attestation::from_json(bytes) else { return };
    let (hash, now) = (Hex([0; 32]), UNIX_EPOCH + Duration::from_secs(1_900_000_000));
    let tenant = PublicKey(hash).tenant_id();
    let expected = Expected { tenant, binding: attestation.binding, cell_key: hash, boot_ca: hash };
    for appraisal in [
        Policy::default().appraise(&attestation, &expected, now),
        check_evidence(&save_evidence(&attestation), None, now),
    ] {
        assert!(!appraisal.accepted() && appraisal.to_string().is_ascii());
    }
});
