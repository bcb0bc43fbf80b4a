//! Serves one tenant's cell from guest memory and the host. Every queue here is that tenant's own.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    io,
    os::fd::OwnedFd,
    rc::Rc,
    time::Duration,
};

use anchorite_protocol::TenantId;
use anchorite_wire::{
    blocks::{ACCESS_LIST_NAME, BlockName, FromVault, Slot, StorageReach, ToVault},
    host::StoreAction,
    link::{Link, Outbox},
    socket::Packet,
};
use bytes::Bytes;
use tokio::{
    sync::Semaphore,
    task::{self, JoinSet},
    time::Instant,
};

use crate::{
    host::Host,
    memory::{MemoryTier, cost},
};

/// Reads, and writes, that one tenant may have open at the host.
const WINDOW: usize = 8;
/// Blocks that wait for the host, in bytes. Past this they stay in guest memory alone.
const MAX_UNWRITTEN: u64 = 256 << 20;
/// A restore may take this long, and a little longer for each block that arrives.
const FIRST_READ_WAIT: Duration = Duration::from_secs(2);
const FURTHER_READ_WAIT: Duration = Duration::from_millis(50);
const WRITE_WAIT: Duration = Duration::from_secs(10);
/// After a failed read the host is left alone, so a dead store delays few requests.
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);

pub struct TenantBlocks {
    tenant: TenantId,
    host: Rc<Host>,
    memory: RefCell<MemoryTier>,
    user_totals: RefCell<Bytes>,
    unwritten: Cell<u64>,
    write_slots: Semaphore,
    resting_until: Cell<Instant>,
}

impl TenantBlocks {
    pub fn new(tenant: TenantId, host: Rc<Host>) -> Self {
        Self {
            tenant,
            host,
            memory: RefCell::default(),
            user_totals: RefCell::default(),
            unwritten: Cell::new(0),
            write_slots: Semaphore::new(WINDOW),
            resting_until: Cell::new(Instant::now()),
        }
    }

    pub fn set_quota(&self, bytes: u64) {
        self.memory.borrow_mut().set_quota(bytes);
    }

    pub fn coarse_bytes(&self) -> u64 {
        self.memory.borrow().coarse_bytes()
    }

    /// Ends when the cell has gone and its blocks have been written.
    pub async fn serve(self: Rc<Self>, cell: OwnedFd) -> io::Result<()> {
        let (mut inbox, outbox) = Link::new(cell)?.split::<ToVault, FromVault>(2);
        let mut writes = JoinSet::new();
        while let Ok(Packet { message, payload, .. }) = inbox.receive().await {
            let (request, outcome) = match message {
                ToVault::Put { name, reach } => {
                    self.put(name, payload, reach, &mut writes);
                    continue;
                }
                ToVault::Get { request, names, reach } => {
                    (request, self.get(request, &names, reach, &outbox).await)
                }
                ToVault::Forget { request } => (request, self.forget(&mut writes).await),
                ToVault::Keep { request, slot } => (request, self.keep(slot, payload).await),
                ToVault::Recall { request, slot } => {
                    (request, self.recall(request, slot, &outbox).await)
                }
            };
            let _ = outbox.send(FromVault::Done { request, host_failed: outcome.is_none() }).await;
        }
        self.memory.borrow_mut().remove_where(|reach| reach == StorageReach::Cell);
        writes.join_all().await;
        Ok(())
    }

    fn put(
        self: &Rc<Self>,
        name: BlockName,
        sealed: Bytes,
        reach: StorageReach,
        writes: &mut JoinSet<()>,
    ) {
        self.memory.borrow_mut().insert(name, sealed.clone(), reach);
        while writes.try_join_next().is_some() {}
        // The floor bounds the number of tasks, whatever size a hijacked cell gives its blocks.
        let bytes = cost(&sealed).max(16 << 10);
        if reach == StorageReach::Host && self.unwritten.get() + bytes <= MAX_UNWRITTEN {
            self.unwritten.update(|total| total + bytes);
            let (blocks, deadline) = (self.clone(), Instant::now() + 3 * WRITE_WAIT);
            writes.spawn_local(async move {
                let _slot = blocks.write_slots.acquire().await;
                if Instant::now() < deadline {
                    let wait = Instant::now() + WRITE_WAIT;
                    blocks.host.call(blocks.tenant, StoreAction::Put(name), sealed, wait).await;
                }
                blocks.unwritten.update(|total| total - bytes);
            });
        }
    }

