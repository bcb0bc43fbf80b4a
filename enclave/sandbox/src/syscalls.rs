//! The system calls that each role may make. Any other fails with `ENOSYS`.

use std::{collections::BTreeMap, io};

use anchorite_wire::role::Role;
use libc::*;
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition,
    SeccompFilter, SeccompRule,
};

#[cfg(feature = "gpu")]
use crate::gpu_syscalls::{REOPENING, RUNNING, STARTING};

/// The bits of an argument under a mask must have this value: `(argument, mask, value)`.
pub type Test = (u8, c_int, c_int);
/// A call, allowed if all the tests hold. A call listed twice is allowed either way.
pub type Allow = (c_long, &'static [Test]);

pub const WHOLE: c_int = !0;
pub const NOT_EXECUTABLE: Test = (2, PROT_EXEC, 0);

const EVERY_ROLE: &[Allow] = &[
    // The heap and thread stacks: private, and never code.
    (SYS_brk, &[]),
    (SYS_mmap, &[NOT_EXECUTABLE, (3, MAP_SHARED | MAP_GROWSDOWN, 0)]),
    (SYS_mprotect, &[NOT_EXECUTABLE]),
    (SYS_munmap, &[]),
    (SYS_madvise, &[(2, WHOLE, MADV_DONTNEED)]),
    // Links and sockets that the supervisor handed over.
    (SYS_read, &[]),
    (SYS_write, &[]),
    (SYS_writev, &[]),
    (SYS_recvfrom, &[]),
    (SYS_recvmsg, &[]),
    (SYS_sendto, &[]),
    (SYS_sendmsg, &[]),
    (SYS_shutdown, &[]),
    (SYS_close, &[]),
    // Making them non-blocking, and checking that they are.
    (SYS_fcntl, &[(1, WHOLE, F_GETFL)]),
    (SYS_ioctl, &[(1, WHOLE, FIONBIO as c_int)]),
    // Rust's check that a descriptor is open, and a second handle on one.
    (SYS_fcntl, &[(1, WHOLE, F_GETFD)]),
    (SYS_fcntl, &[(1, WHOLE, F_DUPFD_CLOEXEC)]),
    // Locks, and waiting.
    (SYS_futex, &[]),
    (SYS_sched_yield, &[]),
    (SYS_clock_nanosleep, &[]),
    // Timers, where the vDSO cannot read the clock.
    (SYS_clock_gettime, &[]),
    // Keys, salts and hash seeds.
    (SYS_getrandom, &[]),
    // A wait that was interrupted when the supervisor stopped the process.
    (SYS_restart_syscall, &[]),
    // Rust's stack-overflow handler.
    (SYS_sigaltstack, &[]),
    (SYS_rt_sigaction, &[]),
    (SYS_rt_sigprocmask, &[]),
    (SYS_rt_sigreturn, &[]),
    // Ending.
    (SYS_exit, &[]),
    (SYS_exit_group, &[]),
];

const EVENT_LOOP: &[Allow] = &[
    // Tokio's reactor and its waker.
    (SYS_epoll_create1, &[]),
    (SYS_epoll_ctl, &[]),
    (SYS_epoll_wait, &[]),
    (SYS_epoll_pwait, &[]),
    (SYS_eventfd2, &[]),
];

const THREADS: &[Allow] = &[
    // Threads, never processes. `clone3` hides its flags, and `ENOSYS` makes libc use this.
    (SYS_clone, &[(0, CLONE_THREAD, CLONE_THREAD)]),
    // What libc registers for each new thread.
    (SYS_set_robust_list, &[]),
    (SYS_rseq, &[]),
];

const SEALED_MEMORY: &[Allow] = &[
    // Checking a memfd's seals, finding its size, and mapping it.
    (SYS_fcntl, &[(1, WHOLE, F_GET_SEALS)]),
    (SYS_lseek, &[]),
    (SYS_mmap, &[NOT_EXECUTABLE, (3, WHOLE, MAP_SHARED | MAP_FIXED)]),
];

const LOADER: &[Allow] = &[
    // The memory for the weights, its size, and its huge pages.
    (SYS_memfd_create, &[]),
    (SYS_ftruncate, &[]),
    (SYS_madvise, &[(2, WHOLE, MADV_COLLAPSE)]),
];

const ROUTER: &[Allow] = &[
    // New connections on the socket that it was given.
    (SYS_accept4, &[]),
    // Sending each streamed token at once.
    (SYS_setsockopt, &[(1, WHOLE, IPPROTO_TCP), (2, WHOLE, TCP_NODELAY)]),
];

const CELL: &[Allow] = &[
    // The page that holds the KV key.
    (SYS_mlock, &[]),
    (SYS_madvise, &[(2, WHOLE, MADV_DONTDUMP)]),
];

// The TLS library's check that its random generator was not copied by a fork.
const TLS: &[Allow] = &[(SYS_madvise, &[(2, WHOLE, MADV_WIPEONFORK)])];

const ENGINE: &[Allow] = &[
    // Waiting for its cell.
    (SYS_poll, &[]),
    (SYS_ppoll, &[]),
    // Huge pages for the KV pool.
    (SYS_madvise, &[(2, WHOLE, MADV_HUGEPAGE)]),
];

#[derive(Clone, Copy)]
pub enum Stage {
    WithoutGpu,
    #[cfg(feature = "gpu")]
    StartingCuda,
    #[cfg(feature = "gpu")]
    OnGpu {
        reopens: bool,
    },
}

fn allowed(role: Role, stage: Stage) -> Vec<Allow> {
    let of_role: &[&[Allow]] = match role {
        Role::Vault => &[EVERY_ROLE, EVENT_LOOP],
        Role::Loader => &[EVERY_ROLE, THREADS, SEALED_MEMORY, LOADER],
        Role::Router => &[EVERY_ROLE, EVENT_LOOP, ROUTER],
        Role::Cell => &[EVERY_ROLE, EVENT_LOOP, THREADS, SEALED_MEMORY, CELL, TLS],
        Role::Uplink => &[EVERY_ROLE, EVENT_LOOP, ROUTER, TLS],
        Role::Engine | Role::Probe | Role::Holder => &[EVERY_ROLE, THREADS, SEALED_MEMORY, ENGINE],
    };
    let of_stage: &[&[Allow]] = match stage {
        Stage::WithoutGpu => &[],
        #[cfg(feature = "gpu")]
        Stage::StartingCuda => &[RUNNING, EVENT_LOOP, STARTING],
        #[cfg(feature = "gpu")]
        Stage::OnGpu { reopens: true } => &[RUNNING, EVENT_LOOP, REOPENING],
        #[cfg(feature = "gpu")]
        Stage::OnGpu { reopens: false } => &[RUNNING, EVENT_LOOP],
    };
    [of_role, of_stage].concat().concat()
}

pub fn restrict(role: Role, stage: Stage) -> io::Result<()> {
    let program = compile(&allowed(role, stage)).map_err(io::Error::other)?;
    seccompiler::apply_filter_all_threads(&program).map_err(io::Error::other)
}

fn compile(allowed: &[Allow]) -> Result<BpfProgram, BackendError> {
    let mut calls = BTreeMap::<c_long, Vec<SeccompRule>>::new();
    for &(call, tests) in allowed {
        let rules = calls.entry(call).or_default();
        // A call with no rules is always allowed.
        if !allowed.contains(&(call, &[])) {
            rules.push(SeccompRule::new(tests.iter().map(condition).collect::<Result<_, _>>()?)?);
        }
    }
    let otherwise = SeccompAction::Errno(ENOSYS as u32);
    let architecture = std::env::consts::ARCH.try_into()?;
    SeccompFilter::new(calls, otherwise, SeccompAction::Allow, architecture)?.try_into()
}

fn condition(&(argument, mask, value): &Test) -> Result<SeccompCondition, BackendError> {
    let masked = SeccompCmpOp::MaskedEq(u64::from(mask as u32));
    SeccompCondition::new(argument, SeccompCmpArgLen::Dword, masked, u64::from(value as u32))
}
