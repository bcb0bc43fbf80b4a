//! One engine's process, from its start until the last lease lets go of it.

use std::{os::fd::OwnedFd, rc::Rc, time::Duration};

use anchorite_protocol::TenantId;
use anchorite_wire::{
    control::{EngineActivity, EngineStart, Join, SPARE_LABEL},
    host::{Fault, Report, StartFailure, Tenant},
    link::{Inbox, Link},
    rate::Bucket,
    role::Role,
    socket::{self, Packet},
};
use anyhow::{Context, Result};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task,
    time::{self, Instant},
};

use crate::{
    Appliance,
    child::{Child, fault_of},
    cores::CoreShare,
    gpu::GpuReservation,
    model::SealedModel,
    spec::ChildSpec,
};

/// What an engine may map beyond its KV quota: activations, logits, and stacks for each thread.
const WORKING_MEMORY: u64 = 1 << 30;
const THREAD_MEMORY: u64 = 16 << 20;
/// How long a released engine has to wipe its memory and exit.
const EXIT_WAIT: Duration = Duration::from_millis(100);
/// On a GPU the wipe waits behind other contexts' steps.
const GPU_EXIT_WAIT: Duration = Duration::from_secs(5);

/// All that is fixed when an engine starts.
#[derive(Clone, Copy, PartialEq)]
pub struct EngineSize {
    lanes: u16,
    lane_bytes: u64,
    adapter_bytes: u64,
    resident_bytes: Option<u64>,
    pub gpu_bytes: Option<u64>,
}

impl EngineSize {
    pub fn of(appliance: &Appliance, tenant: &Tenant, model: &SealedModel) -> Self {
        let (setup, quota) = (&appliance.setup, tenant.quota);
        let (lanes, lane_bytes, adapter_bytes, resident_bytes) = match model.is_pooled_for(tenant) {
            true => (setup.pooled_lanes, setup.pooled_lane_bytes, 0, None),
            false => (1, quota.kv_bytes, quota.adapter_bytes, quota.engine_bytes),
        };
        let gpu_bytes = appliance.gpu.as_ref().and_then(|gpu| gpu.bytes_for(tenant, model));
        Self { lanes, lane_bytes, adapter_bytes, resident_bytes, gpu_bytes }
    }
}

/// The one tenant that an engine serves, or `None` for the pooled engine.
#[derive(Clone, Copy)]
pub struct Owner(Option<TenantId>);

impl Owner {
    pub fn of(tenant: &Tenant, model: &SealedModel) -> Self {
        Self((!model.is_pooled_for(tenant)).then(|| tenant.public_key.tenant_id()))
    }

    fn label(self) -> Option<String> {
        self.0.map(|tenant| tenant.to_string())
    }
}

enum Order {
    /// The first says whose engine it is.
    Serve(Owner),
    /// Changes the engine's share of the cores.
    AddWeight(i32),
    EndIfSilentFor(Duration),
}

/// Dropping the last handle ends the process.
pub struct EngineProcess {
    join_socket: Link,
    orders: mpsc::UnboundedSender<Order>,
    outcome: watch::Receiver<Option<Result<(), Fault>>>,
}

/// Adds a tenant's scheduling weight to its engine's, until it is dropped.
pub struct WeightGuard<'a>(&'a EngineProcess, i32);

impl WeightGuard<'_> {
    pub fn set_weight(&mut self, weight: u8) {
        let change = i32::from(weight) - self.1;
        self.1 = weight.into();
        let _ = self.0.orders.send(Order::AddWeight(change));
    }
}

impl Drop for WeightGuard<'_> {
    fn drop(&mut self) {
        self.set_weight(0);
    }
}

impl EngineProcess {
    /// With a reservation it is on the GPU, and this returns only once CUDA has started and the sandbox
    /// has closed behind it. Without an owner it is a spare, and gets no cores until its first `join`.
    pub async fn start(
        appliance: &Rc<Appliance>,
        model: &SealedModel,
        EngineSize { lanes, lane_bytes, adapter_bytes, resident_bytes, .. }: EngineSize,
        reservation: Option<GpuReservation>,
        owner: Option<Owner>,
    ) -> Result<Rc<Self>> {
        let threads = appliance.setup.threads;
        let working =
            model.weight_bytes + WORKING_MEMORY + THREAD_MEMORY * u64::from(threads + 2 * lanes);
        let quotas = lane_bytes.saturating_mul(lanes.into()).saturating_add(adapter_bytes);
        let mut spec = ChildSpec {
            label: owner.map_or(Some(SPARE_LABEL.into()), Owner::label),
            memory_bytes: Some(quotas.saturating_add(working)),
            resident_bytes,
            ..Role::Engine.into()
        };
        let (join_socket, far_join_socket) = socket::pair()?;
        let mut descriptors = vec![far_join_socket, model.weights.try_clone()?];
        if let Some((gpu, reservation)) = appliance.gpu.as_ref().zip(reservation.as_ref()) {
            spec = gpu.on_device(spec, reservation, model);
            descriptors.extend(gpu.shared_copy(model).map(OwnedFd::try_clone).transpose()?);
        }
        let index = model.index;
        let (process, link) = appliance.spawner.start(spec).await?;
        let start = EngineStart {
            kind: model.listing.kind,
            device: model.device,
            threads,
            lanes,
            lane_bytes,
            adapter_bytes,
            is_spare: owner.is_none(),
        };
        link.send(Packet::with_descriptors(start, descriptors)).await?;

        let ((orders, received), (finished, outcome)) =
            (mpsc::unbounded_channel(), watch::channel(None));
        let (appliance, join_socket) = (appliance.clone(), Link::new(join_socket)?);
        let (ready, started) = oneshot::channel();
        task::spawn_local(async move {
            let engine = Started { process, link, reservation, model: &appliance.models[index] };
            finished.send(Some(monitor(&appliance, engine, ready, received).await))
        });
        started.await.context("the GPU did not start")?;
        Ok(Rc::new(Self { join_socket, orders, outcome }))
    }