    /// Sends blocks up to the first that nobody has. `None` if the host failed.
    async fn get(
        &self,
        request: u64,
        names: &[BlockName],
        reach: StorageReach,
        cell: &Outbox<FromVault>,
    ) -> Option<()> {
        let started = Instant::now();
        self.memory.borrow_mut().begin_lookup();
        let (mut reads, mut asked) = (VecDeque::new(), 0);
        for (index, name) in names.iter().enumerate() {
            // The window opens with each hit, so a new prompt costs the host one lookup.
            while asked < names.len() && reads.len() < WINDOW.min(index + 1) {
                let deadline = started + FIRST_READ_WAIT + FURTHER_READ_WAIT * asked as u32;
                reads.push_back(task::spawn_local(self.read(names[asked], reach, deadline)));
                asked += 1;
            }
            let Some(sealed) = reads.pop_front()?.await.ok()? else {
                if started >= self.resting_until.get() {
                    self.resting_until.set(Instant::now() + REST_AFTER_FAILURE);
                }
                return None;
            };
            if sealed.is_empty() {
                break;
            }
            self.memory.borrow_mut().offer(*name, &sealed, reach);
            cell.send(Packet::with_payload(FromVault::Block { request }, sealed)).await.ok()?;
        }
        Some(())
    }

    fn read(
        &self,
        name: BlockName,
        reach: StorageReach,
        deadline: Instant,
    ) -> impl Future<Output = Option<Bytes>> + use<> {
        let held = self.memory.borrow_mut().get(&name);
        let resting = Instant::now() < self.resting_until.get();
        let (host, tenant) = (self.host.clone(), self.tenant);
        async move {
            match held {
                Some(sealed) => Some(sealed),
                None if reach != StorageReach::Host => Some(Bytes::new()),
                None if resting => None,
                None => host.call(tenant, StoreAction::Get(name), Bytes::new(), deadline).await,
            }
        }
    }

    async fn keep(&self, slot: Slot, sealed: Bytes) -> Option<()> {
        match slot {
            _ if sealed.len() > slot.max_bytes() => None,
            Slot::UserTotals => {
                drop(self.user_totals.replace(sealed));
                Some(())
            }
            Slot::AccessList => {
                let (put, deadline) =
                    (StoreAction::Put(ACCESS_LIST_NAME), Instant::now() + WRITE_WAIT / 2);
                self.host.call(self.tenant, put, sealed, deadline).await.map(drop)
            }
        }
    }

    async fn recall(&self, request: u64, slot: Slot, cell: &Outbox<FromVault>) -> Option<()> {
        let sealed = match slot {
            Slot::UserTotals => self.user_totals.borrow().clone(),
            Slot::AccessList => {
                let (get, deadline) =
                    (StoreAction::Get(ACCESS_LIST_NAME), Instant::now() + FIRST_READ_WAIT);
                self.host.call(self.tenant, get, Bytes::new(), deadline).await?
            }
        };
        cell.send(Packet::with_payload(FromVault::Block { request }, sealed)).await.ok()
    }

    async fn forget(&self, writes: &mut JoinSet<()>) -> Option<()> {
        self.memory.borrow_mut().remove_where(|_| true);
        // A write still under way would outlive the deletion.
        while writes.join_next().await.is_some() {}
        let deadline = Instant::now() + 3 * WRITE_WAIT;
        self.host.call(self.tenant, StoreAction::DeleteAll, Bytes::new(), deadline).await.map(drop)
    }
}
