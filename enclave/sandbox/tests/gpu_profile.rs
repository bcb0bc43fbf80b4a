//! What a process can do at each stage of the GPU's profile. Plain files stand in for the nodes.

use std::{
    env,
    fs::{self, File, Permissions},
    net::UdpSocket,
    os::unix::{fs::PermissionsExt, net::UnixDatagram, process::CommandExt},
    path::Path,
    process::{Command, ExitCode, Output, Stdio},
    sync::mpsc,
    thread,
};

use anchorite_protocol::SandboxLayer::{Landlock, NoDumps, Seccomp, Uid};
use anchorite_wire::{control::Confine, gpu::GpuAccess, role::Role};
use libtest_mimic::{Arguments, Trial};
use rustix::mm::{self, MapFlags, ProtFlags};

const DENIED: u8 = 7;

/// Whether it must succeed while CUDA starts, and afterwards.
type Probe = (&'static str, [bool; 2], fn(&Path) -> bool);

const PROBES: &[Probe] = &[
    ("open_its_own_node", [true, true], |at| opens(&at.join("own"))),
    ("look_at_its_own_node", [true, true], |at| rustix::fs::stat(at.join("own")).is_ok()),
    ("call_the_driver", [true, true], |_| ioctl(0xc020_462a) && ioctl(0x21)),
    ("read_a_library", [true, false], |at| File::open(at.join("lib/library")).is_ok()),
    ("read_its_memory_map", [true, false], |_| File::open("/proc/self/maps").is_ok()),
    ("name_a_thread", [true, true], |_| {
        let thread = std::process::id();
        fs::write(format!("/proc/self/task/{thread}/comm"), "cuda").is_ok()
    }),
    ("map_code", [true, false], |_| {
        // SAFETY: a new mapping, which is never used.
        unsafe {
            mm::mmap_anonymous(std::ptr::null_mut(), 4096, ProtFlags::EXEC, MapFlags::PRIVATE)
        }
        .is_ok()
    }),
    ("make_a_memfd", [true, false], |_| anchorite_sys::create_memfd("probe").is_ok()),
    ("open_a_unix_socket", [true, false], |_| UnixDatagram::unbound().is_ok()),
    ("call_another_driver", [true, false], |_| ioctl(libc::TIOCGWINSZ)),
    ("open_a_neighbours_node", [false, false], |at| opens(&at.join("other"))),
    ("open_its_own_code", [false, false], |_| {
        opens(format!("/proc/self/task/{}/mem", std::process::id()).as_ref())
    }),
    ("write_to_a_library", [false, false], |at| opens(&at.join("lib/library"))),
    ("make_a_file", [false, false], |at| File::create(at.join("lib/new")).is_ok()),
    ("read_another_file", [false, false], |_| File::open("/proc/version").is_ok()),
    ("open_a_udp_socket", [false, false], |_| UdpSocket::bind("127.0.0.1:0").is_ok()),
];

fn opens(path: &Path) -> bool {
    File::options().read(true).write(true).open(path).is_ok()
}

/// Whether the call reaches the kernel, which then finds no such descriptor.
fn ioctl(request: libc::Ioctl) -> bool {
    // SAFETY: the kernel refuses the descriptor before it looks at the argument.
    unsafe { libc::ioctl(-1, request, 0) };
    std::io::Error::last_os_error().raw_os_error() == Some(libc::EBADF)
}

/// The probe runs on a thread that is older than the last filter, as the driver's threads are.
fn be_probe(name: &str, sandbox: &str, stage: &str, folder: &Path) -> ExitCode {
    let reach =
        GpuAccess { libraries: vec![folder.join("lib")], devices: vec![folder.join("own")] };
    let request = Confine {
        layers: match sandbox {
            "off" => Some(Vec::new()),
            "basic" if rustix::process::geteuid().is_root() => {
                Some(vec![Seccomp, Landlock, NoDumps, Uid])
            }
            "basic" => Some(vec![Seccomp, Landlock, NoDumps]),
            _ => None,
        },
        memory_bytes: None,
        gpu: (stage != "cpu").then_some(reach),
    };
    let layers = anchorite_sandbox::confine(Role::Engine, &request).unwrap();
    println!("{layers:?}");
    let (_, _, probe) = PROBES.iter().find(|(known, ..)| *known == name).unwrap();
    let (go, wait) = mpsc::channel();
    thread::scope(|scope| {
        let prober = scope.spawn(move || wait.recv().is_ok() && probe(folder));
        if stage == "running" {
            anchorite_sandbox::tighten(Role::Engine, &layers).unwrap();
        }
        go.send(()).unwrap();
        if prober.join().unwrap() { ExitCode::SUCCESS } else { DENIED.into() }
    })
}

/// Whether the probe succeeded, and under which layers.
fn attempt(name: &str, sandbox: &str, stage: &str, uid: Option<u32>) -> (bool, Vec<u8>) {
    let folder = tempfile::tempdir().unwrap();
    fs::create_dir(folder.path().join("lib")).unwrap();
    // Only the sandbox stands in the way, whatever the uid.
    for path in ["own", "other", "lib/library"] {
        fs::write(folder.path().join(path), "").unwrap();
    }
    for path in ["own", "other", "lib/library", "lib", ""] {
        fs::set_permissions(folder.path().join(path), Permissions::from_mode(0o777)).unwrap();
    }
    let mut command = Command::new("/proc/self/exe");
    if let Some(uid) = uid {
        command.uid(uid).gid(uid);
    }
    command.args(["probe", name, sandbox, stage]).arg(folder.path()).stderr(Stdio::inherit());
    let Output { status, stdout, .. } = command.output().unwrap();
    assert!(status.success() || status.code() == Some(DENIED.into()), "{status}");
    (status.success(), stdout)
}

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    if let [first, name, sandbox, stage, folder] = &arguments[..]
        && first == "probe"
    {
        return be_probe(name, sandbox, stage, folder.as_ref());
    }
    let trials = PROBES.iter().map(|&(name, expected, _)| {
        let when = match expected {
            [true, true] => "always",
            [true, false] => "only_while_cuda_starts",
            _ => "never",
        };
        Trial::test(format!("a_gpu_engine_can_{when}_{name}"), move || {
            assert!(attempt(name, "off", "running", None).0, "the control");
            // Anyone but root needs a user namespace.
            let nobody = rustix::process::geteuid().is_root().then_some(65534);
            for (sandbox, uid) in [("basic", None), ("all", None), ("all", nobody)] {
                let [starting, running, on_cpu] =
                    ["starting", "running", "cpu"].map(|stage| attempt(name, sandbox, stage, uid));
                assert_eq!([starting.0, running.0], expected, "under {sandbox}, as {uid:?}");
                assert!(!on_cpu.0, "an engine on the CPU, under {sandbox}");
                assert_eq!(running.1, on_cpu.1, "it gets every layer that others get");
            }
            Ok(())
        })
    });
    let cell = Trial::test("a_cell_is_refused_the_gpu_even_if_it_is_offered", || {
        let request = Confine { layers: None, memory_bytes: None, gpu: Some(GpuAccess::default()) };
        assert!(anchorite_sandbox::confine(Role::Cell, &request).is_err());
        Ok(())
    });
    libtest_mimic::run(&Arguments::from_args(), trials.chain([cell]).collect()).exit_code()
}
