//! Certificate revocation lists.

use anchorite_evidence::{
    pki::{Signed, documents},
    reader::hex,
    refusal::{Refusal, found, malformed},
};
use x509_parser::prelude::{CertificateRevocationList, FromDer};

use super::Certificate;
use crate::{Period, Time};

const WHAT: &str = "CRL";

/// A revocation list that has been parsed, and not yet verified.
pub struct Crl {
    signed: Signed,
    issuer: Vec<u8>,
    pub validity: Period,
    serials: Vec<Vec<u8>>,
}

impl Crl {
    /// Reads one list, in PEM or DER.
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let documents = documents(WHAT, bytes)?;
        let [der] = documents.as_slice() else { return Err(malformed(WHAT, "several")) };
        let signed = Signed::x509(WHAT, der)?;
        let (_, list) =
            CertificateRevocationList::from_der(der).map_err(|error| malformed(WHAT, error))?;
        // The critical extensions of a CRL all mean that it is only part of the story.
        if list.extensions().iter().any(|extension| extension.critical) {
            return Err(malformed(WHAT, "a partial list"));
        }
        // One on an entry can make it, and those after it, speak of another issuer's certificates.
        let mut entries = list.iter_revoked_certificates();
        if entries.any(|entry| entry.extensions().iter().any(|extension| extension.critical)) {
            return Err(malformed(WHAT, "an entry with a critical extension"));
        }
        let until = list.next_update().ok_or_else(|| malformed(WHAT, "one that never expires"))?;
        Ok(Self {
            signed,
            issuer: list.issuer().as_raw().to_vec(),
            validity: Period {
                from: Time(list.last_update().timestamp()),
                until: Time(until.timestamp()),
            },
            serials: list.iter_revoked_certificates().map(|e| e.raw_serial().to_vec()).collect(),
        })
    }

    /// Checks that this is the current list of `issuer`, and that it omits all of `in_use`.
    pub(crate) fn clears(
        &self,
        issuer: &Certificate,
        in_use: &[&Certificate],
        now: Time,
    ) -> Result<String, Refusal> {
        let what = format!("the CRL of {}", issuer.name());
        if self.issuer != issuer.subject || !issuer.usage.crls {
            return Err(Refusal::Collateral(found(what, "one that it cannot have issued")));
        }
        if !self.signed.is_signed_by(&issuer.key) {
            return Err(Refusal::Signature(found(what, "a signature that does not verify")));
        }
        self.validity.require(&what, now)?;
        match in_use.iter().find(|certificate| self.serials.contains(&certificate.serial)) {
            Some(revoked) => Err(Refusal::Revoked(found(
                format!("{what} not to list {}", revoked.name()),
                format!("its serial number {}", hex(&revoked.serial)),
            ))),
            None => Ok(format!("{what} is current and lists nothing in use")),
        }
    }
}
