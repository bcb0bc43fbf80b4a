//! The image under QEMU's emulation. `tests/run vm` builds the images and runs these.

mod boot;
mod channel;
mod cloud;
mod command_line;
mod kernel;
mod machine;
mod network;
mod rented;
mod serving;
#[path = "../e2e/support/mod.rs"]
#[allow(dead_code)]
mod support;
mod tpm;
