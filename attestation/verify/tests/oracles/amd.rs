//! The verdict of `sev`, which checks signatures and decodes the report, and leaves the rest to its caller.

use anchorite_protocol::sha256;
use anchorite_text::Hex;
use anchorite_verify::{Files, pki, snp::Tcb};
use anyhow::{Context, Result, bail, ensure};
use sev::{
    certs::snp::{Chain, Verifiable, builtin},
    firmware::{guest::AttestationReport, host::TcbVersion},
    parser::ByteParser,
};

use super::{Difference, Reading, THEIRS};

const NO_CRL: &str = "sev reads no CRL";
const NO_CONSTRAINTS: &str = "sev checks a chain's signatures, and not its names or extensions";
const NO_ENDORSEMENT: &str = "sev does not compare the VCEK's chip and TCB with the report's";
const LAX_FORMAT: &str =
    "sev takes the signing key and algorithm on trust, and skips unsigned bytes";

pub(super) const DIFFERENCES: &[Difference] = &[
    Difference { code: "Validity", words: "", why: "sev checks no dates" },
    Difference { code: "Revoked", words: "", why: NO_CRL },
    Difference { code: "Signature", words: "the CRL", why: NO_CRL },
    Difference { code: "Collateral", words: "CRL", why: NO_CRL },
    Difference { code: "Chain", words: "issuer's name", why: NO_CONSTRAINTS },
    Difference { code: "Chain", words: "not a CA", why: NO_CONSTRAINTS },
    Difference { code: "Chain", words: "may not sign", why: NO_CONSTRAINTS },
    Difference { code: "Chain", words: "may sign the report", why: NO_CONSTRAINTS },
    Difference { code: "Malformed", words: "critical extension", why: NO_CONSTRAINTS },
    Difference { code: "Malformed", words: "an extension twice", why: NO_CONSTRAINTS },
    Difference { code: "Endorsement", words: "", why: NO_ENDORSEMENT },
    Difference { code: "Malformed", words: "VCEK or VLEK extension", why: NO_ENDORSEMENT },
    Difference { code: "Malformed", words: "signature algorithm", why: LAX_FORMAT },
    Difference { code: "Malformed", words: "neither a VCEK nor a VLEK", why: LAX_FORMAT },
    Difference { code: "Malformed", words: "unsigned padding", why: LAX_FORMAT },
    Difference {
        code: "Version",
        words: "version 2 to 5",
        why: "sev reads version 6, and any later one as 6; we have no sample of it",
    },
    Difference {
        code: THEIRS,
        words: "MASK_CHIP_ID",
        why: "sev guesses a version 2 report's generation from the chip id, which a VLEK's lacks; \
              we take it from the CA",
    },
    Difference {
        code: THEIRS,
        words: "expected to be zeroed",
        why: "sev wants zeros where version 2 to 4 reserve what later ones use; we ignore those \
              bytes, which the firmware signs",
    },
];

pub(super) fn verify(files: &Files, simulated_root: Option<Hex<32>>) -> Result<Reading> {
    let file = |names: &[&str]| names.iter().find_map(|name| files.get(*name)).context("no file");
    let issuers = pki::Chain::parse(file(&["chain.pem"])?)?;
    let [ask, ark] = &issuers[..] else { bail!("not an ASK and an ARK") };
    let leaf = file(&["vcek.der", "vlek.der"])?;
    let chain = Chain::from_der(ark.der(), ask.der(), leaf)?;
    let roots = [builtin::milan::ark()?, builtin::genoa::ark()?, builtin::turin::ark()?];
    let pinned = roots.contains(&chain.ca.ark) || simulated_root == Some(sha256(ark.der()));
    ensure!(pinned, "an unknown root");

    let report = AttestationReport::from_bytes(file(&["report.bin"])?)?;
    (&chain, &report).verify()?;

    let TcbVersion { fmc, bootloader, tee, snp, microcode } = report.reported_tcb;
    let [fmc, bootloader, microcode] = [fmc, bootloader, microcode].map(Option::unwrap_or_default);
    let (policy, platform) = (report.policy, report.plat_info);
    let checklist = [
        (&*format!("it is {}\n", Tcb { fmc, bootloader, tee, snp, microcode }), true),
        ("ok         no debugging", !policy.debug_allowed()),
        ("ok         no migration agent", !policy.migrate_ma_allowed()),
        ("ok         VMPL: 0", report.vmpl == 0),
        ("signing key: vlek", report.key_info.signing_key() == 1),
        ("SMT is on", platform.smt_enabled()),
        ("found no aliases", platform.alias_check_complete()),
    ];
    Ok(Reading {
        measurement: Hex(report.measurement),
        report_data: Hex(report.report_data),
        checklist: checklist.map(|(words, wanted)| (words.into(), wanted)).into(),
    })
}
