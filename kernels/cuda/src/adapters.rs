//! Where an engine's adapters lie on the device. A graph's addresses are fixed, so they share one buffer.

use std::{collections::BTreeMap, io};

use anchorite_model::adapter::{AdapterId, UNIT_BYTES};

use crate::stream::{Span, Stream};

/// Each one's offset and its bytes, which are kept so that it can be moved.
#[derive(Default)]
pub struct Adapters(BTreeMap<AdapterId, (usize, Vec<u8>)>);

impl Adapters {
    /// As a row names it.
    pub fn start(&self, id: AdapterId) -> Option<u32> {
        self.0.get(&id).map(|(offset, _)| (offset / UNIT_BYTES) as u32)
    }

    /// No step may be running, since the others are moved together if there is no room behind them.
    pub fn add(
        &mut self,
        stream: &Stream,
        buffer: Span,
        id: AdapterId,
        packed: Vec<u8>,
    ) -> io::Result<()> {
        let mut end = self.0.values().map(|(offset, it)| offset + it.len()).max().unwrap_or(0);
        if end + packed.len() > buffer.bytes {
            stream.zero(buffer.part(0, end)?)?;
            end = 0;
            for (offset, other) in self.0.values_mut() {
                stream.upload(buffer.part(end, other.len())?, other)?;
                (*offset, end) = (end, end + other.len());
            }
        }
        stream.upload(buffer.part(end, packed.len())?, &packed)?;
        self.0.insert(id, (end, packed));
        Ok(())
    }

    /// Returns the part of the buffer that is to be zeroed.
    pub fn remove(&mut self, buffer: Span, id: AdapterId) -> io::Result<Span> {
        let (offset, packed) = self.0.remove(&id).unwrap_or_default();
        buffer.part(offset, packed.len())
    }
}