    pub async fn join(
        &self,
        tenant: &Tenant,
        owner: Owner,
        cell: &OwnedFd,
    ) -> Result<WeightGuard<'_>> {
        let Tenant { quota, terms, .. } = tenant;
        let join = Join {
            kv_bytes: quota.kv_bytes,
            adapter_bytes: owner.0.map_or(0, |_| quota.adapter_bytes),
            export_blocks: quota.sealed_bytes > 0,
            retention: terms.retention(),
            label: owner.label().unwrap_or_default(),
        };
        let _ = self.orders.send(Order::Serve(owner));
        let mut weight_guard = WeightGuard(self, 0);
        weight_guard.set_weight(quota.weight);
        self.join_socket.send(Packet::with_descriptors(join, [cell.try_clone()?])).await?;
        Ok(weight_guard)
    }

    pub fn is_running(&self) -> bool {
        self.outcome.borrow().is_none()
    }

    pub fn end_if_silent_for(&self, time: Duration) {
        let _ = self.orders.send(Order::EndIfSilentFor(time));
    }

    pub fn ended(&self) -> impl Future<Output = Result<(), Fault>> + use<> {
        let mut outcome = self.outcome.clone();
        async move {
            outcome
                .wait_for(Option::is_some)
                .await
                .ok()
                .and_then(|outcome| *outcome)
                .unwrap_or(Ok(()))
        }
    }

    /// The last to leave waits for the process to end.
    pub async fn leave(self: Rc<Self>) -> Result<(), Fault> {
        let ended = self.ended();
        if Rc::into_inner(self).is_some() { ended.await } else { Ok(()) }
    }
}

struct Started<'a> {
    process: Child,
    link: Link,
    reservation: Option<GpuReservation>,
    model: &'a SealedModel,
}

/// Watches the process until it ends. The reservation is kept that long, since only then is the
/// GPU's memory free.
async fn monitor(
    appliance: &Appliance,
    Started { mut process, link, reservation, model }: Started<'_>,
    mut ready: oneshot::Sender<()>,
    mut orders: mpsc::UnboundedReceiver<Order>,
) -> Result<(), Fault> {
    let life = async {
        if let Some((gpu, reservation)) = appliance.gpu.as_ref().zip(reservation.as_ref()) {
            tokio::select! {
                started = gpu.engine_started(&link, reservation, model) => started.map_err(|cause| {
                    appliance.report(Report::StartFailed(StartFailure::Gpu(format!("{cause:#}"))));
                    Fault::Crashed
                })?,
                () = ready.closed() => return Ok(()),
            };
        }
        let _ = ready.send(());
        let (mut activities, grants) = link.split(16);
        let tenant = tokio::select! {
            biased;
            order = orders.recv() => match order {
                Some(Order::Serve(Owner(tenant))) => tenant,
                _ => return Ok(()),
            },
            // An engine without work has nothing to say.
            packet = activities.receive() => return Err(packet.err().as_ref().map_or(Fault::Strayed, fault_of)),
        };
        // An engine on the GPU is neither granted cores nor stopped: the driver shares out its time.
        let core_share =
            reservation.is_none().then(|| appliance.cores.add_engine(process.pid, tenant, grants));
        listen(&process, core_share, activities, orders).await
    };
    let outcome = life.await;
    let wait = if reservation.is_some() && outcome.is_ok() { GPU_EXIT_WAIT } else { EXIT_WAIT };
    match (outcome, process.end(wait).await) {
        (Ok(()) | Err(Fault::Crashed), Some(status)) => {
            status.success().then_some(()).ok_or(Fault::Crashed)
        }
        (outcome, _) => outcome,
    }
}

async fn listen(
    process: &Child,
    core_share: Option<CoreShare<'_>>,
    mut activities: Inbox<EngineActivity>,
    mut orders: mpsc::UnboundedReceiver<Order>,
) -> Result<(), Fault> {
    let (mut heard, mut weight) = (Instant::now(), 0);
    let mut allowance = Bucket::new(2000, Duration::from_secs(1), heard.into_std());
    loop {
        tokio::select! {
            biased;
            order = orders.recv() => match order {
                Some(Order::AddWeight(change)) => {
                    weight += change;
                    core_share.iter().for_each(|core_share| core_share.set_weight(weight));
                    process.set_weight(weight);
                }
                Some(Order::EndIfSilentFor(time)) if heard.elapsed() >= time => return Err(Fault::Hung),
                Some(Order::EndIfSilentFor(_) | Order::Serve(_)) => {}
                None => return Ok(()),
            },
            packet = activities.receive() => {
                let activity = packet.map_err(|error| fault_of(&error))?.message;
                core_share.iter().for_each(|core_share| core_share.record_activity(activity));
                heard = Instant::now();
                if !allowance.take(heard.into_std()) {
                    time::sleep(Duration::from_millis(1)).await;
                }
            }
        }
    }
}
