//! Certificates, chains and revocation, as the three vendors use them.

mod crl;
pub mod ocsp;
pub mod write;

use anchorite_evidence::pki::documents;
pub use anchorite_evidence::pki::{Certificate, Chain, SIMULATED_ROOT_NAME};
pub use crl::Crl;
use data_encoding::BASE64;

/// Writes DER certificates as PEM. Anything else is passed on as text.
pub fn to_pem(certificates: &[u8]) -> String {
    let Ok(documents) = documents("certificate", certificates) else {
        return String::from_utf8_lossy(certificates).into_owned();
    };
    let block = |der: &Vec<u8>| {
        let lines: String = der.chunks(48).map(|line| BASE64.encode(line) + "\n").collect();
        format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
    };
    documents.iter().map(block).collect()
}
