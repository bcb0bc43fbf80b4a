//! The layout of an SEV-SNP attestation report.

use std::fmt;

use anchorite_text::Hex;
use serde::{Deserialize, Serialize};

use crate::{
    AmdRequest, Blob,
    reader::{field, is_zero},
    refusal::{Refusal, found, malformed},
};

pub const REPORT_BYTES: usize = 1184;
/// The signature covers this much, and follows it.
pub const SIGNED_BYTES: usize = 0x2a0;

const WHAT: &str = "SEV-SNP report";

/// The EPYC generations, each with its own root. Bergamo and Siena use Genoa's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Generation {
    Milan,
    Genoa,
    Turin,
}

impl Generation {
    pub const ALL: [Self; 3] = [Self::Milan, Self::Genoa, Self::Turin];

    /// How much of the chip id this generation fills, and its VCEK repeats.
    pub fn chip_id_bytes(self) -> usize {
        if self == Self::Turin { 8 } else { 64 }
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// A CPU as CPUID names it. Microcode is numbered separately for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cpuid {
    pub family: u8,
    pub model: u8,
    pub stepping: u8,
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
}

impl fmt::Display for Cpuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { family, model, stepping } = self;
        write!(f, "family {family:#x}, model {model:#x}, stepping {stepping}")
    }
}

/// The key that signs reports: the chip's own, or one that AMD issued to a cloud provider.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Signer {
    Vcek,
    Vlek,
}

impl fmt::Display for Signer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Vcek { "vcek" } else { "vlek" })
    }
}

/// The security versions of the firmware. Only Turin has `fmc`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tcb {
    pub fmc: u8,
    pub bootloader: u8,
    pub tee: u8,
    pub snp: u8,
    pub microcode: u8,
}

impl Tcb {
    pub fn new(generation: Generation, bytes: [u8; 8]) -> Self {
        match (generation, bytes) {
            (Generation::Turin, [fmc, bootloader, tee, snp, .., microcode]) => {
                Self { fmc, bootloader, tee, snp, microcode }
            }
            (_, [bootloader, tee, .., snp, microcode]) => {
                Self { fmc: 0, bootloader, tee, snp, microcode }
            }
        }
    }

    /// Every component must hold by itself: a high one does not make up for a low one.
    pub fn meets(&self, minimum: &Self) -> bool {
        let parts = |tcb: &Self| [tcb.fmc, tcb.bootloader, tcb.tee, tcb.snp, tcb.microcode];
        parts(self).iter().zip(parts(minimum)).all(|(&have, need)| have >= need)
    }
}

impl fmt::Display for Tcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { fmc, bootloader, tee, snp, microcode } = self;
        if *fmc != 0 {
            write!(f, "fmc = {fmc}, ")?;
        }
        write!(f, "bootloader = {bootloader}, tee = {tee}, snp = {snp}, microcode = {microcode}")
    }
}

/// A report that has been parsed, and not yet verified.
#[non_exhaustive]
pub struct Report<'a> {
    pub version: u32,
    pub guest_policy: u64,
    pub vmpl: u32,
    pub platform_info: u64,
    pub signer: Signer,
    pub report_data: Hex<64>,
    pub measurement: Hex<48>,
    pub chip_id: Hex<64>,
    /// Version 2 names no CPU, and so no generation.
    pub cpu: Option<Cpuid>,
    pub generation: Option<Generation>,
    pub reported_tcb: [u8; 8],
    pub current_tcb: [u8; 8],
    pub committed_tcb: [u8; 8],
    pub launch_tcb: [u8; 8],
    /// The mitigations in force both at launch and now. Before version 5, none is known to be.
    pub mitigations: u64,
    pub signed: &'a [u8],
    /// Big-endian `r, s`.
    pub signature: Vec<u8>,
}

impl<'a> Report<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        if bytes.len() != REPORT_BYTES {
            return Err(malformed(WHAT, format!("{} bytes for {REPORT_BYTES}", bytes.len())));
        }
        let u32_at = |offset| u32::from_le_bytes(field(bytes, offset));
        let u64_at = |offset| u64::from_le_bytes(field(bytes, offset));
        let version = u32_at(0);
        if !(2..=5).contains(&version) {
            return Err(Refusal::Version(found("an SEV-SNP report of version 2 to 5", version)));
        }
        if u32_at(0x34) != 1 {
            return Err(malformed(WHAT, format!("signature algorithm {}", u32_at(0x34))));
        }
        let (signed, rest) = bytes.split_at(SIGNED_BYTES);
        let (r, s) = (&rest[..48], &rest[72..120]);
        if !is_zero(&rest[48..72]) || !is_zero(&rest[120..]) {
            return Err(malformed(WHAT, "data in the unsigned padding"));
        }
        let signer = match u32_at(0x48) >> 2 & 7 {
            0 => Signer::Vcek,
            1 => Signer::Vlek,
            _ => return Err(malformed(WHAT, "one that neither a VCEK nor a VLEK signed")),
        };
        let [family, model, stepping] = field(bytes, 0x188);
        let cpu = (version > 2).then_some(Cpuid { family, model, stepping });
        let unknown = |cpu| Refusal::Version(found("a Milan, Genoa or Turin CPU", cpu));
        let generation = cpu.map(|cpu| cpu.generation().ok_or_else(|| unknown(cpu))).transpose()?;
        Ok(Self {
            version,
            guest_policy: u64_at(0x08),
            vmpl: u32_at(0x30),
            platform_info: u64_at(0x40),
            signer,
            report_data: Hex(field(bytes, 0x50)),
            measurement: Hex(field(bytes, 0x90)),
            chip_id: Hex(field(bytes, 0x1a0)),
            cpu,
            generation,
            reported_tcb: field(bytes, 0x180),
            current_tcb: field(bytes, 0x38),
            committed_tcb: field(bytes, 0x1e0),
            launch_tcb: field(bytes, 0x1f0),
            mitigations: if version >= 5 { u64_at(0x1f8) & u64_at(0x200) } else { 0 },
            signed,
            signature: r.iter().rev().chain(s.iter().rev()).copied().collect(),
        })
    }

    /// What to ask of AMD so that this report can be verified.
    pub fn wanted(&self, leaf: Option<Blob>) -> AmdRequest {
        let Self { generation, signer, chip_id, reported_tcb: tcb, .. } = *self;
        AmdRequest { generation, signer, chip_id, tcb, leaf }
    }
}
