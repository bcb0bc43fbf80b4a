//! OCSP requests and stapled replies (RFC 6960).

use anchorite_evidence::{
    pki::{
        Signed,
        der::{BOOLEAN, ENUMERATED, INTEGER, OCTET_STRING, OID, SEQUENCE},
    },
    reader::Reader,
    refusal::{Refusal, found, malformed},
};
use aws_lc_rs::digest::{self, Algorithm};

use super::{
    Certificate,
    write::{octets, oid, sequence, tagged},
};
use crate::{Period, Time};

const WHAT: &str = "OCSP reply";
const BASIC_RESPONSE: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 0x30, 1, 1];
const CERTIFICATE_HOLD: &[u8] = &[6];
const MOST_ANSWERS: usize = 16;

/// How requests and replies name a certificate, with SHA-384 as NVIDIA wants.
pub fn certificate_id(certificate: &Certificate, issuer: &Certificate) -> Vec<u8> {
    let hash = |bytes| octets(digest::digest(&digest::SHA384, bytes).as_ref());
    sequence(&[
        sequence(&[oid("2.16.840.1.101.3.4.2.2"), tagged(0x05, &[])]),
        hash(&issuer.subject),
        hash(&issuer.key.bytes),
        tagged(INTEGER, &certificate.serial),
    ])
}

/// Asks about one certificate. It has no nonce, so that the reply can be stapled.
pub fn request(certificate: &Certificate, issuer: &Certificate) -> Vec<u8> {
    let request = sequence(&[certificate_id(certificate, issuer)]);
    sequence(&[sequence(&[sequence(&[request])])])
}

/// A reply that has been parsed, and not yet verified.
pub struct Reply {
    signed: Signed,
    responder: Option<Certificate>,
    answers: Vec<Answer>,
}

/// What a reply says about one certificate.
pub struct Answer {
    hash: &'static Algorithm,
    issuer_name_hash: Vec<u8>,
    issuer_key_hash: Vec<u8>,
    serial: Vec<u8>,
    pub(crate) status: Status,
    pub validity: Period,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Status {
    Good,
    /// Revoked until further notice.
    OnHold,
    Revoked {
        since: Time,
    },
    Unknown,
}

impl Reply {
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let mut outer = Reader::new(WHAT, bytes).only(SEQUENCE)?;
        if outer.tagged(ENUMERATED)?.rest != [0] {
            return Err(malformed(WHAT, "an error from the responder"));
        }
        let mut typed = outer.only(0xa0)?.only(SEQUENCE)?;
        if typed.tagged(OID)?.rest != BASIC_RESPONSE {
            return Err(malformed(WHAT, "an unknown kind"));
        }
        let mut basic = typed.only(OCTET_STRING)?.only(SEQUENCE)?;
        let signed = Signed::read(&mut basic)?;
        let responder = match basic.optional(0xa0)? {
            Some(list) => Some(Certificate::from_der(list.only(SEQUENCE)?.element()?.whole)?),
            None => None,
        };
        basic.end()?;

        let mut body = signed.body(WHAT)?;
        body.optional(0xa0)?;
        let (_responder_id, _produced_at) = (body.element()?, body.element()?);
        let (mut list, mut answers) = (body.tagged(SEQUENCE)?, Vec::new());
        while !list.is_empty() && answers.len() < MOST_ANSWERS {
            answers.push(Answer::read(list.tagged(SEQUENCE)?)?);
        }
        list.end()?;
        end_in_extensions(body)?;
        Ok(Self { signed, responder, answers })
    }

    pub fn answer(&self, certificate: &Certificate, issuer: &Certificate) -> Option<&Answer> {
        self.answers.iter().find(|answer| {
            let hash = |bytes| digest::digest(answer.hash, bytes);
            answer.serial == certificate.serial
                && answer.issuer_name_hash == hash(&issuer.subject).as_ref()
                && answer.issuer_key_hash == hash(&issuer.key.bytes).as_ref()
        })
    }

    /// Whether the signature is that of the enclosed responder, or else of `issuer`.
    pub(crate) fn is_intact(&self, issuer: &Certificate) -> bool {
        self.signed.is_signed_by(&self.responder.as_ref().unwrap_or(issuer).key)
    }

    /// Checks that `issuer`, or a responder that it had appointed at `time`, signed this.
    pub(crate) fn verify(&self, issuer: &Certificate, time: Time) -> Result<(), Refusal> {
        if !self.is_intact(issuer) {
            let expected = format!("an OCSP reply signed for {}", issuer.name());
            return Err(Refusal::Signature(found(expected, "a signature that does not verify")));
        }
        let Some(responder) = self.responder.as_ref().filter(|it| it.key != issuer.key) else {
            return Ok(());
        };
        responder.issued_by(issuer, 0)?;
        if !responder.usage.ocsp {
            return Err(Refusal::Chain(found("a certificate for OCSP signing", responder.name())));
        }
        responder.validity.require(responder.name(), time)
    }
}

impl Answer {
    fn read(mut reader: Reader) -> Result<Self, Refusal> {
        let mut id = reader.tagged(SEQUENCE)?;
        let hash = match id.tagged(SEQUENCE)?.tagged(OID)?.rest {
            [0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 2] => &digest::SHA384,
            [0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 1] => &digest::SHA256,
            // It only names the issuer, whose signature is checked all the same.
            [0x2b, 0x0e, 3, 2, 0x1a] => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            _ => return Err(malformed(WHAT, "an unknown hash")),
        };
        let mut status = reader.element()?;
        let status = match status.tag {
            0x80 => Status::Good,
            0xa1 => {
                let since = time(&mut status.content)?;
                match status.content.optional(0xa0)?.map(|it| it.only(ENUMERATED)).transpose()? {
                    Some(reason) if reason.rest == CERTIFICATE_HOLD => Status::OnHold,
                    _ => Status::Revoked { since },
                }
            }
            _ => Status::Unknown,
        };
        let validity = Period { from: time(&mut reader)?, until: time(&mut reader.tagged(0xa0)?)? };
        end_in_extensions(reader)?;
        Ok(Self {
            hash,
            issuer_name_hash: id.tagged(OCTET_STRING)?.rest.into(),
            issuer_key_hash: id.tagged(OCTET_STRING)?.rest.into(),
            serial: id.tagged(INTEGER)?.rest.into(),
            status,
            validity,
        })
    }
}

/// Reads the optional extensions that end a reply or an answer. None is understood here.
fn end_in_extensions(mut reader: Reader) -> Result<(), Refusal> {
    if let Some(list) = reader.optional(0xa1)? {
        let mut list = list.only(SEQUENCE)?;
        while !list.is_empty() {
            let mut extension = list.tagged(SEQUENCE)?;
            extension.tagged(OID)?;
            if extension.optional(BOOLEAN)?.is_some_and(|critical| critical.rest != [0]) {
                return Err(malformed(WHAT, "a critical extension"));
            }
        }
    }
    reader.end()
}

fn time(reader: &mut Reader) -> Result<Time, Refusal> {
    use x509_parser::{prelude::FromDer, time::ASN1Time};
    let (_, time) = ASN1Time::from_der(reader.element()?.whole).map_err(|e| malformed(WHAT, e))?;
    Ok(Time(time.timestamp()))
}
