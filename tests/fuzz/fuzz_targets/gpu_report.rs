//! A GPU's SPDM exchange.
#![no_main]

use anchorite_verify::nvidia::Report;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(report) = Report::parse(bytes) {
        assert_eq!(report.nonce.0, bytes[4..36]);
        let _ = report.rim_ids();
    }
});
