//! The engine's process: maps the weights, and computes at the pace that the supervisor sets.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

use anchorite_engine::{Member, Pace};
use anchorite_protocol::Device;
use anchorite_sandbox::Control;
use anchorite_sys::SealedMap;
use anchorite_wire::{
    control::{EngineStart, Grant, Join, Pulse},
    socket::{self, Incoming, Packet},
};

use crate::gpu;

const HEARTBEAT: Duration = Duration::from_millis(100);

pub fn run(control: Control) -> io::Result<()> {
    let Packet { message, mut descriptors, .. } = socket::receive(&control)?;
    let EngineStart { device, threads, lanes, lane_bytes } = message;
    let weights = descriptors.split_off(descriptors.len().min(1));
    let [door] = socket::exactly(descriptors)?;
    let members = std::iter::from_fn(move || {
        let Packet {
            message: Join { kv_bytes, export_blocks, retention }, mut descriptors, ..
        } = socket::receive(&door).ok()?;
        Some(Member { stream: descriptors.pop()?.into(), kv_bytes, export_blocks, retention })
    });
    if device == Device::Cuda {
        let mut backend = gpu::start_engine(&control, weights, lanes, lane_bytes)?;
        // The supervisor sends no grants, so this one stands, and the pulses only show life.
        let pace = Supervised::new(control, Grant { cores: 1, ..Grant::default() });
        let outcome = anchorite_engine::serve_on(&mut backend, lanes.into(), members, pace);
        // Each lane has been wiped. Taking the context apart is slow, and so is left to the kernel.
        std::process::exit(outcome.is_err().into());
    }
    let [weights] = socket::exactly(weights)?;
    let (weights, pace) = (SealedMap::new(weights)?, Supervised::new(control, Grant::default()));
    anchorite_engine::serve_many(
        &weights,
        threads.into(),
        (lanes.into(), lane_bytes),
        members,
        pace,
    )
}

struct Supervised {
    control: OwnedFd,
    incoming: Incoming<Grant>,
    grant: Grant,
    said: Pulse,
    said_at: Instant,
}

impl Supervised {
    fn new(control: Control, grant: Grant) -> Self {
        let (incoming, said) = Default::default();
        Self { control: control.into_socket(), incoming, grant, said, said_at: Instant::now() }
    }

    fn say(&mut self, pulse: Pulse) {
        (self.said, self.said_at) = (pulse, Instant::now());
        let _ = socket::send(&self.control, pulse);
    }

    /// Reads all news, and waits for more for as long as the grant says to.
    fn listen(&mut self, must_wait: impl Fn(Grant) -> bool) {
        // An error is no news, or a supervisor that is about to end this process.
        while let Ok(packet) = self.incoming.read(self.control.as_fd(), must_wait(self.grant)) {
            self.grant = packet.message;
        }
    }

    fn in_round(&self) -> bool {
        self.said == Pulse::AtGate && self.grant.round.is_some()
    }
}

impl Pace for Supervised {
    fn begin_step(&mut self, light: bool) {
        if light && self.grant.gated {
            let last = self.grant.round;
            self.say(Pulse::AtGate);
            self.listen(|grant| grant.gated && (grant.round.is_none() || grant.round == last));
        } else if self.said == Pulse::AtGate {
            self.say(Pulse::Busy);
        }
    }

    fn checkpoint(&mut self) -> usize {
        if self.in_round() {
            // The next engine finds the weights that this one has just read still in the cache.
            std::thread::yield_now();
        } else if self.said != Pulse::Busy || self.said_at.elapsed() > HEARTBEAT {
            self.say(Pulse::Busy);
        }
        self.listen(|grant| grant.cores == 0);
        self.grant.cores.max(1).into()
    }

    fn rest(&mut self) {
        if self.said != Pulse::Resting {
            self.say(Pulse::Resting);
        }
    }
}
