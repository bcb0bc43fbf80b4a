//! Runs one tenant's cell, on the assumption that it has been taken over.

use std::{os::fd::OwnedFd, rc::Rc, time::Duration};

use anchorite_protocol::{Binding, ClaimsV2};
use anchorite_wire::{
    control::{
        Accepts, AttestOutcome, CellKey, CellStart, FromCell, SEAL_WAIT, ToCell,
        UNSIGNED_ATTESTATIONS, VaultOrder,
    },
    host::{Fault, Quota, Tenant},
    link::{Inbox, Link, Outbox},
    rate::Bucket,
    role::Role,
    socket::{self, Packet},
    status::{Activity, EngineState, Load},
};
use anyhow::Result;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{self, Instant},
};

use crate::{
    Appliance,
    attest::{self, Asker},
    backoff::Backoff,
    boot_ca::CellPoint,
    child::{Child, fault_of},
    lease::{self, Request},
    meter::STATUS_INTERVAL,
    roster::Record,
    spec::ChildSpec,
};

const CELL_MEMORY: u64 = 2 << 30;
/// What each further model adds to that.
const TOKENIZER_MEMORY: u64 = 512 << 20;
const START_WAIT: Duration = Duration::from_secs(10);
const SECOND: Duration = Duration::from_secs(1);

/// Starts a cell for each connection that finds none, until the tenant leaves the roster.
pub async fn on_demand(
    appliance: Rc<Appliance>,
    record: Rc<Record>,
    mut connections: mpsc::Receiver<OwnedFd>,
) {
    let _served = record.served.lock().await;
    let mut backoff = Backoff::new(appliance.setup.timers.max_backoff);
    while let Some(first) = connections.recv().await
        && !connections.is_closed()
    {
        let outcome = run(&appliance, &record, first, &mut connections).await;
        (0..record.models.len()).for_each(|model| record.set_engine(model, EngineState::None));
        record.update(|activity| {
            let load = Load { refusals: activity.load.refusals, ..Load::default() };
            *activity = Activity { load, ..Activity::default() };
        });
        if let Err(fault) = outcome {
            appliance.fault(Role::Cell, Some(record.id), fault);
            backoff.failed(Instant::now());
            backoff.wait().await;
        }
    }
}

async fn run(
    appliance: &Rc<Appliance>,
    record: &Rc<Record>,
    first: OwnedFd,
    connections: &mut mpsc::Receiver<OwnedFd>,
) -> Result<(), Fault> {
    let (tenant, entry) = (record.tenant(), record.entry.subscribe());
    let started = time::timeout(START_WAIT, start(appliance, tenant, record)).await;
    let (mut process, link, claims) = started
        .map_err(|_elapsed| Fault::Hung)?
        .map_err(|cause| appliance.start_failed(Role::Cell, cause))?;
    let (inbox, outbox) = link.split(256);
    let (mut leases, mut engines) = (JoinSet::new(), Vec::new());
    for model in 0..record.models.len() {
        let (engine, requests) = mpsc::channel(8);
        leases.spawn_local(lease::serve(
            appliance.clone(),
            record.clone(),
            model,
            outbox.clone(),
            requests,
        ));
        engines.push(engine);
    }
    let now = Instant::now().into_std();
    record.update(|activity| activity.cell = true);
    let mut cell = CellProcess {
        appliance,
        record,
        process: &process,
        claims: Rc::new(claims),
        outbox,
        engines,
        attestations: Bucket::new(attestation_rate(&tenant.quota), SECOND, now),
        attesting: JoinSet::new(),
        messages: Bucket::new(500, SECOND, now),
        connections: 0,
        draining_until: None,
    };
    cell.hand_over(first);
    let outcome = tokio::select! {
        outcome = cell.watch(inbox, connections, entry) => outcome,
        _ = leases.join_next() => Err(Fault::Strayed),
    };
    leases.shutdown().await;
    drop(cell);
    outcome?;
    process.end(SECOND).await;
    Ok(())
}

