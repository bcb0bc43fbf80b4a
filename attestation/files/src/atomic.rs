//! Puts a whole file in place, so that it outlasts a power cut and a crash leaves no copy behind.
//!
//! The file has no name while it is written. It needs a temporary one only for the instant before it
//! replaces another, or on a filesystem without `O_TMPFILE`. The next write removes a leftover.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, ErrorKind},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{MetadataExt, OpenOptionsExt},
        },
    },
    path::{Path, PathBuf},
};

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::TempPath;

use super::folder_of;

const OWN_DESCRIPTORS: &str = "/proc/self/fd";

#[derive(Clone, Copy, PartialEq)]
pub enum Existing {
    Keep,
    Replace,
}

/// `fill` gets an empty file that only its owner can read.
pub fn write(
    path: &Path,
    existing: Existing,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    make_folder(folder_of(path))?;
    let temporary = temporary_name(path);
    let fill = |file: &mut File| fill(file).and_then(|()| file.sync_all());
    match unnamed(folder_of(path)) {
        Some(mut file) if existing == Existing::Keep => {
            fill(&mut file)?;
            link(&file, path)?;
        }
        Some(mut file) => {
            fill(&mut file)?;
            let _ = file.lock();
            claim(&temporary, || link(&file, &temporary))?;
            TempPath::try_from_path(temporary)?.persist(path)?;
        }
        None => {
            let mut file = claim(&temporary, || named(&temporary))?;
            let temporary = TempPath::try_from_path(temporary)?;
            fill(&mut file)?;
            match existing {
                Existing::Keep => temporary.persist_noclobber(path)?,
                Existing::Replace => temporary.persist(path)?,
            }
        }
    }
    sync_folder_of(path)
}

/// Makes the file's name outlast a power cut, where the folder can be read and its filesystem can.
pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    match File::open(folder_of(path)).and_then(|folder| folder.sync_all()) {
        Err(error)
            if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::InvalidInput) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}

fn make_folder(folder: &Path) -> io::Result<()> {
    let missing = folder.ancestors().take_while(|it| !it.as_os_str().is_empty() && !it.exists());
    let missing: Vec<_> = missing.collect();
    fs::create_dir_all(folder)?;
    missing.into_iter().try_for_each(sync_folder_of)
}

fn temporary_name(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().as_bytes();
    let name = [b".", &name[..name.len().min(200)], b".anchorite-new"].concat();
    folder_of(path).join(OsStr::from_bytes(&name))
}

fn unnamed(folder: &Path) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = rustix::fs::open(folder, flags, Mode::RUSR | Mode::WUSR).ok()?;
    Path::new(OWN_DESCRIPTORS).exists().then(|| file.into())
}

fn link(file: &File, path: &Path) -> io::Result<()> {
    let source = format!("{OWN_DESCRIPTORS}/{}", file.as_raw_fd());
    Ok(rustix::fs::linkat(CWD, source, CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

fn named(path: &Path) -> io::Result<File> {
    let file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let _ = file.lock();
    // Until it was locked, another writer could take it for a leftover.
    if is_at(&file, path) { Ok(file) } else { Err(ErrorKind::AlreadyExists.into()) }
}

/// Takes the temporary name. A live writer holds a lock on its file, so one without is a leftover.
fn claim<T>(name: &Path, take: impl Fn() -> io::Result<T>) -> io::Result<T> {
    loop {
        match take() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            outcome => return outcome,
        }
        let flags = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let other = rustix::fs::open(name, flags, Mode::empty()).map(File::from);
        let left = match &other {
            Ok(other) => {
                let _ = other.lock();
                is_at(other, name)
            }
            Err(error) => error.kind() != ErrorKind::NotFound,
        };
        if left {
            fs::remove_file(name)?;
        }
    }
}

fn is_at(file: &File, path: &Path) -> bool {
    let inode = |metadata: io::Result<fs::Metadata>| metadata.ok().map(|it| it.ino());
    inode(file.metadata()) == inode(fs::symlink_metadata(path))
}

#[cfg(test)]
mod tests {
    use std::{io::Write, thread};

    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let entries = fs::read_dir(folder).unwrap();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn a_file_has_no_name_until_it_is_whole_and_a_leftover_is_removed() {
        let folder = tempfile::tempdir().unwrap();
        let (folder, path) = (folder.path(), folder.path().join("key"));
        for (existing, before) in [(Existing::Keep, &[][..]), (Existing::Replace, &["key"])] {
            let fill = |file: &mut File| {
                assert_eq!(names(folder), before);
                file.write_all(b"old")
            };
            write(&path, existing, fill).unwrap();
        }
        fs::write(temporary_name(&path), "a secret").unwrap();
        write(&path, Existing::Replace, |file| file.write_all(b"new")).unwrap();
        assert!(write(&path, Existing::Keep, |_| Ok(())).is_err());
        assert!(write(&path, Existing::Replace, |_| Err(ErrorKind::StorageFull.into())).is_err());
        assert_eq!((names(folder), fs::read(path).unwrap()), (vec!["key".into()], b"new".into()));
    }

    #[test]
    fn writers_at_once_all_succeed_and_readers_see_whole_files() {
        let folder = tempfile::tempdir().unwrap();
        let path = &folder.path().join("new/folder/file");
        thread::scope(|scope| {
            for byte in 0..4 {
                scope.spawn(move || {
                    for _ in 0..25 {
                        write(path, Existing::Replace, |file| file.write_all(&[byte; 99])).unwrap();
                        let read = fs::read(path).unwrap();
                        assert_eq!(read, [read[0]; 99]);
                    }
                });
            }
        });
        assert_eq!(names(folder_of(path)), ["file"]);
    }
}
