//! Mounts what the appliance needs of the kernel, and then shuts the doors that it does not need.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use anyhow::{Context, Result, bail, ensure};
use rustix::{
    io::Errno,
    mount::{self, MountFlags},
    process::{self, Resource, Rlimit},
};

pub const CGROUPS: &str = "/sys/fs/cgroup";
const MAX_DESCRIPTORS: u64 = 1 << 20;

const SETTINGS: &[(&str, &str)] = &[
    // No new kernel code. The kernel is built without kexec and BPF programs.
    ("kernel/modules_disabled", "1"),
    ("kernel/modprobe", "\n"),
    // No process looks into another, or into the kernel.
    ("kernel/yama/ptrace_scope", "3"),
    ("kernel/perf_event_paranoid", "3"),
    ("kernel/kptr_restrict", "2"),
    ("kernel/dmesg_restrict", "1"),
    ("fs/suid_dumpable", "0"),
    // Room in a socket for whole KV blocks.
    ("net/core/wmem_max", "1048576"),
];

fn mount_at(path: &str, kind: &str, flags: MountFlags) -> Result<()> {
    mount::mount(kind, path, kind, flags | MountFlags::NOSUID | MountFlags::NOEXEC, None)
        .with_context(|| format!("cannot mount {path}"))
}

pub fn mount_filesystems() -> Result<()> {
    mount_at("/dev", "devtmpfs", MountFlags::empty())?;
    [
        ("/proc", "proc"),
        ("/sys", "sysfs"),
        (CGROUPS, "cgroup2"),
        ("/sys/kernel/security", "securityfs"),
    ]
    .into_iter()
    .try_for_each(|(path, kind)| mount_at(path, kind, MountFlags::NODEV))
}

/// The host writes the ACPI tables, and their code could read and write all memory. Our kernel never
/// loads that code. This catches an image that has been given another.
pub fn check_that_no_acpi_code_runs() -> Result<()> {
    ensure!(
        !Path::new("/sys/firmware/acpi").exists(),
        "the kernel has run the host's ACPI code, so this VM cannot be trusted"
    );
    Ok(())
}

/// In the order of their names.
pub fn load_modules(folder: &Path) -> Result<()> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut modules = entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        let Err(error) = File::open(&path).and_then(|file| anchorite_sys::load_module(&file))
        else {
            continue;
        };
        let is = |name| path.to_string_lossy().ends_with(&format!("-{name}.ko"));
        match Errno::from_io_error(&error) {
            // No machine has both. Any other module must load, or a host could force a weaker cipher.
            Some(Errno::NODEV) if is("sev_guest") || is("tdx_guest") => {}
            Some(Errno::NODEV) if is("nvidia") => {
                bail!("NVIDIA's driver found no GPU; `vm.gpu` passes one through")
            }
            _ => bail!("cannot load {}: {error}", path.display()),
        }
    }
    Ok(())
}

/// Call it once every module is loaded.
pub fn lock() -> Result<()> {
    mount_at("/sys/kernel/config", "configfs", MountFlags::NODEV)?;
    for (name, value) in SETTINGS {
        fs::write(format!("/proc/sys/{name}"), value)
            .with_context(|| format!("cannot set {name}"))?;
    }
    // Even root can now neither read nor change the kernel's memory.
    fs::write("/sys/kernel/security/lockdown", "confidentiality")
        .context("cannot lock the kernel down")?;
    mount::mount_remount("/", MountFlags::RDONLY, "").context("cannot make the root read-only")?;
    for (resource, most) in [(Resource::Nofile, MAX_DESCRIPTORS), (Resource::Core, 0)] {
        process::setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) })?;
    }
    Ok(())
}
