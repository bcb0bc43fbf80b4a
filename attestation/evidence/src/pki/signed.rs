//! The envelope that certificates, CRLs and OCSP replies share: a body, an algorithm, a signature.

use aws_lc_rs::signature::{self, VerificationAlgorithm};
use x509_parser::x509::SubjectPublicKeyInfo;

use super::der::{BIT_STRING, OID, SEQUENCE};
use crate::{
    reader::Reader,
    refusal::{Refusal, malformed},
};

const ECDSA_SHA256: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2];
const ECDSA_SHA384: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 3];
const RSA_PSS: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 10];
const SHA256: &[u8] = &[0x60, 0x86, 0x48, 1, 0x65, 3, 4, 2, 1];
const RSA_KEY: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 1];
const EC_KEY: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 2, 1];
const P256: &[u8] = &[0x2a, 0x86, 0x48, 0xce, 0x3d, 3, 1, 7];
const P384: &[u8] = &[0x2b, 0x81, 4, 0, 0x22];

/// A certificate's key, which verifies only signatures of the algorithm that it is labelled for.
#[derive(Clone, PartialEq, Eq)]
pub struct PublicKey {
    algorithm: Option<KeyAlgorithm>,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum KeyAlgorithm {
    Ec(Curve),
    Rsa,
}

impl PublicKey {
    pub fn new(info: &SubjectPublicKeyInfo) -> Self {
        let curve = info.algorithm.parameters.as_ref().and_then(|it| it.as_oid().ok());
        let algorithm =
            match (info.algorithm.algorithm.as_bytes(), curve.as_ref().map(|it| it.as_bytes())) {
                (EC_KEY, Some(P256)) => Some(KeyAlgorithm::Ec(Curve::P256)),
                (EC_KEY, Some(P384)) => Some(KeyAlgorithm::Ec(Curve::P384)),
                (RSA_KEY, _) => Some(KeyAlgorithm::Rsa),
                _ => None,
            };
        Self { algorithm, bytes: info.subject_public_key.data.to_vec() }
    }

    pub fn is_on(&self, curve: Curve) -> bool {
        self.algorithm == Some(KeyAlgorithm::Ec(curve))
    }
}

/// The curve, with the hash of matching size, of a raw big-endian `r, s` signature.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Curve {
    P256,
    P384,
}

impl Curve {
    /// `key` is an uncompressed point.
    pub fn verifies(self, key: &[u8], message: &[u8], signature: &[u8]) -> bool {
        let algorithm = match self {
            Self::P256 => &signature::ECDSA_P256_SHA256_FIXED,
            Self::P384 => &signature::ECDSA_P384_SHA384_FIXED,
        };
        signature::UnparsedPublicKey::new(algorithm, key).verify(message, signature).is_ok()
    }
}

#[derive(Clone, Copy)]
enum Scheme {
    EcdsaSha256,
    EcdsaSha384,
    RsaPss,
    RsaPssSha256,
}

#[derive(Clone)]
pub struct Signed {
    body: Vec<u8>,
    /// The whole AlgorithmIdentifier.
    identifier: Vec<u8>,
    scheme: Scheme,
    signature: Vec<u8>,
}

impl Signed {
    /// Reads the three parts, and leaves the reader at whatever follows them.
    pub fn read(reader: &mut Reader) -> Result<Self, Refusal> {
        let body = reader.element()?.whole.to_vec();
        let identifier = reader.element()?.whole;
        let mut parts = Reader::new(reader.what, identifier).only(SEQUENCE)?;
        // Vendors spell the PSS parameters in several ways. Google means SHA-256 and AMD SHA-384.
        let names_sha256 = identifier.windows(SHA256.len()).any(|part| part == SHA256);
        let scheme = match parts.tagged(OID)?.rest {
            ECDSA_SHA256 => Scheme::EcdsaSha256,
            ECDSA_SHA384 => Scheme::EcdsaSha384,
            RSA_PSS if names_sha256 => Scheme::RsaPssSha256,
            RSA_PSS => Scheme::RsaPss,
            _ => return Err(malformed(reader.what, "an unknown signature algorithm")),
        };
        let [0, signature @ ..] = reader.tagged(BIT_STRING)?.rest else {
            return Err(malformed(reader.what, "a signature that is not whole bytes"));
        };
        Ok(Self { body, identifier: identifier.into(), scheme, signature: signature.into() })
    }

    /// Reads a certificate or CRL, whose signed body repeats the algorithm.
    pub fn x509(what: &'static str, der: &[u8]) -> Result<Self, Refusal> {
        let mut reader = Reader::new(what, der).only(SEQUENCE)?;
        let signed = Self::read(&mut reader)?;
        reader.end()?;
        let mut body = signed.body(what)?;
        body.optional(0xa0)?;
        body.optional(super::der::INTEGER)?;
        if body.element()?.whole != signed.identifier {
            return Err(malformed(what, "two different signature algorithms"));
        }
        Ok(signed)
    }

    pub fn body(&self, what: &'static str) -> Result<Reader<'_>, Refusal> {
        Reader::new(what, &self.body).only(SEQUENCE)
    }

    pub fn is_signed_by(&self, key: &PublicKey) -> bool {
        use KeyAlgorithm::{Ec, Rsa};
        let algorithm: &dyn VerificationAlgorithm = match (self.scheme, key.algorithm) {
            (Scheme::EcdsaSha256, Some(Ec(Curve::P256))) => &signature::ECDSA_P256_SHA256_ASN1,
            (Scheme::EcdsaSha256, Some(Ec(Curve::P384))) => &signature::ECDSA_P384_SHA256_ASN1,
            (Scheme::EcdsaSha384, Some(Ec(Curve::P384))) => &signature::ECDSA_P384_SHA384_ASN1,
            (Scheme::RsaPss, Some(Rsa)) => &signature::RSA_PSS_2048_8192_SHA384,
            (Scheme::RsaPssSha256, Some(Rsa)) => &signature::RSA_PSS_2048_8192_SHA256,
            _ => return false,
        };
        let key = signature::UnparsedPublicKey::new(algorithm, &key.bytes);
        key.verify(&self.body, &self.signature).is_ok()
    }
}
