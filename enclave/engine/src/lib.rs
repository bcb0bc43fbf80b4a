//! The scheduler, KV pool and sampler of one tenant, or of each tenant of the `pooled` level.

mod adapters;
mod blocks;
mod encoding;
mod lanes;
mod link;
mod outbox;
mod prefill;
mod sampler;
mod scheduler;
mod sequence;
mod shares;
#[cfg(feature = "testing")]
pub mod testing;

use std::{io, os::unix::net::UnixStream, time::Duration};

use anchorite_cpu::{Cpu, Isa};
use anchorite_model::Backend;

pub use encoding::serve_encodings;

const _: () = assert!(anchorite_model::BLOCK_TOKENS == anchorite_wire::engine::BLOCK_TOKENS);

/// How an engine gets its turns on the cores.
pub trait Pace {
    /// Called before each layer, and at most a few milliseconds of work apart. May block, and
    /// returns how many threads to use until the next call.
    fn checkpoint(&mut self) -> usize;

    /// Called before each forward pass. A `memory_bound` one has so few rows that it spends its
    /// time waiting for the weights.
    fn begin_step(&mut self, _memory_bound: bool) {}

    /// Called before blocking with nothing to compute.
    fn rest(&mut self);
}

/// A cell that an engine is to serve.
pub struct Member {
    pub stream: UnixStream,
    /// Its own KV quota, if that is less than a lane holds.
    pub kv_bytes: u64,
    pub adapter_bytes: u64,
    pub export_blocks: bool,
    pub retention: Duration,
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
