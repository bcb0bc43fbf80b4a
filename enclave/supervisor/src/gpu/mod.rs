//! The GPU as the supervisor knows it: through NVML, and through children that open it. This
//! process makes no call into CUDA.

mod holder;
mod pool;

use std::{
    collections::BTreeMap, convert::Infallible, os::fd::OwnedFd, rc::Rc, sync::Arc, time::Duration,
};

use anchorite_attester::{Card, Target};
use anchorite_protocol::{Device, Isolation, SandboxLayer};
use anchorite_wire::{
    frame::Message,
    gpu::{Compute, Driver, Found, GpuAccess, Memory, Probe, Started},
    host::{RosterRefusal, Setup, Tenant},
    link::Link,
    role::Role,
    socket::Packet,
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use holder::Holder;
use pool::{Pool, Slot};
use tokio::{
    task::{self, JoinSet},
    time,
};

use crate::{
    child::{Child, Spawner},
    model::SealedModel,
    spec::{ChildSpec, GpuSpec},
};

pub use pool::GpuReservation;

/// NVIDIA's limit in confidential mode, where each context needs its own encrypted channels.
const MAX_CONTEXTS: u16 = 18;
/// What a child may have resident beside the sealed weights: the driver, cuBLASLt and buffers.
const HOST_MEMORY: u64 = 4 << 30;
const READY_POLL: Duration = Duration::from_secs(1);

pub struct Gpu {
    driver: Driver,
    card: Arc<Card>,
    /// By the index of each model that runs here.
    models: BTreeMap<usize, Resident>,
    /// Without a holder the last probe stays, so that unified memory never loses its last client. In
    /// confidential mode that would mean a new session with the GPU.
    keeper: Option<(Child, Link)>,
    offers_mig: bool,
    pub pool: Rc<Pool>,
    /// How many engines run at once.
    pub engines: u16,
}

struct Resident {
    holder: Option<Rc<Holder>>,
    memory: Memory,
}

/// Finds the card, and refuses what it does not offer. This needs no model, so it fails early.
pub fn find(driver: &Driver, compute: Compute, attested: Option<&str>) -> Result<Card> {
    let card = Card::find(&driver.libraries, &driver.root, driver.uuid.as_deref())?;
    if let Some(attested) = attested {
        ensure!(
            attested == card.uuid,
            "engines would use {}, but the GPU that attests is {attested}; the simulated platform \
             cannot attest a real GPU, and `attest_gpu = false` serves without evidence",
            card.uuid
        );
    }
    ensure!(
        !card.partitioned || compute == Compute::CudaPrivate,
        "MIG instances cannot share weights; set `gpu.weights` to `private`, or turn MIG off"
    );
    Ok(card)
}

impl Gpu {
    /// Starts the holders if weights are shared, and then a trial engine for each model on each target.
    pub async fn open(
        mut driver: Driver,
        card: Card,
        spawner: &Spawner,
        models: &[SealedModel],
        setup: &Setup,
    ) -> Result<Self> {
        // The loader's cache can name any folder, and a confined process reads only those it is given.
        driver.libraries.extend(card.folder.clone().filter(|it| !driver.libraries.contains(it)));
        let models: Vec<_> = models.iter().filter(|model| model.device == Device::Cuda).collect();
        ensure!(
            !models.is_empty(),
            "`device` is cuda, but embedding and reranking models run on the CPU"
        );
        let (mut holders, starter) =
            (Vec::new(), |model| Starter { driver: &driver, spawner, model });
        for &model in &models {
            holders.push(match (setup.compute, &card.targets[..]) {
                (Compute::CudaShared(interval), [whole]) => {
                    Some(Rc::new(Holder::start(&starter(model), whole, model, interval).await?))
                }
                _ => None,
            });
        }
        // An instance is worth its name only to an engine that has it alone. On a whole GPU, each
        // holder or the probe keeps a context.
        let kept = holders.iter().flatten().count().max(1) as u16;
        let contexts = if card.partitioned { 1 } else { MAX_CONTEXTS - kept };
        let (mut keeper, mut residents) = (None, BTreeMap::new());
        let (lane_bytes, mut free) = (setup.pooled_lane_bytes, vec![0; card.targets.len()]);
        for (model, holder) in models.into_iter().zip(holders) {
            let mut found = Vec::new();
            for (target, free) in card.targets.iter().zip(&mut free) {
                let probe = Probe { pooled_lanes: setup.pooled_lanes, lane_bytes };
                let probe = Packet::with_descriptors(probe, weights(model, holder.as_deref())?);
                let (mut process, link, started) =
                    starter(model).start(Role::Probe, target, probe).await?;
                if card.partitioned || holder.is_some() {
                    process.end(Duration::ZERO).await;
                } else if let Some((mut earlier, _)) = keeper.replace((process, link)) {
                    earlier.end(Duration::ZERO).await;
                }
                let memory = started.message.memory.context("the probe did not measure the GPU")?;
                *free = memory.free.max(*free);
                found.push(memory);
            }
            let memory = found.into_iter().max_by_key(|it| it.free).context("there is no GPU")?;
            residents.insert(model.index, Resident { holder, memory });
        }
        let pool = Pool::new(free.iter().map(|&bytes| Slot { bytes, contexts }).collect());
        let mut engines = 0;
        for Resident { memory, .. } in residents.values() {
            let needed = memory.engine.saturating_add(lane_bytes);
            ensure!(
                pool.capacity(needed) > 0,
                "an engine needs {} MiB of GPU memory with its `kv_memory`, and {} MiB are free",
                needed >> 20,
                memory.free >> 20
            );
            engines = pool.capacity(needed).min(setup.max_engines).max(engines);
        }
        let offers_mig = card.partitioned && spawner.layers().contains(&SandboxLayer::Landlock);
        Ok(Self {
            driver,
            card: Arc::new(card),
            models: residents,
            keeper,
            offers_mig,
            pool,
            engines,
        })
    }

    /// What the engine that serves this tenant takes on the device, all of it at its start. `None`
    /// for a model that runs on the CPU.
    pub fn bytes_for(&self, tenant: &Tenant, model: &SealedModel) -> Option<u64> {
        let memory = &self.models.get(&model.index)?.memory;
        Some(match tenant.terms.isolation {
            Isolation::Pooled => memory.pooled_engine,
            _ => memory
                .engine
                .saturating_add(tenant.quota.kv_bytes)
                .saturating_add(tenant.quota.adapter_bytes),
        })
    }

    pub fn admit(&self, tenant: &Tenant, models: &[&SealedModel]) -> Result<(), RosterRefusal> {
        let largest = models.iter().filter_map(|model| self.bytes_for(tenant, model)).max();
        if tenant.terms.isolation == Isolation::Mig && !(self.offers_mig && largest.is_some()) {
            Err(RosterRefusal::NoMig)
        } else if largest.is_some_and(|bytes| self.pool.capacity(bytes) == 0) {
            Err(RosterRefusal::TooLargeForGpu)
        } else {
            Ok(())
        }
    }

    pub async fn engine_started(
        &self,
        link: &Link,
        reservation: &GpuReservation,
        model: &SealedModel,
    ) -> Result<()> {
        started(link, &self.target(reservation).uuid, copying_time(model)).await.map(drop)
    }

    fn target(&self, reservation: &GpuReservation) -> &Target {
        &self.card.targets[reservation.slot]
    }

    /// Gives a child the GPU, or the MIG instance, that is reserved for it.
    pub fn on_device(
        &self,
        spec: ChildSpec,
        reservation: &GpuReservation,
        model: &SealedModel,
    ) -> ChildSpec {
        on_gpu(spec, &self.driver, self.target(reservation), model)
    }

    pub fn shared_copy(&self, model: &SealedModel) -> Option<&OwnedFd> {
        self.models.get(&model.index)?.holder.as_ref().map(|holder| &holder.copy)
    }

    /// Returns if the GPU is lost, or shared weights can no longer be trusted.
    pub async fn guard(&self) -> Result<Infallible> {
        let context = async {
            let holders = self.models.values().filter_map(|model| model.holder.clone());
            let mut guards = JoinSet::new();
            for holder in holders {
                guards.spawn_local(async move { holder.guard().await });
            }
            match (guards.join_next().await, &self.keeper) {
                (Some(failure), _) => failure?,
                (None, Some((_, link))) => {
                    let _ = link.receive::<Started>().await;
                    bail!("the process that keeps the GPU's session open has ended")
                }
                (None, None) => std::future::pending().await,
            }
        };
        tokio::try_join!(context, self.guard_ready_state()).map(|(never, _)| never)
    }

    /// After a failure in its encrypted session, a confidential GPU takes no work until it is reset.
    async fn guard_ready_state(&self) -> Result<Infallible> {
        let is_ready = async || {
            let card = self.card.clone();
            anyhow::Ok(task::spawn_blocking(move || card.is_ready()).await??)
        };
        // An engine has just worked, so a GPU that is not ready now has no such state.
        if !is_ready().await.unwrap_or(false) {
            return std::future::pending().await;
        }
        loop {
            time::sleep(READY_POLL).await;
            ensure!(is_ready().await?, "the GPU has lost its ready state, and needs a reset");
        }
    }
}

fn weights(model: &SealedModel, holder: Option<&Holder>) -> Result<Vec<OwnedFd>> {
    let all = [&model.weights].into_iter().chain(holder.map(|holder| &holder.copy));
    Ok(all.map(OwnedFd::try_clone).collect::<Result<_, _>>()?)
}

fn on_gpu(spec: ChildSpec, driver: &Driver, target: &Target, model: &SealedModel) -> ChildSpec {
    let reach = GpuAccess { libraries: driver.libraries.clone(), devices: target.nodes.clone() };
    let resident = model.weight_bytes + HOST_MEMORY;
    ChildSpec {
        gpu: Some(GpuSpec { uuid: target.uuid.clone(), reach }),
        // CUDA reserves far more addresses than it uses, so only a cgroup can limit its memory.
        memory_bytes: None,
        resident_bytes: Some(spec.resident_bytes.map_or(resident, |own| own.min(resident))),
        ..spec
    }
}

/// Ample for a context and one pass over the weights, on a GPU that 17 others keep busy.
fn copying_time(model: &SealedModel) -> Duration {
    Duration::from_secs(120 + model.weight_bytes / (100 << 20))
}

/// Waits until a child has opened the device that it was sent to, and has closed its sandbox.
async fn started(link: &Link, uuid: &str, wait: Duration) -> Result<Packet<Found>> {
    let answer = time::timeout(wait, link.receive()).await.context("CUDA did not start in time")?;
    let Packet { message: Started(outcome), descriptors, .. } =
        answer.context("a process ended while it was starting CUDA")?;
    let found = outcome.map_err(|cause| anyhow!(cause))?;
    ensure!(
        uuid.split_once('-').is_some_and(|(_, bare)| bare.eq_ignore_ascii_case(&found.uuid)),
        "CUDA opened the device {}, and not {uuid}",
        found.uuid
    );
    Ok(Packet::with_descriptors(found, descriptors))
}

/// Starts the children of the boot.
struct Starter<'a> {
    driver: &'a Driver,
    spawner: &'a Spawner,
    model: &'a SealedModel,
}

impl Starter<'_> {
    async fn start<M: Message>(
        &self,
        role: Role,
        target: &Target,
        order: Packet<M>,
    ) -> Result<(Child, Link, Packet<Found>)> {
        let spec = on_gpu(role.into(), self.driver, target, self.model);
        let (process, link) = self.spawner.start(spec).await?;
        link.send::<M>(order).await?;
        let found = started(&link, &target.uuid, copying_time(self.model)).await;
        Ok((process, link, found.context("cannot use the GPU")?))
    }
}
