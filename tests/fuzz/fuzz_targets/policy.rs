//! The policy file and the simulator's file.
#![no_main]

use anchorite_simulator::Simulator;
use anchorite_verify::Policy;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for error in [Policy::from_file(bytes).err(), Simulator::from_file(bytes).err()] {
        assert!(error.is_none_or(|error| !error.to_string().contains('\n')));
    }
});
