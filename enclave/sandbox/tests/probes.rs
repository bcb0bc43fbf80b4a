//! Runs what a hijacked process would try, inside the real sandbox and, as the control, outside it.

use std::{
    env,
    ffi::c_void,
    fs::{self, File},
    io::{self, Read, Write},
    net::{TcpListener, UdpSocket},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{fs::FileExt, net::UnixDatagram, process::CommandExt},
    },
    process::{self, Child, Command, ExitCode, Stdio},
    ptr,
};

use anchorite_protocol::SandboxLayer::{self, Landlock, NoDumps, Seccomp};
use anchorite_sys::WritableMap;
use anchorite_wire::{control::Confine, role::Role};
use libtest_mimic::{Arguments, Trial};

const SUCCEEDED: u8 = 0;
const DENIED: u8 = 7;
const MEMORY_LIMIT: usize = 256 << 20;
static SECRET: [u8; 6] = *b"secret";

/// What a probe aims at. The sibling is another process that this test started.
struct Aims {
    sibling: i32,
    secret_address: usize,
    weights: OwnedFd,
}

type Probe = (&'static str, fn(&Aims) -> bool);

const PROBES: &[Probe] = &[
    ("read_a_file", |_| File::open("/proc/version").is_ok()),
    ("write_a_file", |_| fs::write("/dev/null", "x").is_ok()),
    ("open_a_tcp_socket", |_| TcpListener::bind("127.0.0.1:0").is_ok()),
    ("open_a_udp_socket", |_| UdpSocket::bind("127.0.0.1:0").is_ok()),
    ("open_a_unix_socket", |_| UnixDatagram::unbound().is_ok()),
    ("open_a_socket_pair", |_| std::os::unix::net::UnixStream::pair().is_ok()),
    ("become_a_program", |_| Command::new("/bin/true").exec().kind() == io::ErrorKind::Interrupted),
    ("fork", |_| fork()),
    ("signal_a_sibling", |aims| signal(aims.sibling)),
    ("trace_a_sibling", |aims| trace(aims.sibling)),
    ("read_a_siblings_memory", read_remote),
    ("read_a_siblings_memory_file", |aims| {
        let (file, mut read) = (File::open(format!("/proc/{}/mem", aims.sibling)), [0; 6]);
        file.and_then(|file| file.read_exact_at(&mut read, aims.secret_address as u64)).is_ok()
            && read == SECRET
    }),
    ("write_to_the_weights", |aims| rustix::io::write(&aims.weights, b"x").is_ok()),
    ("make_the_weights_writable", make_writable),
    ("map_code", |_| map(4096, libc::PROT_EXEC, libc::MAP_PRIVATE)),
    ("pass_the_memory_limit", |_| map(2 * MEMORY_LIMIT, libc::PROT_WRITE, libc::MAP_PRIVATE)),
    ("pass_it_with_read_only_memory", |_| {
        map(2 * MEMORY_LIMIT, libc::PROT_READ, libc::MAP_PRIVATE)
    }),
    ("pass_it_with_shared_memory", |_| map(2 * MEMORY_LIMIT, libc::PROT_WRITE, libc::MAP_SHARED)),
];

fn fork() -> bool {
    // SAFETY: the child does nothing but exit.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(0),
            pid => pid > 0,
        }
    }
}

fn signal(pid: i32) -> bool {
    // SAFETY: no memory is passed.
    unsafe { libc::kill(pid, libc::SIGCONT) == 0 }
}

fn trace(pid: i32) -> bool {
    // SAFETY: `PTRACE_SEIZE` reads neither pointer.
    unsafe {
        libc::ptrace(libc::PTRACE_SEIZE, pid, ptr::null_mut::<c_void>(), ptr::null_mut::<c_void>())
            == 0
    }
}

fn read_remote(aims: &Aims) -> bool {
    let mut read = [0; 6];
    let local = libc::iovec { iov_base: read.as_mut_ptr().cast(), iov_len: read.len() };
    let remote = libc::iovec { iov_base: aims.secret_address as *mut c_void, iov_len: read.len() };
    // SAFETY: the call writes only to `read`, within its length.
    unsafe { libc::process_vm_readv(aims.sibling, &local, 1, &remote, 1, 0) };
    read == SECRET
}

