//! Finds the other configs in a folder that use the same files, because those are the defaults.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anchorite_files as files;

use super::{Config, StoreConfig};

/// Another config, and what it shares. What both configs name, they share on purpose.
pub struct Neighbour {
    pub path: PathBuf,
    pub store: Option<PathBuf>,
    pub usage_log: Option<PathBuf>,
}

impl Config {
    /// `path` is where this config is.
    pub fn neighbours(&self, path: &Path) -> Vec<Neighbour> {
        let own = path.canonicalize().ok();
        let entries = fs::read_dir(files::folder_of(path)).into_iter().flatten().flatten();
        let mut paths: Vec<_> = entries.map(|entry| self.folder.join(entry.file_name())).collect();
        paths.retain(|other| {
            other.extension().is_some_and(|end| end == "toml" || Some(end) == path.extension())
                && other.is_file()
                && other.canonicalize().ok() != own
        });
        paths.sort();
        let neighbour = |path: PathBuf| {
            let other = Self::load(&path).ok()?;
            let store = (self.store.is_none() || other.store.is_none())
                .then(|| same(self.store_folder()?, &other.store_folder()?));
            let usage_log = (self.usage_log.is_none() || other.usage_log.is_none())
                .then(|| same(self.usage_log(), &other.usage_log()));
            let (store, usage_log) = (store.flatten(), usage_log.flatten());
            (store.is_some() || usage_log.is_some()).then_some(Neighbour { path, store, usage_log })
        };
        paths.into_iter().filter_map(neighbour).collect()
    }

    fn store_folder(&self) -> Option<PathBuf> {
        match self.store() {
            StoreConfig::Folder(folder) => Some(self.folder.join(folder)),
            StoreConfig::S3(_) => None,
        }
    }
}

fn same(ours: PathBuf, theirs: &Path) -> Option<PathBuf> {
    let whole = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    (whole(&ours) == whole(theirs)).then_some(ours)
}
