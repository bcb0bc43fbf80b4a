//! Boots that must not get as far as serving.

use std::fs;

use memchr::memmem;

use crate::{
    machine::{Attempt, NO_TEE, assert_refused, change, console, prepare, without_a_tee},
    support::{Plan, eventually, processes, until},
};

#[test]
#[ignore = "needs QEMU and the images"]
fn the_firmware_refuses_a_changed_or_missing_initrd_or_command_line() {
    let pad = |initrd: &mut Vec<u8>| initrd.extend([0; 4]);
    let reword = |cmdline: &mut Vec<u8>| cmdline.extend(b" debug");

    // The control: with hashes to match, both changes boot, as far as any machine without a TEE can.
    let control = without_a_tee("hardware", "");
    change(&control, "image/initrd", pad);
    change(&control, "image/cmdline", reword);
    let mut whole_boot = Attempt::start(&control);
    let error = whole_boot.refusal();
    assert!(error.contains(NO_TEE), "{error}");

    // A later option replaces an earlier one, and the table of hashes stays that of the image.
    let cmdline = fs::read_to_string(control.path("image/cmdline")).unwrap();
    let initrd = control.path("image/initrd").display().to_string();
    for (option, value) in
        [("-initrd", &*initrd), ("-initrd", "empty"), ("-append", &cmdline), ("-append", "")]
    {
        let rig = without_a_tee("hardware", &format!("qemu_arguments = ['{option}', '{value}']"));
        fs::write(rig.path("empty"), "").unwrap();
        // The firmware refuses by spinning, so it gets as much processor time as that whole boot took.
        assert!(Attempt::start(&rig).outlasts(whole_boot.work), "{}", console(&rig));
        assert_eq!(console(&rig), "", "{option} {value}");
    }
}

#[test]
#[ignore = "needs QEMU and the images"]
fn the_firmware_ignores_an_unmeasured_shim_and_the_real_image_takes_no_simulator() {
    // The control is the firmware for TDX, which measures a shim and so is left able to run one.
    for (firmware, runs_it) in [("firmware.fd", false), ("firmware-tdx.fd", true)] {
        let vm =
            format!("vcpus = 1\nqemu_arguments = ['-shim', 'shim', '-bios', 'image/{firmware}']");
        let rig = prepare("hardware", &vm, Plan::default());
        // The kernel, changed so that its first message gives it away.
        fs::copy(rig.path("image/vmlinuz"), rig.path("shim")).unwrap();
        change(&rig, "shim", |kernel| {
            for (from, to) in [("quiet\0", "qwiet\0"), ("Loaded initrd", "NOT-MEASURED!")] {
                while let Some(at) = memmem::find(kernel, from.as_bytes()) {
                    kernel[at..][..to.len()].copy_from_slice(to.as_bytes());
                }
            }
        });
        assert_refused(&rig, "this image takes no simulator");
        assert_eq!(console(&rig).contains("NOT-MEASURED!"), runs_it, "{}", console(&rig));
    }
}

#[test]
#[ignore = "needs QEMU and the images"]
fn the_gpu_volume_is_used_only_if_every_block_read_is_the_measured_one() {
    let rig = without_a_tee("gpu", "");
    // Init looks for the TEE only after it has loaded the stand-in driver and opened its device.
    assert_refused(&rig, NO_TEE);

    // One bit of the licence's name in the stand-in's module, which nothing else would refuse to read.
    change(&rig, "image/gpu.img", |volume| {
        let at = memmem::find(volume, b"Dual MIT/GPL").unwrap();
        volume[at] ^= 1;
    });
    assert_refused(&rig, "Input/output error");
    assert!(console(&rig).contains("is corrupted"), "{}", console(&rig));
}

#[test]
#[ignore = "needs QEMU and the images"]
fn a_boot_that_hangs_is_ended_and_qemus_own_errors_are_passed_on() {
    let paused = without_a_tee("hardware", "boot_timeout = '1s'\nqemu_arguments = ['-S']");
    assert_refused(&paused, "not ready within 1s (`vm.boot_timeout`)");
    assert_refused(
        &without_a_tee("hardware", "qemu_arguments = ['-nonsense']"),
        "-nonsense: invalid option",
    );
}

#[tokio::test]
#[ignore = "needs QEMU and the images"]
async fn qemu_does_not_outlive_a_killed_launcher() {
    // Paused, the guest cannot turn itself off when its channel closes.
    let rig = without_a_tee("hardware", "qemu_arguments = ['-S']");
    let attempt = Attempt::start(&rig);
    let qemu = eventually("QEMU starts", async || attempt.qemu()).await;
    drop(attempt);
    until("QEMU ends", || !processes::is_alive(qemu)).await;
}