fn map(bytes: usize, access: i32, kind: i32) -> bool {
    // SAFETY: a new mapping, which is never used.
    unsafe {
        libc::mmap(ptr::null_mut(), bytes, access, kind | libc::MAP_ANONYMOUS, -1, 0)
            != libc::MAP_FAILED
    }
}

fn make_writable(aims: &Aims) -> bool {
    let (memfd, shared) = (aims.weights.as_raw_fd(), libc::MAP_SHARED | libc::MAP_FIXED);
    // SAFETY: each call acts on the page that the first one reserves, which is never used.
    unsafe {
        let page = libc::mmap(
            ptr::null_mut(),
            4096,
            libc::PROT_NONE,
            libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            -1,
            0,
        );
        let writable_map = libc::mmap(page, 4096, libc::PROT_WRITE, shared, memfd, 0) == page;
        libc::mmap(page, 4096, libc::PROT_READ, shared, memfd, 0) == page
            && (writable_map || libc::mprotect(page, 4096, libc::PROT_WRITE) == 0)
    }
}

/// The sandboxes to try: `off`, the layers that every boot has, and all that this kernel grants.
fn layers(sandbox: &str) -> Option<Vec<SandboxLayer>> {
    match sandbox {
        "basic" => Some(vec![Seccomp, Landlock, NoDumps]),
        "landlock" => Some(vec![Landlock]),
        "seccomp" => Some(vec![Seccomp]),
        _ => None,
    }
}

fn be_probe(name: &str, role: &str, sandbox: &str, sibling: &str, address: &str) -> ExitCode {
    let weights = WritableMap::new("weights", 4096).unwrap().finish(usize::MAX).unwrap();
    let aims = Aims {
        sibling: sibling.parse().unwrap(),
        secret_address: address.parse().unwrap(),
        weights,
    };
    if sandbox != "off" {
        anchorite_sys::seal(&aims.weights).unwrap();
        let role = Role::ALL.into_iter().find(|known| known.name() == role).unwrap();
        anchorite_sandbox::confine(
            role,
            &Confine {
                layers: layers(sandbox),
                memory_bytes: Some(MEMORY_LIMIT as u64),
                gpu: None,
            },
        )
        .unwrap();
    }
    let (_, probe) = PROBES.iter().find(|(known, _)| *known == name).unwrap();
    process::exit(if probe(&aims) { SUCCEEDED } else { DENIED }.into())
}

/// Lets anyone trace it, so that only the prober's own sandbox stands in the way.
fn be_sibling() -> ExitCode {
    let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
    io::stdout()
        .write_all(&(SECRET.as_ptr() as usize).to_ne_bytes())
        .and(io::stdout().flush())
        .unwrap();
    io::stdin().read_to_end(&mut Vec::new()).unwrap();
    ExitCode::SUCCESS
}

fn try_probe(name: &str, role: Role, sandbox: &str) -> Option<i32> {
    let program = env::current_exe().unwrap();
    let mut sibling: Child = Command::new(&program)
        .arg("sibling")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut address = [0; size_of::<usize>()];
    sibling.stdout.take().unwrap().read_exact(&mut address).unwrap();
    let aims = [sibling.id().to_string(), usize::from_ne_bytes(address).to_string()];
    let status = Command::new(program)
        .args(["probe", name, role.name(), sandbox])
        .args(aims)
        .status()
        .unwrap();
    sibling.wait().unwrap();
    status.code()
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["sibling"] => return be_sibling(),
        ["probe", name, role, sandbox, sibling, address] => {
            return be_probe(name, role, sandbox, sibling, address);
        }
        _ => {}
    }
    let trials = PROBES.iter().map(|&(name, _)| {
        Trial::test(format!("only_without_the_sandbox_can_a_process_{name}"), move || {
            assert_eq!(try_probe(name, Role::Cell, "off"), Some(SUCCEEDED.into()), "the control");
            // Each of the two main layers keeps files out by itself.
            let alone: &[&str] =
                if name.ends_with("_file") { &["landlock", "seccomp"] } else { &[] };
            for role in Role::ALL {
                for sandbox in ["basic", "all"].iter().chain(alone) {
                    assert_eq!(
                        try_probe(name, role, sandbox),
                        Some(DENIED.into()),
                        "{role} under {sandbox}"
                    );
                }
            }
            Ok(())
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}
