//! Starts and confines every other process, attests for cells, and shares out the cores.
//! It never sees a tenant's plaintext or keys, a network byte or the inside of a model file.

mod account;
mod attest;
mod backoff;
mod boot_ca;
mod cell;
mod cgroup;
mod child;
mod cores;
mod engine;
#[cfg(feature = "gpu")]
mod gpu;
mod lease;
mod meter;
mod model;
#[cfg(not(feature = "gpu"))]
mod no_gpu;
mod roster;
mod router;
mod setup;
mod shares;
mod spare;
mod spec;
mod tenants;

use std::{
    cell::RefCell,
    convert::Infallible,
    io,
    os::fd::OwnedFd,
    path::PathBuf,
    rc::{Rc, Weak},
    time::Duration,
};

use anchorite_attester::Attester;
use anchorite_protocol::{ModelKind, Platform, SandboxLayer, TenantId};
use anchorite_wire::{
    control::VaultOrder,
    gpu::{Compute, Driver},
    host::{Fault, ModelOffer, Order, Quota, Report, Setup, StartFailure},
    link::{self, Inbox, Outbox},
    model::ModelSet,
    role::Role,
    socket::Packet,
};
use anyhow::{Context, Result, bail, ensure};
use rustix::process::{self, DumpableBehavior, Resource, Rlimit};
use tokio::{
    sync::{Mutex, mpsc},
    task, time,
};

#[cfg(not(feature = "gpu"))]
use crate::no_gpu as gpu;
use crate::{
    attest::AttestationService, boot_ca::BootCa, child::Spawner, cores::Cores,
    engine::EngineProcess, gpu::Gpu, lease::EngineLeases, model::SealedModel, roster::Roster,
    spare::Spare, tenants::Tenants,
};

/// How long the vault has to hand its last blocks to the host.
const FLUSH_WAIT: Duration = Duration::from_secs(10);

/// What the supervisor starts from. The three descriptors are the host's, and untrusted.
pub struct Inputs {
    pub attester: Attester,
    pub driver: Driver,
    pub cgroup: Option<PathBuf>,
    pub skip_sandbox: Vec<SandboxLayer>,
    pub listener: OwnedFd,
    pub model_archive: OwnedFd,
    pub host_channel: OwnedFd,
}

/// What all the supervisor's tasks share.
struct Appliance {
    setup: Setup,
    spawner: Spawner,
    models: Vec<SealedModel>,
    gpu: Option<Gpu>,
    ca: BootCa,
    attestations: AttestationService,
    roster: RefCell<Roster>,
    leases: EngineLeases,
    /// Beside a GPU, for engines that take no room on it.
    cpu_leases: Option<EngineLeases>,
    /// The lanes of the pooled engines, and each model's while any is leased.
    pooled_leases: EngineLeases,
    pooled_engines: Vec<Mutex<Weak<EngineProcess>>>,
    spares: Vec<Spare>,
    cores: Cores,
    vault: Outbox<VaultOrder>,
}

impl Appliance {
    /// Those that write text come first, so that a client which takes the first can chat.
    fn models_in(&self, set: ModelSet) -> Vec<&SealedModel> {
        let mut models: Vec<_> =
            set.indices(self.models.len()).map(|at| &self.models[at]).collect();
        models.sort_by_key(|model| model.listing.kind != ModelKind::Chat);
        models
    }

    /// A host that does not read its reports loses them.
    fn report(&self, report: Report) {
        let _ = self.vault.try_send(VaultOrder::Report(report));
    }

    /// Returns if this boot can never attest again, or its GPU can no longer be used or trusted.
    async fn guard(&self) -> Result<Infallible> {
        let attestations = self.attestations.guard(|report| self.report(report));
        let Some(gpu) = &self.gpu else { return attestations.await };
        tokio::try_join!(attestations, gpu.guard()).map(|(never, _)| never)
    }

    /// Tells the host why, and returns the fault to count. The process has had no tenant's data yet.
    fn start_failed(&self, role: Role, cause: anyhow::Error) -> Fault {
        let cause = format!("the {role} could not start: {cause:#}");
        self.report(Report::StartFailed(StartFailure::Process(cause)));
        Fault::Crashed
    }

    fn fault(&self, role: Role, tenant: Option<TenantId>, fault: Fault) {
        self.report(Report::Fault { role, tenant, fault });
    }
}

/// Serves until the host says to stop. A failed boot is reported to the host, and is no error here.
pub fn run(inputs: Inputs) -> io::Result<()> {
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    link::run(async {
        supervise(inputs).await.map_err(|error| io::Error::other(format!("{error:#}")))
    })
}

async fn supervise(inputs: Inputs) -> Result<()> {
    let (spawner, mut vault_process, link) =
        Spawner::start_vault(inputs.cgroup, &inputs.skip_sandbox).await?;
    link.send(Packet::with_descriptors(VaultOrder::Connect, [inputs.host_channel])).await?;
    let (mut orders, vault) = link.split(4096);
    let Inputs { attester, driver, model_archive, listener, .. } = inputs;
    let outcome =
        match boot(&mut orders, vault.clone(), spawner, attester, driver, model_archive).await {
            Ok(appliance) => serve(Rc::new(appliance), orders, listener).await?,
            Err(error) => {
                Ok(vault.send(VaultOrder::Report(Report::Failed(format!("{error:#}")))).await?)
            }
        };
    vault.send(VaultOrder::Flush).await?;
    let status = vault_process.end(FLUSH_WAIT).await;
    outcome?;
    ensure!(status.is_none_or(|status| status.success()), "the vault failed");
    Ok(())
}

