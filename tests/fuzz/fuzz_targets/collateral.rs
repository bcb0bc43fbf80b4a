//! The JSON that Intel's and NVIDIA's services send, and `collateral.json`.
#![no_main]

use std::time::UNIX_EPOCH;

use anchorite_collateral::nvidia::unwrap_rim;
use anchorite_verify::tdx::split_reply;
use anchorite_verify::{Files, check_evidence, tdx::Heading};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some((text, _)) = split_reply(bytes, "tcbInfo") {
        let _ = Heading::parse(text).map(|heading| heading.validity().to_string());
    }
    let _ = unwrap_rim(bytes);
    let files = [("quote.bin".into(), Vec::new()), ("collateral.json".into(), bytes.into())];
    assert!(!check_evidence(&Files::from(files), None, UNIX_EPOCH).accepted());
});
