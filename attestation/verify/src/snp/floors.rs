//! The least firmware that has the fixes in AMD's security bulletins.
//!
//! `docs/attestation.md` says what each number rests on.

use super::{Cpuid, Generation, Tcb};
use crate::Time;

const MILAN: Cpuid = Cpuid { family: 0x19, model: 0x01, stepping: 1 };
const MILAN_X: Cpuid = Cpuid { stepping: 2, ..MILAN };
const GENOA: Cpuid = Cpuid { family: 0x19, model: 0x11, stepping: 1 };
const GENOA_X: Cpuid = Cpuid { stepping: 2, ..GENOA };
/// Siena is the same.
const BERGAMO: Cpuid = Cpuid { family: 0x19, model: 0xa0, stepping: 2 };
const TURIN: Cpuid = Cpuid { family: 0x1a, model: 0x02, stepping: 1 };
const TURIN_DENSE: Cpuid = Cpuid { family: 0x1a, model: 0x11, stepping: 0 };

struct Bulletin {
    /// A bulletin binds from its publication, so that older evidence keeps its verdict.
    since: Time,
    snp: &'static [(Generation, u8)],
    microcode: &'static [(Cpuid, u8)],
}

/// Never edit a number that has been released: add a bulletin, and raise the simulator's TCB.
const BULLETINS: &[Bulletin] = &[
    // AMD-SB-3020 and AMD-SB-3027, which include the fixes for AMD-SB-3015 and AMD-SB-3019.
    // They are older than any evidence that an appliance has made.
    Bulletin {
        since: Time(i64::MIN),
        snp: &[(Generation::Milan, 27), (Generation::Genoa, 27), (Generation::Turin, 4)],
        microcode: &[
            (MILAN, 0xde),
            (MILAN_X, 0x47),
            (GENOA, 0x56),
            (GENOA_X, 0x51),
            (BERGAMO, 0x1b),
            (TURIN, 0x51),
            (TURIN_DENSE, 0x4e),
        ],
    },
    // AMD-SB-3059 and AMD-SB-3061, of 2026-11-10.
    Bulletin {
        since: Time(1_794_268_800),
        snp: &[(Generation::Milan, 31), (Generation::Genoa, 30), (Generation::Turin, 8)],
        microcode: &[(GENOA, 0x5b), (GENOA_X, 0x5b), (BERGAMO, 0x1f), (TURIN, 0x76)],
    },
];

/// The time at which every known bulletin binds.
const LATEST: Time = Time(i64::MAX);

fn highest<K: PartialEq + 'static>(
    key: K,
    at: Time,
    column: fn(&Bulletin) -> &[(K, u8)],
) -> Option<u8> {
    let rows = BULLETINS.iter().filter(|bulletin| bulletin.since <= at).flat_map(column);
    rows.filter(|(named, _)| *named == key).map(|&(_, version)| version).max()
}

pub(super) fn snp_floor(generation: Generation, at: Time) -> u8 {
    highest(generation, at, |bulletin| bulletin.snp).expect("the first bulletin names them all")
}

pub(super) fn microcode_floor(cpu: Cpuid, at: Time) -> Option<u8> {
    highest(cpu, at, |bulletin| bulletin.microcode)
}

/// What a version 1 policy requires. It never rises, so that such a policy keeps its meaning.
pub(super) fn version_1_floor(generation: Generation) -> Tcb {
    let snp = match generation {
        Generation::Milan => 24,
        Generation::Genoa => 23,
        Generation::Turin => 4,
    };
    Tcb { snp, ..Tcb::default() }
}

/// The CPU that stands for a generation in examples.
pub fn usual_cpu(generation: Generation) -> Cpuid {
    match generation {
        Generation::Milan => MILAN,
        Generation::Genoa => GENOA,
        Generation::Turin => TURIN,
    }
}

/// The least TCB that a new policy accepts of a CPU, if this release knows the CPU.
pub fn floor(cpu: Cpuid) -> Option<Tcb> {
    let snp = snp_floor(cpu.generation()?, LATEST);
    Some(Tcb { snp, microcode: microcode_floor(cpu, LATEST)?, ..Tcb::default() })
}
