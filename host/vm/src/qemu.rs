//! Asks a QEMU what it can do.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, bail, ensure};

use crate::Machine;

/// The first two numbers of a version, such as those of `6.12.9-amd64`.
pub fn version_in(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}

fn ask(qemu: &Path, question: &[&str]) -> Result<String> {
    let output = Command::new(qemu).args(question).output();
    let output = output.with_context(|| format!("cannot run {}", qemu.display()))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{} failed: {}", qemu.display(), complaint.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

/// Its version, if it can run this kind of machine.
pub fn check(qemu: &Path, machine: Machine, gpu: bool) -> Result<String> {
    let banner = ask(qemu, &["--version"])?;
    let found = banner.split_once("version ").and_then(|(_, rest)| version_in(rest));
    let Some((major, minor)) = found else { bail!("{} is not QEMU", qemu.display()) };
    let (needed, object, purpose) = match machine {
        Machine::Tdx => ((10, 1), "tdx-guest", "TDX".into()),
        Machine::EmulatedTdx => ((10, 1), "memory-backend-ram", machine.to_string()),
        // Before 10.1, a device could not follow pages as they turn from private to shared.
        Machine::Snp if gpu => ((10, 1), "sev-snp-guest", "a GPU under SEV-SNP".into()),
        Machine::Snp => ((9, 1), "sev-snp-guest", "SEV-SNP".into()),
        // Before 10.0, QEMU edits the header of a kernel that it does not measure, so its hash differs.
        Machine::Kvm | Machine::Emulated => ((10, 0), "memory-backend-ram", machine.to_string()),
    };
    ensure!(
        (major, minor) >= needed,
        "QEMU is {major}.{minor}, and {purpose} needs {}.{} or later",
        needed.0,
        needed.1
    );
    let objects = ask(qemu, &["-object", "help"])?;
    for object in [object].into_iter().chain(gpu.then_some("iommufd")) {
        let built_in = objects.split_whitespace().any(|name| name == object);
        ensure!(built_in, "this QEMU was built without `{object}`");
    }
    Ok(format!("{major}.{minor}"))
}
