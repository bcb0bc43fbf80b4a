//! The engine's process: maps the weights, and computes at the pace that the supervisor sets.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

use anchorite_engine::{Member, Pace};
use anchorite_protocol::{Device, ModelKind};
use anchorite_sandbox::Control;
use anchorite_sys::SealedMap;
use anchorite_wire::{
    control::{CoreGrant, EngineActivity, EngineStart, Join},
    socket::{self, Incoming, Packet},
};

const HEARTBEAT: Duration = Duration::from_millis(100);
const MAPPED_AHEAD: usize = 4 << 30;
/// The kernel maps at least this much at each fault.
const FAULT_BYTES: usize = 64 << 10;

pub fn run(control: Control) -> io::Result<()> {
    let Packet { message, mut descriptors, .. } = socket::receive(&control)?;
    let EngineStart { kind, device, threads, lanes, lane_bytes, is_spare, .. } = message;
    let weights = descriptors.split_off(descriptors.len().min(1));
    let [join_socket] = socket::exactly(descriptors)?;
    let mut members = std::iter::from_fn(move || {
        let Packet {
            message: Join { kv_bytes, adapter_bytes, export_blocks, retention, label },
            mut descriptors,
            ..
        } = socket::receive(&join_socket).ok()?;
        if is_spare {
            anchorite_sys::replace_last_argument(&label);
        }
        Some(Member {
            stream: descriptors.pop()?.into(),
            kv_bytes,
            adapter_bytes,
            export_blocks,
            retention,
        })
    });
    match device {
        Device::Cpu => {
            let [weights] = socket::exactly(weights)?;
            let weights = SealedMap::new(weights)?;
            if is_spare {
                // The first step would otherwise stop to map them.
                std::hint::black_box(weights.iter().take(MAPPED_AHEAD).step_by(FAULT_BYTES).max());
            }
            let pace = Supervised::new(control, CoreGrant::default());
            if kind != ModelKind::Chat {
                let serve =
                    |cell| anchorite_engine::serve_encodings(&weights, threads.into(), cell, pace);
                return members.next().map_or(Ok(()), serve);
            }
            anchorite_engine::serve_many(
                &weights,
                threads.into(),
                (lanes.into(), lane_bytes),
                members,
                pace,
            )
        }
        #[cfg(feature = "cuda")]
        Device::Cuda => {
            let mut backend = crate::gpu::start_engine(&control, weights, &message)?;
            // The supervisor sends no grants, so this one stands, and the reports are only a heartbeat.
            let pace = Supervised::new(control, CoreGrant { cores: 1, ..CoreGrant::default() });
            let outcome = anchorite_engine::serve_on(&mut backend, lanes.into(), members, pace);
            // Each lane has been wiped. Taking the context apart is slow, and so is left to the kernel.
            std::process::exit(outcome.is_err().into())
        }
        #[cfg(not(feature = "cuda"))]
        Device::Cuda => Err(io::Error::other("this program was built without CUDA")),
    }
}

struct Supervised {
    control: OwnedFd,
    incoming: Incoming<CoreGrant>,
    grant: CoreGrant,
    reported: EngineActivity,
    reported_at: Instant,
}

impl Supervised {
    fn new(control: Control, grant: CoreGrant) -> Self {
        let (incoming, reported) = Default::default();
        Self {
            control: control.into_socket(),
            incoming,
            grant,
            reported,
            reported_at: Instant::now(),
        }
    }

    fn report(&mut self, activity: EngineActivity) {
        (self.reported, self.reported_at) = (activity, Instant::now());
        let _ = socket::send(&self.control, activity);
    }

    /// Reads every grant that has come, and blocks for more while `must_wait` holds of the latest.
    fn read_grants(&mut self, must_wait: impl Fn(CoreGrant) -> bool) {
        // An error means that nothing has come, or a supervisor that is about to end this process.
        while let Ok(packet) = self.incoming.read(self.control.as_fd(), must_wait(self.grant)) {
            self.grant = packet.message;
        }
    }

    fn in_round(&self) -> bool {
        self.reported == EngineActivity::AwaitingRound && self.grant.round.is_some()
    }
}

impl Pace for Supervised {
    fn begin_step(&mut self, memory_bound: bool) {
        if memory_bound && self.grant.in_rounds {
            let last = self.grant.round;
            self.report(EngineActivity::AwaitingRound);
            self.read_grants(|grant| {
                grant.in_rounds && (grant.round.is_none() || grant.round == last)
            });
        } else if self.reported == EngineActivity::AwaitingRound {
            self.report(EngineActivity::Busy);
        }
    }

    fn checkpoint(&mut self) -> usize {
        if self.in_round() {
            // The next engine finds the weights that this one has just read still in the cache.
            std::thread::yield_now();
        } else if self.reported != EngineActivity::Busy || self.reported_at.elapsed() > HEARTBEAT {
            self.report(EngineActivity::Busy);
        }
        self.read_grants(|grant| grant.cores == 0);
        self.grant.cores.max(1).into()
    }

    fn rest(&mut self) {
        if self.reported != EngineActivity::Idle {
            self.report(EngineActivity::Idle);
        }
    }
}
