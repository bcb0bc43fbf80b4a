//! Shows, offline, what answered a request. `docs/receipts.md` gives the format and its limits.
//!
//! A [`Call`](crate::Call) can ask for a [`Receipt`], which a [`Transcript`] then finds in the
//! reply. A [`Record`] joins it to the boot's attestation, and [`check`] judges the two.
//!
//! Those types name chat and text completions. With [`AnyRoute`] as their parameter, and through the
//! functions whose names end in `_any`, they hold a receipt for any route.

pub(crate) mod start;
mod transcript;
mod verdict;

use std::{
    ops::RangeInclusive,
    time::{SystemTime, UNIX_EPOCH},
};

use anchorite_protocol::{
    ClaimsV2,
    receipt::{NEWEST_RECEIPT_VERSION, RECEIPT_VERSION, Route},
    sha256,
};
pub use anchorite_protocol::{
    receipt::{AnyRoute, Receipt},
    receipt_start::{Start, StartStatement},
};
use anchorite_verify::{
    ATTESTATION_VERSION, Attestation, Files, Policy, check_evidence, save_evidence,
};
use data_encoding::BASE64;
use rustls::pki_types::UnixTime;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
pub use start::StartRecord;
pub use transcript::{MAX_REPLY_BYTES, Transcript};
pub use verdict::{Flaw, Verdict};

use self::verdict::Checked;
use crate::tls;

/// Of a record that has a [`Start`].
const NUMBERED_VERSION: u32 = 2;
/// Of receipts. One that was kept must be read for ever, so the start never moves.
const VERSIONS: RangeInclusive<u32> = 1..=NEWEST_RECEIPT_VERSION;

/// A receipt, with all that it takes to check it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Record<R = Route> {
    version: u32,
    /// What the cell signed.
    pub receipt: Receipt<R>,
    /// Of the boot that the cell ran in, on any connection of this tenant's.
    pub attestation: Attestation,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    start: Option<Start>,
}

impl Record {
    /// Reads a file that the proxy kept.
    pub fn from_json(json: &[u8]) -> Result<Self, Flaw> {
        Record::from_json_any(json)?.to_v1()
    }
}

impl Record<AnyRoute> {
    pub(crate) fn to_v1(&self) -> Result<Record, Flaw> {
        let receipt = self.receipt.to_v1().ok_or(Flaw::NotACompletion)?;
        let Self { version, attestation, start, .. } = self.clone();
        Ok(Record { version, receipt, attestation, start })
    }

    /// As [`Record::from_json`], for any route.
    pub fn from_json_any(json: &[u8]) -> Result<Self, Flaw> {
        #[derive(Deserialize)]
        struct Parts {
            receipt: Versioned,
            attestation: Versioned,
        }
        // Each part has a version of its own, which may be why the whole cannot be read.
        let record = match parse::<Versioned>(json)?.version {
            RECEIPT_VERSION | NUMBERED_VERSION => parse(json).and_then(|record: Self| {
                let fits = record.start.is_some() == (record.version == NUMBERED_VERSION);
                if fits { Ok(record) } else { Err(Flaw::Version(record.version)) }
            }),
            version => Err(Flaw::Version(version)),
        };
        record.map_err(|flaw| match (flaw, parse::<Parts>(json)) {
            (Flaw::Version(_), _) => flaw,
            (_, Ok(Parts { receipt, .. })) if !VERSIONS.contains(&receipt.version) => {
                Flaw::Version(receipt.version)
            }
            (_, Ok(Parts { attestation, .. })) if attestation.version > ATTESTATION_VERSION => {
                Flaw::AttestationVersion(attestation.version)
            }
            _ => flaw,
        })
    }
}

impl<R: Copy + Serialize + Into<AnyRoute>> Record<R> {
    /// Checks nothing.
    pub fn new(receipt: Receipt<R>, attestation: Attestation) -> Self {
        Self { version: RECEIPT_VERSION, receipt, attestation, start: None }
    }

    /// Checks nothing.
    pub fn with_start(self, start: Start) -> Self {
        Self { version: NUMBERED_VERSION, start: Some(start), ..self }
    }

    /// Who asked and the reply's number, if the record has them. They are not yet checked.
    pub fn start(&self) -> Option<&Start> {
        self.start.as_ref()
    }

    /// As [`check`], with the record's own evidence.
    pub fn check(&self, texts: Texts, policy: &Policy, at: SystemTime) -> Verdict {
        let receipt = self.receipt.to_any();
        let mut verdict = check_any(&receipt, &save_evidence(&self.attestation), texts, policy, at);
        if let (Some(start), Some(claims)) = (&self.start, verdict.appraisal.all_claims()) {
            let more = start_flaws(start, &receipt, claims, at);
            let more: Vec<_> = more.into_iter().filter(|it| !verdict.flaws.contains(it)).collect();
            verdict.flaws.extend(more);
            verdict.checked = Checked::Receipt(receipt.statement, Some(start.statement.clone()));
        }
        verdict
    }
}

#[derive(Deserialize)]
struct Versioned {
    version: u32,
}

