//! X.509 certificates and chains.

use std::{collections::BTreeMap, ops::Deref};

use anchorite_protocol::sha256;
use anchorite_text::Hex;
use x509_parser::prelude::{FromDer, X509Certificate, X509Name};

use super::{
    Curve, MOST_DOCUMENTS, documents,
    signed::{PublicKey, Signed},
};
use crate::{
    Period, Time,
    refusal::{Refusal, found, listed, malformed},
};

/// The common name of a simulator's root. It chooses a refusal's wording, and grants nothing.
pub const SIMULATED_ROOT_NAME: &str = "Anchorite simulated root";

const WHAT: &str = "certificate";
/// Key usage, basic constraints, extended key usage and the GPU's firmware id.
const UNDERSTOOD: [&str; 4] = ["2.5.29.15", "2.5.29.19", "2.5.29.37", "2.23.133.5.4.1"];

/// A certificate that has been parsed, and not yet verified.
#[derive(Clone)]
pub struct Certificate {
    der: Vec<u8>,
    signed: Signed,
    name: String,
    issuer_name: String,
    pub serial: Vec<u8>,
    pub issuer: Vec<u8>,
    pub subject: Vec<u8>,
    pub key: PublicKey,
    pub validity: Period,
    /// For a CA, how many more CAs may stand below it.
    ca_depth: Option<u32>,
    pub usage: Usage,
    extensions: BTreeMap<String, Vec<u8>>,
}

/// Whose root a certificate is. The text gives its name and fingerprint.
pub enum Root {
    Vendor(String),
    NamedSimulator(String),
    /// It must be refused, though the rest of the evidence can still be checked.
    UnnamedSimulator(Refusal),
}

/// What a key may sign.
#[derive(Clone, Copy)]
pub struct Usage {
    pub data: bool,
    pub certificates: bool,
    pub crls: bool,
    pub ocsp: bool,
}

impl Certificate {
    /// Reads exactly one certificate, in PEM or DER.
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        match documents(WHAT, bytes)?.as_slice() {
            [der] => Self::from_der(der),
            _ => Err(malformed(WHAT, "several")),
        }
    }

    pub fn from_der(der: &[u8]) -> Result<Self, Refusal> {
        let signed = Signed::x509(WHAT, der)?;
        let (_, x509) = X509Certificate::from_der(der).map_err(|error| malformed(WHAT, error))?;
        let mut extensions = BTreeMap::new();
        for extension in x509.extensions() {
            let id = extension.oid.to_id_string();
            if extension.critical && !UNDERSTOOD.contains(&id.as_str()) {
                return Err(malformed(WHAT, format!("the unknown critical extension {id}")));
            }
            if extensions.insert(id, extension.value.to_vec()).is_some() {
                return Err(malformed(WHAT, "an extension twice"));
            }
        }
        let damaged = |error| malformed(WHAT, error);
        let constraints = x509.basic_constraints().map_err(damaged)?.map(|found| found.value);
        let usage = x509.key_usage().map_err(damaged)?.map(|found| found.value);
        let purposes = x509.extended_key_usage().map_err(damaged)?.map(|found| found.value);
        // No purpose stands for signing evidence, so a key that is kept to some purposes signs none.
        let unrestricted = purposes.is_none_or(|purposes| purposes.any);
        let signs = usage.is_none_or(|usage| usage.digital_signature());
        Ok(Self {
            der: der.to_vec(),
            signed,
            name: common_name(x509.subject()),
            issuer_name: common_name(x509.issuer()),
            serial: x509.raw_serial().to_vec(),
            issuer: x509.issuer().as_raw().to_vec(),
            subject: x509.subject().as_raw().to_vec(),
            key: PublicKey::new(x509.public_key()),
            validity: Period {
                from: Time(x509.validity().not_before.timestamp()),
                until: Time(x509.validity().not_after.timestamp()),
            },
            ca_depth: constraints
                .filter(|constraints| constraints.ca)
                .map(|constraints| constraints.path_len_constraint.unwrap_or(u32::MAX)),
            usage: Usage {
                data: unrestricted && signs,
                certificates: unrestricted && usage.is_none_or(|usage| usage.key_cert_sign()),
                crls: unrestricted && usage.is_none_or(|usage| usage.crl_sign()),
                ocsp: signs && purposes.is_some_and(|purposes| purposes.ocsp_signing),
            },
            extensions,
        })
    }

    pub fn der(&self) -> &[u8] {
        &self.der
    }

    /// The subject's common name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The issuer's common name.
    pub fn issuer_name(&self) -> &str {
        &self.issuer_name
    }

    /// The public key, without its algorithm.
    pub fn key(&self) -> &[u8] {
        &self.key.bytes
    }

    pub fn fingerprint(&self) -> Hex<32> {
        sha256(&self.der)
    }

    /// Recognises a root that came with evidence, by a vendor's `pinned` fingerprints or by that of
    /// the one simulator which the caller has named.
    pub fn as_root(&self, pinned: &[&str], simulator: Option<Hex<32>>) -> Result<Root, Refusal> {
        let fingerprint = self.fingerprint();
        let seen = format!("{} with fingerprint {fingerprint}", self.name);
        if pinned.contains(&fingerprint.to_string().as_str()) {
            return Ok(Root::Vendor(seen));
        } else if simulator == Some(fingerprint) {
            return Ok(Root::NamedSimulator(seen));
        } else if self.name != SIMULATED_ROOT_NAME {
            return Err(Refusal::Root(found(listed(pinned, " or "), seen)));
        }
        let expected = match simulator {
            Some(named) => format!("a vendor's root or the simulated root {named}"),
            None => "a hardware vendor's root".into(),
        };
        Ok(Root::UnnamedSimulator(Refusal::Simulated(found(expected, seen))))
    }

    pub fn extension(&self, oid: &str) -> Option<&[u8]> {
        self.extensions.get(oid).map(Vec::as_slice)
    }

    /// Checks this key's raw `r, s` signature over the bytes of `what`.
    pub fn signed_data(
        &self,
        what: &str,
        curve: Curve,
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), Refusal> {
        if self.ca_depth.is_some() || !self.usage.data {
            let expected = format!("a leaf certificate that may sign {what}");
            return Err(Refusal::Chain(found(expected, &self.name)));
        }
        if !self.key.is_on(curve) {
            let seen = format!("another kind of key in {}", self.name);
            return Err(Refusal::Chain(found(format!("a {curve:?} key to sign {what}"), seen)));
        }
        if !curve.verifies(self.key(), message, signature) {
            let expected = format!("{what} signed by {}", self.name);
            return Err(Refusal::Signature(found(expected, "a signature that does not verify")));
        }
        Ok(())
    }

    /// Checks that `issuer` signed this, and may do so with `cas_below` other CAs under it.
    pub fn issued_by(&self, issuer: &Self, cas_below: usize) -> Result<(), Refusal> {
        let fault = match issuer.ca_depth {
            _ if self.issuer != issuer.subject => "another issuer's name",
            None => "an issuer that is not a CA",
            Some(depth) if (depth as usize) < cas_below => "a longer chain than the issuer allows",
            _ if !issuer.usage.certificates => "an issuer that may not sign certificates",
            _ if !self.signed.is_signed_by(&issuer.key) => "a signature that does not verify",
            _ => return Ok(()),
        };
        Err(Refusal::Chain(found(format!("{} issued by {}", self.name, issuer.name), fault)))
    }
}

