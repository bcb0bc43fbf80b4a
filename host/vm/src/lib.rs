//! Runs the image under QEMU, and checks that a host can.
//!
//! Only emulation has been run. The SEV-SNP, TDX, KVM and GPU paths have not been run on hardware.

pub mod acpi;
mod arguments;
mod console;
mod doctor;
mod host;
mod plan;
mod qemu;
mod settings;
mod vm;

pub use doctor::{Finding, Status, snp_platform_status};
pub use host::Host;
pub use plan::Plan;
pub use settings::{Machine, PciAddress, Settings};
pub use vm::Vm;
