//! The firmware's log of what it measured into the RTMRs (the CCEL table's data).

use anchorite_text::Hex;
use aws_lc_rs::digest;

use crate::{
    reader::{Reader, field, is_zero},
    refusal::{Refusal, malformed},
};

const WHAT: &str = "TDX event log";
/// Not counting the padding. Real logs have 2 to 20 KiB.
const MAX_BYTES: usize = 96 << 10;
const NO_ACTION: u32 = 3;
const SHA384: u16 = 0x0c;

/// A log, replayed. Only its digests mean anything: the data beside them is not authenticated.
#[non_exhaustive]
pub struct EventLog<'a> {
    /// The records, without the padding that follows them.
    pub records: &'a [u8],
    /// What each RTMR holds after these events, and how many of them extend it.
    pub registers: [(Hex<48>, usize); 4],
}

impl<'a> EventLog<'a> {
    pub fn replay(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let mut reader = Reader::new(WHAT, bytes);
        // The first record has an older layout, and only describes the log.
        reader.take(28)?;
        reader.prefixed(4)?;
        let mut registers = [(Hex([0; 48]), 0); 4];
        loop {
            let records = &bytes[..bytes.len() - reader.rest.len()];
            if records.len() > MAX_BYTES {
                return Err(malformed(WHAT, "more than 96 KiB of events"));
            }
            let start = &reader.rest[..reader.rest.len().min(8)];
            if is_zero(start) || start.iter().all(|&byte| byte == 0xff) {
                return Ok(Self { records, registers });
            }
            let (index, kind, event) = (reader.u32()?, reader.u32()?, sha384(&mut reader)?);
            reader.prefixed(4)?;
            // Index 0 is MRTD, which was final before the firmware ran.
            if kind == NO_ACTION || index == 0 {
                continue;
            }
            let (Some((value, count)), Some(event)) =
                (registers.get_mut(index as usize - 1), event)
            else {
                return Err(malformed(WHAT, "an event without a register or a SHA-384 digest"));
            };
            let extended = digest::digest(&digest::SHA384, &[value.0, event].concat());
            (*value, *count) = (Hex(field(extended.as_ref(), 0)), *count + 1);
        }
    }
}

/// Reads an event's list of digests.
fn sha384(reader: &mut Reader) -> Result<Option<[u8; 48]>, Refusal> {
    let mut found = None;
    for _ in 0..reader.u32()? {
        match reader.u16()? {
            SHA384 if found.is_none() => found = Some(reader.array()?),
            0x04 => drop(reader.take(20)?),
            0x0b | 0x12 => drop(reader.take(32)?),
            0x0d => drop(reader.take(64)?),
            other => return Err(malformed(WHAT, format!("an extra digest of kind {other:#x}"))),
        }
    }
    Ok(found)
}
