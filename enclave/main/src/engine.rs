//! The engine's process: maps the weights, and computes at the pace that the supervisor sets.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

use anchorite_engine::{Pace, Settings};
use anchorite_sandbox::Control;
use anchorite_sys::SealedMap;
use anchorite_wire::{
    control::{Cores, EngineStart, Pulse},
    socket::{self, Incoming, Packet},
};

const HEARTBEAT: Duration = Duration::from_millis(100);

pub fn run(control: Control) -> io::Result<()> {
    let control = control.into_socket();
    let Packet { message: start, descriptors, .. } = socket::receive::<EngineStart>(&control)?;
    let [weights, cell] = socket::exactly(descriptors)?;
    let weights = SealedMap::new(weights)?;
    let settings = Settings {
        kv_bytes: start.kv_bytes,
        threads: start.threads.into(),
        export_blocks: start.export_blocks,
    };
    let pace = Supervised { control, incoming: Incoming::default(), cores: 0, said_busy: None };
    anchorite_engine::serve(&weights, settings, cell.into(), pace)
}

struct Supervised {
    control: OwnedFd,
    incoming: Incoming<Cores>,
    cores: u16,
    said_busy: Option<Instant>,
}

impl Pace for Supervised {
    fn checkpoint(&mut self) -> usize {
        if self.said_busy.is_none_or(|time| time.elapsed() > HEARTBEAT) {
            self.said_busy = Some(Instant::now());
            let _ = socket::send(&self.control, Pulse::Busy);
        }
        // An error is no news, or a supervisor that is about to end this process.
        while let Ok(packet) = self.incoming.read(self.control.as_fd(), self.cores == 0) {
            self.cores = packet.message.0;
        }
        self.cores.max(1).into()
    }

    fn rest(&mut self) {
        if self.said_busy.take().is_some() {
            let _ = socket::send(&self.control, Pulse::Resting);
        }
    }
}
