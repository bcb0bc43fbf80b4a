//! The signed start of a reply: who asked, and the reply's number.

use std::time::SystemTime;

use anchorite_protocol::{
    ClaimsV2,
    receipt::Salts,
    receipt_start::{START_VERSION, Start},
};
use anchorite_verify::{Attestation, Policy, check_evidence, save_evidence};
use serde::{Deserialize, Serialize};

use super::{Flaw, Verdict, Versioned, certified_key, parse, verdict::Checked};

/// The record of a stream that has begun. If it is cut short, this is all the record that it has.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartRecord {
    version: u32,
    /// What the cell signed.
    pub start: Start,
    /// As in a [`Record`](super::Record).
    pub attestation: Attestation,
}

impl StartRecord {
    /// Checks nothing.
    pub fn new(start: Start, attestation: Attestation) -> Self {
        Self { version: START_VERSION, start, attestation }
    }

    /// Reads a file that the proxy kept.
    pub fn from_json(json: &[u8]) -> Result<Self, Flaw> {
        match parse::<Versioned>(json)?.version {
            START_VERSION => parse(json),
            version => Err(Flaw::Version(version)),
        }
    }

    /// Judges the evidence as of `at`, the start against it, and the request if one is given.
    pub fn check(&self, request: Option<&[u8]>, policy: &Policy, at: SystemTime) -> Verdict {
        let appraisal = check_evidence(&save_evidence(&self.attestation), Some(policy), at);
        let claims = appraisal.all_claims();
        Verdict {
            flaws: claims.map_or(vec![Flaw::NoClaims], |it| flaws(&self.start, it, request, at)),
            appraisal,
            checked: Checked::Start(self.start.statement.clone()),
            request_given: request.is_some(),
            reply_given: false,
        }
    }
}

pub(crate) fn flaws(
    start: &Start,
    claims: &ClaimsV2,
    request: Option<&[u8]>,
    at: SystemTime,
) -> Vec<Flaw> {
    let (statement, mut flaws) = (&start.statement, Vec::new());
    let mut require = |holds: bool, flaw| flaws.extend((!holds).then_some(flaw));
    require(start.version == START_VERSION, Flaw::Version(start.version));
    match certified_key(&start.certificates, claims, at) {
        Some(key) => require(start.is_signed_by(&key), Flaw::Signature),
        None => require(false, Flaw::Certificate),
    }
    require(statement.tenant == claims.tenant, Flaw::Tenant);
    require(statement.boot_ca == claims.boot_ca, Flaw::Boot);
    require(claims.model_digests().contains(&statement.model_digest), Flaw::Model);
    match (request, start.salt) {
        (Some(request), Some(salt)) => {
            let commitment = Salts { request: salt, reply: salt }.commit_to_request(request);
            require(commitment == statement.request, Flaw::Request);
        }
        (request, _) => require(request.is_none(), Flaw::NoSalts),
    }
    flaws
}
