//! What only the emulator can stage. `EMULATOR` names the folder that it was built in.

use std::{
    env,
    ffi::{CStr, c_char},
    fs, io,
    os::fd::AsFd,
    path::PathBuf,
    process::Command,
};

use anchorite_cuda::{Cuda, Footprint, Gpu, Room, SharedWeights, Weights};
use anchorite_loader::testing;
use anchorite_model::{
    Backend, Batch,
    sampling::{Action, Logits, LogitsRequest},
};
use anchorite_protocol::{Device, Precision};

const BOTH: [&str; 2] = ["libcuda.so.1", "libcublasLt.so.13"];
const UUID: &str = "0123abcd-00ff-1111-2222-ba9876543210";

/// Runs the calling test again, in a process that finds these libraries and settings. Only there
/// does it return true.
fn staged(libraries: &[&str], settings: &str) -> bool {
    if let Ok(staged) = env::var("STAGED") {
        return staged == settings;
    }
    let folder = tempfile::tempdir().unwrap();
    let built = PathBuf::from(env::var("EMULATOR").unwrap());
    for library in libraries {
        fs::copy(built.join(library), folder.path().join(library)).unwrap();
    }
    fs::write(folder.path().join("emulator.conf"), settings).unwrap();
    let output = again().env("STAGED", settings).env("LD_LIBRARY_PATH", folder.path()).output();
    let output = String::from_utf8(output.unwrap().stdout).unwrap();
    assert!(output.contains("ok. 1 passed"), "{output}");
    false
}

fn again() -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--ignored", "--exact", std::thread::current().name().unwrap()]);
    command
}

fn sealed() -> Vec<u8> {
    let archive = testing::archive(&testing::random_model(&testing::tiny_config(), 1, "BF16", 1));
    let allocate = |bytes| Ok(vec![0; bytes]);
    anchorite_loader::load(&mut &archive[..], Precision::Bf16, Device::Cuda, allocate).unwrap().0
}

fn start(kv_bytes: u64) -> io::Result<Cuda> {
    Cuda::start(Weights::upload(&Gpu::open()?, &sealed())?, Room::for_kv(1, kv_bytes))
}

fn step(cuda: &mut Cuda, tokens: &[u32]) -> io::Result<()> {
    let mut batch = Batch::default();
    batch.push(tokens, 0, &[0, 1, 2], 1);
    let action = Action::Score { token: 1, alternatives: 2 };
    cuda.step(&batch, &[LogitsRequest { logits: Logits::Output(0), action }], &mut || 1).map(drop)
}

#[track_caller]
fn assert_refused<T>(result: io::Result<T>, cause: &str) {
    let line = result.err().expect("a refusal").to_string();
    assert!(line.contains(cause) && !line.contains('\n'), "{line}");
}

/// The calls since the last time, other than waits.
fn take_calls() -> Vec<String> {
    // SAFETY: the emulator has this function, and its text lasts until the next call.
    let text = unsafe {
        let library = libloading::Library::new("libcuda.so.1").unwrap();
        CStr::from_ptr(library
            .get::<extern "C" fn() -> *const c_char>("emulator_take_calls")
            .unwrap()())
    };
    let lines = text.to_str().unwrap().lines();
    lines.filter(|line| !line.starts_with("cuStreamSynchronize")).map(String::from).collect()
}

#[test]
#[ignore = "needs the emulator"]
fn a_step_is_one_copy_in_one_graph_and_one_copy_out() {
    if staged(&BOTH, "") {
        let mut cuda = start(1 << 20).unwrap();
        assert!(take_calls().contains(&"cuGraphInstantiateWithFlags 21".into()));
        for tokens in [&[5][..], &[5; 40]] {
            step(&mut cuda, tokens).unwrap();
            assert_eq!(
                take_calls(),
                ["cuGraphLaunch 1", "cuMemcpyDtoHAsync_v2 1", "cuMemcpyHtoDAsync_v2 1"]
            );
        }
        cuda.read_blocks(&[0, 1, 2, 9, 10], &mut |_, _| {}).unwrap();
        assert_eq!(
            take_calls(),
            ["cuMemcpyDtoDAsync_v2 2", "cuMemcpyDtoHAsync_v2 1", "cuMemsetD8Async 1"]
        );
    }
}

