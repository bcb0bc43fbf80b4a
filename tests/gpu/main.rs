//! The whole appliance on the emulated device. `tests/run gpu-emulated` builds the emulator, names
//! its folder in `EMULATOR`, and runs the tests that are ignored here.

mod leases;
mod losses;
mod machine;
mod mig;
mod no_driver;
mod serving;
mod shared;
#[expect(dead_code, reason = "the end-to-end tests use the rest")]
#[path = "../e2e/support/mod.rs"]
mod support;
