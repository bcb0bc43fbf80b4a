//! AMD SEV-SNP: is the report genuine, and is the guest safely configured?

mod firmware;
mod floors;

pub use anchorite_evidence::snp::{
    Cpuid, Generation, REPORT_BYTES, Report, SIGNED_BYTES, Signer, Tcb,
};
pub use floors::{floor, usual_cpu};

use anchorite_evidence::{
    pki::Curve,
    reader::{Reader, hex, is_zero},
    refusal::{Refusal, found},
};

use crate::{
    AmdCollateral, Measurement,
    judge::{Judge, Scope},
    pki::{Certificate, Chain, Crl},
};

/// SHA-256 of each generation's ARK, in the order of [`Generation::ALL`].
const ROOTS: [&str; 3] = [
    "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd",
    "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1",
    "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a",
];

/// The arc of AMD's certificate extensions.
const AMD: &str = "1.3.6.1.4.1.3704.1";
const IA5_STRING: u8 = 0x16;
const MIGRATION_AGENT_ALLOWED: u64 = 1 << 18;
const DEBUG_ALLOWED: u64 = 1 << 19;

pub(crate) fn verify(
    judge: &mut Judge,
    report: &[u8],
    collateral: Option<&AmdCollateral>,
) -> Result<(), Refusal> {
    let report = Report::parse(report)?;
    judge.facts.measurement = Some(Measurement::Snp(report.measurement));
    judge.facts.report_data = Some(report.report_data);
    let collateral =
        collateral.ok_or_else(|| Refusal::Missing(found("AMD's certificates", "none")))?;

    // A VCEK's file often holds its chain too. Only the separate chain is judged.
    let chain =
        Chain::parse(&collateral.chain)?.with_leaf(Chain::parse(&collateral.leaf)?.into_leaf());
    judge.root(chain.root(), &ROOTS)?;
    chain.verify(3, judge.now)?;
    let (leaf, intermediate) = (chain.leaf(), &chain[1]);
    leaf.signed_data("the report", Curve::P384, report.signed, &report.signature)?;
    judge.pass(format_args!(
        "SEV-SNP report, version {}, signed by {} under {}",
        report.version,
        leaf.name(),
        intermediate.name()
    ));
    match &collateral.crl {
        Some(crl) => judge.record(
            Crl::parse(crl).and_then(|crl| crl.clears(chain.root(), &[intermediate], judge.now)),
        ),
        None => judge.revocation_unknown(intermediate.name(), "AMD's CRL"),
    }

    let generation = endorsed_generation(&report, intermediate)?;
    judge.record(endorsement(&report, leaf, generation));
    machine(judge, &report, generation);
    firmware::check(judge, &report, generation);
    guest(judge, &report);
    Ok(())
}

/// AMD names each intermediate for the generation and the kind of key that it vouches for.
fn endorsed_generation(report: &Report, intermediate: &Certificate) -> Result<Generation, Refusal> {
    let prefix = if report.signer == Signer::Vlek { "SEV-VLEK" } else { "SEV" };
    let mut possible = report.generation.map_or(Generation::ALL.to_vec(), |only| vec![only]);
    possible.retain(|generation| intermediate.name() == format!("{prefix}-{generation}"));
    possible.pop().ok_or_else(|| {
        let generation = report.generation.map_or("*".into(), |known| known.to_string());
        Refusal::Endorsement(found(format!("the CA {prefix}-{generation}"), intermediate.name()))
    })
}

/// The leaf must be the certificate for this product, this TCB and this chip.
fn endorsement(
    report: &Report,
    leaf: &Certificate,
    generation: Generation,
) -> Result<String, Refusal> {
    let differs = |expected: String, seen: String| Refusal::Endorsement(found(expected, seen));
    let extension = |arc: &str| match leaf.extension(&format!("{AMD}.{arc}")) {
        Some(value) => Ok(Reader::new("VCEK or VLEK extension", value)),
        None => Err(differs(format!("the extension {AMD}.{arc}"), "none".into())),
    };
    let text = |arc| Ok(String::from_utf8_lossy(extension(arc)?.only(IA5_STRING)?.rest));

    let product = text("2")?;
    let named = match product.split('-').next().unwrap_or_default() {
        "Bergamo" | "Siena" => "Genoa",
        name => name,
    };
    if named != generation.to_string() {
        return Err(differs(format!("a certificate for {generation}"), product.into()));
    }

    let certified = Tcb {
        fmc: if generation == Generation::Turin { extension("3.9")?.unsigned()? } else { 0 },
        bootloader: extension("3.1")?.unsigned()?,
        tee: extension("3.2")?.unsigned()?,
        snp: extension("3.3")?.unsigned()?,
        microcode: extension("3.8")?.unsigned()?,
    };
    let reported = Tcb::new(generation, report.reported_tcb);
    if certified != reported {
        return Err(differs(format!("a certificate for {reported}"), certified.to_string()));
    }

    match (report.signer, extension("4")) {
        (Signer::Vlek, Ok(_)) => Err(differs("a VLEK".into(), "a chip's certificate".into())),
        (Signer::Vlek, Err(_)) => Ok(format!("the VLEK is for this TCB, issued to {}", text("5")?)),
        (Signer::Vcek, certified) => {
            let certified = certified?.rest;
            let (chip, padding) = report.chip_id.0.split_at(generation.chip_id_bytes());
            if certified != chip || !is_zero(padding) {
                return Err(differs(
                    format!("the VCEK of chip {}", report.chip_id),
                    hex(certified),
                ));
            }
            Ok("the VCEK is for this chip and this TCB".into())
        }
    }
}

fn machine(judge: &mut Judge, report: &Report, generation: Generation) {
    let policy = &judge.policy.snp;
    judge.require_one_of("CPU generation", Refusal::Generation, &policy.generations, generation);
    if judge.scope == Scope::Genuineness && report.signer == Signer::Vlek {
        judge.unchecked("a VLEK names no chip; a policy accepts one only through `snp.signers`");
    } else {
        judge.require_one_of("signing key", Refusal::Signer, &policy.signers, report.signer);
    }
    if let Some(chips) = &policy.chip_ids {
        // Only a VCEK's certificate vouches for the chip id.
        match report.signer {
            Signer::Vcek => judge.require_one_of("chip", Refusal::Chip, chips, report.chip_id),
            Signer::Vlek => judge.refuse(Refusal::Chip(found("a listed chip's VCEK", "a VLEK"))),
        }
    }
}

fn guest(judge: &mut Judge, report: &Report) {
    for (bit, name, refusal) in [
        (DEBUG_ALLOWED, "debugging", Refusal::Debug as fn(_) -> _),
        (MIGRATION_AGENT_ALLOWED, "migration agent", Refusal::Migration),
    ] {
        let off = report.guest_policy & bit == 0;
        let seen = format!("guest policy {:#x}", report.guest_policy);
        judge.require(off, &format!("no {name}"), refusal, format!("no {name}"), seen);
    }
    judge.require_one_of("VMPL", Refusal::Vmpl, &[judge.policy.snp.vmpl], report.vmpl);
}
