//! The scheduler, KV pool and sampler of one tenant, or of each tenant of the `pooled` level.

mod blocks;
mod lanes;
mod link;
mod outbox;
mod prefill;
mod sampler;
mod scheduler;
mod sequence;
mod shares;

use std::{io, os::unix::net::UnixStream, time::Duration};

use anchorite_cpu::{Cpu, Isa};
use anchorite_model::Backend;

const _: () = assert!(anchorite_model::BLOCK_TOKENS == anchorite_wire::engine::BLOCK_TOKENS);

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

/// How an engine gets its turns on the cores.
pub trait Pace {
    /// Called before each layer, and at most a few milliseconds of work apart. May block, and
    /// returns how many threads to use until the next call.
    fn checkpoint(&mut self) -> usize;

    /// Called before each forward pass. A light one spends its time waiting for the weights.
    fn begin_step(&mut self, _light: bool) {}

    /// Called before blocking with nothing to compute.
    fn rest(&mut self);
}

/// Never waits, and always uses this many threads.
pub struct Unpaced(pub usize);

impl Pace for Unpaced {
    fn checkpoint(&mut self) -> usize {
        self.0
    }

    fn rest(&mut self) {}
}

/// A cell that an engine is to serve.
pub struct Member {
    pub stream: UnixStream,
    /// Its own KV quota, if that is less than a lane holds.
    pub kv_bytes: u64,
    pub export_blocks: bool,
    pub retention: Duration,
}

/// Serves one cell on the CPU, until it closes the stream.
pub fn serve(
    weights: &[u8],
    settings: Settings,
    cell: UnixStream,
    pace: impl Pace,
) -> io::Result<()> {
    let Settings { kv_bytes, threads, export_blocks, retention } = settings;
    let member = Member { stream: cell, kv_bytes, export_blocks, retention };
    serve_many(weights, threads, (1, kv_bytes), [member].into_iter(), pace)
}

/// As [`serve_on`], on the CPU.
pub fn serve_many(
    weights: &[u8],
    threads: usize,
    (lanes, lane_bytes): (usize, u64),
    members: impl Iterator<Item = Member> + Send + 'static,
    pace: impl Pace,
) -> io::Result<()> {
    let mut backend =
        Cpu::new(weights, Isa::detect(), threads, lane_bytes.saturating_mul(lanes as u64))?;
    serve_on(&mut backend, lanes, members, pace)
}

/// Serves cells as they come, in one batch. Each gets a lane: a scheduler and a KV pool of its
/// own, wiped when it leaves. Returns when no more can come and the last has left, or when the
/// device fails.
pub fn serve_on(
    backend: &mut dyn Backend,
    lanes: usize,
    members: impl Iterator<Item = Member> + Send + 'static,
    pace: impl Pace,
) -> io::Result<()> {
    lanes::serve(backend, lanes.max(1), members, pace)
}
