//! Intel TDX: is the quote genuine, is the machine up to date, and is the guest safely configured?

mod reply;
mod tcb;

pub use anchorite_evidence::tdx::{EventLog, QE_VENDOR, Quote, SGX_EXTENSION};
pub use reply::split_reply;
pub use tcb::Heading;

use anchorite_evidence::{
    pki::Curve,
    reader::{hex, is_zero},
    refusal::{Refusal, found, listed, malformed},
    tdx::Pck,
};
use anchorite_protocol::sha256;
use anchorite_text::Hex;
use serde::de::DeserializeOwned;

use self::tcb::{QeIdentity, Standing, TcbInfo};
use crate::{
    IntelCollateral, Measurement, SignedJson, TcbStatus, TdxMeasurement,
    judge::{Judge, Scope},
    pki::{Certificate, Chain, Crl},
    policy::TdxPolicy,
};

/// SHA-256 of the Intel SGX Root CA.
const ROOT: &str = "44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3";
/// The only certificate under that root that may sign TCB info and enclave identities.
pub const TCB_SIGNER_NAME: &str = "Intel SGX TCB Signing";

const DEBUG: u64 = 1;
const SEPT_VE_DISABLE: u64 = 1 << 28;
const MIGRATABLE: u64 = 1 << 29;
/// The bits that are neither reserved nor known to expose the guest: 16, 18-22, 27, 30, 31, 62, 63.
const HARMLESS: u64 = 1 << 16 | 0x1f << 18 | 1 << 27 | 3 << 30 | 3 << 62;

pub(crate) fn verify(
    judge: &mut Judge,
    quote: &[u8],
    event_log: Option<&[u8]>,
    collateral: Option<&IntelCollateral>,
) -> Result<(), Refusal> {
    let quote = Quote::parse(quote)?;
    judge.facts.measurement = Some(Measurement::Tdx(quote.measurement));
    judge.facts.report_data = Some(quote.report_data);

    let chain = quote.chain()?;
    judge.root(chain.root(), &[ROOT])?;
    chain.verify(3, judge.now)?;
    signatures(&quote, chain.leaf())?;
    judge.pass(format_args!(
        "TDX quote, version {}, signed by a quoting enclave that {} certifies",
        quote.version,
        chain[1].name()
    ));
    guest(judge, &quote);
    if let Some(log) = event_log {
        judge.record(replay(log, &quote.measurement));
    }
    let pck = Pck::read(chain.leaf())?;
    machine(judge, &quote, &pck);

    let collateral =
        collateral.ok_or_else(|| Refusal::Missing(found("Intel's collateral", "none")))?;
    let standing = standing(judge, &quote, &pck, &chain, collateral)?;
    judge.record(status(judge, &standing));
    Ok(())
}

/// The PCK signs the quoting enclave's report, which names the key that signs the quote.
fn signatures(quote: &Quote, pck: &Certificate) -> Result<(), Refusal> {
    pck.signed_data("the enclave's report", Curve::P256, &quote.qe_report, &quote.qe_signature)?;
    let key_hash = sha256(&[&quote.attestation_key, quote.authentication_data].concat());
    let vouched = &quote.qe_report[320..352];
    if vouched != key_hash.0 {
        return Err(Refusal::KeyBinding(found(format!("the key hash {key_hash}"), hex(vouched))));
    }
    let point = [&[4], quote.attestation_key.as_slice()].concat();
    if !Curve::P256.verifies(&point, quote.signed, &quote.signature) {
        let expected = "the quote signed by its attestation key";
        return Err(Refusal::Signature(found(expected, "a signature that does not verify")));
    }
    Ok(())
}

fn guest(judge: &mut Judge, quote: &Quote) {
    let bits = quote.td_attributes;
    let seen = format!("TD attributes {bits:#x}");
    judge.require(bits & DEBUG == 0, "no debugging", Refusal::Debug, "bit 0 clear", &seen);
    judge.require(
        bits & MIGRATABLE == 0,
        "no migration",
        Refusal::Migration,
        "bit 29 clear",
        &seen,
    );
    judge.require(
        bits & !(DEBUG | MIGRATABLE | HARMLESS) == SEPT_VE_DISABLE,
        "no profiling, and SEPT_VE_DISABLE",
        Refusal::TdAttributes,
        "bit 28 set, and no profiling, service TD or reserved bit",
        &seen,
    );
    if let Some(service_td) = quote.service_td.filter(|digest| !is_zero(&digest.0)) {
        judge.refuse(Refusal::ServiceTd(found("an MRSERVICETD of zero", service_td)));
    }
    // How other people's guests boot is their business. Ours is defined by its command line.
    if judge.scope == Scope::Connection && is_zero(&quote.measurement.rtmr2.0) {
        judge.refuse(Refusal::UnmeasuredBoot(found("an RTMR2 that was extended", "zero")));
    }
}

fn replay(log: &[u8], quoted: &TdxMeasurement) -> Result<String, Refusal> {
    let log = EventLog::replay(log)?;
    let quoted = [quoted.rtmr0, quoted.rtmr1, quoted.rtmr2, quoted.rtmr3];
    // A running guest may extend RTMR3, which the firmware's log then knows nothing about.
    let last = if log.registers[3].1 == 0 && !is_zero(&quoted[3].0) { 2 } else { 3 };
    for (index, ((replayed, _), quoted)) in log.registers[..=last].iter().zip(quoted).enumerate() {
        if *replayed != quoted {
            return Err(Refusal::EventLog(found(format!("RTMR{index} {quoted}"), replayed)));
        }
    }
    let events: usize = log.registers.iter().map(|(_, count)| count).sum();
    Ok(format!("the {events} events in the log replay to RTMR0 to RTMR{last}"))
}

