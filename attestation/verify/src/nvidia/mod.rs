//! NVIDIA Hopper and Blackwell: is the report genuine, and does the GPU run what NVIDIA published?

mod c14n;
mod rim;

pub use anchorite_evidence::nvidia::{
    FWID_EXTENSION, REQUEST, RESPONSE, Report, TCB_INFO_EXTENSION, boot_nonce, nonce_for, opaque,
};
pub use rim::{Rim, uri};

use anchorite_evidence::{
    nvidia::{DEVICE_ROOT, Device},
    refusal::{Refusal, found, listed, malformed},
};
use anchorite_text::Hex;

use crate::{
    Blob, Collateral, GpuEvidence, NvidiaCollateral,
    judge::Judge,
    pki::{
        Certificate, Chain,
        ocsp::{Reply, Status},
    },
};

/// SHA-256 of the NVIDIA CoRIM signing Root CA.
const RIM_ROOT: &str = "12977b5115acb0381179279fffeb5a8c4d264971ebb32298023a465fa41df5d1";

/// The video decoder's firmware, which is not measured while the decoder is off.
const NVDEC0_INDEX: u8 = 35;
const NVDEC0_OFF: &[u8] = &[0x55];
const MOST_OCSP_REPLIES: usize = 32;

impl Judge<'_> {
    /// The report must answer one of `nonces`, if there are any.
    pub fn gpu(&mut self, evidence: &GpuEvidence, collateral: &Collateral, nonces: &[Hex<32>]) {
        let none = NvidiaCollateral::default();
        if let Err(refusal) =
            verify(self, evidence, collateral.nvidia.as_ref().unwrap_or(&none), nonces)
        {
            self.refuse(refusal);
        }
    }
}

fn verify(
    judge: &mut Judge,
    evidence: &GpuEvidence,
    collateral: &NvidiaCollateral,
    nonces: &[Hex<32>],
) -> Result<(), Refusal> {
    let device = device(judge, evidence, nonces)?;
    let (chip, Device { report, chain }) = (device.chip(), device);
    if let Some(minimum) = judge.policy.gpu.min_vbios {
        let (seen, expected) = (report.vbios()?, format!("VBIOS {minimum} or later"));
        judge.require(seen >= minimum, "VBIOS", Refusal::MinimumTcb, expected, seen);
    }
    let mut rims = Vec::new();
    for (what, xml, version) in [
        ("the driver RIM", &collateral.driver_rim, report.driver_version()?),
        ("the VBIOS RIM", &collateral.vbios_rim, report.vbios_version()?),
    ] {
        match manifest(judge, what, xml.as_ref(), &chip, &version) {
            Ok(rim) => {
                judge.record(measurements(what, &report, &rim));
                rims.push(rim);
            }
            Err(refusal) => judge.refuse(refusal),
        }
    }
    if let [driver, vbios] = rims.as_slice()
        && let Some(index) = driver.active.keys().find(|index| vbios.active.contains_key(index))
    {
        let seen = format!("index {index} in both");
        judge.refuse(Refusal::Rim(found("each index to be active in one RIM at most", seen)));
    }
    // NVIDIA's responder does not know the leaf, which the GPU makes for itself.
    let links = chain.links().skip(1).chain(rims.iter().flat_map(|rim| rim.chain.links()));
    revocation(judge, &links.collect::<Vec<_>>(), &collateral.ocsp)
}

fn device<'a>(
    judge: &mut Judge,
    evidence: &'a GpuEvidence,
    nonces: &[Hex<32>],
) -> Result<Device<'a>, Refusal> {
    let report = Report::parse(&evidence.report)?;
    let nonce = report.nonce;
    judge.facts.gpu_nonce = Some(nonce);
    let device = Device { report, chain: Chain::parse(&evidence.chain)? };
    judge.root(device.chain.root(), &[DEVICE_ROOT])?;
    device.verify_signatures(judge.now)?;
    judge.pass(format_args!("GPU report signed by {}", device.chain.leaf().name()));
    judge.pass(format_args!("GPU chip: {}", device.chip()));
    match nonces {
        [] => judge.unchecked(format_args!("no GPU nonce was required; it is {nonce}")),
        _ => judge.require_one_of("GPU nonce", Refusal::GpuNonce, nonces, nonce),
    }
    if let Some(mode) = device.mode().transpose() {
        judge.record(mode.map(|mode| format!("GPU's signed mode: {mode}")));
    }
    match device.firmware_id() {
        Err(refusal @ Refusal::Malformed(_)) => return Err(refusal),
        outcome => judge.record(outcome.map(|id| format!("GPU firmware id: {id}"))),
    }
    Ok(device)
}

