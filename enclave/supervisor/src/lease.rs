//! Assigns engines to cells: a bounded number, in order of asking, and for a limited time while
//! others wait. Each lease is a process that has served nobody, or a lane of the pooled engine.

use std::{os::fd::OwnedFd, rc::Rc};

use anchorite_protocol::Device;
use anchorite_wire::{
    control::{ToCell, Urgency},
    host::{Fault, Quota, Tenant},
    link::Outbox,
    role::Role,
    socket::{self, Packet},
    status::EngineState,
};
use anyhow::Result;
use rustix::net::{self, Shutdown};
use tokio::{
    sync::{Semaphore, SemaphorePermit, mpsc, watch},
    time::{self, Instant},
};

use crate::{
    Appliance,
    backoff::Backoff,
    engine::{EngineProcess, EngineSize, Owner, WeightGuard},
    gpu::GpuReservation,
    model::SealedModel,
    roster::Record,
};

pub enum Request {
    Want,
    Release,
    Silent,
}

pub struct EngineLeases {
    free: Semaphore,
    waiting: watch::Sender<usize>,
}

struct InQueue<'a>(&'a EngineLeases);

impl Drop for InQueue<'_> {
    fn drop(&mut self) {
        self.0.waiting.send_modify(|waiting| *waiting -= 1);
    }
}

impl EngineLeases {
    pub fn new(engines: u16) -> Self {
        Self { free: Semaphore::new(engines.into()), waiting: watch::Sender::new(0) }
    }

    async fn acquire(&self) -> Option<SemaphorePermit<'_>> {
        if let Ok(permit) = self.free.try_acquire() {
            return Some(permit);
        }
        let _in_queue = self.queue();
        self.free.acquire().await.ok()
    }

    /// Counts the caller as waiting. While anyone waits, cells that have an engine are asked to
    /// release it.
    fn queue(&self) -> InQueue<'_> {
        self.waiting.send_modify(|waiting| *waiting += 1);
        InQueue(self)
    }

    async fn unwanted(&self) {
        let _ = self.waiting.subscribe().wait_for(|waiting| *waiting == 0).await;
    }

    /// Returns at `time`, or as soon after it as a tenant is waiting.
    async fn wanted_after(&self, time: Instant) {
        time::sleep_until(time).await;
        let _ = self.waiting.subscribe().wait_for(|waiting| *waiting > 0).await;
    }
}

/// Gives a cell one engine at a time for the model that it numbers `number`. Returns only if the cell
/// asks out of turn.
pub async fn serve(
    appliance: Rc<Appliance>,
    record: Rc<Record>,
    number: usize,
    cell: Outbox<ToCell>,
    mut requests: mpsc::Receiver<Request>,
) {
    let (appliance, model) = (&appliance, &appliance.models[record.models[number].index]);
    let leases = match &appliance.cpu_leases {
        _ if model.is_pooled_for(&record.tenant()) => &appliance.pooled_leases,
        Some(cpu_leases) if model.device == Device::Cpu => cpu_leases,
        _ => &appliance.leases,
    };
    let mut backoff = Backoff::new(appliance.setup.timers.max_backoff);
    while let Some(Request::Want) = requests.recv().await {
        record.set_engine(number, EngineState::Waiting);
        backoff.wait().await;
        let permit = leases.acquire().await;
        let mut lease = EngineLease {
            appliance,
            leases,
            model,
            number,
            tenant: record.tenant(),
            entry: record.entry.subscribe(),
            cell: &cell,
            requests: &mut requests,
            release: Release::Awaited,
        };
        if let Err(fault) = lease.run(&record).await {
            appliance.fault(Role::Engine, Some(record.id), fault);
            backoff.failed(Instant::now());
        }
        drop(permit);
        record.set_engine(number, EngineState::None);
        let mut release = lease.release;
        while release == Release::Awaited {
            release = Release::after(requests.recv().await);
        }
        if release == Release::OutOfTurn {
            return;
        }
    }
}

/// Whether the cell has given its engine back, as it must before it asks for another.
#[derive(Clone, Copy, PartialEq)]
enum Release {
    Awaited,
    Done,
    /// It asked for another first, or has gone.
    OutOfTurn,
}

impl Release {
    fn after(request: Option<Request>) -> Self {
        match request {
            Some(Request::Silent) => Self::Awaited,
            Some(Request::Release) => Self::Done,
            Some(Request::Want) | None => Self::OutOfTurn,
        }
    }
}

/// A second handle on an engine's link to a cell. Dropping it shuts the link down, even if both
/// processes keep their ends.
struct LinkGuard(OwnedFd);

