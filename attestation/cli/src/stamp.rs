use std::{fs, os::unix::fs::MetadataExt, path::Path};

/// Changes with any write or replacement. `None` unless there is a regular file.
pub type Stamp = Option<[i128; 5]>;

pub fn stamp(path: Option<&Path>) -> Stamp {
    let file = fs::metadata(path?).ok().filter(fs::Metadata::is_file)?;
    let [ctime, nanos] = [file.ctime(), file.ctime_nsec()].map(i128::from);
    Some([file.dev().into(), file.ino().into(), file.len().into(), ctime, nanos])
}
