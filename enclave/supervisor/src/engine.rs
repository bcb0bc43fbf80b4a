//! Leases engines to cells: a bounded number, in order of asking, each a new process.

use std::{os::fd::OwnedFd, time::Duration};

use anchorite_wire::{
    control::{EngineStart, Pulse, Role, ToCell, Urgency},
    host::{Fault, Tenant},
    link::{Link, Outbox},
    rate::Bucket,
    socket::{self, Packet},
};
use anyhow::Result;
use tokio::{
    sync::{Semaphore, SemaphorePermit, mpsc, watch},
    time::{self, Instant},
};

use crate::{
    Appliance,
    backoff::Backoff,
    child::{Child, Post, fault_of},
};

/// What an engine may map beyond its KV quota: activations, logits, and stacks for each thread.
const WORKING_MEMORY: u64 = 1 << 30;
const THREAD_MEMORY: u64 = 16 << 20;
/// How long a released engine has to wipe its memory and exit.
const EXIT_WAIT: Duration = Duration::from_millis(100);

pub enum Request {
    Want,
    Release,
    Silent,
}

pub struct Leases {
    free: Semaphore,
    waiting: watch::Sender<usize>,
}

struct InQueue<'a>(&'a Leases);

impl Drop for InQueue<'_> {
    fn drop(&mut self) {
        self.0.waiting.send_modify(|waiting| *waiting -= 1);
    }
}

impl Leases {
    pub fn new(engines: u16) -> Self {
        Self { free: Semaphore::new(engines.into()), waiting: watch::Sender::new(0) }
    }

    async fn acquire(&self) -> Option<SemaphorePermit<'_>> {
        if let Ok(permit) = self.free.try_acquire() {
            return Some(permit);
        }
        self.waiting.send_modify(|waiting| *waiting += 1);
        let _in_queue = InQueue(self);
        self.free.acquire().await.ok()
    }

    /// Returns at `time`, or as soon after it as a tenant is waiting.
    async fn wanted_after(&self, time: Instant) {
        time::sleep_until(time).await;
        let _ = self.waiting.subscribe().wait_for(|waiting| *waiting > 0).await;
    }
}

/// Gives a cell one engine at a time. Returns only if the cell asks out of turn.
pub async fn serve(
    appliance: &Appliance,
    tenant: Tenant,
    cell: Outbox<ToCell>,
    mut requests: mpsc::Receiver<Request>,
) {
    let mut backoff = Backoff::new(appliance.setup.timers.max_backoff);
    while let Some(Request::Want) = requests.recv().await {
        backoff.wait().await;
        let permit = appliance.leases.acquire().await;
        let mut lease = Lease {
            appliance,
            tenant,
            cell: &cell,
            requests: &mut requests,
            last_word: Some(Request::Silent),
        };
        if let Err(fault) = lease.run().await {
            appliance.fault(Role::Engine, Some(tenant.public_key.tenant_id()), fault);
            backoff.failed(Instant::now());
        }
        drop(permit);
        let mut last_word = lease.last_word;
        while matches!(last_word, Some(Request::Silent)) {
            last_word = requests.recv().await;
        }
        if !matches!(last_word, Some(Request::Release)) {
            return;
        }
    }
}

struct Lease<'a> {
    appliance: &'a Appliance,
    tenant: Tenant,
    cell: &'a Outbox<ToCell>,
    requests: &'a mut mpsc::Receiver<Request>,
    /// The request that ended the lease, or `Silent` if the cell has yet to release it.
    last_word: Option<Request>,
}

impl Lease<'_> {
    async fn run(&mut self) -> Result<(), Fault> {
        // The cell gets its end first. If the start fails, it reads that as a crash.
        let (cell_end, engine_end) =
            socket::wide_pair().map_or((None, None), |(a, b)| (Some(a), Some(b)));
        let _ = self
            .cell
            .send(Packet::with_descriptors(ToCell::Engine, Vec::from_iter(cell_end)))
            .await;
        let (mut process, link) =
            self.start(engine_end.ok_or(Fault::Crashed)?).await.or(Err(Fault::Crashed))?;
        let outcome = self.watch(process.pid, link).await;
        // The cell and this task each learn of an engine's end by themselves, in either order.
        match (outcome, process.end(EXIT_WAIT).await) {
            (Ok(()) | Err(Fault::Crashed), Some(status)) => {
                status.success().then_some(()).ok_or(Fault::Crashed)
            }
            (outcome, _) => outcome,
        }
    }

    async fn start(&self, cell: OwnedFd) -> Result<(Child, Link)> {
        let (quota, threads) = (self.tenant.quota, self.appliance.setup.threads);
        let memory =
            quota.kv_bytes.saturating_add(WORKING_MEMORY + THREAD_MEMORY * u64::from(threads));
        let tenant = Some(self.tenant.public_key.tenant_id());
        let post =
            Post { role: Role::Engine, tenant, memory_bytes: Some(memory), weight: quota.weight };
        let (process, link) = self.appliance.spawner.start(post).await?;
        let start = EngineStart {
            kv_bytes: quota.kv_bytes,
            threads,
            export_blocks: quota.sealed_bytes > 0,
        };
        link.send(Packet::with_descriptors(
            start,
            [self.appliance.model.weights.try_clone()?, cell],
        ))
        .await?;
        Ok((process, link))
    }

    async fn watch(&mut self, pid: u32, link: Link) -> Result<(), Fault> {
        let (timers, started) = (self.appliance.setup.timers, Instant::now());
        let (mut inbox, outbox) = link.split(16);
        let seat = self.appliance.cores.seat(pid, self.tenant.quota.weight, outbox);
        let mut pulses = Bucket::new(2000, Duration::from_secs(1), started.into_std());
        let (mut heard, mut asked, mut next_demand) = (started, None, started);
        loop {
            tokio::select! {
                biased;
                request = self.requests.recv() => match request {
                    Some(Request::Silent) if heard.elapsed() < timers.hang / 2 => {}
                    Some(Request::Silent) => return Err(Fault::Hung),
                    request => {
                        self.last_word = request;
                        return Ok(());
                    }
                },
                () = self.appliance.leases.wanted_after(next_demand) => {
                    let (urgency, next) = match asked {
                        None => (Urgency::WhenIdle, started + timers.engine_lease),
                        Some(Urgency::WhenIdle) => (Urgency::Now, Instant::now() + timers.engine_grace),
                        Some(Urgency::Now) => return Err(Fault::Overstayed),
                    };
                    (asked, next_demand) = (Some(urgency), next);
                    let _ = self.cell.post(ToCell::Yield(urgency));
                }
                packet = inbox.receive() => {
                    let pulse: Pulse = packet.map_err(|error| fault_of(&error))?.message;
                    heard = Instant::now();
                    seat.set_busy(pulse == Pulse::Busy);
                    if !pulses.take(heard.into_std()) {
                        time::sleep(Duration::from_millis(1)).await;
                    }
                }
            }
        }
    }
}
