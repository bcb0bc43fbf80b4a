//! Picks kernel modules, and puts each after those that it depends on.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::system::{file_name, files_under, read};

pub struct Modules {
    files: BTreeMap<String, PathBuf>,
    /// Those that are built in, or have been taken.
    present: BTreeSet<String>,
    taken: Vec<(String, Vec<u8>)>,
}

fn module_name(path: &Path) -> Option<String> {
    Some(file_name(path).split_once(".ko")?.0.replace('-', "_"))
}

impl Modules {
    pub fn in_folder(folder: &Path) -> Result<Self> {
        let files = files_under(folder)?.into_iter();
        let built_in = String::from_utf8(read(&folder.join("modules.builtin"))?)?;
        Ok(Self {
            files: files.filter_map(|path| Some((module_name(&path)?, path))).collect(),
            present: built_in.lines().filter_map(|line| module_name(Path::new(line))).collect(),
            taken: Vec::new(),
        })
    }

    /// Offers a module that was built apart from the kernel.
    pub fn offer(&mut self, path: PathBuf) {
        self.files.extend(module_name(&path).map(|name| (name, path)));
    }

    /// File names and contents, which sort in the order of loading. None is ever returned twice.
    pub fn take(&mut self, names: &[impl AsRef<str>]) -> Result<Vec<(String, Vec<u8>)>> {
        names.iter().try_for_each(|name| self.take_one(name.as_ref()))?;
        let numbered = self.taken.drain(..).enumerate();
        Ok(numbered
            .map(|(order, (name, bytes))| (format!("{order:02}-{name}.ko"), bytes))
            .collect())
    }

    fn take_one(&mut self, name: &str) -> Result<()> {
        let name = name.replace('-', "_");
        if !self.present.insert(name.clone()) {
            return Ok(());
        }
        let path = self.files.get(&name);
        let bytes = read(path.with_context(|| format!("the kernel has no module {name}"))?)?;
        // The section .modinfo is a list of key=value strings.
        let depends =
            bytes.split(|&byte| byte == 0).find_map(|text| text.strip_prefix(b"depends="));
        let depends = String::from_utf8_lossy(depends.unwrap_or_default()).into_owned();
        for dependency in depends.split(',').filter(|name| !name.is_empty()) {
            self.take_one(dependency)?;
        }
        self.taken.push((name, bytes));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::system::write;

    #[test]
    fn dependencies_come_first_and_once() {
        let root = tempfile::tempdir().unwrap();
        for (name, contents) in [
            ("modules.builtin", "kernel/drivers/virtio-pci.ko\n"),
            ("kernel/a/net.ko", "\0depends=fail-over,virtio_pci\0"),
            ("kernel/b/fail-over.ko", "\0depends=\0"),
            ("kernel/b/disk.ko", "\0depends=fail_over\0"),
        ] {
            write(&root.path().join(name), contents, 0o644).unwrap();
        }
        let mut modules = Modules::in_folder(root.path()).unwrap();
        let mut take = |name| {
            modules
                .take(&[name])
                .map(|taken| taken.into_iter().map(|file| file.0).collect::<Vec<_>>())
        };
        assert_eq!(take("net").unwrap(), ["00-fail_over.ko", "01-net.ko"]);
        assert_eq!(take("disk").unwrap(), ["00-disk.ko"]);
        assert_eq!(take("tape").unwrap_err().to_string(), "the kernel has no module tape");
    }
}
