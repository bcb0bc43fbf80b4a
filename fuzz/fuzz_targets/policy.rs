#![no_main]

use anchorite_verify::Policy;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Err(error) = Policy::from_file(bytes) {
        assert!(!error.to_string().contains('\n'));
    }
});
