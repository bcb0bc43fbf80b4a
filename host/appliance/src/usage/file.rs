//! The usage log's file, which others may rotate, delete or share while it is in use.

use std::{
    fs::{self, File, Metadata},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt},
    path::PathBuf,
};

use anchorite_files as files;

use crate::log::Code;

pub struct LogFile {
    path: PathBuf,
    /// The file that was last written, and the part of it that dates from this boot.
    written: Option<(File, Range<u64>)>,
}

impl LogFile {
    pub fn new(path: PathBuf) -> Self {
        Self { path, written: None }
    }

    /// Opens the file each time, so that it can be rotated by renaming it.
    pub fn append(&mut self, lines: &str) -> io::Result<()> {
        let mut file =
            File::options().create(true).append(true).read(true).mode(0o640).open(&self.path)?;
        if !file.metadata()?.is_file() {
            return file.write_all(lines.as_bytes());
        }
        // Undoing a failed write must not cut off another appliance's lines. Some filesystems
        // have no locks.
        let _ = file.lock();
        let (before, mut last) = (file.metadata()?, [b'\n']);
        if before.len() > 0 {
            file.read_exact_at(&mut last, before.len() - 1)?;
        }
        // A power cut can leave half a line. The next record must not be joined to it.
        let text = [if last == [b'\n'] { "" } else { "\n" }, lines].concat();
        if let Err(error) = file.write_all(text.as_bytes()) {
            let _ = file.set_len(before.len());
            return Err(error);
        }
        let _ = file.unlock();
        file.sync_data()?;
        let start = match &self.written {
            Some((old, ours)) if is_same(&old.metadata()?, &before) => ours.start,
            _ => files::sync_folder_of(&self.path.canonicalize()?).map(|()| before.len())?,
        };
        self.written = Some((file, start..before.len() + text.len() as u64));
        Ok(())
    }

    /// This boot's lines, up to `limit` bytes, if the file that holds them has been deleted.
    pub fn recover(&mut self, limit: usize) -> Option<String> {
        let (mut file, ours) = self.written.take().filter(|(_, ours)| !ours.is_empty())?;
        let (now, path) = (file.metadata().ok()?, self.path.display());
        let cut = now.len() < ours.end;
        if !cut && now.nlink() > 0 {
            if fs::metadata(&self.path).is_ok_and(|named| is_same(&named, &now)) {
                self.written = Some((file, ours));
            }
            return None;
        }
        let (length, mut lines) = (ours.end - ours.start, String::new());
        let mut read = || {
            file.seek(SeekFrom::Start(ours.start))?;
            (&file).take(length).read_to_string(&mut lines)
        };
        if cut || length > limit as u64 || read().is_err() {
            Code::UsageLogReplaced.log(format_args!(
                "{path} has lost records of this boot, which can be billed only with a copy of them"
            ));
            return None;
        }
        Code::UsageLogReplaced.log(format_args!(
            "{path} was deleted or replaced, so the records that it had of this boot are written again"
        ));
        Some(lines)
    }
}

fn is_same(a: &Metadata, b: &Metadata) -> bool {
    (a.dev(), a.ino()) == (b.dev(), b.ino())
}
