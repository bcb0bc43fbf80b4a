//! Frames on their way to the cell.

use std::io;

use anchorite_model::Backend;
use anchorite_wire::{
    engine::{BlockKey, Event, FromEngine, JobId},
    frame,
};

use crate::sequence::{Phase, Sequence};

#[derive(Default)]
pub struct Outbox(Vec<u8>);

impl Outbox {
    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.0)
    }

    pub fn send(&mut self, message: FromEngine) -> io::Result<()> {
        frame::write(&mut self.0, &message, &[])
    }

    pub fn progress(&mut self, job: JobId, event: Option<Event>) -> io::Result<()> {
        event.map_or(Ok(()), |event| self.send(FromEngine::Progress { job, event }))
    }

    /// Says whether there was a block.
    pub fn export(
        &mut self,
        backend: &mut dyn Backend,
        blocks: impl Iterator<Item = (u32, BlockKey)>,
    ) -> io::Result<bool> {
        let (mut ids, mut heads) = (Vec::new(), Vec::new());
        for (block, key) in blocks {
            ids.push(block);
            heads.push(frame::encode(
                &FromEngine::Export(key),
                backend.description().block_bytes(),
            )?);
        }
        backend.read_blocks(&ids, &mut |index, bytes| {
            self.0.extend_from_slice(&heads[index]);
            self.0.extend_from_slice(bytes);
        })?;
        Ok(!ids.is_empty())
    }

    pub fn start(&mut self, sequence: &mut Sequence) -> io::Result<()> {
        sequence.phase = Phase::Started;
        self.progress(sequence.id, Some(Event::Started { cached_tokens: sequence.computed as u32 }))
    }
}
