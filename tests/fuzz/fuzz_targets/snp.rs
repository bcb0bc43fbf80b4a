//! An SEV-SNP report, and the host's certificate table.
#![no_main]

use anchorite_attester::tsm::certificate_in_table;
use anchorite_verify::snp::{REPORT_BYTES, Report, Signer};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(report) = Report::parse(bytes) {
        assert_eq!(bytes.len(), REPORT_BYTES);
        assert_eq!(report.report_data.0, bytes[0x50..0x90]);
    }
    for signer in [Signer::Vcek, Signer::Vlek] {
        assert!(certificate_in_table(bytes, signer).is_none_or(|found| !found.is_empty()));
    }
});
