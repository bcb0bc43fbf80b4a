//! Whether a host can run a VM with these settings, and what to do about each gap. It changes nothing.

mod gpu;
mod snp;
mod tee;

pub use snp::snp_platform_status;

use std::io;

use rustix::fs::{Access, access};
use serde::Serialize;
use sev::firmware::host::SnpPlatformStatus;

use crate::{Host, Machine, Settings, qemu};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// It could not be checked from here. It does not fail the host.
    Unknown,
    /// The VM would run, and tenants may refuse it. It does not fail the host.
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Status,
    pub found: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Finding {
    fn new(
        check: &'static str,
        passed: bool,
        found: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        let status = if passed { Status::Ok } else { Status::Failed };
        Self { check, status, found: found.into(), fix: (!passed).then(|| fix.into()) }
    }

    fn unknown(check: &'static str, found: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { status: Status::Unknown, ..Self::new(check, false, found, fix) }
    }
}

impl Host {
    /// The kind of machine that was judged, and the findings. `snp_status` is
    /// [`snp_platform_status`], or a test's stand-in.
    pub fn examine(
        &self,
        settings: &Settings,
        simulated: bool,
        snp_status: impl FnOnce() -> io::Result<SnpPlatformStatus>,
    ) -> (Machine, Vec<Finding>) {
        let usual = if simulated { Machine::Emulated } else { tee::of_vendor(self) };
        let machine = settings.machine.unwrap_or(usual);
        let mut findings = Vec::new();
        if machine.is_confidential() {
            findings.extend(tee::examine(self, machine, settings));
        }
        if machine == Machine::Snp && self.tee() == Some(Machine::Snp) {
            findings.push(snp::examine(self, snp_status()));
        }
        if !machine.is_emulated() {
            findings.push(self.device(
                "kvm device",
                "/dev/kvm",
                "turn on virtualization in the BIOS",
            ));
        }
        let qemu = qemu::check(&settings.qemu, machine, settings.gpu.is_some());
        let (passed, found) = (qemu.is_ok(), qemu.unwrap_or_else(|error| format!("{error:#}")));
        let fix =
            "run `anchorite image qemu --out DIR`, and set `vm.qemu` to DIR/bin/qemu-system-x86_64";
        findings.extend([Finding::new("qemu", passed, found, fix), self.memory(settings)]);
        if let Some(tap) = &settings.tap {
            let (name, there) = (&tap.name, self.path("/sys/class/net").join(&tap.name).exists());
            let found = format!("{name} {}", if there { "exists" } else { "does not exist" });
            let fix = format!(
                "run `ip tuntap add {name} mode tap user anchorite`, and route or bridge it"
            );
            findings.push(Finding::new("tap", there, found, fix));
        }
        if machine == Machine::Snp || settings.gpu.is_some() {
            findings.push(self.iommu());
        }
        if let Some(address) = &settings.gpu {
            findings.extend(gpu::examine(self, address, machine, settings));
        }
        (machine, findings)
    }

    fn device(&self, check: &'static str, path: &str, if_missing: &str) -> Finding {
        match access(self.path(path), Access::READ_OK | Access::WRITE_OK) {
            Ok(()) => Finding::new(check, true, format!("{path} can be used"), ""),
            Err(rustix::io::Errno::NOENT) => {
                Finding::new(check, false, format!("there is no {path}"), if_missing)
            }
            Err(_) => {
                let fix =
                    "add this user to the group `kvm`, and install 70-anchorite.rules for udev";
                Finding::new(check, false, format!("this user cannot open {path}"), fix)
            }
        }
    }

    fn memory(&self, settings: &Settings) -> Finding {
        let total = self.field("/proc/meminfo", "MemTotal");
        let mib = total.trim_end_matches(" kB").parse::<u64>().unwrap_or(0) >> 10;
        let wanted = settings.memory.0 >> 20;
        let found = format!("the VM takes {wanted} MiB of {mib} MiB");
        Finding::new("memory", wanted < mib, found, "lower `vm.memory`")
    }

    fn iommu(&self) -> Finding {
        let on =
            self.path("/sys/class/iommu").read_dir().is_ok_and(|mut units| units.next().is_some());
        let fix =
            "turn on the IOMMU (AMD-Vi or VT-d) in the BIOS; on Intel, boot with `intel_iommu=on`";
        Finding::new("iommu", on, if on { "on" } else { "off" }, fix)
    }

    /// The value of the first `NAME: VALUE` line with this name.
    fn field(&self, path: &str, name: &str) -> String {
        let text = self.text(path);
        let mut fields = text.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim()).into()
    }
}
