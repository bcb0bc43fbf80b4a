//! The key that signs releases. It has no `Debug`, `Clone` or `Serialize`.

use anchorite_protocol::random;
use anchorite_text::{Hex, TextError, check_version, from_toml};
use anchorite_verify::{MAX_RELEASE_BYTES, Release};
use anyhow::{Result, ensure};
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use serde::Deserialize;
use zeroize::Zeroizing;

const KEY_FILE_VERSION: u32 = 1;

pub struct PublisherKey(Box<Zeroizing<[u8; 32]>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyFile {
    version: u32,
    publisher_secret: Hex<32>,
}

impl PublisherKey {
    pub fn generate() -> Self {
        Self(Box::new(Zeroizing::new(random())))
    }

    pub fn from_file(bytes: &[u8]) -> Result<Self, TextError> {
        let file: KeyFile = from_toml(bytes)?;
        check_version("publishers' key files", file.version, KEY_FILE_VERSION)?;
        Ok(Self(Box::new(Zeroizing::new(file.publisher_secret.0))))
    }

    pub fn expose_file(&self) -> Zeroizing<String> {
        Zeroizing::new(format!(
            "# The secret key of an Anchorite publisher. Never give this file to the operator.\n\
             # Tenants need only the public key: {}\n\
             version = {KEY_FILE_VERSION}\npublisher_secret = \"{}\"\n",
            self.public_key(),
            Hex(**self.0),
        ))
    }

    pub fn public_key(&self) -> Hex<32> {
        Hex(self.pair().public_key().as_ref().try_into().expect("a public key has 32 bytes"))
    }

    /// The text of the release's file.
    pub fn sign(&self, release: &Release) -> Result<String> {
        let signature = self.pair().sign(&release.signed_bytes());
        let text = release.to_file(self.public_key(), Hex(signature.as_ref().try_into()?));
        let fits = text.len() <= MAX_RELEASE_BYTES;
        ensure!(fits, "{} measurements do not fit in a release's 64 KiB", release.snp.len());
        Ok(text)
    }

    fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(&**self.0).expect("any 32 bytes are a seed")
    }
}

#[cfg(test)]
mod tests {
    use anchorite_verify::{SignedRelease, Time};

    use super::*;

    #[test]
    fn a_key_reads_back_and_signs_only_what_a_client_would_read() {
        let first = PublisherKey::generate();
        let key = PublisherKey::from_file(first.expose_file().as_bytes()).unwrap();
        let release = |count| Release {
            number: 1,
            expires: Time(1),
            snp: vec![Hex([1; 48]); count],
            tdx: vec![],
            rtmr0: vec![],
        };
        let signed = SignedRelease::from_file(key.sign(&release(600)).unwrap().as_bytes()).unwrap();
        assert!(signed.is_intact());
        assert_eq!((signed.publisher, signed.release), (first.public_key(), release(600)));
        assert!(key.sign(&release(700)).unwrap_err().to_string().contains("do not fit"));
    }

    #[test]
    fn no_damage_to_a_key_file_puts_the_secret_in_the_error() {
        let file = format!("version = 1\npublisher_secret = \"{}\"\n", "a1".repeat(32));
        let mut rng = fastrand::Rng::with_seed(3);
        for _ in 0..5000 {
            let mut bytes = file.clone().into_bytes();
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..128);
            if let Err(error) = PublisherKey::from_file(&bytes) {
                assert!(!error.to_string().contains("a1a1a1"), "{error}");
            }
        }
    }
}
