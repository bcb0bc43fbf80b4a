//! Whether a new policy would accept this host's SEV-SNP firmware. Not run on hardware.

use std::io;

use anchorite_verify::snp::{Cpuid, Tcb};
use sev::firmware::host::{Firmware, SnpPlatformStatus, TcbVersion};

use super::{Finding, Status, tee::CPUINFO};
use crate::Host;

const CHECK: &str = "snp firmware";
const UPDATE: &str = "update the BIOS, reboot, and commit the firmware (`snphost commit`)";

/// Asks this machine's secure processor, through `/dev/sev`.
pub fn snp_platform_status() -> io::Result<SnpPlatformStatus> {
    let status = Firmware::open()?.snp_platform_status();
    status.map_err(|error| io::Error::other(error.to_string()))
}

pub fn examine(host: &Host, status: io::Result<SnpPlatformStatus>) -> Finding {
    let status = match status {
        Ok(status) => status,
        Err(error) => {
            let found = format!("its status cannot be read: {error}");
            return Finding::unknown(CHECK, found, "run this as a user who can open /dev/sev");
        }
    };
    let ((major, minor), build) = (status.version, status.build_id);
    let firmware = format!("{major}.{minor}.{build} ({})", tcb(status.platform_tcb_version));
    let (reasons, mut fixes): (Vec<_>, Vec<_>) = refusals(host, &status).into_iter().unzip();
    if reasons.is_empty() {
        return Finding::new(CHECK, true, format!("a default policy accepts {firmware}"), "");
    }
    fixes.dedup();
    let found = format!("a default policy refuses {firmware}: {}", reasons.join("; "));
    // The VM runs all the same, and a tenant's policy may make an exception.
    Finding { status: Status::Warning, ..Finding::new(CHECK, false, found, fixes.join("; ")) }
}

/// Each reason, with its fix.
fn refusals(host: &Host, status: &SnpPlatformStatus) -> Vec<(String, &'static str)> {
    let number = |name| host.field(CPUINFO, name).parse().unwrap_or(0);
    let cpu = Cpuid {
        family: number("cpu family"),
        model: number("model"),
        stepping: number("stepping"),
    };
    let mut refusals = Vec::new();
    match anchorite_verify::snp::floor(cpu) {
        Some(floor) => {
            // The committed TCB, which the status omits, lies between these two.
            let tcbs = [
                ("current", tcb(status.platform_tcb_version)),
                ("reported", tcb(status.reported_tcb_version)),
            ];
            if let Some((kind, low)) = tcbs.into_iter().find(|(_, tcb)| !tcb.meets(&floor)) {
                let reason = format!(
                    "the {kind} TCB has snp = {}, microcode = {}, and needs snp = {}, microcode = {}",
                    low.snp, low.microcode, floor.snp, floor.microcode
                );
                refusals.push((reason, UPDATE));
            }
        }
        None => refusals.push((
            format!("this release has no floor for {cpu}"),
            "upgrade Anchorite, or have tenants set `snp.min_tcb`",
        )),
    }
    let settings = status.platform_policy;
    for (applies, reason, fix) in [
        (!status.is_rmp_init.alias_check_complete(), "the alias check is not complete", UPDATE),
        (
            settings.mask_chip_id() || settings.mask_chip_key(),
            "the chip's id or key is masked",
            "clear both masks (`snphost config`)",
        ),
        (settings.vlek_en(), "a VLEK signs reports", "have tenants add \"vlek\" to `snp.signers`"),
    ] {
        refusals.extend(applies.then(|| (reason.into(), fix)));
    }
    refusals
}

fn tcb(TcbVersion { fmc, bootloader, tee, snp, microcode }: TcbVersion) -> Tcb {
    let [fmc, bootloader, microcode] = [fmc, bootloader, microcode].map(Option::unwrap_or_default);
    Tcb { fmc, bootloader, tee, snp, microcode }
}
