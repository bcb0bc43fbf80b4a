//! Files and other programs, with errors that name them.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anchorite_text::Hex;
use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest::{self, Algorithm};

pub fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

/// The mode is set outright, so that the builder's umask shapes nothing.
pub fn write(path: &Path, contents: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    let write = || {
        fs::create_dir_all(path.parent().unwrap_or(path))?;
        fs::write(path, contents)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// `N` is the algorithm's output length.
pub fn hash<const N: usize>(algorithm: &'static Algorithm, bytes: &[u8]) -> Hex<N> {
    finish(digest::digest(algorithm, bytes))
}

pub fn finish<const N: usize>(digest: digest::Digest) -> Hex<N> {
    Hex(std::array::from_fn(|index| digest.as_ref()[index]))
}

pub fn hash_file<const N: usize>(algorithm: &'static Algorithm, path: &Path) -> Result<Hex<N>> {
    let hash = || -> io::Result<_> {
        let (mut file, mut context) = (File::open(path)?, digest::Context::new(algorithm));
        let mut buffer = vec![0; 1 << 20];
        loop {
            match file.read(&mut buffer)? {
                0 => return Ok(finish(context.finish())),
                count => context.update(&buffer[..count]),
            }
        }
    };
    hash().with_context(|| format!("cannot read {}", path.display()))
}

pub fn sha256_file(path: &Path) -> Result<Hex<32>> {
    hash_file(&digest::SHA256, path)
}

/// The regular files under a folder, in order. Links are not followed.
pub fn files_under(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?
    {
        let entry = entry?;
        match entry.file_type()? {
            kind if kind.is_dir() => found.extend(files_under(&entry.path())?),
            kind if kind.is_file() => found.push(entry.path()),
            _ => {}
        }
    }
    found.sort();
    Ok(found)
}

pub fn file_name(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The one entry of a folder whose name starts and ends so.
pub fn only_entry(folder: &Path, start: &str, end: &str) -> Result<PathBuf> {
    let entries =
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?;
    let mut matches = entries
        .filter_map(|entry| Some(entry.ok()?.path()))
        .filter(|path| file_name(path).starts_with(start) && file_name(path).ends_with(end));
    match (matches.next(), matches.next()) {
        (Some(path), None) => Ok(path),
        _ => bail!("expected exactly one {start}*{end} in {}", folder.display()),
    }
}

/// Returns the program's standard output. A failure quotes the end of its standard error.
pub fn run(command: &mut Command) -> Result<Vec<u8>> {
    let name = file_name(Path::new(command.get_program())).to_owned();
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {name}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    let mut lines: Vec<&str> =
        errors.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    // A compiler's own errors would be lost under those of make.
    if lines.iter().any(|line| line.contains(": error: ")) {
        lines.retain(|line| line.contains(": error: "));
    }
    let last = lines[lines.len().saturating_sub(8)..].join("; ");
    let cause = if last.is_empty() { output.status.to_string() } else { last };
    ensure!(output.status.success(), "{name} failed: {cause}");
    Ok(output.stdout)
}

pub fn run_for_text(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8_lossy(&run(command)?).trim_end().into())
}

/// Fills a new folder beside `out` and then renames it, so that a failure leaves nothing behind.
pub fn make_folder<T>(out: &Path, fill: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let out = std::path::absolute(out)?;
    let unused = !out.exists() || fs::read_dir(&out).is_ok_and(|mut old| old.next().is_none());
    ensure!(unused, "{} already exists, and is left as it is", out.display());
    let cannot_write = || format!("cannot write {}", out.display());
    let parent = out.parent().with_context(cannot_write)?;
    let staged = fs::create_dir_all(parent)
        .and_then(|()| tempfile::tempdir_in(parent))
        .with_context(cannot_write)?;
    let filled = fill(staged.path())?;
    fs::set_permissions(&staged, Permissions::from_mode(0o755))?;
    fs::rename(&staged, &out).with_context(cannot_write)?;
    Ok(filled)
}
