//! The stream to the cell, with a thread for each direction.
//!
//! The serving thread never blocks on a write, so it always comes back to read. A cell that is
//! itself stuck writing therefore cannot deadlock with it.

use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::Builder;
use std::{net::Shutdown, os::unix::net::UnixStream};

use anchorite_wire::{
    engine::ToEngine,
    socket::{self, Packet},
};

use crate::Member;

/// Roughly the most bytes that wait in each direction.
const BACKLOG_BYTES: usize = 8 << 20;

/// What wakes the serving thread. Links are numbered, and no number is used twice.
pub enum Inbound {
    Join(Member),
    NoMoreJoins,
    Message(u64, ToEngine, Vec<u8>),
    /// There may be room to send more.
    Sent,
    Ended(u64, io::Result<()>),
}

pub fn channel(block_bytes: usize) -> (mpsc::SyncSender<Inbound>, mpsc::Receiver<Inbound>) {
    mpsc::sync_channel((BACKLOG_BYTES / block_bytes).clamp(2, 256))
}

pub struct Link {
    pub number: u64,
    cell: Arc<UnixStream>,
    outbound: mpsc::Sender<Vec<u8>>,
    unsent: Arc<AtomicUsize>,
    block_bytes: usize,
}

impl Link {
    pub fn open(
        number: u64,
        cell: UnixStream,
        inbound: &mpsc::SyncSender<Inbound>,
        block_bytes: usize,
    ) -> io::Result<Self> {
        let (outbound, frames) = mpsc::channel::<Vec<u8>>();
        let link =
            Self { number, cell: Arc::new(cell), outbound, unsent: Arc::default(), block_bytes };
        let (cell, reader) = (link.cell.clone(), inbound.clone());
        Builder::new().spawn(move || {
            // Unbuffered, since a buffer would keep a prompt until the next one wrote over it.
            loop {
                let sent = match socket::receive(&*cell) {
                    Ok(Packet { message, payload, .. }) => {
                        reader.send(Inbound::Message(number, message, payload.into()))
                    }
                    Err(error) => return drop(reader.send(ended(number, error))),
                };
                if sent.is_err() {
                    return;
                }
            }
        })?;
        let (cell, writer, unsent) = (link.cell.clone(), inbound.clone(), link.unsent.clone());
        Builder::new().spawn(move || {
            for bytes in frames {
                if let Err(error) = (&*cell).write_all(&bytes) {
                    return drop(writer.send(ended(number, error)));
                }
                unsent.fetch_sub(bytes.len(), SeqCst);
                // A full channel wakes the serving thread anyway.
                let _ = writer.try_send(Inbound::Sent);
            }
        })?;
        Ok(link)
    }

    pub fn send(&self, frames: Vec<u8>) {
        if !frames.is_empty() {
            self.unsent.fetch_add(frames.len(), SeqCst);
            // If the writer has gone, it has said why on the inbound channel.
            let _ = self.outbound.send(frames);
        }
    }

    pub fn is_congested(&self) -> bool {
        self.unsent.load(SeqCst) > BACKLOG_BYTES
    }

    /// How many blocks can be sent without holding up running jobs.
    pub fn spare_blocks(&self) -> usize {
        let spare = (BACKLOG_BYTES / 2).saturating_sub(self.unsent.load(SeqCst)) / self.block_bytes;
        spare.max(self.is_clear().into())
    }

    /// Whether so little is waiting that another block would not hold up a new job's tokens.
    pub fn is_clear(&self) -> bool {
        self.unsent.load(SeqCst) < 2 * self.block_bytes
    }
}

impl Drop for Link {
    /// Wakes whichever thread is blocked on the stream, so that it ends.
    fn drop(&mut self) {
        let _ = self.cell.shutdown(Shutdown::Both);
    }
}

fn ended(number: u64, error: io::Error) -> Inbound {
    Inbound::Ended(
        number,
        match error.kind() {
            ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(()),
            _ => Err(error),
        },
    )
}
