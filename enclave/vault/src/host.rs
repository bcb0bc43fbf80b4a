//! Requests to the host's block store, which may answer late, wrongly or never.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
};

use anchorite_protocol::TenantId;
use anchorite_wire::{
    host::{FromGuest, StoreAction},
    link::Outbox,
    socket::Packet,
};
use bytes::Bytes;
use tokio::{
    sync::oneshot,
    time::{self, Instant},
};

pub struct Host {
    outbox: Outbox<FromGuest>,
    last_request: Cell<u64>,
    waiting: RefCell<HashMap<u64, oneshot::Sender<Option<Bytes>>>>,
}

/// Forgets a request when its caller stops waiting.
struct Waiting<'a>(&'a Host, u64);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.waiting.borrow_mut().remove(&self.1);
    }
}

impl Host {
    pub fn new(outbox: Outbox<FromGuest>) -> Self {
        Self { outbox, last_request: Cell::new(0), waiting: RefCell::default() }
    }

    /// `None` if the store failed or was too slow. A block that it lacks comes back empty.
    pub async fn call(
        &self,
        tenant: TenantId,
        action: StoreAction,
        payload: Bytes,
        deadline: Instant,
    ) -> Option<Bytes> {
        let request = self.last_request.get() + 1;
        self.last_request.set(request);
        let (reply, answer) = oneshot::channel();
        self.waiting.borrow_mut().insert(request, reply);
        let _waiting = Waiting(self, request);
        let exchange = async {
            let message = FromGuest::Store { request, tenant, action };
            self.outbox.send(Packet::with_payload(message, payload)).await.ok()?;
            answer.await.ok()?
        };
        time::timeout_at(deadline, exchange).await.ok()?
    }

    pub fn answer(&self, request: u64, outcome: Option<Bytes>) {
        if let Some(reply) = self.waiting.borrow_mut().remove(&request) {
            let _ = reply.send(outcome);
        }
    }
}
