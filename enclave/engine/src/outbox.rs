//! Frames on their way to the cell.

use std::io;

use anchorite_model::Backend;
use anchorite_wire::{
    engine::{BLOCK_TOKENS, Event, FromEngine, JobId},
    frame,
};

use crate::{
    blocks::Export,
    sequence::{Phase, Sequence},
};

const NO_TOKEN: u32 = u32::MAX;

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

    pub fn export(&mut self, backend: &mut dyn Backend, blocks: &[Export]) -> io::Result<()> {
        let (ids, bytes) =
            (Vec::from_iter(blocks.iter().map(|it| it.id)), backend.description().block_bytes());
        backend.read_blocks(&ids, &mut self.framer(blocks, bytes)?)
    }

    /// Takes the bytes of each of these blocks, by its index.
    pub fn framer(
        &mut self,
        blocks: &[Export],
        block_bytes: usize,
    ) -> io::Result<impl FnMut(usize, &[u8])> {
        let mut frames = Vec::new();
        for Export { key, tail, .. } in blocks {
            // Every tail has one length, so that the host cannot count its tokens.
            let padded = tail.iter().copied().chain([NO_TOKEN; BLOCK_TOKENS]).take(BLOCK_TOKENS);
            let tokens =
                Vec::from_iter(padded.filter(|_| !tail.is_empty()).flat_map(u32::to_le_bytes));
            frames.push((
                frame::encode(&FromEngine::Export(*key), block_bytes + tokens.len())?,
                tokens,
            ));
        }
        Ok(move |index: usize, bytes: &[u8]| {
            let (head, tokens) = &frames[index];
            [head, bytes, tokens].into_iter().for_each(|part| self.0.extend_from_slice(part));
        })
    }

    pub fn start(&mut self, sequence: &mut Sequence) -> io::Result<()> {
        sequence.phase = Phase::Started;
        self.progress(sequence.id, Some(Event::Started { cached_tokens: sequence.computed as u32 }))
    }
}
