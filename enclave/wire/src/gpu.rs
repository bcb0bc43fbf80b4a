//! The GPU's settings, and what passes between the supervisor and the children that open it.

use std::{path::PathBuf, time::Duration};

use anchorite_protocol::{Device, WeightPlacement};
use serde::{Deserialize, Serialize};

use crate::frame::bounds;

bounds! {
    Probe: 64, 0, 2;
    Hold: 8, 0, 1;
    Started: 1024, 0, 1;
    Compare: 8, 0, 0;
    Compared: 8, 0, 0;
}

/// Where NVIDIA's driver is. In a VM the measured image says so, and never the host.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Driver {
    /// Searched before the system's own folders. Each is absolute, and holds no symbolic link.
    pub libraries: Vec<PathBuf>,
    /// What the driver's files in `dev` and `proc` lie under.
    pub root: PathBuf,
    /// Which of several GPUs to use. Without it, the first.
    pub uuid: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Compute {
    Cpu,
    /// Each engine has its own copy of the weights.
    CudaPrivate,
    /// Engines map one copy, which is compared with its source this often.
    CudaShared(Duration),
}

impl Compute {
    pub fn device(self) -> Device {
        if self == Self::Cpu { Device::Cpu } else { Device::Cuda }
    }

    pub fn weight_placement(self) -> WeightPlacement {
        match self {
            Self::Cpu => WeightPlacement::Sealed,
            Self::CudaPrivate => WeightPlacement::Private,
            Self::CudaShared(_) => WeightPlacement::Shared,
        }
    }
}

/// What a child that opens the GPU may reach, beyond the system's libraries.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct GpuAccess {
    pub libraries: Vec<PathBuf>,
    /// The nodes of one GPU, or of one MIG instance.
    pub devices: Vec<PathBuf>,
}

/// To a probe, with the sealed weights and any shared copy. It starts as an engine would.
#[derive(Serialize, Deserialize)]
pub struct Probe {
    pub pooled_lanes: u16,
    pub lane_bytes: u64,
}

/// To the holder, with the sealed weights.
#[derive(Serialize, Deserialize)]
pub struct Hold;

/// From a child whose sandbox has closed behind CUDA, or why it could not start. It has had
/// nothing of a tenant's yet. The holder's comes with the shared copy.
#[derive(Serialize, Deserialize)]
pub struct Started(pub Result<Found, String>);

#[derive(Serialize, Deserialize)]
pub struct Found {
    /// Of the device that CUDA opened, without NVML's prefix.
    pub uuid: String,
    /// From a probe alone.
    pub memory: Option<Memory>,
}

/// Bytes on the device.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Memory {
    pub free: u64,
    /// What one tenant's engine takes before its KV quota, with any weights of its own.
    pub engine: u64,
    /// All that the pooled engine takes.
    pub pooled_engine: u64,
}

/// To the holder.
#[derive(Serialize, Deserialize)]
pub struct Compare;

#[derive(Serialize, Deserialize)]
pub struct Compared {
    pub intact: bool,
}
