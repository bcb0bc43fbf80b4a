//! The machines that cannot run here: what `launch` would ask for, and whether QEMU understands it.

use std::process::{Command, Stdio};

use serde_json::Value;

use crate::{
    machine::{assert_refused, prepare},
    support::{Plan, Rig, anchorite, text},
};

fn dry_run(flavour: &str, vm: &str) -> (Rig, Vec<String>) {
    let settings = format!("device = '{}'", if flavour == "gpu" { "cuda" } else { "cpu" });
    let rig = prepare(flavour, vm, Plan { platform: "hardware", settings, ..Plan::default() });
    let run = anchorite(
        rig.folder.path(),
        "launch --image image --config anchorite.toml --dry-run --json",
    );
    assert!(run.status.success(), "{}", text(&run.stderr));
    let mut printed: Value = serde_json::from_slice(&run.stdout).unwrap();
    (rig, serde_json::from_value(printed["command"].take()).unwrap())
}

/// QEMU's complaint, when it gets this command with emulation in place of KVM.
fn complaint(rig: &Rig, command: &[String]) -> String {
    let emulated = command.iter().map(|word| match word.as_str() {
        "host" => "max".into(),
        _ if word.starts_with("name=etc/") => word
            .replace("/proc/self/fd/4", "image/cmdline")
            .replace("/proc/self/fd/5", "image/cmdline"),
        "socket,id=channel,fd=0" => "null,id=channel".into(),
        _ => word.replace("accel=kvm", "accel=tcg").replace("/proc/self/fd/3", "image/firmware.fd"),
    });
    let mut qemu = Command::new("timeout");
    text(
        &qemu
            .arg("60")
            .args(emulated)
            .current_dir(&rig.folder)
            .stdin(Stdio::null())
            .output()
            .unwrap()
            .stderr,
    )
}

#[test]
#[ignore = "needs QEMU and the images"]
fn qemu_accepts_every_option_for_snp_and_tdx_until_it_needs_the_hardware() {
    for (vm, wanted) in [
        (
            "machine = 'snp'\nvcpu_type = 'EPYC-Genoa'",
            ["kernel-hashes=on", "EPYC-Genoa", "/firmware.fd"],
        ),
        ("machine = 'tdx'", ["tdx-guest", "qgs.socket", "/firmware-tdx.fd"]),
        (
            "machine = 'tdx'\nquote_service = 'vsock:2:4050'",
            ["tdx-guest", "4050", "kernel-irqchip=split"],
        ),
    ] {
        let (rig, command) = dry_run("hardware", vm);
        let line = command.join(" ");
        assert!(
            wanted.iter().all(|word| line.contains(word)) && !line.contains("loader,addr"),
            "{line}"
        );
        let said = complaint(&rig, &command);
        assert!(said.contains("KVM required"), "{said}");
        // The control: QEMU finds a misspelt option before that.
        let misspell = |word: &String| word.replace("-hashes", "-hash").replace("-generation", "");
        let said = complaint(&rig, &command.iter().map(misspell).collect::<Vec<_>>());
        assert!(said.contains("kernel-hash'") || said.contains("quote-socket'"), "{said}");
    }
}

#[test]
#[ignore = "needs QEMU and the images"]
fn qemu_has_every_property_that_passing_a_gpu_through_sets() {
    let (_rig, command) = dry_run("gpu", "machine = 'snp'\ngpu = '41:00.0'");
    assert!(command.iter().any(|word| word.starts_with("vfio-pci,host=0000:41:00.0,")));
    for pair in command.windows(2).filter(|pair| pair[0] == "-device") {
        let (device, properties) = pair[1].split_once(',').unwrap();
        let help = Command::new(&command[0]).args(["-device", &format!("{device},help")]).output();
        let help = text(&help.unwrap().stdout);
        for name in properties.split(',').map(|property| property.split('=').next().unwrap()) {
            assert!(
                matches!(name, "id" | "bus") || help.contains(&format!("  {name}=")),
                "{device} {name}"
            );
        }
    }
}

#[test]
#[ignore = "needs QEMU and the images"]
fn settings_that_contradict_each_other_are_refused() {
    for (settings, vm, cause) in [
        ("", "machine = 'snp'", "`platform` is simulated"),
        ("", "gpu = '41:00.0'", "nothing would use it"),
        ("device = 'cuda'", "", "passes no GPU through"),
        ("device = 'cuda'", "gpu = '41:00.0'", "needs an image with NVIDIA's driver"),
        ("", "qemu = './missing'", "cannot run"),
    ] {
        let plan = Plan { settings: settings.into(), ..Plan::default() };
        assert_refused(&prepare("simulated", vm, plan), cause);
    }
}