/// The cell keeps to the tenant's quota. Twice that leaves room for timing, and bounds a rogue.
fn attestation_rate(quota: &Quota) -> u64 {
    2 * (2 * u64::from(quota.attestations_per_second) + UNSIGNED_ATTESTATIONS)
}

async fn start(
    appliance: &Appliance,
    tenant: Tenant,
    record: &Record,
) -> Result<(Child, Link, ClaimsV2)> {
    let id = tenant.public_key.tenant_id();
    let models: Vec<_> = record.model_indices().map(|index| &appliance.models[index]).collect();
    let memory = CELL_MEMORY + TOKENIZER_MEMORY * (models.len() as u64 - 1);
    let spec = ChildSpec {
        role: Role::Cell,
        label: Some(id.to_string()),
        memory_bytes: Some(memory.saturating_add(tenant.quota.adapter_bytes)),
        resident_bytes: None,
        weight: tenant.quota.weight,
        gpu: None,
    };
    let (process, link) = appliance.spawner.start(spec).await?;

    let (cell_end, vault_end) = socket::wide_pair()?;
    let (shaping, sealed_bytes) = (tenant.terms.traffic_shaping, tenant.quota.sealed_bytes);
    let attach = VaultOrder::Attach { tenant: id, shaping, sealed_bytes };
    // Without the vault the cell still answers, and only loses caching.
    let _ = appliance.vault.try_send(Packet::with_descriptors(attach, [vault_end]));
    let start = CellStart {
        adapter_bytes: tenant.quota.adapter_bytes,
        tenant,
        models: models.iter().map(|model| model.listing.clone()).collect(),
        timers: appliance.setup.timers,
        clock_floor: record.clock_floor.get(),
        totals_key: record.totals_key,
    };
    let metadata = models.iter().map(|model| model.metadata.try_clone());
    let descriptors = metadata.chain([Ok(cell_end)]).collect::<Result<Vec<_>, _>>()?;
    let payload = record.access_list.borrow().clone().into();
    link.send(Packet { message: start, payload, descriptors }).await?;

    let key = CellPoint(link.receive::<CellKey>().await?.message.0);
    link.send(appliance.ca.certify(id, &key)?).await?;
    Ok((process, link, attest::claims(appliance, &tenant, &models, key.fingerprint())))
}

struct CellProcess<'a> {
    appliance: &'a Rc<Appliance>,
    record: &'a Record,
    process: &'a Child,
    claims: Rc<ClaimsV2>,
    outbox: Outbox<ToCell>,
    /// One for each of the tenant's models.
    engines: Vec<mpsc::Sender<Request>>,
    attestations: Bucket,
    attesting: JoinSet<()>,
    messages: Bucket,
    connections: u64,
    draining_until: Option<Instant>,
}

