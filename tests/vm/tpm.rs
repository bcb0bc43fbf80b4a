//! Boots on TDX's board with a TPM of the host's attached.

use std::{
    fs,
    process::{Child, Command, Stdio},
};

use crate::{
    machine::{Attempt, prepare, stock},
    support::{Plan, Rig, until},
};

const GENERIC_FIRMWARE: (&str, &str) = ("OVMF.fd", "firmware-tdx.fd");
const DEBIANS_KERNEL: (&str, &str) = ("vmlinuz", "vmlinuz");
/// Where the kernel's stub would put the command line and the initrd.
const STUBS_PCR: u32 = 9;

pub const ATTACH: [&str; 6] = [
    "-chardev",
    "socket,id=tpm,path=tpm",
    "-tpmdev",
    "emulator,id=tpm,chardev=tpm",
    "-device",
    "tpm-tis,tpmdev=tpm",
];

/// It logs to `tpm.log`, and ends with the VM.
pub async fn start(rig: &Rig) -> Child {
    let mut tpm = Command::new("timeout");
    tpm.args(["600", "swtpm", "socket", "--tpm2", "--tpmstate", "dir=.", "--terminate"]);
    tpm.args(["--ctrl", "type=unixio,path=tpm", "--log", "file=tpm.log,level=20"]);
    let tpm = tpm.current_dir(&rig.folder).stdin(Stdio::null()).spawn().unwrap();
    until("the TPM listens", || rig.path("tpm").exists()).await;
    tpm
}

/// Boots with these files in place of the image's, as far as a machine without a TEE goes. Returns
/// each PCR that was extended, and with what.
async fn extensions(replaced: &[(&str, &str)], options: &str) -> Vec<(u32, String)> {
    let vm = format!(
        "machine = 'emulated-tdx'\nvcpus = 1\nqemu_arguments = [{options}'{}']",
        ATTACH.join("', '")
    );
    let rig = prepare("hardware", &vm, Plan { platform: "hardware", ..Plan::default() });
    for (from, to) in replaced {
        fs::copy(stock(from), rig.path("image").join(to)).unwrap();
    }
    let mut tpm = start(&rig).await;
    // Init has run by the time that it refuses, whatever the kernel.
    let refusal = Attempt::start(&rig).refusal();
    assert!(refusal.contains("the VM ended: th"), "{refusal}");
    tpm.wait().unwrap();

    let mut list = Command::new("python3");
    let list =
        list.arg("tests/image/tpm_events.py").arg(rig.path("tpm.log")).arg("--list").output();
    let list = list.unwrap();
    assert!(list.status.success(), "{list:?}");
    let event =
        |line: &str| line.split_once(' ').map(|(pcr, hash)| (pcr.parse().unwrap(), hash.into()));
    String::from_utf8(list.stdout).unwrap().lines().filter_map(event).collect()
}

#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn the_tdx_firmware_and_our_kernel_extend_nothing_in_a_tpm() {
    assert_eq!(extensions(&[], "").await, []);
    let by_the_stub =
        |events: &[(u32, String)]| events.iter().filter(|it| it.0 == STUBS_PCR).count();
    let control = extensions(&[GENERIC_FIRMWARE, DEBIANS_KERNEL], "").await;
    assert_eq!(by_the_stub(&control), 2);
    // Our kernel would not, even under a firmware that does.
    let ours = extensions(&[GENERIC_FIRMWARE], "").await;
    assert!(!ours.is_empty() && by_the_stub(&ours) == 0);
}

/// Only the generic firmware shows what it measures outside TDX.
#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn what_goes_into_rtmr0_does_not_depend_on_the_cpu_model() {
    let of_rtmr0 = async |options: &str| {
        let mut events = extensions(&[GENERIC_FIRMWARE], options).await;
        events.retain(|(pcr, _)| [1, 7].contains(pcr));
        events
    };
    let another_cpu = "'-cpu', 'max,family=6,model=207,stepping=2,phys-bits=46', ";
    let usual = of_rtmr0("").await;
    assert_eq!(of_rtmr0(another_cpu).await, usual);
    // The control: with an id of 0, QEMU gives the CPU's own.
    let own_id = format!("{another_cpu}'-smbios', 'type=4,processor-id=0', ");
    assert_ne!(of_rtmr0(&own_id).await, usual);
}
