//! The verdict of `dcap-qvl`, which follows Intel's own quote verification library.

use std::time::{SystemTime, UNIX_EPOCH};

use anchorite_text::Hex;
use anchorite_verify::{Files, pki::Chain};
use anyhow::{Context, Result};
use dcap_qvl::{QuoteCollateralV3, verify::QuoteVerifier};

use super::{Difference, Reading};

pub(super) const DIFFERENCES: &[Difference] = &[
    Difference { code: "EventLog", words: "", why: "dcap-qvl reads no event log" },
    Difference { code: "Malformed", words: "event log", why: "dcap-qvl reads no event log" },
    Difference {
        code: "Malformed",
        words: "after its end",
        why: "dcap-qvl ignores what follows a quote; we allow only zeros",
    },
    Difference { code: "Collateral", words: "PCE", why: "dcap-qvl does not compare PCE ids" },
    Difference {
        code: "Collateral",
        words: "the CRL of Simulated PCK Platform CA",
        why: "dcap-qvl checks the PCK CRL against the quote's chain, and ignores the CRL's own",
    },
    Difference {
        code: "Chain",
        words: "Report Signing",
        why: "dcap-qvl lets any leaf directly under the root sign TCB info",
    },
    Difference { code: "Version", words: "TCB type", why: "dcap-qvl takes any tcbType for 0" },
    Difference {
        code: "Malformed",
        words: "certification data of type 7",
        why: "dcap-qvl does not read the type of the outer certification data",
    },
];

pub(super) fn verify(
    files: &Files,
    simulated_root: Option<Hex<32>>,
    at: SystemTime,
) -> Result<Reading> {
    let collateral: QuoteCollateralV3 =
        serde_json::from_slice(files.get("collateral.json").context("no collateral")?)?;
    let chain = Chain::parse(collateral.pck_crl_issuer_chain.as_bytes())?;
    let verifier = match Some(chain.root().fingerprint()) == simulated_root {
        true => QuoteVerifier::new(chain.root().der().into()),
        false => QuoteVerifier::new_prod(),
    };
    let seconds = at.duration_since(UNIX_EPOCH)?.as_secs();
    let verified = verifier.verify(&files["quote.bin"], &collateral, seconds)?;
    let td = verified.report.as_td10().context("not a TDX quote")?;

    // It returns any status short of Revoked, for its caller to judge.
    let status = &verified.status;
    let mut checklist = vec![
        ("ok         no debugging".into(), true),
        ("ok         no migration".into(), true),
        (format!("rtmr0 {} rtmr1 {}", Hex(td.rt_mr0), Hex(td.rt_mr1)), true),
        (format!("rtmr2 {} rtmr3 {}", Hex(td.rt_mr2), Hex(td.rt_mr3)), true),
    ];
    let downgraded = verified.report.as_td15().is_some_and(|td15| {
        td15.tee_tcb_svn2.iter().zip(td.tee_tcb_svn).any(|(&now, at_launch)| now < at_launch)
    });
    if downgraded {
        // A known difference: like Intel's library, it keeps the status at launch if the current
        // one is worse. We take the worse.
    } else if status == "UpToDate" {
        checklist.push((format!("TCB status: {status}\n"), true));
    } else {
        checklist.push((format!(" {status}; open advisories"), true));
        checklist.extend(verified.advisory_ids.iter().map(|id| (id.clone(), true)));
    }
    Ok(Reading { measurement: Hex(td.mr_td), report_data: Hex(td.report_data), checklist })
}
