//! A cgroup v2 group for each child, so that the kernel too bounds its memory, threads and share.

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::spec::ChildSpec;

const MAX_THREADS: u32 = 1024;

fn set(group: &Path, file: &str, value: impl ToString) -> Result<()> {
    let path = group.join(file);
    fs::write(&path, value.to_string()).with_context(|| format!("cannot set {}", path.display()))
}

/// A directory that holds no process itself, and that the supervisor may fill.
pub struct CgroupRoot(PathBuf);

impl CgroupRoot {
    pub fn open(path: PathBuf) -> Result<Self> {
        // The `cgroup` claim must not be made of an ordinary folder.
        const CGROUP2_MAGIC: rustix::fs::FsWord = 0x6367_7270;
        let kind = rustix::fs::statfs(&path).map(|filesystem| filesystem.f_type);
        anyhow::ensure!(
            kind == Ok(CGROUP2_MAGIC),
            "{} is not a cgroup v2 directory",
            path.display()
        );
        set(&path, "cgroup.subtree_control", "+memory +pids +cpu")?;
        Ok(Self(path))
    }

    pub fn place(&self, pid: u32, spec: &ChildSpec) -> Result<Cgroup> {
        let path = self.0.join(format!("{}-{pid}", spec.role));
        fs::create_dir_all(&path).with_context(|| format!("cannot make {}", path.display()))?;
        let group = Cgroup(path);
        if let Some(bytes) = spec.memory_bytes.into_iter().chain(spec.resident_bytes).min() {
            set(&group.0, "memory.max", bytes)?;
        }
        set(&group.0, "pids.max", MAX_THREADS)?;
        group.set_weight(spec.weight.into())?;
        set(&group.0, "cgroup.procs", pid)?;
        Ok(group)
    }
}

/// Removed when dropped.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn set_weight(&self, weight: i32) -> Result<()> {
        set(&self.0, "cpu.weight", 100 * weight.clamp(1, 100))
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        // The kernel refuses while a process that was just killed is still in the group.
        tokio::spawn(async move {
            for _ in 0..50 {
                if fs::remove_dir(&path).is_ok() {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use anchorite_wire::role::Role;

    use super::*;

    #[tokio::test]
    async fn a_child_gets_a_group_with_its_limits_but_an_ordinary_folder_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        assert!(CgroupRoot::open(folder.path().into()).is_err());

        let spec = ChildSpec {
            memory_bytes: Some(8192),
            resident_bytes: Some(4096),
            weight: 3,
            ..Role::Engine.into()
        };
        let group = CgroupRoot(folder.path().into()).place(77, &spec).unwrap();
        let read = |file| fs::read_to_string(group.0.join(file)).unwrap();
        let files = ["memory.max", "pids.max", "cpu.weight", "cgroup.procs"];
        assert_eq!(files.map(read), ["4096", "1024", "300", "77"]);
    }
}
