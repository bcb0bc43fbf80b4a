//! Certificates and their chains, as the three vendors use them.
//!
//! General path builders refuse AMD's certificates, which have serial number 0 and no key
//! identifiers. Every chain here has a known length and order, and a pinned root.

mod certificate;
pub mod der;
mod signed;

pub use certificate::{Certificate, Chain, Root, SIMULATED_ROOT_NAME};
pub use signed::{Curve, Signed};

use data_encoding::BASE64;

use crate::{
    reader::Reader,
    refusal::{Refusal, malformed},
};

/// No chain that a vendor issues comes near this.
const MOST_DOCUMENTS: usize = 8;

/// Splits PEM, or DER documents laid end to end, into DER documents.
pub fn documents(what: &'static str, bytes: &[u8]) -> Result<Vec<Vec<u8>>, Refusal> {
    let mut documents = Vec::new();
    // Every certificate and CRL is a SEQUENCE with a long length, which no text starts like.
    if matches!(bytes, [der::SEQUENCE, 0x81..=0x83, ..]) {
        let mut reader = Reader::new(what, bytes);
        while !reader.is_empty() && documents.len() <= MOST_DOCUMENTS {
            documents.push(reader.element()?.whole.to_vec());
        }
    } else {
        let text = String::from_utf8_lossy(bytes);
        for block in text.split("-----BEGIN ").skip(1).take(MOST_DOCUMENTS + 1) {
            let body = block.split_once("-----").and_then(|(label, rest)| {
                let (body, _) =
                    rest.split_once("-----END ").filter(|(_, end)| end.starts_with(label))?;
                base64(body)
            });
            documents.push(body.ok_or_else(|| malformed(what, "damaged PEM"))?);
        }
    }
    match documents.len() {
        0 => Err(malformed(what, "neither PEM nor DER")),
        1..=MOST_DOCUMENTS => Ok(documents),
        _ => Err(malformed(what, "too many parts")),
    }
}

/// Decodes base64 that may be broken into lines.
pub fn base64(text: &str) -> Option<Vec<u8>> {
    let compact: Vec<u8> = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    BASE64.decode(&compact).ok()
}
