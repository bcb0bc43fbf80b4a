//! A reference manifest, and its canonical form.
#![no_main]

use anchorite_verify::nvidia::Rim;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(rim) = Rim::parse(bytes) {
        assert!(rim.signed_info.ends_with("SignedInfo>"));
    }
});
