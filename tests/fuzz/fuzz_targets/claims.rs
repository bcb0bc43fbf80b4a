//! Claims of any version: what is read is written back with nothing lost.
#![no_main]

use anchorite_protocol::{Binding, Hex};
use anchorite_verify::{Attestation, CpuEvidence, Evidence};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let read = |text: String| {
        let cpu = CpuEvidence::Snp { report: Default::default() };
        let evidence = Evidence { cpu, gpu: None, collateral: Default::default() };
        let binding = Binding { nonce: Hex([0; 32]), exporter: Hex([0; 32]) };
        Attestation::new(binding, text, evidence).unverified_claims()
    };
    let Ok(claims) = read(text.into()) else { return };
    let again = read(claims.to_json(1).unwrap()).unwrap();
    assert_eq!((again.sandbox, again.model), (claims.sandbox, claims.model));
});