fn common_name(name: &X509Name) -> String {
    let first = name.iter_common_name().next().and_then(|name| name.as_str().ok());
    first.unwrap_or("an unnamed certificate").to_owned()
}

impl Period {
    pub fn require(&self, what: &str, now: Time) -> Result<(), Refusal> {
        match self.covers(now) {
            true => Ok(()),
            false => Err(Refusal::Validity(found(
                format!("{what} to be valid at {now}"),
                format!("one valid {self}"),
            ))),
        }
    }
}

/// One or more certificates, from the leaf's side to the root.
#[derive(Clone)]
pub struct Chain(Vec<Certificate>);

impl Chain {
    /// Reads PEM, or DER certificates laid end to end.
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        Self::from_documents(&documents("certificate chain", bytes)?)
    }

    pub fn from_documents(documents: &[Vec<u8>]) -> Result<Self, Refusal> {
        if !(1..=MOST_DOCUMENTS).contains(&documents.len()) {
            return Err(malformed("certificate chain", format!("{} parts", documents.len())));
        }
        documents.iter().map(|der| Certificate::from_der(der)).collect::<Result<_, _>>().map(Self)
    }

    pub fn into_leaf(mut self) -> Certificate {
        self.0.swap_remove(0)
    }

    pub fn with_leaf(mut self, leaf: Certificate) -> Self {
        self.0.insert(0, leaf);
        self
    }

    pub fn leaf(&self) -> &Certificate {
        &self.0[0]
    }

    pub fn root(&self) -> &Certificate {
        &self.0[self.0.len() - 1]
    }

    /// When the first of its certificates does.
    pub fn expires(&self) -> Time {
        self.iter().fold(self.leaf().validity.until, |first, it| first.min(it.validity.until))
    }

    /// Each certificate below the root, with its issuer.
    pub fn links(&self) -> impl Iterator<Item = (&Certificate, &Certificate)> {
        self.iter().zip(&self[1..])
    }

    /// Checks the length, every link and every date. Whether to trust the root is the caller's job.
    pub fn verify(&self, length: usize, now: Time) -> Result<(), Refusal> {
        if self.len() != length {
            let expected = format!("{length} certificates from {} to its root", self.leaf().name);
            return Err(Refusal::Chain(found(expected, self.len())));
        }
        for (cas_below, (certificate, issuer)) in self.links().enumerate() {
            certificate.issued_by(issuer, cas_below)?;
        }
        self.iter().try_for_each(|certificate| certificate.validity.require(&certificate.name, now))
    }
}

impl Deref for Chain {
    type Target = [Certificate];

    fn deref(&self) -> &[Certificate] {
        &self.0
    }
}
