//! Ties a hardware report to one question, one TLS connection and one set of claims.

use anchorite_text::Hex;
use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

/// The TLS exporter label. The context is absent and the length is 32 bytes.
pub const EXPORTER_LABEL: &[u8] = b"EXPORTER-anchorite-attestation-v1";

/// What makes one attestation exchange unlike every other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    /// Chosen by the client, against replay.
    pub nonce: Hex<32>,
    /// Derived by each end from its own TLS connection, against relay.
    pub exporter: Hex<32>,
}

impl Binding {
    /// The 64 bytes that the hardware signs, for the exact text of the claims.
    pub fn report_data(&self, claims: &str) -> [u8; 64] {
        let parts: [&[u8]; 3] = [&self.nonce.0, &self.exporter.0, claims.as_bytes()];
        let hash = digest::digest(&digest::SHA512, &framed("anchorite cell report v1", &parts));
        hash.as_ref().try_into().expect("SHA-512 gives 64 bytes")
    }
}

/// Puts a length before the label and each part, so that no two inputs give the same bytes.
pub fn framed(label: &str, parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in [label.as_bytes()].iter().chain(parts) {
        bytes.extend((part.len() as u64).to_be_bytes());
        bytes.extend(*part);
    }
    bytes
}

/// SHA-256, as the claims and policies write it.
pub fn sha256(bytes: &[u8]) -> Hex<32> {
    Hex(digest::digest(&digest::SHA256, bytes).as_ref().try_into().expect("SHA-256 gives 32 bytes"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_a_boundary_changes_the_frame() {
        assert_ne!(framed("a", &[b"bc", b"d"]), framed("a", &[b"b", b"cd"]));
        assert_eq!(framed("a", &[b"b"]), b"\0\0\0\0\0\0\0\x01a\0\0\0\0\0\0\0\x01b");
    }

    #[test]
    fn report_data_covers_nonce_exporter_and_claims() {
        let binding = Binding { nonce: Hex([1; 32]), exporter: Hex([2; 32]) };
        let data = binding.report_data("{}");
        assert_ne!(data, Binding { nonce: Hex([3; 32]), ..binding }.report_data("{}"));
        assert_ne!(data, Binding { exporter: Hex([3; 32]), ..binding }.report_data("{}"));
        assert_ne!(data, binding.report_data("{ }"));
    }
}
