//! The simulator's keys, certificates and revocation lists.

use std::sync::Arc;

use anchorite_verify::{
    Period, Time,
    pki::write::{bits, integer, name, octets, oid, sequence, tagged, time},
};
use aws_lc_rs::{
    encoding::AsDer,
    rand::SystemRandom,
    rsa,
    signature::{self, EcdsaKeyPair, EcdsaSigningAlgorithm, KeyPair},
};
use zeroize::Zeroizing;

/// From 2020 to 2100, so that a simulator needs no clock and no refreshing.
pub const ALWAYS: Period = Period { from: Time(1_577_836_800), until: Time(4_102_444_800) };

const CRYPTO: &str = "making and using a key of our own does not fail";

#[derive(Clone, Copy)]
pub(super) enum Algorithm {
    /// AMD's keys have 4096 bits, which take seconds to make. These have 2048.
    RsaPss,
    P256,
    P384,
}

pub(super) struct Key {
    pair: Pair,
    pkcs8: Zeroizing<Vec<u8>>,
}

enum Pair {
    Rsa(rsa::KeyPair),
    /// One key, set up for DER signatures and for raw ones.
    Ecdsa {
        algorithm: Algorithm,
        der: EcdsaKeyPair,
        raw: EcdsaKeyPair,
    },
}

impl Algorithm {
    fn ecdsa(self) -> Option<[&'static EcdsaSigningAlgorithm; 2]> {
        use signature::{
            ECDSA_P256_SHA256_ASN1_SIGNING as P256_DER,
            ECDSA_P256_SHA256_FIXED_SIGNING as P256_RAW,
            ECDSA_P384_SHA384_ASN1_SIGNING as P384_DER,
            ECDSA_P384_SHA384_FIXED_SIGNING as P384_RAW,
        };
        match self {
            Self::RsaPss => None,
            Self::P256 => Some([&P256_DER, &P256_RAW]),
            Self::P384 => Some([&P384_DER, &P384_RAW]),
        }
    }
}

impl Key {
    pub fn generate(algorithm: Algorithm) -> Self {
        let key = match algorithm.ecdsa() {
            Some([der, _]) => {
                let pkcs8 = EcdsaKeyPair::generate_pkcs8(der, &SystemRandom::new());
                Self::from_pkcs8(algorithm, pkcs8.expect(CRYPTO).as_ref())
            }
            None => {
                let pair = rsa::KeyPair::generate(rsa::KeySize::Rsa2048).expect(CRYPTO);
                Self::from_pkcs8(algorithm, pair.as_der().expect(CRYPTO).as_ref())
            }
        };
        key.expect(CRYPTO)
    }

    pub fn from_pkcs8(algorithm: Algorithm, pkcs8: &[u8]) -> Option<Self> {
        let pair = match algorithm.ecdsa() {
            Some([der, raw]) => Pair::Ecdsa {
                algorithm,
                der: EcdsaKeyPair::from_pkcs8(der, pkcs8).ok()?,
                raw: EcdsaKeyPair::from_pkcs8(raw, pkcs8).ok()?,
            },
            None => Pair::Rsa(rsa::KeyPair::from_pkcs8(pkcs8).ok()?),
        };
        Some(Self { pair, pkcs8: Zeroizing::new(pkcs8.to_vec()) })
    }

    pub fn expose(&self) -> &[u8] {
        &self.pkcs8
    }

    pub fn public(&self) -> &[u8] {
        match &self.pair {
            Pair::Rsa(pair) => pair.public_key().as_ref(),
            Pair::Ecdsa { der, .. } => der.public_key().as_ref(),
        }
    }

    /// A big-endian `r, s` signature.
    pub fn sign_raw(&self, message: &[u8]) -> Vec<u8> {
        let Pair::Ecdsa { raw, .. } = &self.pair else { panic!("only ECDSA keys sign evidence") };
        raw.sign(&SystemRandom::new(), message).expect(CRYPTO).as_ref().to_vec()
    }

    /// The body, algorithm and signature of a certificate, CRL or OCSP reply, end to end.
    pub fn sign_der(&self, body: Vec<u8>) -> Vec<u8> {
        let random = SystemRandom::new();
        let signature = match &self.pair {
            Pair::Rsa(pair) => {
                let mut bytes = vec![0; pair.public_modulus_len()];
                pair.sign(&signature::RSA_PSS_SHA384, &random, &body, &mut bytes).expect(CRYPTO);
                bytes
            }
            Pair::Ecdsa { der, .. } => der.sign(&random, &body).expect(CRYPTO).as_ref().to_vec(),
        };
        [body, self.signature_algorithm(), bits(&signature)].concat()
    }

    fn signature_algorithm(&self) -> Vec<u8> {
        match self.pair {
            Pair::Ecdsa { algorithm: Algorithm::P256, .. } => {
                sequence(&[oid("1.2.840.10045.4.3.2")])
            }
            Pair::Ecdsa { .. } => sequence(&[oid("1.2.840.10045.4.3.3")]),
            Pair::Rsa(_) => {
                let sha384 = sequence(&[oid("2.16.840.1.101.3.4.2.2"), tagged(0x05, &[])]);
                let mask = sequence(&[oid("1.2.840.113549.1.1.8"), sha384.clone()]);
                let parts =
                    [tagged(0xa0, &sha384), tagged(0xa1, &mask), tagged(0xa2, &integer(48))];
                sequence(&[oid("1.2.840.113549.1.1.10"), sequence(&parts)])
            }
        }
    }

