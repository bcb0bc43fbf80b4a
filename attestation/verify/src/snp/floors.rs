//! The least firmware that has the fixes in AMD's security bulletins.
//!
//! `docs/attestation.md` says what each number rests on.

use std::fmt;

use super::{Generation, Tcb};
use crate::Time;

/// A CPU as CPUID names it. Microcode is numbered separately for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cpuid {
    pub family: u8,
    pub model: u8,
    pub stepping: u8,
}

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

impl Generation {
    pub(crate) fn snp_floor(self, at: Time) -> u8 {
        highest(self, at, |bulletin| bulletin.snp).expect("the first bulletin names them all")
    }

    /// What a version 1 policy requires. It never rises, so that such a policy keeps its meaning.
    pub(crate) fn version_1_floor(self) -> Tcb {
        let snp = match self {
            Self::Milan => 24,
            Self::Genoa => 23,
            Self::Turin => 4,
        };
        Tcb { snp, ..Tcb::default() }
    }

    /// The CPU that stands for this generation in examples.
    pub fn usual_cpu(self) -> Cpuid {
        match self {
            Self::Milan => MILAN,
            Self::Genoa => GENOA,
            Self::Turin => TURIN,
        }
    }
}

impl Cpuid {
    pub fn generation(self) -> Option<Generation> {
        match (self.family, self.model) {
            (0x19, 0x00..=0x0f) => Some(Generation::Milan),
            (0x19, 0x10..=0x1f | 0xa0..=0xaf) => Some(Generation::Genoa),
            (0x1a, 0x00..=0x11) => Some(Generation::Turin),
            _ => None,
        }
    }

    /// The least TCB that a new policy accepts of this CPU, if this release knows the CPU.
    pub fn floor(self) -> Option<Tcb> {
        let (snp, microcode) =
            (self.generation()?.snp_floor(LATEST), self.microcode_floor(LATEST)?);
        Some(Tcb { snp, microcode, ..Tcb::default() })
    }

    pub(crate) fn microcode_floor(self, at: Time) -> Option<u8> {
        highest(self, at, |bulletin| bulletin.microcode)
    }
}

impl fmt::Display for Cpuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { family, model, stepping } = self;
        write!(f, "family {family:#x}, model {model:#x}, stepping {stepping}")
    }
}
