//! The files that NVIDIA's driver needs. The list rests on other projects' reports and on
//! `tests/libcuda.rs`, and has not been tried on hardware.

use std::{
    fs::{self, File},
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

use anchorite_wire::gpu::GpuAccess;
use landlock::{AccessFs, BitFlags, make_bitflags};
use rustix::{
    fs::{Mode, OFlags},
    mount::{self, MountFlags},
    process,
};

use crate::layers::Rule;

const READ: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | ReadDir});
const DEVICE: BitFlags<AccessFs> = make_bitflags!(AccessFs::{ReadFile | WriteFile | IoctlDev});
const RENAME_THREADS: BitFlags<AccessFs> = make_bitflags!(AccessFs::{WriteFile | Truncate});

/// Seccomp puts all of these out of reach once CUDA has started.
const READ_AT_START: &[&str] = &[
    // The libraries, and what leads the loader to them.
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    // The driver's settings and device numbers.
    "/proc/devices",
    "/proc/driver/nvidia",
    "/proc/driver/nvidia-caps",
    "/proc/driver/nvidia-uvm",
    "/proc/modules",
    "/sys/module/nvidia",
    "/sys/module/nvidia_uvm",
    // The address space, the processors, the memory nodes and the bus.
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/proc/self",
    "/proc/sys/vm/mmap_min_addr",
    "/sys/bus/pci",
    "/sys/devices",
];

/// The rules for the paths that exist, with each folder before what it holds.
pub fn rules(reach: &GpuAccess) -> Vec<Rule> {
    let own = PathBuf::from(format!("/proc/{}", std::process::id()));
    let read = READ_AT_START.iter().map(PathBuf::from).chain([own]).chain(reach.libraries.clone());
    let mut rules: Vec<_> = read.map(|path| (path, READ)).collect();
    rules.extend(reach.devices.iter().map(|node| (node.clone(), DEVICE)));
    // The driver names its threads here, and fails if it cannot.
    rules.push(("/proc/self/task".into(), RENAME_THREADS));
    rules.retain(|(path, _)| path.exists());
    rules.sort_by(|a, b| a.0.cmp(&b.0));
    rules
}

/// Mounts a read-only root that holds these paths alone, and says where it is.
pub fn mount_root(rules: &[Rule]) -> io::Result<&'static str> {
    // Any folder would do but `/proc`, which leads to the sources once they are covered.
    const ROOT: &str = "/dev";
    let mut sources = Vec::<(&Path, File)>::new();
    for (path, _) in rules {
        if !sources.iter().any(|(folder, _)| path.starts_with(folder)) {
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            sources.push((path, rustix::fs::open(path, flags, Mode::empty())?.into()));
        }
    }
    mount::mount("gpu", ROOT, "tmpfs", MountFlags::empty(), c"mode=755")?;
    process::umask(Mode::WGRP | Mode::WOTH);
    for (path, source) in sources {
        let target = Path::new(ROOT).join(path.strip_prefix("/").map_err(io::Error::other)?);
        if source.metadata()?.is_dir() {
            fs::create_dir_all(&target)?;
        } else {
            target.parent().map(fs::create_dir_all).transpose()?;
            File::create(&target)?;
        }
        mount::mount_bind_recursive(format!("/proc/self/fd/{}", source.as_raw_fd()), target)?;
    }
    mount::mount_remount(ROOT, MountFlags::BIND | MountFlags::RDONLY, "")?;
    Ok(ROOT)
}
