//! Gets attestation evidence from the hardware.
//!
//! The hardware paths are tested against stand-ins, and have not been run on hardware.

mod attester;
mod gpu;
#[cfg(feature = "gpu")]
mod nvml;
#[cfg(feature = "gpu")]
mod survey;
pub mod tsm;

pub use attester::{Attester, Simulation};
pub use gpu::{GpuDriver, GpuState};
#[cfg(feature = "gpu")]
pub use nvml::Nvml;
#[cfg(feature = "gpu")]
pub use survey::{Card, Target};

/// Why there is no evidence.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "no attestation device: {0}. It takes an SEV-SNP or TDX guest with Linux 6.7 or later, \
         configfs mounted, and root"
    )]
    NoDevice(std::io::Error),
    #[error("the attestation device failed at `{step}`: {cause}")]
    Device { step: &'static str, cause: std::io::Error },
    #[error("the attestation device is {0:?}, which is neither sev_guest nor tdx_guest")]
    Provider(String),
    #[error(
        "the host's TDX quote service gave no quote; check that qgsd runs, that this platform is \
         registered with Intel, and that `vm.quote_service` reaches it"
    )]
    NoQuote,
    #[error(
        "the kernel has wiped its SEV-SNP key after a failed request, so this boot cannot attest"
    )]
    KeyWiped,
    #[error("another process wrote to this attestation request")]
    Interference,
    #[error("the hardware's evidence is unusable: {0}")]
    Evidence(#[from] anchorite_evidence::Refusal),
    #[error("the host's collateral has {0} bytes, which is too large to staple")]
    CollateralSize(usize),
    #[cfg(feature = "gpu")]
    #[error("NVML failed to {step}: {cause}")]
    Nvml { step: &'static str, cause: nvml_wrapper::error::NvmlError },
    #[error("NVIDIA's driver is not installed: libnvidia-ml.so.1 cannot be loaded")]
    NoDriver,
    #[error("NVIDIA's driver finds no {0}")]
    NoGpu(String),
    #[error(
        "there is no /dev/nvidia-uvm, and a confined process cannot make it; run `nvidia-modprobe -u -c 0`"
    )]
    NoUnifiedMemory,
    #[error("the GPU is in MIG mode and has no instances; make some, or turn MIG off")]
    NoInstances,
    #[error("the MIG capability {0} has no node in /dev/nvidia-caps")]
    NoCapability(String),
    #[error("the guest has {0} GPUs, and exactly one can be attested")]
    GpuCount(u32),
    #[error("the GPU cannot protect a tenant: {0}")]
    GpuMode(&'static str),
}
