//! The identity's signature over one connection. It is worthless on any other.

use std::{fmt, str::FromStr};

use anchorite_text::Hex;

use crate::{PublicKey, TenantKeys, framed};

/// The HTTP header that carries a [`Proof`].
pub const PROOF_HEADER: &str = "anchorite-proof";

/// What a proof opens. The one sent before verification cannot open the key routes.
#[derive(Debug, Clone, Copy)]
pub enum Purpose {
    Attest,
    Key,
}

/// A signature, and the tenant's clock when it signed, in Unix seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Proof {
    time: u64,
    signature: Hex<64>,
}

impl Proof {
    pub fn sign(keys: &TenantKeys, purpose: Purpose, exporter: &Hex<32>, time: u64) -> Self {
        let key = match (purpose, &keys.delegation) {
            // A credential's own key would tell its holder apart to a peer that is not yet verified.
            (Purpose::Attest, Some(delegation)) => &delegation.pass_key,
            _ => &keys.key,
        };
        Self { time, signature: Hex(key.sign(&message(purpose, exporter, time))) }
    }

    /// The signed time, if this key made this proof for this purpose and connection.
    pub fn verify(&self, tenant: &PublicKey, purpose: Purpose, exporter: &Hex<32>) -> Option<u64> {
        let message = message(purpose, exporter, self.time);
        tenant.signed(&message, &self.signature.0).then_some(self.time)
    }
}

fn message(purpose: Purpose, exporter: &Hex<32>, time: u64) -> Vec<u8> {
    let label = match purpose {
        Purpose::Attest => "anchorite attest proof v1",
        Purpose::Key => "anchorite key proof v1",
    };
    framed(label, &[&exporter.0, &time.to_be_bytes()])
}

impl fmt::Display for Proof {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.time, self.signature)
    }
}

impl FromStr for Proof {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (time, signature) = text.split_once('.').ok_or(())?;
        Ok(Self { time: time.parse().or(Err(()))?, signature: signature.parse().or(Err(()))? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_holds_for_one_tenant_purpose_connection_and_time() {
        let keys = TenantKeys::generate();
        let (key, exporter) = (keys.public_key(), Hex([1; 32]));
        let text = Proof::sign(&keys, Purpose::Attest, &exporter, 7).to_string();
        let proof: Proof = text.parse().unwrap();
        assert_eq!(proof.verify(&key, Purpose::Attest, &exporter), Some(7));

        assert_eq!(proof.verify(&key, Purpose::Key, &exporter), None);
        assert_eq!(proof.verify(&key, Purpose::Attest, &Hex([2; 32])), None);
        let stranger = TenantKeys::generate().public_key();
        assert_eq!(proof.verify(&stranger, Purpose::Attest, &exporter), None);
        assert_eq!(Proof { time: 8, ..proof }.verify(&key, Purpose::Attest, &exporter), None);
    }

    #[test]
    fn a_truncated_proof_does_not_parse() {
        let text = Proof { time: 7, signature: Hex([9; 64]) }.to_string();
        assert!((0..text.len()).all(|end| text[..end].parse::<Proof>().is_err()));
    }
}
