//! Every layer but seccomp.

use std::{fs, io};

use landlock::{
    ABI, Access, AccessFs, AccessNet, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError,
    RulesetStatus, Scope, path_beneath_rules,
};
use rustix::{
    mount::{self, MountFlags, MountPropagationFlags},
    process::{self, DumpableBehavior, Gid, Resource, Rlimit, Uid},
    thread::{self, CapabilitySet, CapabilitySets},
};

/// A path that a process may reach, and how.
pub type Rule = (std::path::PathBuf, landlock::BitFlags<landlock::AccessFs>);

/// Far above any account. Adding the process id makes a uid that no live process shares.
const FIRST_UID: u32 = 2_000_000_000;
const MAX_DESCRIPTORS: u64 = 16 << 10;
const MAX_THREADS: u64 = 1024;

fn limit(resource: Resource, most: u64) -> io::Result<()> {
    let most = Some(process::getrlimit(resource).maximum.map_or(most, |hard| hard.min(most)));
    Ok(process::setrlimit(resource, Rlimit { current: most, maximum: most })?)
}

/// Holds with or without a cgroup. It counts addresses, since memory that is made read-only
/// escapes every other limit.
pub fn limit_memory(bytes: Option<u64>) -> io::Result<()> {
    anchorite_sys::limit_heap_arenas();
    limit(Resource::Nofile, MAX_DESCRIPTORS)?;
    bytes.map_or(Ok(()), |bytes| limit(Resource::As, bytes))
}

/// No network, no shared IPC objects, and a read-only root that holds these files alone.
pub fn namespaces(files: &[Rule]) -> io::Result<()> {
    let (uid, gid) = (process::geteuid(), process::getegid());
    anchorite_sys::unshare_namespaces(!uid.is_root())?;
    if !uid.is_root() && !files.is_empty() {
        // An id that the new namespace does not know could make no mount points.
        fs::write("/proc/self/setgroups", "deny")?;
        fs::write("/proc/self/gid_map", format!("{0} {0} 1", gid.as_raw()))?;
        fs::write("/proc/self/uid_map", format!("{0} {0} 1", uid.as_raw()))?;
    }
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    if files.is_empty() {
        // Any folder would do as the mount point, and this one is sure to exist.
        mount::mount("empty", "/proc", "tmpfs", MountFlags::RDONLY, None)?;
        process::chroot("/proc")?;
    }
    #[cfg(feature = "gpu")]
    if !files.is_empty() {
        process::chroot(crate::gpu::mount_root(files)?)?;
    }
    Ok(process::chdir("/")?)
}

pub fn own_uid() -> io::Result<()> {
    let id = FIRST_UID + std::process::id();
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(gid, gid, gid)?;
    thread::set_thread_res_uid(uid, uid, uid)?;
    // The kernel counts threads by uid, so this limit is the process's own only now.
    limit(Resource::Nproc, MAX_THREADS)
}

pub fn drop_privileges() -> io::Result<()> {
    let none = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: none, permitted: none, inheritable: none },
    )?;
    Ok(thread::set_no_new_privs(true)?)
}

/// No core file, and no debugger of the same user.
pub fn no_dumps() -> io::Result<()> {
    limit(Resource::Core, 0)?;
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// Denies every other file, and every TCP port, abstract socket and signal to others.
pub fn landlock(files: &[Rule]) -> io::Result<()> {
    let restrict = || -> Result<_, RulesetError> {
        Ruleset::default()
            .handle_access(AccessFs::from_all(ABI::V6))?
            .handle_access(AccessNet::from_all(ABI::V6))?
            .scope(Scope::from_all(ABI::V6))?
            .create()?
            .add_rules(files.iter().flat_map(|(path, access)| path_beneath_rules([path], *access)))?
            .restrict_self()
    };
    // Before ABI 6 a kernel enforces only part. Every ABI denies files; seccomp denies the rest.
    match restrict().map_err(io::Error::other)?.ruleset {
        RulesetStatus::FullyEnforced | RulesetStatus::PartiallyEnforced => Ok(()),
        RulesetStatus::NotEnforced => Err(io::ErrorKind::Unsupported.into()),
    }
}