    fn key_algorithm(&self) -> Vec<u8> {
        let ec = |curve| [oid("1.2.840.10045.2.1"), oid(curve)];
        let algorithm = match self.pair {
            Pair::Ecdsa { algorithm: Algorithm::P256, .. } => ec("1.2.840.10045.3.1.7"),
            Pair::Ecdsa { .. } => ec("1.3.132.0.34"),
            Pair::Rsa(_) => [oid("1.2.840.113549.1.1.1"), tagged(0x05, &[])],
        };
        sequence(&algorithm)
    }
}

/// What a certificate will say.
#[derive(Clone)]
pub struct CertificatePlan {
    pub name: String,
    /// In place of the name of the certificate that really issues it.
    pub issuer_name: Option<String>,
    pub serial: u32,
    pub validity: Period,
    pub extensions: Vec<Extension>,
    /// In place of the AlgorithmIdentifier of its real key.
    pub key_algorithm: Option<Vec<u8>>,
}

#[derive(Clone)]
pub struct Extension {
    pub oid: String,
    pub critical: bool,
    pub value: Vec<u8>,
}

/// The list of extensions under the tag `wrap`, or nothing if it is empty.
pub(super) fn extensions(list: &[Extension], wrap: Option<u8>) -> Vec<u8> {
    let encode = |extension: &Extension| {
        let critical = if extension.critical { tagged(0x01, &[0xff]) } else { Vec::new() };
        sequence(&[oid(&extension.oid), critical, octets(&extension.value)])
    };
    let encoded = sequence(&Vec::from_iter(list.iter().map(encode)));
    match wrap {
        _ if list.is_empty() => Vec::new(),
        Some(tag) => tagged(tag, &encoded),
        None => encoded,
    }
}

impl CertificatePlan {
    pub(super) fn leaf(name: &str, serial: u32) -> Self {
        let extensions = Vec::new();
        Self {
            name: name.into(),
            issuer_name: None,
            serial,
            validity: ALWAYS,
            extensions,
            key_algorithm: None,
        }
    }

    pub(super) fn authority(name: &str, serial: u32) -> Self {
        let mut plan = Self::leaf(name, serial);
        plan.set("2.5.29.19", sequence(&[tagged(0x01, &[0xff])]));
        plan
    }

    /// Adds an extension, or replaces it.
    pub fn set(&mut self, oid: &str, value: Vec<u8>) {
        self.remove(oid);
        self.extensions.push(Extension { oid: oid.into(), critical: false, value });
    }

    pub fn remove(&mut self, oid: &str) {
        self.extensions.retain(|extension| extension.oid != oid);
    }

    pub(super) fn sign(&self, key: &Key, issuer_name: &str, issuer_key: &Key) -> Vec<u8> {
        let key_algorithm = self.key_algorithm.clone().unwrap_or_else(|| key.key_algorithm());
        let body = sequence(&[
            tagged(0xa0, &integer(2)),
            integer(self.serial),
            issuer_key.signature_algorithm(),
            name(self.issuer_name.as_deref().unwrap_or(issuer_name)),
            sequence(&[time(self.validity.from), time(self.validity.until)]),
            name(&self.name),
            sequence(&[key_algorithm, bits(key.public())]),
            extensions(&self.extensions, Some(0xa3)),
        ]);
        sequence(&[issuer_key.sign_der(body)])
    }
}

/// What a revocation list will say.
#[derive(Clone)]
pub struct CrlPlan {
    /// In place of the name of the certificate that really issues it.
    pub issuer_name: Option<String>,
    pub validity: Period,
    pub revoked_serials: Vec<u32>,
    /// Those of each entry.
    pub entry_extensions: Vec<Extension>,
}

impl Default for CrlPlan {
    fn default() -> Self {
        Self {
            issuer_name: None,
            validity: ALWAYS,
            revoked_serials: Vec::new(),
            entry_extensions: Vec::new(),
        }
    }
}

/// A key with its certificate.
#[derive(Clone)]
pub(super) struct Holder {
    pub name: String,
    pub key: Arc<Key>,
    pub certificate: Vec<u8>,
}

impl Holder {
    pub fn issue(&self, plan: &CertificatePlan, key: impl Into<Arc<Key>>) -> Self {
        let key = key.into();
        Self { name: plan.name.clone(), certificate: plan.sign(&key, &self.name, &self.key), key }
    }

    pub fn crl(&self, plan: &CrlPlan) -> Vec<u8> {
        let number = Extension { oid: "2.5.29.20".into(), critical: false, value: integer(1) };
        let entry = |&serial| {
            sequence(&[
                integer(serial),
                time(plan.validity.from),
                extensions(&plan.entry_extensions, None),
            ])
        };
        let entries: Vec<_> = plan.revoked_serials.iter().map(entry).collect();
        let body = sequence(&[
            integer(1),
            self.key.signature_algorithm(),
            name(plan.issuer_name.as_ref().unwrap_or(&self.name)),
            time(plan.validity.from),
            time(plan.validity.until),
            if entries.is_empty() { Vec::new() } else { sequence(&entries) },
            extensions(&[number], Some(0xa0)),
        ]);
        sequence(&[self.key.sign_der(body)])
    }
}

/// DER certificates, end to end.
pub(super) fn chain(holders: &[&Holder]) -> Vec<u8> {
    holders.iter().flat_map(|holder| &holder.certificate).copied().collect()
}
