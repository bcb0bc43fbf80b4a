//! Is an SEV-SNP machine's firmware recent enough, and safely set up?

use anchorite_evidence::refusal::{Refusal, found};

use super::{Generation, Report, Tcb, floors};
use crate::{
    Warning,
    judge::{Judge, Scope},
};

/// Bits of PLATFORM_INFO.
const SMT_ENABLED: u64 = 1;
const ALIAS_CHECK_COMPLETE: u64 = 1 << 5;

pub(super) fn check(judge: &mut Judge, report: &Report, generation: Generation) {
    if let Err(refusal) = versions(judge, report, generation) {
        judge.refuse(refusal);
    }
    let wanted = judge.policy.snp.mitigations;
    if wanted != 0 {
        judge.require(
            report.mitigations & wanted == wanted,
            "mitigations",
            Refusal::Mitigations,
            format_args!("the bits {wanted:#x} in a report of version 5"),
            format_args!("{:#x}", report.mitigations),
        );
    }
    platform_info(judge, report.platform_info);
}

fn versions(judge: &mut Judge, report: &Report, generation: Generation) -> Result<(), Refusal> {
    // A guest that was launched on bad firmware stays suspect after an update, and uncommitted
    // firmware can be rolled back, so all four versions count.
    let tcbs = [
        ("reported", report.reported_tcb),
        ("launch", report.launch_tcb),
        ("committed", report.committed_tcb),
        ("current", report.current_tcb),
    ]
    .map(|(kind, bytes)| (kind, Tcb::new(generation, bytes)));
    let below = |floor: &Tcb| tcbs.into_iter().find(|(_, tcb)| !tcb.meets(floor));
    let reported = Tcb::new(generation, report.reported_tcb);

    match minimum(judge, report, generation)? {
        Some(minimum) => {
            if let Some((kind, tcb)) = below(&minimum) {
                let seen = format!("a {kind} TCB of {tcb}");
                return Err(Refusal::MinimumTcb(found(format!("at least {minimum}"), seen)));
            }
            judge.pass(format_args!("TCB meets the minimum: {reported}"));
        }
        None => judge.unchecked(format_args!("no minimum SNP TCB was required; it is {reported}")),
    }
    match report.cpu.and_then(floors::floor) {
        Some(floor) => {
            if let Some((_, seen)) = below(&floor) {
                judge.warn(Warning::OutdatedTcb { seen, floor });
            }
        }
        None => judge.warn(Warning::UnknownMicrocodeFloor),
    }
    Ok(())
}

fn minimum(judge: &Judge, report: &Report, generation: Generation) -> Result<Option<Tcb>, Refusal> {
    let written = judge.policy.snp.min_tcb.get(generation);
    if judge.policy.is_version_1() {
        let default =
            (judge.scope == Scope::Connection).then(|| floors::version_1_floor(generation));
        return Ok(written.map(|written| written.or(Tcb::default())).or(default));
    }
    let written = written.unwrap_or_default();
    let known = report.cpu.and_then(|cpu| floors::microcode_floor(cpu, judge.now));
    let microcode = written.microcode.or(known).ok_or_else(|| {
        Refusal::MinimumTcb(found(
            "a CPU whose microcode floor this release knows, or a `microcode` in `snp.min_tcb`",
            report.cpu.map_or("a report that names no CPU".into(), |cpu| cpu.to_string()),
        ))
    })?;
    Ok(Some(written.or(Tcb {
        snp: floors::snp_floor(generation, judge.now),
        microcode,
        ..Tcb::default()
    })))
}

fn platform_info(judge: &mut Judge, bits: u64) {
    let refusal =
        |expected| Refusal::Mitigations(found(expected, format!("platform info {bits:#x}")));
    if bits & ALIAS_CHECK_COMPLETE != 0 {
        judge.pass("the firmware found no aliases in memory");
    } else if judge.policy.requires_alias_check() {
        judge.refuse(refusal("a completed alias check (`snp.require_alias_check`)"));
    } else {
        judge.warn(Warning::NoAliasCheck);
    }
    if bits & SMT_ENABLED == 0 {
        judge.pass("SMT is off");
    } else if judge.policy.snp.require_smt_off {
        judge.refuse(refusal("SMT turned off in the BIOS (`snp.require_smt_off`)"));
    } else {
        judge.unchecked("SMT is on, so the host can share a core with the guest");
    }
}
