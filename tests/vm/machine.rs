//! `anchorite launch` in a folder of its own, where `image` is a copy that a test may change.

use std::{
    env, fs,
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anchorite_client::Error;
use anchorite_protocol::Claims;

use crate::support::{PROGRAM, Plan, Rig, eventually, processes, text};

/// Turns the rig's `anchorite serve` into `anchorite launch`.
const LAUNCH: &[&str] = &["sh", "-c", r#"shift; exec "$0" launch --image image "$@""#];

/// Emulation on a busy machine is slow enough to look like a hang.
const PATIENT: &str = "timers = { hang = '5m', drain = '5m', cell_idle = '1h' }";

pub const NO_TEE: &str = "this image runs only under SEV-SNP or TDX, and this VM has neither";

/// Debian's own `vmlinuz` or generic `OVMF.fd`, which the controls boot.
pub fn stock(file: &str) -> PathBuf {
    images().join("stock").join(file)
}

pub fn images() -> PathBuf {
    env::var_os("VM_IMAGES").expect("`tests/run vm` sets VM_IMAGES").into()
}

/// `flavour` names a folder in `VM_IMAGES`, and `vm` is lines of the `[vm]` section.
pub fn prepare(flavour: &str, vm: &str, plan: Plan) -> Rig {
    let vm = format!("[vm]\nmemory = '512MiB'\nconsole = 'console'\n{vm}");
    let settings = format!("{PATIENT}\n{}\n{vm}", plan.settings);
    let rig = Rig::prepare(Plan { settings, wrapper: LAUNCH, ..plan });
    copy_image(&rig, flavour);
    rig
}

pub fn copy_image(rig: &Rig, flavour: &str) {
    fs::create_dir(rig.path("image")).unwrap();
    for file in fs::read_dir(images().join(flavour)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), rig.path("image").join(file.file_name())).unwrap();
    }
}

/// A rig that asks for real attestation of an emulated machine, whose boot therefore ends early.
pub fn without_a_tee(flavour: &str, vm: &str) -> Rig {
    let plan = Plan { platform: "hardware", ..Plan::default() };
    prepare(flavour, &format!("machine = 'emulated'\nvcpus = 1\n{vm}"), plan)
}

/// Starts the tenant's cell. Under emulation that can outlast the wait for a first connection.
pub async fn claims(rig: &Rig, tenant: usize) -> Claims {
    let attempt = async || match rig.attested(tenant).await {
        Ok(attested) => Some(attested.boot().claims().clone()),
        Err(error @ (Error::Refused(_) | Error::UnknownTenant(_))) => panic!("{error}"),
        Err(_) => None,
    };
    eventually("the cell attests", attempt).await
}

pub fn change(rig: &Rig, file: &str, edit: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(rig.path(file)).unwrap();
    edit(&mut bytes);
    fs::write(rig.path(file), bytes).unwrap();
}

pub fn extend_command_line(rig: &Rig, words: &str) {
    change(rig, "image/cmdline", |line| line.extend(format!(" {words}").bytes()));
}

pub fn console(rig: &Rig) -> String {
    text(&fs::read(rig.path("console")).unwrap_or_default())
}

/// A launch that is not expected to get as far as serving.
pub struct Attempt {
    launcher: Child,
    /// The processor time that QEMU has had, in clock ticks. It does not depend on the machine's load.
    pub work: u64,
}

impl Attempt {
    pub fn start(rig: &Rig) -> Self {
        let mut launch = Command::new(PROGRAM);
        launch
            .args(["launch", "--image", "image", "--config", "anchorite.toml"])
            .current_dir(&rig.folder);
        Self {
            launcher: launch.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap(),
            work: 0,
        }
    }

    pub fn qemu(&self) -> Option<u32> {
        let mut family = processes::family(self.launcher.id()).into_iter();
        family.find(|process| process.command.contains(" -nodefaults ")).map(|process| process.pid)
    }

    /// Whether it is still running once QEMU has had this much processor time.
    pub fn outlasts(&mut self, work: u64) -> bool {
        let mut qemu = None;
        while self.work <= work && self.launcher.try_wait().unwrap().is_none() {
            qemu = qemu.or_else(|| self.qemu());
            if let Some(stat) =
                qemu.and_then(|pid| fs::read_to_string(format!("/proc/{pid}/stat")).ok())
            {
                let times = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
                self.work = times.map(|ticks| ticks.parse::<u64>().unwrap()).sum();
            }
            thread::sleep(Duration::from_millis(50));
        }
        self.work > work
    }

    /// Waits for it to fail, and gives its error.
    pub fn refusal(&mut self) -> String {
        const FIVE_MINUTES: u64 = 30_000;
        assert!(!self.outlasts(FIVE_MINUTES), "it was not refused");
        assert_eq!(self.launcher.wait().unwrap().code(), Some(1));
        std::io::read_to_string(self.launcher.stderr.take().unwrap()).unwrap()
    }
}

impl Drop for Attempt {
    fn drop(&mut self) {
        let _ = (self.launcher.kill(), self.launcher.wait());
    }
}

#[track_caller]
pub fn assert_refused(rig: &Rig, cause: &str) {
    let error = Attempt::start(rig).refusal();
    assert!(error.contains(cause), "{error}\n{}", console(rig));
}

/// What the hostile ACPI table writes to the serial port if it runs.
pub const AML_RAN: &str = "AML-RAN";
/// The line of `[vm]` that gives the guest that table.
pub const INJECT_TABLE: &str = "qemu_arguments = ['-acpitable', 'sig=SSDT,rev=2,data=hostile.aml']";

pub fn write_hostile_table(rig: &Rig) {
    // OperationRegion (UART, SystemIO, 0x3f8, 1); Field (UART, ByteAcc) { DATA, 8 }
    let mut code = b"\x5b\x80UART\x01\x0b\xf8\x03\x01\x5b\x81\x0bUART\x01DATA\x08".to_vec();
    for byte in AML_RAN.bytes() {
        // Store (byte, DATA), outside any method, so that it runs when the table is loaded.
        code.extend([0x70, 0x0a, byte]);
        code.extend(b"DATA");
    }
    fs::write(rig.path("hostile.aml"), code).unwrap();
}
