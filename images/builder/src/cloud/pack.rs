//! Packs a disk as Google imports one: `disk.raw`, in whole GiB, in a sparse and gzipped tar.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    process::Command,
};

use anyhow::{Context, Result};

use crate::system::run;

pub const GIB: u64 = 1 << 30;

/// `out` must be new.
pub fn pack(out: &Path, mode: u32, fill: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    let pack = || {
        let out = std::path::absolute(out)?;
        let work = tempfile::Builder::new()
            .permissions(Permissions::from_mode(0o700))
            .tempdir_in(out.parent().unwrap_or(&out))?;
        let disk = File::create(work.path().join("disk.raw"))?;
        fill(&disk)?;
        disk.set_len(disk.metadata()?.len().next_multiple_of(GIB))?;
        let mut tar = Command::new("tar");
        tar.current_dir(&work).env_remove("TAR_OPTIONS").env_remove("GZIP");
        // Holes are found by reading, since file systems differ on where they keep them.
        tar.args([
            "--format=oldgnu",
            "--sparse",
            "--hole-detection=raw",
            "--use-compress-program=gzip -n",
        ]);
        tar.args(["--mtime=@0", "--owner=0", "--group=0", "--numeric-owner", "--mode=644"]);
        run(tar.args(["--create", "--file=packed", "disk.raw"]))?;
        fs::set_permissions(work.path().join("packed"), Permissions::from_mode(mode))?;
        anyhow::Ok(fs::hard_link(work.path().join("packed"), out)?)
    };
    pack().with_context(|| format!("cannot write {}", out.display()))
}

/// A disk that starts with these bytes, which only its owner can read. `out` must be new.
pub fn pack_secret_disk(contents: &[u8], out: &Path) -> Result<()> {
    pack(out, 0o600, |disk| disk.write_all_at(contents, 0))
}
