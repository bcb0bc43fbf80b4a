//! What a child is started as: its role, its limits and its GPU.

use std::{env, ffi::OsString};

use anchorite_wire::{gpu::GpuAccess, role::Role};
use anyhow::Result;

pub struct ChildSpec {
    pub role: Role,
    /// Follows the role on its command line, for whoever lists the processes.
    pub label: Option<String>,
    pub memory_bytes: Option<u64>,
    /// A lower limit on resident memory, which only a cgroup can keep.
    pub resident_bytes: Option<u64>,
    pub weight: u8,
    pub gpu: Option<GpuSpec>,
}

pub struct GpuSpec {
    pub uuid: String,
    pub reach: GpuAccess,
}

impl GpuSpec {
    /// These variables only choose the device. The sandbox keeps other devices out of reach.
    pub fn environment(&self) -> Result<Vec<(&str, OsString)>> {
        Ok(vec![
            ("CUDA_VISIBLE_DEVICES", self.uuid.clone().into()),
            ("CUDA_CACHE_DISABLE", "1".into()),
            // Through an MPS server, engines would share one context. Nothing can listen here.
            ("CUDA_MPS_PIPE_DIRECTORY", "/dev/null".into()),
            ("LD_LIBRARY_PATH", env::join_paths(&self.reach.libraries)?),
        ])
    }
}

impl From<Role> for ChildSpec {
    fn from(role: Role) -> Self {
        Self { role, label: None, memory_bytes: None, resident_bytes: None, weight: 1, gpu: None }
    }
}
