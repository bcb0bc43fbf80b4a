//! The cell's time. The host sets the guest's clock, so this one never falls below a time that the
//! root has signed, or a gateway that has not been revoked. A member's word does not count.

use std::{
    cell::{Cell, RefCell},
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use anchorite_protocol::{AccessList, Credential, Role, RootSigned};
use anchorite_wire::{control::FromCell, link::Outbox};

/// A time, running on from when it was seen.
#[derive(Clone, Copy)]
struct Floor(u64, Instant);

impl Floor {
    fn now(self) -> u64 {
        self.0.saturating_add(self.1.elapsed().as_secs())
    }
}

pub struct Clock {
    latest_signed: Cell<u64>,
    by_root: Cell<Floor>,
    /// Apart, so that a thief's time ends with its credential.
    by_gateway: RefCell<Option<(Floor, RootSigned<Credential>)>>,
    supervisor: Outbox<FromCell>,
}

impl Clock {
    pub fn new(floor: u64, supervisor: Outbox<FromCell>) -> Self {
        let by_root = Cell::new(Floor(floor, Instant::now()));
        Self {
            latest_signed: Cell::new(floor),
            by_root,
            by_gateway: RefCell::default(),
            supervisor,
        }
    }

    /// Unix seconds.
    pub fn now(&self) -> u64 {
        let by_gateway = self.by_gateway.borrow().as_ref().map_or(0, |(floor, _)| floor.now());
        self.without_gateways().max(by_gateway)
    }

    /// A time that no stolen gateway can have put forward.
    pub fn without_gateways(&self) -> u64 {
        let system = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        system.max(self.by_root.get().now())
    }

    pub fn root_signed(&self, time: u64) {
        if time > self.latest_signed.get() {
            self.latest_signed.set(time);
            self.by_root.update(|floor| {
                if time > floor.now() { Floor(time, Instant::now()) } else { floor }
            });
            let _ = self.supervisor.try_send(FromCell::Clock(time));
        }
    }

    /// The holder of a credential that is not revoked has signed this time.
    pub fn holder_signed(&self, credential: &RootSigned<Credential>, time: u64) {
        self.root_signed(credential.issued);
        if credential.role == Role::Gateway
            && (self.now().saturating_add(1)..credential.expires).contains(&time)
        {
            self.by_gateway.replace(Some((Floor(time, Instant::now()), credential.clone())));
        }
    }

    pub fn heed(&self, list: &AccessList) {
        self.root_signed(list.issued);
        self.by_gateway.borrow_mut().take_if(|(_, gateway)| list.revokes_credential(gateway));
    }
}