fn machine(judge: &mut Judge, quote: &Quote, pck: &Pck) {
    let policy = &judge.policy.tdx;
    if let Some(fmspcs) = &policy.fmspcs {
        judge.require_one_of("FMSPC", Refusal::Generation, fmspcs, pck.fmspc);
    }
    if let Some(chips) = &policy.chip_ids {
        judge.require_one_of("PPID", Refusal::Chip, chips, pck.ppid);
    }
    if let Some(minimum) = policy.min_tee_tcb_svn {
        let meets = quote.tee_tcb_svn.iter().zip(minimum.0).all(|(&have, need)| have >= need);
        let expected = format!("a TEE_TCB_SVN with each byte at least that of {minimum}");
        judge.require(meets, "TEE_TCB_SVN", Refusal::MinimumTcb, expected, Hex(quote.tee_tcb_svn));
    }
}

/// Verifies Intel's collateral, and looks the machine up in it.
fn standing(
    judge: &mut Judge,
    quote: &Quote,
    pck: &Pck,
    chain: &Chain,
    collateral: &IntelCollateral,
) -> Result<Standing, Refusal> {
    let (root, pck_ca, now) = (chain.root(), &chain[1], judge.now);
    let under_root = |bytes: &[u8]| {
        let chain = Chain::parse(bytes)?;
        if chain.root().der() != root.der() {
            let expected = format!("collateral under the quote's root {}", root.fingerprint());
            return Err(Refusal::Root(found(expected, chain.root().fingerprint())));
        }
        chain.verify(2, now).map(|()| chain.leaf().clone())
    };
    let crl_signer = under_root(&collateral.pck_crl_chain)?;
    let tcb_signer = under_root(&collateral.tcb_info.chain)?;
    let qe_signer = under_root(&collateral.qe_identity.chain)?;
    if crl_signer.key != pck_ca.key {
        let expected = format!("the CRL of {}", pck_ca.name());
        return Err(Refusal::Collateral(found(expected, crl_signer.name())));
    }
    let in_use = [pck_ca, &crl_signer, &tcb_signer, &qe_signer];
    judge.pass(Crl::parse(&collateral.root_crl)?.clears(root, &in_use, now)?);
    judge.pass(Crl::parse(&collateral.pck_crl)?.clears(pck_ca, &[chain.leaf()], now)?);

    let info: TcbInfo = document(judge, "TCB info", ("TDX", 3), &collateral.tcb_info, &tcb_signer)?;
    let identity: QeIdentity =
        document(judge, "QE identity", ("TD_QE", 2), &collateral.qe_identity, &qe_signer)?;
    let standing = info.standing(quote, pck, identity.standing(&quote.qe_report)?)?;
    judge.pass("the quoting enclave and the TDX module are Intel's");
    Ok(standing)
}

fn document<T: DeserializeOwned>(
    judge: &mut Judge,
    what: &str,
    (id, version): (&str, u32),
    signed: &SignedJson,
    signer: &Certificate,
) -> Result<T, Refusal> {
    if signer.name() != TCB_SIGNER_NAME {
        return Err(Refusal::Chain(found(TCB_SIGNER_NAME, signer.name())));
    }
    signer.signed_data(what, Curve::P256, &signed.text, &signed.signature)?;
    let heading = Heading::parse(&signed.text)?;
    if (heading.id.as_str(), heading.version) != (id, version) {
        return Err(Refusal::Collateral(found(
            format!("{what} for {id}, version {version}"),
            format!("{}, version {}", heading.id, heading.version),
        )));
    }
    heading.validity().require(what, judge.now)?;
    let strict = judge.scope == Scope::Connection || !judge.policy.is_version_1();
    let fallback = strict.then_some(TdxPolicy::DEFAULT_MIN_EVALUATION);
    let oldest = judge.policy.tdx.min_tcb_evaluation.or(fallback).unwrap_or(0);
    let number = heading.tcb_evaluation_data_number;
    judge.require(
        number >= oldest,
        &format!("{what} is signed and current"),
        Refusal::TcbEvaluation,
        format_args!("{what} from evaluation {oldest} or later"),
        format_args!("evaluation {number}"),
    );
    serde_json::from_slice(&signed.text).map_err(|error| malformed(what, error))
}

fn status(judge: &Judge, Standing { status, advisories }: &Standing) -> Result<String, Refusal> {
    let policy = &judge.policy.tdx;
    if policy.tcb_statuses.contains(status) {
        return Ok(format!("TCB status: {status}"));
    }
    let mut open = Vec::new();
    for advisory in advisories {
        let named =
            policy.exceptions.iter().filter(|it| it.advisory.trim().eq_ignore_ascii_case(advisory));
        match named.map(|exception| exception.expires).max() {
            Some(expires) if judge.now < expires => {}
            Some(expired) => open.push(format!("{advisory} (its exception expired at {expired})")),
            None => open.push(advisory.clone()),
        }
    }
    if open.is_empty() && !advisories.is_empty() && *status != TcbStatus::Revoked {
        return Ok(format!(
            "TCB status: {status}, with exceptions for {}",
            listed(advisories, ", ")
        ));
    }
    let seen = format!("{status}; open advisories: {}", listed(open, ", "));
    Err(Refusal::TcbStatus(found(listed(&policy.tcb_statuses, " or "), seen)))
}
