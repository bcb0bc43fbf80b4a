//! The hash of the GPU's first mutable firmware, as its certificate gives it.

use crate::{
    pki::{
        Certificate,
        der::{OCTET_STRING, OID, SEQUENCE},
    },
    reader::Reader,
    refusal::Refusal,
};

/// Hopper's extension, which ends in the hash.
pub const FWID_EXTENSION: &str = "2.23.133.5.4.1";
/// Blackwell's: a DICE TcbInfo, whose list of hashes starts with it.
pub const TCB_INFO_EXTENSION: &str = "2.23.133.5.4.1.1";
const FWIDS: u8 = 0xa6;

pub fn certified(leaf: &Certificate) -> Result<Option<&[u8]>, Refusal> {
    let Some(tcb_info) = leaf.extension(TCB_INFO_EXTENSION) else {
        return Ok(leaf.extension(FWID_EXTENSION).and_then(|it| Some(&it.last_chunk::<48>()?[..])));
    };
    let mut fields = Reader::new("GPU's TcbInfo", tcb_info).only(SEQUENCE)?;
    while !fields.is_empty() {
        let mut field = fields.element()?;
        if field.tag == FWIDS {
            let mut first = field.content.tagged(SEQUENCE)?;
            let _algorithm = first.tagged(OID)?;
            return Ok(Some(first.only(OCTET_STRING)?.rest));
        }
    }
    Ok(None)
}
