//! Calls about whole processes.

use std::{io, os::unix::process::CommandExt, process::Command, time::Duration};

use rustix::process::{self, Signal};

pub(crate) fn checked(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Closes every descriptor but the standard three. Call it before the process opens any.
pub fn close_inherited_descriptors() -> io::Result<()> {
    // SAFETY: at the start of a process, no Rust value owns a descriptor above 2.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } as libc::c_int)
}

/// Enters new mount, network, IPC and host-name namespaces, inside a new user namespace if asked.
pub fn unshare_namespaces(with_user: bool) -> io::Result<()> {
    let user = if with_user { libc::CLONE_NEWUSER } else { 0 };
    let others = libc::CLONE_NEWNS | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;
    // SAFETY: without `CLONE_FILES`, every descriptor stays valid in every thread.
    checked(unsafe { libc::unshare(user | others) })
}

/// Has the kernel kill the program when the thread that starts it ends, even by `SIGKILL`.
pub fn end_with_parent(command: &mut Command) {
    let parent = process::getpid();
    let arrange = move || {
        process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if process::getppid() == Some(parent) {
            Ok(())
        } else {
            Err(io::ErrorKind::BrokenPipe.into())
        }
    };
    // SAFETY: between the fork and the exec, this makes two system calls and allocates nothing.
    unsafe { command.pre_exec(arrange) };
}

/// The processor time that all threads of a process have used, by the kernel's count.
pub fn cpu_time(pid: u32) -> Option<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: both calls write only to the locals that they are given.
    let read = unsafe {
        libc::clock_getcpuclockid(pid as libc::pid_t, &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    read.then(|| Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
}

/// Keeps the allocator from reserving 64 MiB of addresses for each thread.
pub fn limit_heap_arenas() {
    // SAFETY: this sets one number in the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2)
    };
}

/// Has the allocator reuse freed memory, up to this much. Otherwise each KV block that passes through a
/// process lands on fresh pages, which cost several times as much as the copy.
pub fn reuse_freed_memory(bytes: i32) {
    // SAFETY: this sets two numbers in the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, bytes);
        libc::mallopt(libc::M_TRIM_THRESHOLD, bytes);
    };
}

/// Changes what `ps` shows. The text is cut to the length of the argument that it replaces.
pub fn replace_last_argument(text: &str) {
    unsafe extern "C" {
        /// libc's pointer to the first argument.
        static program_invocation_name: *mut u8;
    }
    let mut lengths: Vec<_> = std::env::args_os().map(|argument| argument.len() + 1).collect();
    let Some(last) = lengths.pop() else { return };
    // SAFETY: the kernel lays the arguments end to end in writable memory, each with its zero, and
    // nothing else reads them once a role has started.
    let place = unsafe {
        std::slice::from_raw_parts_mut(program_invocation_name.add(lengths.iter().sum()), last - 1)
    };
    place.fill(0);
    place.iter_mut().zip(text.bytes()).for_each(|(to, from)| *to = from);
}
