//! NVIDIA's driver, from the volume whose root hash is measured. Not run with a GPU.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
};

use anchorite_wire::boot::GPU_DISK;
use anyhow::{Context, Result};
use rustix::{
    fs::{CWD, FileType, Mode, makedev, mknodat},
    mount::{self, MountFlags},
};

use crate::{command_line::Volume, console, devices, kernel, verity};

/// Each device, the driver's name in `/proc/devices`, and the minor number.
const NODES: [(&str, &str, u32); 3] = [
    ("/dev/nvidiactl", "nvidia", 255),
    ("/dev/nvidia0", "nvidia", 0),
    ("/dev/nvidia-uvm", "nvidia-uvm", 0),
];

const EROFS_MAGIC: [u8; 4] = 0xe0f5_e1e2_u32.to_le_bytes();

/// Returns the GPU, to be held open: in confidential mode, one that is closed needs a reset.
pub fn bring_up(volume: &Volume, remote: bool) -> Result<File> {
    mount_volume(volume, remote)
        .context("the GPU volume is missing, or is not the one that was measured")?;
    console::say("mounted the GPU volume");
    kernel::load_modules("/gpu/modules".as_ref())?;
    let drivers = fs::read_to_string("/proc/devices")?;
    for (path, driver, minor) in NODES {
        let major =
            major(&drivers, driver).with_context(|| format!("there is no driver `{driver}`"))?;
        mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))?;
        // Each engine has a uid of its own. No other child can reach a file at all.
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
    }
    File::open("/dev/nvidia0").context("the GPU did not start")
}

fn mount_volume(volume: &Volume, remote: bool) -> Result<()> {
    let disk = match remote {
        true => devices::disk_with(1024, &EROFS_MAGIC).context("no disk holds one")?,
        false => devices::disk(GPU_DISK)?,
    };
    let device = verity::open(&disk, volume)?;
    let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    Ok(mount::mount(device, "/gpu", "erofs", flags, None)?)
}

fn major(drivers: &str, driver: &str) -> Option<u32> {
    let mut entries = drivers.lines().filter_map(|line| line.trim().split_once(' '));
    entries.find(|(_, name)| *name == driver)?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_driver_is_found_by_its_whole_name() {
        let drivers = "Character devices:\n  1 mem\n195 nvidia\n195 nvidiactl\n510 nvidia-uvm\n";
        let found = ["nvidia", "nvidia-uvm", "nvidia-caps"].map(|name| super::major(drivers, name));
        assert_eq!(found, [Some(195), Some(510), None]);
    }
}
