//! Fetches one file. It gets its name only once it is whole and checked.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Seek, Write},
    path::Path,
};

use anchorite_files::{self as files, note};
use anchorite_protocol::Hex;
use anyhow::{Result, ensure};
use aws_lc_rs::digest::{self, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::server::{Described, Server, Unreachable, header, retrying};
use crate::progress;

const BUFFER_BYTES: usize = 1 << 20;

pub fn fetch(
    server: &Server,
    path: &str,
    file: &Described,
    target: &Path,
    label: &str,
) -> Result<()> {
    fs::create_dir_all(files::folder_of(target))?;
    let partial_path = target.with_added_extension("incomplete");
    let mut partial = File::options().create(true).read(true).append(true).open(&partial_path)?;
    // Another process may be fetching the same file.
    partial.lock()?;
    if target.exists() {
        let _ = fs::remove_file(partial_path);
        return Ok(());
    }
    let checksum = file.etag.as_deref().and_then(Checksum::of_etag);
    let mut furthest = partial.metadata()?.len();
    retrying(|progressed| {
        if checksum.is_none() {
            // Nothing would show that the two parts belong together.
            partial.set_len(0)?;
        }
        let transferred = transfer(server, path, file.bytes, &mut partial, label);
        let length = partial.metadata()?.len();
        (*progressed, furthest) = (length > furthest, length.max(furthest));
        let expected = file.bytes.or(transferred?);
        ensure!(
            checksum.is_some() || expected.is_some(),
            "the server gives no checksum or length to check it by"
        );
        if expected.is_some_and(|bytes| length < bytes) {
            return Err(Unreachable::because("the download ended early"));
        }
        let is_intact =
            checksum.as_ref().map_or(Ok(true), |checksum| checksum.matches(&mut partial))?;
        if !is_intact || expected.is_some_and(|bytes| length > bytes) {
            partial.set_len(0)?;
            *progressed = false;
            return Err(Unreachable::because("the download is corrupt"));
        }
        Ok(())
    })?;
    partial.sync_all()?;
    Ok(fs::rename(partial_path, target)?)
}

/// Appends what `partial` lacks. Returns the whole file's length, if the server gave it.
fn transfer(
    server: &Server,
    path: &str,
    bytes: Option<u64>,
    partial: &mut File,
    label: &str,
) -> Result<Option<u64>> {
    let mut start = partial.metadata()?.len();
    if bytes.is_some_and(|bytes| start >= bytes) {
        return Ok(None);
    }
    let response = server.get(path, start)?;
    let range = header(&response, "content-range").unwrap_or_default();
    match response.status().as_u16() {
        206 if range.starts_with(&format!("bytes {start}-")) => {}
        200 => start = 0,
        404 => return Err(Unreachable::because("the server no longer finds the file")),
        _ => {
            partial.set_len(0)?;
            return Err(Unreachable::because("the server cannot resume the download"));
        }
    }
    partial.set_len(start)?;
    let total = bytes.or(response.body().content_length().map(|rest| start + rest));
    let bar = progress::bytes(format!("Downloading {label}"), total.unwrap_or(0));
    bar.set_position(start);
    if bar.is_hidden() && path.ends_with(".safetensors") {
        let verb = if start == 0 { "Downloading" } else { "Resuming" };
        note!("{verb} {label} ({} MiB)", total.unwrap_or(0) >> 20);
    }
    // One byte more shows a body that is too long, and one without end does not fill the disk.
    let most = total.map_or(u64::MAX, |total| (total - start).saturating_add(1));
    let mut body = bar.wrap_read(response.into_body().into_reader().take(most));
    let mut buffer = vec![0; BUFFER_BYTES];
    let broken = |cause| Unreachable::because(format!("the download broke off: {cause}"));
    while let read @ 1.. = body.read(&mut buffer).map_err(broken)? {
        partial.write_all(&buffer[..read])?;
    }
    Ok(total)
}

enum Checksum {
    /// Of a large file.
    Sha256(Hex<32>),
    /// Of any other: Git's id of its blob.
    GitBlob(Hex<20>),
}

impl Checksum {
    fn of_etag(etag: &str) -> Option<Self> {
        etag.parse().map(Self::Sha256).or_else(|_| etag.parse().map(Self::GitBlob)).ok()
    }

    fn matches(&self, file: &mut File) -> io::Result<bool> {
        let (algorithm, prefix, expected) = match self {
            Self::Sha256(hash) => (&SHA256, String::new(), &hash.0[..]),
            Self::GitBlob(id) => {
                (&SHA1_FOR_LEGACY_USE_ONLY, format!("blob {}\0", file.metadata()?.len()), &id.0[..])
            }
        };
        let mut hash = digest::Context::new(algorithm);
        hash.update(prefix.as_bytes());
        file.rewind()?;
        let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
        while let read @ 1.. = reader.fill_buf()?.len() {
            hash.update(reader.buffer());
            reader.consume(read);
        }
        Ok(hash.finish().as_ref() == expected)
    }
}
