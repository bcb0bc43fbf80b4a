//! One tenant's scheduler, KV pool and sampler.

mod blocks;
mod link;
mod sampler;
mod scheduler;
mod sequence;

use std::{io, os::unix::net::UnixStream, thread};

use anchorite_kernels::Backend;
use anchorite_kernels::cpu::{Cpu, Isa};

use link::{Inbound, Link};
use scheduler::Scheduler;

const _: () = assert!(anchorite_kernels::BLOCK_TOKENS == anchorite_wire::engine::BLOCK_TOKENS);

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// The most memory for live KV blocks. It is taken as they fill.
    pub kv_bytes: u64,
    pub threads: usize,
    /// Whether to hand blocks to the cell, and ask it for missing ones.
    pub export_blocks: bool,
}

/// How an engine gets its turns on the cores.
pub trait Pace {
    /// Called before each layer, and at most a few milliseconds of work apart. May block, and
    /// returns how many threads to use until the next call.
    fn checkpoint(&mut self) -> usize;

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

/// Serves one cell on the CPU, until it closes the stream.
pub fn serve(
    weights: &[u8],
    settings: Settings,
    cell: UnixStream,
    pace: impl Pace,
) -> io::Result<()> {
    let mut backend = Cpu::new(weights, Isa::detect(), settings.threads, settings.kv_bytes)?;
    serve_on(&mut backend, settings.export_blocks, cell, pace)
}

/// As [`serve`], on any backend.
pub fn serve_on(
    backend: &mut dyn Backend,
    export_blocks: bool,
    cell: UnixStream,
    mut pace: impl Pace,
) -> io::Result<()> {
    thread::scope(|scope| {
        let link = Link::open(scope, &cell, backend.config().block_bytes())?;
        let mut scheduler = Scheduler::new(backend, export_blocks);
        let mut busy = false;
        loop {
            let mut next = link.poll();
            if next.is_none() && !busy {
                pace.rest();
                next = Some(link.wait());
            }
            while let Some(inbound) = next {
                match inbound {
                    Inbound::Message(message, payload) => scheduler.receive(message, &payload)?,
                    Inbound::Sent => {}
                    Inbound::Ended(result) => return result,
                }
                next = link.poll();
            }
            // A cell that does not read holds up its own jobs, rather than filling our memory.
            busy = !link.is_congested() && scheduler.advance(&mut pace, link.is_clear())?;
            link.send(scheduler.take_frames());
        }
    })
}
