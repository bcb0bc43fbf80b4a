//! The stream to the cell, with a thread for each direction.
//!
//! The serving thread never blocks on a write, so it always comes back to read. A cell that is
//! itself stuck writing therefore cannot deadlock with it.

use std::io::{self, BufReader, ErrorKind, Write};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{Builder, Scope};
use std::{net::Shutdown, os::unix::net::UnixStream};

use anchorite_wire::{engine::ToEngine, frame};

/// Roughly the most bytes that wait in each direction.
const BACKLOG_BYTES: usize = 8 << 20;

pub enum Inbound {
    Message(ToEngine, Vec<u8>),
    /// There may be room to send more.
    Sent,
    Ended(io::Result<()>),
}

pub struct Link<'a> {
    cell: &'a UnixStream,
    inbound: mpsc::Receiver<Inbound>,
    outbound: mpsc::Sender<Vec<u8>>,
    unsent: Arc<AtomicUsize>,
    block_bytes: usize,
}

impl<'a> Link<'a> {
    pub fn open(
        scope: &'a Scope<'a, '_>,
        cell: &'a UnixStream,
        block_bytes: usize,
    ) -> io::Result<Self> {
        let (reader, inbound) = mpsc::sync_channel((BACKLOG_BYTES / block_bytes).clamp(2, 256));
        let (outbound, frames) = mpsc::channel::<Vec<u8>>();
        let (writer, unsent) = (reader.clone(), Arc::new(AtomicUsize::new(0)));
        let link = Self { cell, inbound, outbound, unsent: unsent.clone(), block_bytes };
        Builder::new().spawn_scoped(scope, move || {
            let mut cell = BufReader::new(cell);
            loop {
                let sent = match frame::read(&mut cell) {
                    Ok((message, payload)) => reader.send(Inbound::Message(message, payload)),
                    Err(error) => return drop(reader.send(ended(error))),
                };
                if sent.is_err() {
                    return;
                }
            }
        })?;
        Builder::new().spawn_scoped(scope, move || {
            for bytes in frames {
                if let Err(error) = { cell }.write_all(&bytes) {
                    return drop(writer.send(ended(error)));
                }
                unsent.fetch_sub(bytes.len(), SeqCst);
                // A full channel wakes the serving thread anyway.
                let _ = writer.try_send(Inbound::Sent);
            }
        })?;
        Ok(link)
    }

    pub fn poll(&self) -> Option<Inbound> {
        self.inbound.try_recv().ok()
    }

    pub fn wait(&self) -> Inbound {
        self.inbound.recv().unwrap_or(Inbound::Ended(Ok(())))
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

    /// Whether so little is waiting that another block would not hold up a new job's tokens.
    pub fn is_clear(&self) -> bool {
        self.unsent.load(SeqCst) < 2 * self.block_bytes
    }
}

impl Drop for Link<'_> {
    /// Wakes whichever thread is blocked on the stream, so that it ends.
    fn drop(&mut self) {
        let _ = self.cell.shutdown(Shutdown::Both);
    }
}

fn ended(error: io::Error) -> Inbound {
    Inbound::Ended(match error.kind() {
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => Ok(()),
        _ => Err(error),
    })
}
