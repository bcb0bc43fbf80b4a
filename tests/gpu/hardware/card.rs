//! What NVML says about the GPU.

use std::{env, path::PathBuf};

use anchorite_attester::{Attester, GpuDriver, Nvml};
use anyhow::Result;
use nvml_wrapper::enum_wrappers::device::Clock;
use serde_json::{Value, json};

use crate::{output, report::Finding};

pub struct Card {
    /// It keeps the driver awake between checks.
    found: anchorite_attester::Card,
    nvml: nvml_wrapper::Nvml,
    /// The GPU, or its first MIG instance.
    pub target: String,
    pub emulated: bool,
    pub confidential: bool,
    /// Bytes a second, from the memory's highest clock and the width of its bus.
    pub bandwidth: Option<f64>,
    pub description: Value,
}

/// What it takes to understand a failure from afar.
pub async fn machine() -> Value {
    let mut found = json!({"library_path": env::var("LD_LIBRARY_PATH").ok()});
    for (key, script) in [
        ("kernel", "uname -a"),
        ("user", "id"),
        ("security_modules", "cat /sys/kernel/security/lsm"),
        ("nodes", "ls -l /dev/nvidia*"),
        (
            "libraries",
            "IFS=:; for f in $LD_LIBRARY_PATH; do ls -l \"$f\"/libcu*.so.1* || true; done",
        ),
    ] {
        let said = output(tokio::process::Command::new("sh").args(["-c", script])).await;
        found[key] = said.unwrap_or_else(|error| error.to_string()).lines().collect();
    }
    found
}

impl Card {
    pub fn find() -> Result<Self> {
        let searched = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
        let folders: Vec<PathBuf> = env::split_paths(&searched).collect();
        let found = anchorite_attester::Card::find(&folders, "/".as_ref(), None)?;
        let nvml = nvml_wrapper::Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init()?;
        let device = nvml.device_by_uuid(found.uuid.as_str()).ok();
        let device = device.as_ref();
        let bandwidth = device.filter(|_| !found.partitioned).and_then(|device| {
            let (megahertz, bits) =
                (device.max_clock_info(Clock::Memory), device.memory_bus_width());
            Some(2e6 * f64::from(megahertz.ok()?) * f64::from(bits.ok()?) / 8.0)
        });
        let state = Nvml::open(&folders).and_then(|nvml| nvml.state()).ok();
        let description = json!({
            "name": device.and_then(|device| device.name().ok()),
            "driver": nvml.sys_driver_version().ok(),
            "memory_bytes": device.and_then(|device| Some(device.memory_info().ok()?.total)),
            "bandwidth_bytes_per_second": bandwidth,
            "mig": found.partitioned,
            "confidential": state.map(|state| state.confidential),
        });
        Ok(Self {
            target: found.targets[0].uuid.clone(),
            emulated: found.uuid.starts_with("GPU-00000000-0000-0000-0000-"),
            confidential: state.is_some_and(|state| state.confidential),
            found,
            nvml,
            bandwidth,
            description,
        })
    }

    pub fn uuid(&self) -> &str {
        &self.found.uuid
    }

    pub fn used_bytes(&self) -> Option<u64> {
        Some(self.nvml.device_by_uuid(self.uuid()).ok()?.memory_info().ok()?.used)
    }

    /// A confidential GPU takes no work until this has set it ready.
    pub fn admit(&self) -> Result<Finding> {
        if !self.confidential {
            return Ok(Finding::Skipped("the GPU is not in confidential mode"));
        }
        let attester = Attester::hardware()?.with_gpu(Nvml::open(&[])?)?;
        Ok(Finding::Passed(json!(attester.gpu_claim())))
    }
}