async fn boot(
    orders: &mut Inbox<Order>,
    vault: Outbox<VaultOrder>,
    spawner: Spawner,
    attester: Attester,
    driver: Driver,
    model_archive: OwnedFd,
) -> Result<Appliance> {
    let (offered, next) = match orders.receive().await?.message {
        Order::Models(offers) => (Some(offers), orders.receive().await?.message),
        order => (None, order),
    };
    let Order::Setup(mut setup) = next else { bail!("the host sent no setup") };
    let (name, precision) = (setup.model_name.clone(), setup.precision);
    let only = [ModelOffer { name, aliases: Vec::new(), precision, archive_bytes: u64::MAX }];
    let offers = offered.as_deref().unwrap_or(&only);
    setup::check(&setup).and(setup::check_models(offers))?;
    use SandboxLayer::{Cgroup, Landlock, Namespaces, NoDumps, Seccomp, Uid};
    let (required, by): (&[_], _) = match attester.platform() {
        Platform::Simulated => (&setup.require_sandbox, "`require_sandbox` lists"),
        Platform::Snp | Platform::Tdx => {
            (&[Seccomp, Landlock, NoDumps, Uid, Namespaces, Cgroup], "a confidential VM requires")
        }
    };
    if let Some(layer) = required.iter().find(|layer| !spawner.layers().contains(layer)) {
        bail!("the sandbox layer `{layer}`, which {by}, is not available here");
    }
    let card = (setup.compute != Compute::Cpu)
        .then(|| gpu::find(&driver, setup.compute, attester.gpu_uuid()))
        .transpose()?;
    let models = model::load_all(&spawner, model_archive, offers, &setup).await?;
    if offered.is_some() {
        let digests = models.iter().map(|model| model.listing.digest).collect();
        vault.send(VaultOrder::Report(Report::Models(digests))).await?;
    }
    let gpu = match card {
        Some(card) => Some(Gpu::open(driver, card, &spawner, &models, &setup).await?),
        None => None,
    };
    let cpu_leases = gpu.is_some().then(|| EngineLeases::new(setup.max_engines));
    setup.max_engines = gpu.as_ref().map_or(setup.max_engines, |gpu| gpu.engines);
    Ok(Appliance {
        ca: BootCa::generate(setup.domain.clone()).context("cannot make the boot CA")?,
        pooled_engines: models.iter().map(|_| Mutex::default()).collect(),
        spares: models.iter().map(|_| Spare::default()).collect(),
        models,
        gpu,
        attestations: AttestationService::new(attester),
        roster: RefCell::default(),
        leases: EngineLeases::new(setup.max_engines),
        cpu_leases,
        pooled_leases: EngineLeases::new(setup.pooled_lanes),
        cores: Cores::new(setup.threads, setup.read_in_step),
        setup: *setup,
        spawner,
        vault,
    })
}

/// The outer error means that the vault has gone. After the inner one the appliance ends too, but
/// the vault can still hand its blocks to the host.
async fn serve(
    appliance: Rc<Appliance>,
    mut orders: Inbox<Order>,
    listener: OwnedFd,
) -> Result<Result<()>> {
    let mut tenants = Tenants::new(appliance.clone());
    let (routed, mut connections) = mpsc::channel(64);
    let router = task::spawn_local(router::keep_running(appliance.clone(), listener, routed));
    let mut collateral_due = time::interval(Duration::from_secs(60));
    let sandbox = appliance.spawner.layers().to_vec();
    let (model_digest, engines) = (appliance.models[0].listing.digest, appliance.setup.max_engines);
    appliance.report(Report::Ready { model_digest, sandbox, engines });
    let ticking = appliance.clone();
    task::spawn_local(async move { ticking.cores.keep_time().await });
    let mut spares = task::JoinSet::new();
    for model in 0..appliance.models.len() {
        spares.spawn_local(spare::keep(appliance.clone(), model));
    }
    let reporting = task::spawn_local(meter::keep_reporting(appliance.clone()));
    let adapter_bytes = Quota::default_adapter_bytes(appliance.gpu.is_some());
    let mut guard = std::pin::pin!(appliance.guard());
    let mut outcome = loop {
        tokio::select! {
            biased;
            Err(cause) = &mut guard => break Err(cause),
            // Orders come next, so that an early connection meets the roster and not its absence.
            order = orders.receive() => match order.context("the vault or the host channel has ended")?.message {
                Order::Roster(roster) => tenants.replace(roster.into_iter().map(|it| (it, ModelSet::ALL, adapter_bytes))),
                Order::RosterInFull(roster) => tenants.replace(roster),
                Order::Collateral(collateral) => appliance.attestations.staple(&collateral),
                Order::Release(release) => appliance.attestations.staple_release(release),
                Order::Stop => break Ok(()),
                Order::Setup(_) | Order::Models(_) => {}
            },
            Some((tenant, socket)) = connections.recv() => tenants.connect(tenant, socket),
            _ = collateral_due.tick() => {
                if let Some(request) = appliance.attestations.wanted_collateral() {
                    appliance.report(Report::WantCollateral(request));
                }
            }
        }
    };
    router.abort();
    drop(spares);
    if outcome.is_ok() {
        tokio::select! {
            () = tenants.drain() => {}
            Err(cause) = guard => outcome = Err(cause),
        }
    } else {
        drop(tenants);
    }
    reporting.abort();
    meter::close_accounts(&appliance).await;
    Ok(outcome)
}
