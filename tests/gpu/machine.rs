//! An appliance whose driver is made of stand-ins: the emulator, NVML's, and plain files for nodes.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt,
    process::Command,
};

use serde_json::Value;

use crate::support::{PROGRAM, Plan, Rig, anchorite, text};

pub const GPU: &str = "GPU-00000000-0000-0000-0000-000000000001";
/// An engine of the tiny model takes 1 GiB for its context, some buffers, and its KV quota.
pub const GIB: u64 = 1 << 30;

#[derive(Clone, Copy, Default)]
pub struct Machine<'a> {
    pub settings: &'a str,
    pub tenants: &'a [&'static str],
    /// Lines of `emulator.conf`, in which `DEV` is the folder of the nodes.
    pub emulator: &'a str,
    /// See `nvml_stand_in.c`.
    pub nvml: &'a str,
}

impl Machine<'_> {
    pub fn prepare(&self) -> Rig {
        let settings = format!(
            "device = 'cuda'\ngpu.libraries = ['lib']\ngpu.root = '.'\n\
             quota.kv_memory = '16MiB'\n{}",
            self.settings
        );
        let tenants = self.tenants.iter().copied().map(Some).collect();
        // Only the owner of their user namespace can look into the appliance's processes.
        let wrapper: &[_] = if rustix::process::geteuid().is_root() {
            &[]
        } else {
            &["unshare", "--map-root-user"]
        };
        let rig = Rig::prepare(Plan { settings, tenants, wrapper, ..Plan::default() });
        for folder in ["lib", "dev/nvidia-caps", "proc/driver/nvidia-caps"] {
            fs::create_dir_all(rig.path(folder)).unwrap();
        }
        let emulator = env::var("EMULATOR").expect("run `tests/run gpu-emulated`");
        for library in ["libcuda.so.1", "libcublasLt.so.13"] {
            fs::copy(format!("{emulator}/{library}"), rig.path("lib").join(library)).unwrap();
        }
        let compiled = Command::new("cc")
            .args(["-shared", "-fPIC", "enclave/attester/tests/nvml_stand_in.c", "-o"])
            .arg(rig.path("lib/libnvidia-ml.so.1"))
            .args(self.nvml.split_whitespace().map(|setting| format!("-D{setting}")))
            .arg(format!("-DLOST={:?}", rig.path("lost")))
            .status();
        assert!(compiled.unwrap().success());

        // GPU instance N has the capabilities N0 and N1.
        let mut nodes =
            ["nvidiactl", "nvidia-uvm", "nvidia0", "nvidia1"].map(String::from).to_vec();
        let mut minors = String::new();
        for n in 1..=3 {
            minors += &format!("gpu0/gi{n}/access {n}0\ngpu0/gi{n}/ci0/access {n}1\n");
            nodes.extend([0, 1].map(|part| format!("nvidia-caps/nvidia-cap{n}{part}")));
        }
        fs::write(rig.path("proc/driver/nvidia-caps/mig-minors"), minors).unwrap();
        for node in nodes.iter().map(|node| rig.path("dev").join(node)) {
            fs::write(&node, "").unwrap();
            fs::set_permissions(node, Permissions::from_mode(0o666)).unwrap();
        }
        let mut lines = self.emulator.to_owned();
        if !lines.contains("device ") {
            lines +=
                &format!("\ndevice {GPU} {} DEV/nvidiactl DEV/nvidia0 DEV/nvidia-uvm", 80 * GIB);
        }
        if !wrapper.is_empty() {
            // Root of a user namespace can give an engine no uid, and so no leave to reopen its nodes.
            lines += "\nreopen 0";
        }
        let nodes = rig.path("dev").canonicalize().unwrap();
        fs::write(rig.path("lib/emulator.conf"), lines.replace("DEV", nodes.to_str().unwrap()))
            .unwrap();
        rig
    }

    pub fn start(&self) -> Rig {
        let mut rig = self.prepare();
        rig.start();
        rig
    }

    #[track_caller]
    pub fn assert_no_boot(&self, cause: &str) {
        assert_no_boot(&self.prepare(), cause);
    }
}

#[track_caller]
pub fn assert_no_boot(rig: &Rig, cause: &str) {
    // An appliance that does start must fail the test, and not hang it.
    let mut serve = Command::new("timeout");
    serve.args(["60", PROGRAM, "serve", "--config", "anchorite.toml"]);
    let output = serve.current_dir(&rig.folder).output().unwrap();
    let error = text(&output.stderr);
    assert!(
        output.status.code() == Some(1) && error.lines().count() == 1 && error.contains(cause),
        "{error}"
    );
}

pub fn status(rig: &Rig) -> Value {
    let output = anchorite(rig.folder.path(), "status --config anchorite.toml --json");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// The names of the stand-in nodes that a process has open.
pub fn open_nodes(pid: u32) -> Vec<String> {
    let links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let targets = links.filter_map(|link| fs::read_link(link.path()).ok());
    let mut names: Vec<_> = targets
        .filter_map(|target| Some(target.file_name()?.to_str()?.to_owned()))
        .filter(|name| name.starts_with("nvidia"))
        .collect();
    names.sort();
    names
}
