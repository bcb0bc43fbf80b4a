//! Weaknesses that a policy may accept, and that its user should know of all the same.

use std::fmt;

use anchorite_text::Span;

use crate::snp::Tcb;

/// Something weaker than a new policy accepts. It is shown as a clause, to follow "warning: ".
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Warning {
    OutdatedTcb { seen: Tcb, floor: Tcb },
    UnknownMicrocodeFloor,
    NoAliasCheck,
    LongWipeDelay(Span),
    UnshapedTraffic,
    SharedEngine,
    Simulated,
    GooglesFirmware,
}

impl Warning {
    /// The variant's name, which is stable enough for scripts.
    pub fn code(&self) -> &'static str {
        match self {
            Self::OutdatedTcb { .. } => "OutdatedTcb",
            Self::UnknownMicrocodeFloor => "UnknownMicrocodeFloor",
            Self::NoAliasCheck => "NoAliasCheck",
            Self::LongWipeDelay(_) => "LongWipeDelay",
            Self::UnshapedTraffic => "UnshapedTraffic",
            Self::SharedEngine => "SharedEngine",
            Self::Simulated => "Simulated",
            Self::GooglesFirmware => "GooglesFirmware",
        }
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OutdatedTcb { seen, floor } => write!(
                f,
                "the firmware has published flaws. It has snp = {}, microcode = {}, and AMD's \
                 fixes take snp = {}, microcode = {}.",
                seen.snp, seen.microcode, floor.snp, floor.microcode
            ),
            Self::UnknownMicrocodeFloor => {
                f.write_str("the report names no CPU whose microcode fixes this release knows.")
            }
            Self::NoAliasCheck => f.write_str(
                "the firmware has not checked memory for aliases, through which its host could \
                 change the guest.",
            ),
            Self::LongWipeDelay(delay) => {
                write!(f, "plaintext stays in memory for up to {delay} after a request.")
            }
            Self::UnshapedTraffic => f.write_str(
                "traffic is NOT SHAPED. The operator and the network see each token's length.",
            ),
            Self::SharedEngine => {
                f.write_str("the engine is SHARED. It sees the tokens of every pooled tenant.")
            }
            Self::GooglesFirmware => f.write_str(
                "GOOGLE'S FIRMWARE IS TRUSTED. It runs first and measures the image, and is accepted \
                 on Google's signature alone, so Google could sign one that reads everything.",
            ),
            Self::Simulated => f.write_str(
                "this platform is SIMULATED. No hardware protects it, and its host can read \
                 everything.",
            ),
        }
    }
}
