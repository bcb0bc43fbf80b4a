//! Carries KV blocks between engine and vault, sealing on the way out and opening on the way in.
//! Whatever goes wrong here is a miss.

use std::{
    cell::{Cell, RefCell},
    io,
    os::fd::OwnedFd,
    rc::Rc,
    time::Duration,
};

use anchorite_protocol::BlockCounts;
use anchorite_wire::{
    blocks::{BlockName, FromVault, Slot, StorageReach, ToVault},
    engine::{BlockKey, JobId, ToEngine},
    link::{Inbox, Link, Outbox},
    socket::Packet,
};
use bytes::Bytes;
use tokio::{sync::Mutex, time};

use crate::{CellState, lease::with_sealer};

/// Sealing shares a task with the token stream, so it never waits long for the vault.
const PUT_WAIT: Duration = Duration::from_millis(200);
/// Longer than the vault's own patience with the host.
const READ_WAIT: Duration = Duration::from_secs(10);
/// How long a restore waits behind the tenant's others, or behind a deletion.
const TURN_WAIT: Duration = Duration::from_secs(3);
const DELETE_WAIT: Duration = Duration::from_secs(90);

pub struct Blocks {
    outbox: Outbox<ToVault>,
    /// Held from a request to its `Done`.
    inbox: Mutex<Inbox<FromVault>>,
    last_request: Cell<u64>,
    congested: Cell<bool>,
    counts: RefCell<BlockCounts>,
}

enum Reply {
    Block(Bytes),
    Done { failed: bool },
}

impl Blocks {
    pub fn new(vault: OwnedFd) -> io::Result<Self> {
        let (inbox, outbox) = Link::new(vault)?.split(16);
        let (last_request, congested, counts) = Default::default();
        Ok(Self { outbox, inbox: Mutex::new(inbox), last_request, congested, counts })
    }

    pub fn counts(&self) -> BlockCounts {
        *self.counts.borrow()
    }

    pub fn is_waiting(&self) -> bool {
        self.inbox.try_lock().is_err()
    }

    pub async fn flush(&self) {
        self.outbox.flush().await;
    }

    pub async fn delete_all(&self) -> bool {
        let mut inbox = self.inbox.lock().await;
        self.ask(|request| ToVault::Forget { request }).await;
        matches!(self.reply(&mut inbox, DELETE_WAIT).await, Reply::Done { failed: false })
    }

    /// Waits until the vault has it, so that KV blocks never queue behind many of these.
    pub async fn put(&self, name: BlockName, reach: StorageReach, sealed: Vec<u8>) -> Option<()> {
        let put = async {
            self.outbox
                .send(Packet::with_payload(ToVault::Put { name, reach }, sealed))
                .await
                .ok()?;
            self.flush().await;
            Some(())
        };
        time::timeout(READ_WAIT, put).await.ok()?
    }

    /// Gives `take` these blocks, up to the first that is missing.
    pub async fn read(
        &self,
        names: Vec<BlockName>,
        reach: StorageReach,
        mut take: impl FnMut(Bytes),
    ) {
        let mut inbox = self.inbox.lock().await;
        self.ask(|request| ToVault::Get { request, names, reach }).await;
        while let Reply::Block(sealed) = self.reply(&mut inbox, READ_WAIT).await {
            take(sealed);
        }
    }

    /// `None` unless it was kept.
    pub async fn keep(&self, slot: Slot, sealed: Vec<u8>) -> Option<()> {
        let mut inbox = self.inbox.lock().await;
        self.ask(|request| Packet::with_payload(ToVault::Keep { request, slot }, sealed)).await;
        matches!(self.reply(&mut inbox, READ_WAIT).await, Reply::Done { failed: false })
            .then_some(())
    }

    /// Empty if nothing is kept, and `None` if that is not known.
    pub async fn recall(&self, slot: Slot) -> Option<Bytes> {
        let mut inbox = self.inbox.lock().await;
        self.ask(|request| ToVault::Recall { request, slot }).await;
        let Reply::Block(sealed) = self.reply(&mut inbox, READ_WAIT).await else { return None };
        self.reply(&mut inbox, READ_WAIT).await;
        Some(sealed)
    }

