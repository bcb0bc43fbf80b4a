//! NVIDIA's real `libcuda` in the real sandbox, against a stand-in for the kernel's driver.
//! `LIBCUDA` names the library's file. The stand-in has no device to make a context on.

use std::{
    env,
    ffi::c_uint,
    fs,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    sync::OnceLock,
};

use anchorite_protocol::SandboxLayer::{self, Landlock, Namespaces, NoDumps, Seccomp, Uid};
use anchorite_wire::{control::Confine, gpu::GpuAccess, role::Role};
use libtest_mimic::{Arguments, Trial};

const NODES: [&str; 3] = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia0"];

/// Private mounts that look like a machine with the driver. As in the guest, memory has no folder.
const STAGE: &str = r#"
set -e
mount -t tmpfs -o mode=755 none /dev
(umask 0 && touch /dev/nvidiactl /dev/nvidia-uvm /dev/nvidia0)
printf 'Character devices:\n195 nvidia\n510 nvidia-uvm\n' >/dev/numbers
mount --bind /dev/numbers /proc/devices
mount -t tmpfs none /sys/module
for module in nvidia nvidia_uvm; do mkdir /sys/module/$module; echo live >/sys/module/$module/initstate; done
[ ! -d /sys/devices/system/memory ] || mount -t tmpfs none /sys/devices/system/memory
LD_PRELOAD=$STAND_IN exec "$@"
"#;

static LAYERS: OnceLock<Vec<SandboxLayer>> = OnceLock::new();

extern "C" fn tighten() {
    anchorite_sandbox::tighten(Role::Engine, LAYERS.get().unwrap()).unwrap();
}

/// Calls `cuInit` as an engine would, and prints what it returns.
fn be_engine(setting: &str, library: &Path) {
    let layers = match setting {
        "no-sandbox" => vec![],
        // Behind the last filter, nodes can be opened again only with a uid of the engine's own.
        "last-filter-as-root" => vec![Seccomp, Landlock, NoDumps],
        _ => vec![Seccomp, Landlock, NoDumps, Uid, Namespaces],
    };
    let nodes = &NODES[..if setting == "no-gpu-node" { 2 } else { 3 }];
    let reach = GpuAccess {
        libraries: vec![library.parent().unwrap().into()],
        devices: nodes.iter().map(PathBuf::from).collect(),
    };
    let request = Confine { layers: Some(layers), memory_bytes: None, gpu: Some(reach) };
    LAYERS.set(anchorite_sandbox::confine(Role::Engine, &request).unwrap()).unwrap();
    // SAFETY: this runs the library's initialisers, and a function of this type in its interface.
    // `on_attach` is the stand-in's variable of this type, and no other thread runs yet.
    unsafe {
        let library = libloading::Library::new(library).unwrap();
        let init = library.get::<extern "C" fn(c_uint) -> c_uint>("cuInit").unwrap();
        if setting.starts_with("last-filter") {
            let loaded = libloading::os::unix::Library::this();
            **loaded.get::<*mut extern "C" fn()>("on_attach").unwrap() = tighten;
        }
        println!("cuInit {}", init(0));
        std::process::exit(0);
    }
}

/// What the library asked of the driver, in order.
fn transcript(setting: &str) -> String {
    let library = fs::canonicalize(env::var("LIBCUDA").expect("set LIBCUDA")).unwrap();
    let version = library.to_str().unwrap().rsplit_once(".so.").unwrap().1;
    let folder = tempfile::tempdir().unwrap();
    let (stand_in, copy) =
        (folder.path().join("stand-in.so"), folder.path().join("lib/libcuda.so.1"));
    // The engine's uid must be able to read it.
    fs::create_dir(folder.path().join("lib")).and_then(|()| fs::copy(&library, &copy)).unwrap();
    let mut compile = Command::new("cc");
    compile.args(["-shared", "-fPIC", "tests/kernel_driver_stand_in.c", "-o"]).arg(&stand_in);
    assert!(compile.arg(format!("-DVERSION={version:?}")).status().unwrap().success());
    let mut engine = Command::new("unshare");
    engine.args(["--mount", "--net", "sh", "-c", STAGE, "sh"]).arg(env::current_exe().unwrap());
    engine.args(["engine", setting]).arg(copy).env("STAND_IN", stand_in);
    let output = engine.env("CUDA_MPS_PIPE_DIRECTORY", "/dev/null").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn the_real_libcuda_starts_in_the_sandbox_as_it_does_outside() {
    let outside = transcript("no-sandbox");
    // Unified memory's first call, and at last "no device", where a sandbox would give 304.
    for line in ["ioctl 30000001\n", "open /dev/nvidia0\n", "cuInit 100\n"] {
        assert!(outside.contains(line), "{outside}");
    }
    assert_eq!(transcript("starting"), outside);
    assert!(!transcript("no-gpu-node").contains("open /dev/nvidia0"), "the control");
}

fn the_real_libcuda_opens_the_gpus_node_behind_the_last_filter() {
    let behind = transcript("last-filter");
    assert!(behind.contains("open /dev/nvidia0\nioctl"), "{behind}");
    assert!(!transcript("last-filter-as-root").contains("open /dev/nvidia0"), "the control");
}

fn main() -> ExitCode {
    if let [_, first, setting, library] = &env::args().collect::<Vec<_>>()[..]
        && first == "engine"
    {
        be_engine(setting, library.as_ref());
    }
    macro_rules! trials {
        ($($test:ident),+) => {
            vec![$(Trial::test(stringify!($test), || { $test(); Ok(()) }).with_ignored_flag(true)),+]
        };
    }
    let trials = trials![
        the_real_libcuda_starts_in_the_sandbox_as_it_does_outside,
        the_real_libcuda_opens_the_gpus_node_behind_the_last_filter
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