impl CellProcess<'_> {
    async fn watch(
        &mut self,
        mut inbox: Inbox<FromCell>,
        clients: &mut mpsc::Receiver<OwnedFd>,
        mut entry: watch::Receiver<Tenant>,
    ) -> Result<(), Fault> {
        let hang = self.appliance.setup.timers.hang;
        let (mut pings, mut heard) =
            (time::interval(STATUS_INTERVAL.min(hang / 4)), Instant::now());
        loop {
            tokio::select! {
                biased;
                () = time::sleep_until(self.draining_until.unwrap_or(heard + hang)) => return Err(Fault::Hung),
                packet = inbox.receive() => match packet.map_err(|error| fault_of(&error)) {
                    Ok(packet) => {
                        heard = Instant::now();
                        self.handle(packet.message, &packet.payload)?;
                        let pause = self.messages.wait(heard.into_std());
                        if !pause.is_zero() {
                            time::sleep(pause).await;
                        }
                    }
                    Err(Fault::Crashed) if self.draining_until.is_some() => return Ok(()),
                    Err(fault) => return Err(fault),
                },
                _ = pings.tick() => drop(self.outbox.try_send(ToCell::Ping)),
                Ok(()) = entry.changed() => self.set_quota(entry.borrow().quota),
                client = clients.recv(), if self.draining_until.is_none() => match client {
                    Some(client) => self.hand_over(client),
                    None => self.drain(),
                },
            }
        }
    }

    /// All that a cell can ask for.
    fn handle(&mut self, message: FromCell, payload: &[u8]) -> Result<(), Fault> {
        // Starting a process, or reading a payload, costs the supervisor far more than anything else.
        let is_costly = matches!(message, FromCell::WantEngine(_)) || !payload.is_empty();
        let cost = if is_costly { 25 } else { 1 };
        self.messages.charge(cost, Instant::now().into_std());
        let tell_engine = |model: usize, request| {
            self.engines
                .get(model)
                .and_then(|lease| lease.try_send(request).ok())
                .ok_or(Fault::Strayed)
        };
        match message {
            FromCell::Attest { binding, accepts, signed } => {
                self.attest(binding, accepts, signed)?
            }
            FromCell::WantEngine(model) => tell_engine(model, Request::Want)?,
            FromCell::ReleaseEngine(model) => tell_engine(model, Request::Release)?,
            FromCell::EngineSilent(model) => tell_engine(model, Request::Silent)?,
            FromCell::Clock(time) => self.record.clock_floor.update(|floor| floor.max(time)),
            FromCell::AccessList => drop(self.record.access_list.replace(payload.into())),
            FromCell::Idle { connections } if connections == self.connections => self.drain(),
            FromCell::Idle { .. } => {}
            FromCell::Pong(mut load) => self.record.update(|activity| {
                load.refusals.add(activity.load.refusals);
                activity.load = load;
            }),
            FromCell::Used(model, totals) => {
                self.record.models.get(model).ok_or(Fault::Strayed)?.account.charge(totals)
            }
        }
        Ok(())
    }

    fn set_quota(&mut self, quota: Quota) {
        self.attestations.resize(attestation_rate(&quota), SECOND, Instant::now().into_std());
        self.process.set_weight(quota.weight.into());
        let _ = self.outbox.try_send(ToCell::Quota(quota, quota.adapter_bytes));
    }

    fn attest(&mut self, binding: Binding, accepts: Accepts, signed: bool) -> Result<(), Fault> {
        while self.attesting.try_join_next().is_some() {}
        if self.attesting.len() >= 2 {
            return Err(Fault::Strayed);
        }
        let allowed = self.attestations.take(Instant::now().into_std());
        let (appliance, claims, cell) =
            (self.appliance.clone(), self.claims.clone(), self.outbox.clone());
        self.attesting.spawn_local(async move {
            let answer = if allowed {
                appliance
                    .attestations
                    .attest(
                        binding,
                        &claims,
                        accepts,
                        if signed { Asker::Tenant } else { Asker::Stranger },
                    )
                    .await
                    .or(Err(AttestOutcome::HardwareFailed))
            } else {
                Err(AttestOutcome::OverQuota)
            };
            let outcome = answer.as_ref().err().copied().unwrap_or(AttestOutcome::Done);
            let message = ToCell::Attested { signed, outcome };
            let _ = cell.send(Packet::with_payload(message, answer.unwrap_or_default())).await;
        });
        Ok(())
    }

    fn hand_over(&mut self, client: OwnedFd) {
        let sent = self.outbox.try_send(Packet::with_descriptors(ToCell::Connection, [client]));
        self.connections += u64::from(sent.is_ok());
    }

    fn drain(&mut self) {
        self.draining_until
            .get_or_insert(Instant::now() + self.appliance.setup.timers.drain + SEAL_WAIT + SECOND);
        let _ = self.outbox.try_send(ToCell::Drain);
    }
}
