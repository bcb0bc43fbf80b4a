//! Builds, describes and measures the guest image. `docs/image.md` is the manual.

mod assemble;
mod cloud;
mod image;
mod inputs;
pub mod measure;
mod publisher;
mod system;

pub use assemble::{Flavour, GpuFiles, restrict_firmware};
pub use cloud::{CloudImage, pack_secret_disk};
pub use image::{Image, TdxRegisters};
pub use inputs::{
    DEBIAN_KEYRING, DEFAULT_MIRROR, DEFAULT_SNAPSHOT, Inputs, Lock, Places, Recipe, Stale,
};
pub use measure::snp::{MAX_VCPUS, VcpuType};
pub use publisher::PublisherKey;

// The files in an image's folder.
pub const SNP_FIRMWARE: &str = "firmware.fd";
pub const TDX_FIRMWARE: &str = "firmware-tdx.fd";
pub const KERNEL: &str = "vmlinuz";
pub const INITRD: &str = "initrd";
pub const CMDLINE: &str = "cmdline";
pub const GPU_VOLUME: &str = "gpu.img";
// A cloud's image has these instead.
pub const UKI: &str = "anchorite.efi";
pub const DISK: &str = "disk.tar.gz";
pub const GPU_DISK: &str = "gpu-disk.tar.gz";

// The words on the command line that tell init the flavour.
const SIMULATED_WORD: &str = "anchorite.platform=simulated";
const GPU_WORD: &str = "anchorite.gpu=";
const REMOTE_WORD: &str = "anchorite.launcher=remote";
