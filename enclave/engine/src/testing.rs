//! An engine without a supervisor, for tests and benchmarks.

use std::{io, os::unix::net::UnixStream, time::Duration};

use crate::{Member, Pace, serve_many};

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// The most memory for live KV blocks. It is taken as they fill.
    pub kv_bytes: u64,
    pub threads: usize,
    /// Whether to hand blocks to the cell, and ask it for missing ones.
    pub export_blocks: bool,
    /// How long anything of a job that has ended may be kept.
    pub retention: Duration,
}

/// Never waits, and always uses this many threads.
pub struct Unpaced(pub usize);

impl Pace for Unpaced {
    fn checkpoint(&mut self) -> usize {
        self.0
    }

    fn rest(&mut self) {}
}

/// Serves one cell on the CPU, until it closes the stream.
pub fn serve(
    weights: &[u8],
    settings: Settings,
    cell: UnixStream,
    pace: impl Pace,
) -> io::Result<()> {
    let Settings { kv_bytes, threads, export_blocks, retention } = settings;
    let member =
        Member { stream: cell, kv_bytes, adapter_bytes: 1 << 30, export_blocks, retention };
    serve_many(weights, threads, (1, kv_bytes), [member].into_iter(), pace)
}
