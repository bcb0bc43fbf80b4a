//! Reads the files that people type, and writes files so that nothing is half-written or lost.

mod atomic;
mod stderr;
pub mod usage_log;

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::{
        self,
        fs::{MetadataExt, PermissionsExt},
    },
    path::Path,
};

use anchorite_text::{MAX_FILE_BYTES, TextError};
use anyhow::{Context, Result, anyhow, ensure};
use atomic::Existing;
pub use atomic::sync_folder_of;
pub use stderr::one_line;

/// Reads one byte more than `limit` at most, so that the parser can say that the file is too large.
pub fn read_up_to(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes)
}

/// Refuses a larger file.
pub fn read_at_most(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let bytes = read_up_to(path, limit)?;
    ensure!(bytes.len() <= limit, "{} is larger than {} KiB", path.display(), limit >> 10);
    Ok(bytes)
}

/// An error names the file.
pub fn parse<T>(path: &Path, parser: impl Fn(&[u8]) -> Result<T, TextError>) -> Result<T> {
    let bytes = read_up_to(path, MAX_FILE_BYTES)?;
    // A policy that a failed copy left empty would otherwise read as the default one.
    ensure!(!bytes.trim_ascii().is_empty(), "{} is empty", path.display());
    // Text pasted from a web page often has no-break spaces.
    let parsed = parser(&bytes).or_else(|error| match std::str::from_utf8(&bytes) {
        Ok(text) if text.contains('\u{a0}') => parser(text.replace('\u{a0}', " ").as_bytes()),
        _ => Err(error),
    });
    parsed.map_err(|error| anyhow!("{}: {error}", path.display()))
}

#[derive(Clone, Copy)]
pub enum Readers {
    Owner = 0o600,
    Anyone = 0o644,
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn write(path: &Path, existing: Existing, contents: &str, readers: Readers) -> io::Result<()> {
    atomic::write(path, existing, |file| {
        file.set_permissions(Permissions::from_mode(readers as u32))?;
        file.write_all(contents.as_bytes())
    })
}

/// Never replaces a file.
pub fn create(path: &Path, contents: &str, readers: Readers) -> Result<()> {
    let existed = path.exists();
    match write(path, Existing::Keep, contents, readers) {
        Err(error) if existed || (error.kind() == ErrorKind::AlreadyExists && path.exists()) => {
            Err(anyhow!("{} already exists, and is left as it is", path.display()))
        }
        outcome => outcome.with_context(|| format!("cannot write {}", path.display())),
    }
}

/// Writes the file unless it is there, also when another process is doing the same.
pub fn create_once(path: &Path, contents: impl FnOnce() -> String, readers: Readers) -> Result<()> {
    if path.exists() {
        return Ok(());
    }
    create(path, &contents(), readers)
        .or_else(|error| if path.exists() { Ok(()) } else { Err(error) })
}

/// Replaces the file in one step. A symbolic link is followed, and a device or pipe is written to.
pub fn replace(path: &Path, contents: &str, readers: Readers) -> Result<()> {
    let written = if path.exists() && !path.is_file() {
        fs::write(path, contents)
    } else {
        let target = path.canonicalize().unwrap_or_else(|_| path.into());
        write(&target, Existing::Replace, contents, readers)
    };
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Replaces a file in one step, and keeps its owner and mode.
pub fn rewrite(path: &Path, contents: &str) -> Result<()> {
    let write = || {
        let target = path.canonicalize()?;
        let old = fs::metadata(&target)?;
        atomic::write(&target, Existing::Replace, |new| {
            new.write_all(contents.as_bytes())?;
            unix::fs::fchown(&*new, Some(old.uid()), None)?;
            // An owner who is not in the file's group cannot keep it. No other group gains its rights.
            let group_kept = unix::fs::fchown(&*new, None, Some(old.gid())).is_ok();
            let mode = if group_kept { old.mode() } else { old.mode() & !0o070 };
            new.set_permissions(Permissions::from_mode(mode))
        })
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
