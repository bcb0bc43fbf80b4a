//! Finds the host's devices, by the names that it gave them or by what they hold.

use std::{
    fs::{self, DirEntry},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};

/// Waits up to a minute, since devices appear a little after their drivers load.
fn find(class: &str, is_wanted: impl Fn(&DirEntry) -> bool) -> Option<PathBuf> {
    for _ in 0..3000 {
        if let Some(device) = fs::read_dir(class).ok()?.flatten().find(&is_wanted) {
            return Some(Path::new("/dev").join(device.file_name()));
        }
        thread::sleep(Duration::from_millis(20));
    }
    None
}

fn named(attribute: &str, value: &str) -> impl Fn(&DirEntry) -> bool {
    move |device| {
        fs::read_to_string(device.path().join(attribute)).is_ok_and(|text| text.trim() == value)
    }
}

/// A cloud's disks have no names of our choosing, and come in any order.
#[cfg(any(feature = "cloud", feature = "gpu"))]
pub fn disk_with(offset: u64, magic: &[u8]) -> Option<PathBuf> {
    use std::{fs::File, os::unix::fs::FileExt};

    find("/sys/block", |device| {
        let (disk, mut found) =
            (File::open(Path::new("/dev").join(device.file_name())), magic.to_vec());
        disk.and_then(|disk| disk.read_exact_at(&mut found, offset)).is_ok() && found == magic
    })
}

pub fn disk(serial: &str) -> Result<PathBuf> {
    find("/sys/block", named("serial", serial))
        .with_context(|| format!("the VM has no disk `{serial}`"))
}

pub fn port(name: &str) -> Result<PathBuf> {
    find("/sys/class/virtio-ports", named("name", name))
        .with_context(|| format!("the VM has no port `{name}`"))
}
