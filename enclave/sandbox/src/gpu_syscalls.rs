//! What NVIDIA's driver adds to an engine's system calls. No trace from hardware backs these lists
//! yet; `tests/run gpu` makes one.

use libc::*;

use crate::syscalls::{Allow, NOT_EXECUTABLE, WHOLE};

/// Until CUDA has started. The process has had nothing of a tenant's.
pub const STARTING: &[Allow] = &[
    // Finding, reading and mapping the libraries and the driver's files.
    (SYS_openat, &[]),
    (SYS_faccessat, &[]),
    (SYS_faccessat2, &[]),
    (SYS_readlinkat, &[]),
    (SYS_getdents64, &[]),
    (SYS_getcwd, &[]),
    (SYS_newfstatat, &[]),
    (SYS_statx, &[]),
    (SYS_statfs, &[]),
    (SYS_madvise, &[(2, WHOLE, MADV_DOFORK)]),
    (SYS_fstatfs, &[]),
    (SYS_pread64, &[]),
    (SYS_mmap, &[]),
    (SYS_mprotect, &[]),
    // The same, as a library built against an old libc makes them.
    (SYS_access, &[]),
    (SYS_readlink, &[]),
    (SYS_stat, &[]),
    (SYS_lstat, &[]),
    // Setting up its devices and its memory.
    (SYS_ioctl, &[]),
    (SYS_fcntl, &[]),
    (SYS_dup, &[]),
    (SYS_madvise, &[]),
    (SYS_memfd_create, &[]),
    (SYS_ftruncate, &[]),
    (SYS_mlock, &[]),
    // Its helper threads, and the sockets on which they wait.
    (SYS_pipe2, &[]),
    (SYS_socket, &[(0, WHOLE, AF_UNIX)]),
    (SYS_socketpair, &[(0, WHOLE, AF_UNIX)]),
    (SYS_setsockopt, &[]),
    (SYS_getsockopt, &[]),
    (SYS_bind, &[]),
    (SYS_listen, &[]),
    (SYS_connect, &[]),
    (SYS_sched_get_priority_min, &[]),
    (SYS_sched_get_priority_max, &[]),
    // Learning about the machine, and placing itself near the GPU.
    (SYS_uname, &[]),
    (SYS_sysinfo, &[]),
    (SYS_prlimit64, &[(0, WHOLE, 0)]),
    (SYS_getuid, &[]),
    (SYS_geteuid, &[]),
    (SYS_getgid, &[]),
    (SYS_getegid, &[]),
    (SYS_sched_setaffinity, &[]),
    (SYS_get_mempolicy, &[]),
    (SYS_set_mempolicy, &[]),
    (SYS_mbind, &[]),
    // Naming threads and mappings, and adding the filter that ends all this.
    (SYS_prctl, &[]),
    (SYS_seccomp, &[]),
];

/// The calls that stay allowed once CUDA has started.
pub const RUNNING: &[Allow] = &[
    // NVIDIA's resource manager, and unified memory. Seccomp cannot look inside their arguments.
    (SYS_ioctl, &[(1, 0xff00, (b'F' as c_int) << 8)]),
    (SYS_ioctl, &[(1, !0x7ff, 0)]),
    (SYS_ioctl, &[(1, !3, 0x3000_0000)]),
    // Buffers that it shares with the device.
    (SYS_mmap, &[NOT_EXECUTABLE, (3, MAP_ANONYMOUS | MAP_GROWSDOWN, 0)]),
    (SYS_mremap, &[]),
    (SYS_madvise, &[(2, WHOLE, MADV_DONTFORK)]),
    (SYS_fstat, &[]),
    (SYS_fcntl, &[(1, WHOLE, F_SETFD)]),
    // Each event descriptor that it makes.
    (SYS_fcntl, &[(1, WHOLE, F_SETFL), (2, !O_ACCMODE, O_NONBLOCK)]),
    // Its timed waits, where the vDSO cannot read the clock.
    (SYS_gettimeofday, &[]),
    (SYS_time, &[]),
    // Telling its threads apart.
    (SYS_getpid, &[]),
    (SYS_gettid, &[]),
    (SYS_sched_getaffinity, &[]),
];

/// The driver opens its node anew for each buffer that it maps. This is for a process that has
/// nothing else to open for writing.
pub const REOPENING: &[Allow] = &[
    (SYS_openat, &[(2, !O_CLOEXEC, O_RDWR)]),
    // The driver calls `stat` on each device node before it opens it.
    (SYS_stat, &[]),
    (SYS_newfstatat, &[]),
    // The driver names each new thread, and fails if it cannot.
    (SYS_openat, &[(2, !O_CLOEXEC, O_WRONLY | O_CREAT | O_TRUNC)]),
];