/// Reads the version first, so that a newer format is not reported as a damaged one.
fn versioned<T: DeserializeOwned>(json: &[u8]) -> Result<T, Flaw> {
    let Versioned { version } = parse(json)?;
    if VERSIONS.contains(&version) { parse(json) } else { Err(Flaw::Version(version)) }
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> Result<T, Flaw> {
    // Serde's own messages quote values, and the file may be a reply.
    serde_json::from_slice(anchorite_text::without_bom(json))
        .map_err(|error| Flaw::Unreadable { line: error.line(), column: error.column() })
}

/// What a receipt is said to be for. A text that is left out is not checked.
#[derive(Clone, Copy, Default)]
pub struct Texts<'a> {
    /// The request's body.
    pub request: Option<&'a [u8]>,
    /// The reply's body.
    pub reply: Option<&'a Transcript>,
}

/// Judges the evidence as of `at`, and the receipt against the evidence. It does no I/O.
pub fn check(
    receipt: &Receipt,
    evidence: &Files,
    texts: Texts,
    policy: &Policy,
    at: SystemTime,
) -> Verdict {
    check_any(&receipt.to_any(), evidence, texts, policy, at)
}

/// As [`check`], for any route.
pub fn check_any(
    receipt: &Receipt<AnyRoute>,
    evidence: &Files,
    texts: Texts,
    policy: &Policy,
    at: SystemTime,
) -> Verdict {
    let appraisal = check_evidence(evidence, Some(policy), at);
    Verdict {
        flaws: match appraisal.all_claims() {
            Some(claims) => flaws(receipt, claims, texts, at),
            None => vec![Flaw::NoClaims],
        },
        appraisal,
        checked: Checked::Receipt(receipt.statement, None),
        request_given: texts.request.is_some(),
        reply_given: texts.reply.is_some(),
    }
}

pub(crate) fn flaws(
    receipt: &Receipt<AnyRoute>,
    claims: &ClaimsV2,
    texts: Texts,
    at: SystemTime,
) -> Vec<Flaw> {
    let (statement, mut flaws) = (&receipt.statement, Vec::new());
    let mut require = |holds: bool, flaw| flaws.extend((!holds).then_some(flaw));
    require(VERSIONS.contains(&receipt.version), Flaw::Version(receipt.version));
    // The signature covers the version through the route.
    let is_relabelled =
        VERSIONS.contains(&receipt.version) && receipt.version != statement.route.version();
    match certified_key(&receipt.certificates, claims, at) {
        Some(key) => require(receipt.is_signed_by(&key) && !is_relabelled, Flaw::Signature),
        None => require(false, Flaw::Certificate),
    }
    require(statement.tenant == claims.tenant, Flaw::Tenant);
    require(statement.boot_ca == claims.boot_ca, Flaw::Boot);
    require(claims.model_digests().contains(&statement.model_digest), Flaw::Model);
    let Some(salts) = &receipt.salts else {
        require(texts.request.is_none() && texts.reply.is_none(), Flaw::NoSalts);
        return flaws;
    };
    require(salts.are_those_of(statement.request, statement.reply), Flaw::Salts);
    if let Some(request) = texts.request {
        require(salts.commit_to_request(request) == statement.request, Flaw::Request);
    }
    if let Some(reply) = texts.reply {
        let carries_no_other =
            reply.receipt_any().is_none_or(|carried| carried.as_ref() == Ok(receipt));
        require(carries_no_other && reply.commit(salts) == statement.reply, Flaw::Reply);
    }
    flaws
}

pub(crate) fn start_flaws(
    start: &Start,
    receipt: &Receipt<AnyRoute>,
    claims: &ClaimsV2,
    at: SystemTime,
) -> Vec<Flaw> {
    let mut flaws = start::flaws(start, claims, None, at);
    flaws.extend((!start.statement.belongs_to(&receipt.statement)).then_some(Flaw::Start));
    flaws
}

/// The signer may be a later cell than the one that was attested, so trust runs through the CA.
fn certified_key(
    certificates: &[String; 2],
    claims: &ClaimsV2,
    at: SystemTime,
) -> Option<[u8; 65]> {
    let [leaf, ca] = certificates.each_ref().map(|text| BASE64.decode(text.as_bytes()));
    let (leaf, ca) = (leaf.ok()?, ca.ok().filter(|ca| sha256(ca) == claims.boot_ca)?);
    let at = UnixTime::since_unix_epoch(at.duration_since(UNIX_EPOCH).ok()?);
    let cell = tls::CellCertificate::read(&leaf.into(), &ca.into(), claims.tenant, at).ok()?;
    cell.key_info.last_chunk().copied().filter(|_| cell.names_tenant)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_unknown_version_of_a_record_or_of_either_part_is_not_called_damage() {
        let flaw = |[record, receipt, attestation]: [u32; 3]| {
            let file = json!({
                "version": record,
                "receipt": {"version": receipt},
                "attestation": {"version": attestation},
            });
            Record::from_json(file.to_string().as_bytes()).unwrap_err()
        };
        assert_eq!(flaw([0, 1, 1]), Flaw::Version(0));
        assert_eq!(flaw([99, 98, 97]), Flaw::Version(99));
        assert_eq!(flaw([1, 98, 97]), Flaw::Version(98));
        assert_eq!(flaw([1, 1, 97]), Flaw::AttestationVersion(97));
        assert!(matches!(flaw([1, 1, 1]), Flaw::Unreadable { .. }));
    }
}