    async fn ask<M: Into<Packet<ToVault>>>(&self, message: impl FnOnce(u64) -> M) {
        self.last_request.update(|request| request + 1);
        let _ = time::timeout(READ_WAIT, self.outbox.send(message(self.last_request.get()))).await;
    }

    /// Skips what is left of the answers to requests that were given up.
    async fn reply(&self, inbox: &mut Inbox<FromVault>, wait: Duration) -> Reply {
        let current = self.last_request.get();
        while let Ok(Ok(packet)) = time::timeout(wait, inbox.receive()).await {
            match packet.message {
                FromVault::Block { request } if request == current => {
                    return Reply::Block(packet.payload);
                }
                FromVault::Done { request, host_failed: failed } if request == current => {
                    return Reply::Done { failed };
                }
                _ => {}
            }
        }
        Reply::Done { failed: true }
    }
}

pub async fn store(cell: &CellState, model: usize, block: &BlockKey, plain: &[u8]) -> Option<()> {
    let (name, sealed) = with_sealer(cell, model, |sealer| {
        sealer.owns(block).then(|| Some((sealer.name(block), sealer.seal(block, plain)?)))?
    })?;
    let blocks = &cell.blocks;
    let packet = Packet::with_payload(ToVault::Put { name, reach: cell.lease.reach() }, sealed);
    let sent = match blocks.congested.get() {
        true => blocks.outbox.try_send(packet).is_ok(),
        false => matches!(time::timeout(PUT_WAIT, blocks.outbox.send(packet)).await, Ok(Ok(()))),
    };
    blocks.congested.set(!sent);
    blocks.counts.borrow_mut().sealed += u64::from(sent);
    Some(())
}

/// Gives the engine the blocks that it wants, up to the first that does not open.
pub async fn restore(
    cell: Rc<CellState>,
    model: usize,
    engine: Outbox<ToEngine>,
    job: JobId,
    wanted: Vec<BlockKey>,
) {
    let blocks = &cell.blocks;
    let Ok(mut inbox) = time::timeout(TURN_WAIT, blocks.inbox.lock()).await else {
        blocks.counts.borrow_mut().missed += wanted.len() as u64;
        return drop(engine.send(ToEngine::RestoreEnded(job)).await);
    };
    let began = time::Instant::now();
    let names =
        with_sealer(&cell, model, |sealer| wanted.iter().map(|block| sealer.name(block)).collect());
    blocks.ask(|request| ToVault::Get { request, names, reach: cell.lease.reach() }).await;

    let mut reply = blocks.reply(&mut inbox, READ_WAIT).await;
    let mut restored = 0;
    while let (Reply::Block(sealed), Some(block)) = (&mut reply, wanted.get(restored)) {
        let sealed = Vec::from(std::mem::take(sealed));
        let Some(plain) = with_sealer(&cell, model, |sealer| sealer.open(block, sealed)) else {
            blocks.counts.borrow_mut().rejected += 1;
            break;
        };
        if engine.send(Packet::with_payload(ToEngine::Restored(job), plain)).await.is_err() {
            break;
        }
        // One block of plaintext at a time, however far the engine lags.
        engine.flush().await;
        restored += 1;
        reply = blocks.reply(&mut inbox, READ_WAIT).await;
    }
    cell.models.served[model].restore_cost.record(restored, began.elapsed());
    blocks.counts.borrow_mut().restored += restored as u64;
    blocks.counts.borrow_mut().missed += (wanted.len() - restored) as u64;
    let _ = engine.send(ToEngine::RestoreEnded(job)).await;
    drop((engine, wanted));

    while let Reply::Block(_) = reply {
        reply = blocks.reply(&mut inbox, READ_WAIT).await;
    }
    blocks.counts.borrow_mut().store_failures +=
        u64::from(matches!(reply, Reply::Done { failed: true }));
    cell.stack_used.notify_one();
}