#[test]
#[ignore = "needs the emulator"]
fn the_device_is_reported_and_the_footprint_is_what_an_engine_takes() {
    let settings =
        format!("device GPU-{} 1 /nonexistent\ndevice MIG-{UUID} 100000000", "f".repeat(36));
    if staged(&BOTH, &settings) {
        let gpu = Gpu::open().unwrap();
        assert_eq!((gpu.uuid(), gpu.memory().unwrap().total), (UUID, 100_000_000));
        let (cuda, need) = (start(1 << 20).unwrap(), Footprint::of(&sealed(), 1, 1 << 20).unwrap());
        let allowance = 1 << 30;
        assert_eq!(
            100_000_000 - gpu.memory().unwrap().free,
            need.weights + need.engine - allowance
        );
        drop(cuda);
        assert_refused(start(1 << 30), "cannot allocate 1024 MiB on the GPU for the KV pool");
        assert_eq!(gpu.memory().unwrap().free, 100_000_000);
    }
}

#[test]
#[ignore = "needs the emulator"]
fn a_device_or_library_that_will_not_do_is_named() {
    let unreachable = format!("device GPU-{UUID} 1 /nonexistent");
    for (libraries, settings, cause) in [
        (&BOTH[..], "capability 8 0", "is sm_80, and the kernels need sm_90"),
        (&BOTH, "contexts 0", "cuDevicePrimaryCtxRetain failed with CUDA_ERROR_DEVICE_UNAVAILABLE"),
        (&BOTH, &unreachable, "cuInit failed with CUDA_ERROR_NO_DEVICE (100)"),
        (&BOTH[..1], "# no cuBLASLt", "CUDA needs cuBLASLt, libcublasLt.so.13"),
    ] {
        if staged(libraries, settings) {
            assert_refused(start(0), cause);
        }
    }
}

#[test]
#[ignore = "needs the emulator"]
fn a_library_that_lacks_a_function_is_an_error_and_no_panic() {
    if staged(&[], "") {
        let library = PathBuf::from(env::var("LD_LIBRARY_PATH").unwrap()).join("libcuda.so.1");
        let empty =
            Command::new("cc").args(["-shared", "-xc", "/dev/null", "-o"]).arg(library).status();
        assert!(empty.unwrap().success());
        assert_refused(Gpu::open(), "NVIDIA's libraries lack cuInit");
    }
}

#[test]
#[ignore = "needs the emulator"]
fn the_cap_on_contexts_holds_across_processes() {
    if env::var("SECOND").is_ok() {
        assert_refused(Gpu::open(), "CUDA_ERROR_DEVICE_UNAVAILABLE");
    } else if staged(&BOTH, "contexts 1") {
        let second_is_refused = || again().env("SECOND", "1").output().unwrap().status.success();
        let gpu = Gpu::open().unwrap();
        assert!(second_is_refused());
        drop(gpu);
        assert!(!second_is_refused());
    }
}

#[test]
#[ignore = "needs the emulator"]
fn a_refusal_to_share_weights_is_named() {
    for settings in ["vmm off", "vmm no-export", "vmm no-import"] {
        if staged(&BOTH, settings) {
            let (gpu, sealed) = (Gpu::open().unwrap(), sealed());
            let handle = SharedWeights::upload(&gpu, &sealed).and_then(|holder| holder.export());
            let imported = handle.and_then(|handle| Weights::import(&gpu, &sealed, handle.as_fd()));
            assert_refused(imported, "the GPU cannot share weights between processes");
        }
    }
}

#[test]
#[ignore = "needs the emulator"]
fn after_a_fault_every_call_fails() {
    for settings in ["fault_token 77", "fault_launch 4"] {
        if staged(&BOTH, settings) {
            let mut cuda = start(1 << 20).unwrap();
            step(&mut cuda, &[5, 6]).unwrap();
            assert_refused(step(&mut cuda, &[5, 77]), "CUDA_ERROR_ILLEGAL_ADDRESS");
            assert_refused(step(&mut cuda, &[5]), "the GPU has failed");
            assert_refused(cuda.wipe(0..1, 0..0), "the GPU has failed");
        }
    }
}

#[test]
#[ignore = "needs the emulator"]
fn a_provoked_fault_ruins_the_context() {
    if staged(&BOTH, "") {
        let mut cuda = start(1 << 20).unwrap();
        assert_refused(Gpu::open().unwrap().provoke_fault(), "CUDA_ERROR_ILLEGAL_ADDRESS");
        assert_refused(step(&mut cuda, &[5]), "CUDA_ERROR_ILLEGAL_ADDRESS");
    }
}

#[test]
#[ignore = "needs the emulator, and sleeps for a minute"]
fn a_hung_device_keeps_the_heartbeat_and_is_then_given_up() {
    if staged(&BOTH, "hang_token 77") {
        let (mut cuda, mut batch, mut beats) = (start(1 << 20).unwrap(), Batch::default(), 0);
        batch.push(&[77], 0, &[0], 0);
        let mut checkpoint = || {
            beats += 1;
            1
        };
        assert_refused(cuda.step(&batch, &[], &mut checkpoint), "the GPU did not answer");
        assert!(beats > 2);
    }
}