impl Drop for LinkGuard {
    fn drop(&mut self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

struct EngineLease<'a> {
    appliance: &'a Rc<Appliance>,
    leases: &'a EngineLeases,
    model: &'a SealedModel,
    /// What the cell calls that model.
    number: usize,
    /// As it was when the lease began.
    tenant: Tenant,
    entry: watch::Receiver<Tenant>,
    cell: &'a Outbox<ToCell>,
    requests: &'a mut mpsc::Receiver<Request>,
    release: Release,
}

impl EngineLease<'_> {
    async fn run(&mut self, record: &Record) -> Result<(), Fault> {
        // A GPU takes seconds to start, and the cell's hang timer runs from when it gets its end.
        let engine = self.engine().await;
        record.set_engine(self.number, EngineState::Leased);
        // If the start failed, the cell reads that as a crash.
        let (cell_end, engine_end) = match socket::wide_pair() {
            Ok((cell_end, engine_end)) => (vec![cell_end], Ok(LinkGuard(engine_end))),
            Err(cause) => (Vec::new(), Err(cause)),
        };
        let _ =
            self.cell.send(Packet::with_descriptors(ToCell::Engine(self.number), cell_end)).await;
        let failed = |cause| self.appliance.start_failed(Role::Engine, cause);
        let link_guard = engine_end.map_err(|cause| failed(cause.into()))?;
        let engine = engine.map_err(failed)?;
        let mut weight_guard = engine
            .join(&self.tenant, Owner::of(&self.tenant, self.model), &link_guard.0)
            .await
            .map_err(failed)?;
        let outcome = self.watch(&engine, &mut weight_guard).await;
        drop((weight_guard, link_guard));
        // The cell and this task each learn of an engine's end by themselves, in either order.
        outcome.and(engine.leave().await)
    }

    async fn engine(&self) -> Result<Rc<EngineProcess>> {
        if !self.model.is_pooled_for(&self.tenant) {
            return self.unused_engine().await;
        }
        let mut current = self.appliance.pooled_engines[self.model.index].lock().await;
        if let Some(gpu) = &self.appliance.gpu {
            // Or pooled tenants could keep their engine for ever, while others wait for its room.
            gpu.pool.let_others_pass().await;
        }
        if let Some(engine) = current.upgrade().filter(|engine| engine.is_running()) {
            return Ok(engine);
        }
        let engine = self.unused_engine().await?;
        *current = Rc::downgrade(&engine);
        Ok(engine)
    }

    async fn unused_engine(&self) -> Result<Rc<EngineProcess>> {
        let Self { appliance, model, tenant, .. } = self;
        let size = EngineSize::of(appliance, tenant, model);
        let (spare, owner) = (&appliance.spares[model.index], Some(Owner::of(tenant, model)));
        let engine = match spare.take(size).await {
            Some(engine) => engine,
            None => {
                EngineProcess::start(appliance, model, size, self.reservation().await, owner)
                    .await?
            }
        };
        spare.replace(size);
        Ok(engine)
    }

    /// Reserves memory on the GPU, if the model runs there. While this waits, both tenants' own engines and the
    /// pooled one are asked to make room.
    async fn reservation(&self) -> Option<GpuReservation> {
        let Appliance { gpu, leases, pooled_leases, .. } = &**self.appliance;
        let (gpu, waiting) = (gpu.as_ref()?, || (leases.queue(), pooled_leases.queue()));
        Some(gpu.pool.acquire(gpu.bytes_for(&self.tenant, self.model)?, waiting).await)
    }

    async fn watch(
        &mut self,
        engine: &EngineProcess,
        weight_guard: &mut WeightGuard<'_>,
    ) -> Result<(), Fault> {
        let (timers, started) = (self.appliance.setup.timers, Instant::now());
        let (mut asked, mut next_demand) = (None, started);
        let fixed_for_an_engine = |quota: Quota| {
            (quota.kv_bytes, quota.adapter_bytes, quota.engine_bytes, quota.sealed_bytes > 0)
        };
        let mut outdated = false;
        loop {
            tokio::select! {
                outcome = engine.ended() => return outcome,
                request = self.requests.recv() => match request {
                    Some(Request::Silent) => engine.end_if_silent_for(timers.hang / 2),
                    request => {
                        self.release = Release::after(request);
                        return Ok(());
                    }
                },
                () = self.leases.wanted_after(next_demand) => {
                    let (urgency, next) = match asked {
                        None => (Urgency::WhenIdle, started + timers.engine_lease),
                        Some(Urgency::WhenIdle) => (Urgency::Now, Instant::now() + timers.engine_grace),
                        Some(Urgency::Now) => return Err(Fault::Overstayed),
                    };
                    (asked, next_demand) = (Some(urgency), next);
                    let _ = self.cell.try_send(ToCell::Yield(self.number, asked));
                }
                Ok(()) = self.entry.changed() => {
                    let quota = self.entry.borrow().quota;
                    weight_guard.set_weight(quota.weight);
                    // What runs finishes here, and the next request gets an engine of the new size.
                    if fixed_for_an_engine(quota) != fixed_for_an_engine(self.tenant.quota) && !outdated {
                        (outdated, asked) = (true, Some(Urgency::Now));
                        next_demand = Instant::now() + timers.engine_grace;
                        let _ = self.cell.try_send(ToCell::Yield(self.number, asked));
                    }
                }
                () = self.leases.unwanted(), if asked.is_some() && !outdated => {
                    (asked, next_demand) = (None, started);
                    let _ = self.cell.try_send(ToCell::Yield(self.number, None));
                }
            }
        }
    }
}
