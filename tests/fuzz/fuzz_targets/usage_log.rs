//! The lines of a usage log.
#![no_main]

use anchorite_tenant::usage::check::Audit;
use anchorite_verify::Policy;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let policy = Policy::default();
    let mut audit = Audit::new(&policy, None);
    for line in bytes.split(|byte| *byte == b'\n') {
        let _ = audit.read(line, "");
    }
    // The default policy trusts no meter, so nothing may ever be billed.
    assert!(audit.finish(0..u64::MAX, false).bills.is_empty());
});
