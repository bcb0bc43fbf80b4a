//! Predicts what hardware will measure. Nothing here does I/O.

mod authenticode;
pub(crate) mod firmware;
pub mod snp;
pub mod tdx;

use anchorite_text::Hex;

pub use authenticode::authenticode;

pub(crate) fn sha384(bytes: &[u8]) -> Hex<48> {
    crate::system::hash(&aws_lc_rs::digest::SHA384, bytes)
}