fn manifest(
    judge: &mut Judge,
    what: &str,
    xml: Option<&Blob>,
    chip: &str,
    version: &str,
) -> Result<Rim, Refusal> {
    let expected = format!("{what} for version {version}");
    let rim = Rim::parse(xml.ok_or_else(|| Refusal::Missing(found(&expected, "none")))?)?;
    judge.root(rim.chain.root(), &[RIM_ROOT])?;
    rim.chain.verify(4, judge.now)?;
    rim.verify(what)?;
    if !rim.version.eq_ignore_ascii_case(version) {
        return Err(Refusal::Rim(found(expected, format!("version {}", rim.version))));
    }
    if let Some(product) = rim.product.as_deref().filter(|&product| product != chip) {
        let expected = format!("{what} for the chip {chip}");
        return Err(Refusal::Rim(found(expected, product)));
    }
    if rim.active.is_empty() {
        return Err(Refusal::Rim(found(expected, "one that requires nothing")));
    }
    judge.pass(format_args!("{expected} is signed by {}", rim.chain.leaf().name()));
    Ok(rim)
}

fn measurements(what: &str, report: &Report, rim: &Rim) -> Result<String, Refusal> {
    let decoder_off = report.field(opaque::NVDEC0_STATUS) == Some(NVDEC0_OFF);
    let required = rim.active.iter().filter(|&(&index, _)| !(decoder_off && index == NVDEC0_INDEX));
    let block = |index: u8| report.blocks.get(&index.checked_add(1)?);
    let (matching, differing): (Vec<_>, Vec<_>) = required.partition(|&(&index, hashes)| {
        hashes.iter().any(|hash| block(index) == Some(&hash.as_slice()))
    });
    if differing.is_empty() {
        return Ok(format!("all {} measurements of {what} match", matching.len()));
    }
    let indexes = listed(differing.iter().map(|(index, _)| index), ", ");
    Err(Refusal::GpuMeasurement(found(
        format!("the hashes in {what}"),
        format!("others at index {indexes}"),
    )))
}

/// Checks every reply, stale ones included, and what they say about each `(certificate, issuer)`.
fn revocation(
    judge: &mut Judge,
    links: &[(&Certificate, &Certificate)],
    replies: &[Blob],
) -> Result<(), Refusal> {
    if replies.len() > MOST_OCSP_REPLIES {
        return Err(malformed("set of OCSP replies", replies.len()));
    }
    let mut good: Vec<&Certificate> = Vec::new();
    for reply in replies {
        let reply = Reply::parse(reply)?;
        let mut relevant = false;
        for &(certificate, issuer) in links {
            let Some(answer) = reply.answer(certificate, issuer) else { continue };
            let current = answer.validity.covers(judge.now);
            reply.verify(issuer, if current { judge.now } else { answer.validity.from })?;
            relevant = true;
            let seen = match answer.status {
                Status::Revoked { since } if current || since <= judge.now => {
                    format!("revoked at {since}")
                }
                Status::OnHold if current => "on hold".into(),
                Status::Unknown if current => "unknown to NVIDIA".into(),
                _ => {
                    good.extend(current.then_some(certificate));
                    continue;
                }
            };
            let expected = format!("OCSP to say that {} is good", certificate.name());
            return Err(Refusal::Revoked(found(expected, seen)));
        }
        // A reply about some other certificate does no harm, but a damaged one might have been ours.
        if !relevant && !links.iter().any(|(_, issuer)| reply.is_intact(issuer)) {
            return Err(Refusal::Signature(found(
                "signed OCSP replies",
                "one that does not verify",
            )));
        }
    }
    for (certificate, _) in links {
        if good.iter().any(|it| it.der() == certificate.der()) {
            judge.pass(format_args!("OCSP says that {} is good", certificate.name()));
        } else {
            judge.revocation_unknown(certificate.name(), "an OCSP reply that covers this time");
        }
    }
    Ok(())
}
