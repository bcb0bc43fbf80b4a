//! One tenant's endpoint: its TLS, HTTP, authentication, text and KV key. No other tenant's byte
//! ever enters this process.

mod access;
mod adapters;
mod attest;
mod auth;
mod blocking;
mod blocks;
mod clock;
mod connection;
mod engine;
mod failure;
mod generate;
mod http;
mod jobs;
mod lease;
mod list_reply;
mod memory;
mod models;
mod prepare;
mod queue;
mod quota;
mod receipt;
mod restore_cost;
mod routes;
pub mod seal;
mod serve;
mod shaping;
mod tally;
mod tls;
mod tokenizer;
mod user_quota;
mod user_totals;
mod wiping_io;

use std::{
    io,
    os::fd::OwnedFd,
    rc::Rc,
    time::{Duration, Instant},
};

use anchorite_protocol::{Hex, TenantId, receipt::ReceiptKey};
use anchorite_sandbox::Control;
use anchorite_wire::{
    control::{CellStart, FromCell, SEAL_WAIT, ToCell},
    link::{self, Inbox, Link, Outbox},
    socket::{self, Packet},
};
use tokio::{sync::Notify, task, time};

use crate::{
    access::Access, adapters::Adapters, attest::Attestations, blocks::Blocks, clock::Clock,
    connection::Connections, failure::Failure, jobs::EngineHandle, lease::KvKeyLease,
    list_reply::ListReplies, models::Models, quota::Quotas, receipt::Series, shaping::Padding,
    tally::UnreportedCounts, tls::Identity, user_quota::UserQuotas, user_totals::TotalsByUser,
};

/// What all the cell's tasks share.
struct CellState {
    /// The quota in here is the one that the cell started with. `quotas` has the present one.
    start: CellStart,
    tenant: TenantId,
    /// Names this boot in tokens.
    boot_ca: Hex<32>,
    receipt_key: ReceiptKey,
    supervisor: Outbox<FromCell>,
    series: Series,
    clock: Clock,
    access: Access,
    connections: Connections,
    attestations: Attestations,
    quotas: Quotas,
    user_quotas: UserQuotas,
    user_totals: TotalsByUser,
    list_replies: ListReplies,
    tally: UnreportedCounts,
    models: Models,
    adapters: Adapters,
    lease: KvKeyLease,
    blocks: Blocks,
    /// Notified when plaintext or a key may be left on this thread's stack.
    stack_used: Notify,
}

impl CellState {
    /// How long an idle engine or connection is kept for a next request.
    /// The rest of the wipe delay is for wiping.
    fn linger(&self) -> Duration {
        self.start.tenant.terms.wipe_delay() * 3 / 5
    }

    fn padding(&self) -> Padding {
        Padding(self.start.tenant.terms.traffic_shaping)
    }

    /// A request that no engine has taken might not finish in the time that a drain leaves, and
    /// it loses nothing by starting elsewhere.
    async fn unless_draining<T>(&self, wait: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            () = self.connections.drain_begins() => Err(Failure::draining()),
            outcome = wait => Ok(outcome),
        }
    }
}

pub fn run(control: Control) -> io::Result<()> {
    let control = control.into_socket();
    let Packet { message: mut start, payload: access_list, descriptors: mut metadata } =
        socket::receive::<CellStart>(&control)?;
    start.tenant.quota.adapter_bytes = start.adapter_bytes;
    let vault = metadata.pop().ok_or(io::ErrorKind::InvalidData)?;
    let Identity { tls, receipt_key, boot_ca } = tls::identity(&control)?;
    link::run(async {
        let (orders, supervisor) = Link::new(control)?.split(64);
        let (models, commands) = Models::new(&start.models, metadata)?;
        let cell = Rc::new(CellState {
            tenant: start.tenant.public_key.tenant_id(),
            boot_ca,
            receipt_key,
            series: Series::default(),
            clock: Clock::new(start.clock_floor, supervisor.clone()),
            supervisor,
            access: Access::new(&access_list, &start.tenant.public_key),
            connections: Connections::new(tls),
            attestations: Attestations::new(&start.tenant.quota),
            quotas: Quotas::new(start.tenant.quota, start.tenant.terms.traffic_shaping),
            user_quotas: UserQuotas::default(),
            user_totals: TotalsByUser::default(),
            list_replies: ListReplies::default(),
            tally: UnreportedCounts::default(),
            models,
            adapters: Adapters::default(),
            lease: KvKeyLease::new()?,
            blocks: Blocks::new(vault)?,
            stack_used: Notify::new(),
            start,
        });
        for (model, commands) in commands.into_iter().enumerate() {
            task::spawn_local(engine::drive(cell.clone(), model, commands));
        }
        task::spawn_local(lease::expire(cell.clone()));
        task::spawn_local(user_totals::save_regularly(cell.clone()));
        task::spawn_local(scrub(cell.clone()));
        let outcome = control_loop(&cell, orders).await;
        cell.lease.forget();
        outcome
    })
}

/// A task of its own, so that it starts at the depth where the other tasks left their locals.
async fn scrub(cell: Rc<CellState>) {
    loop {
        cell.stack_used.notified().await;
        anchorite_wipe::scrub_stack();
    }
}

async fn control_loop(cell: &Rc<CellState>, mut orders: Inbox<ToCell>) -> io::Result<()> {
    let idle_time = cell.start.timers.cell_idle;
    let (mut idle_checks, mut connections) = (time::interval(idle_time / 4), 0);
    let mut draining = task::JoinSet::new();
    loop {
        let Packet { message, payload, mut descriptors } = tokio::select! {
            packet = orders.receive() => packet?,
            Some(_) = draining.join_next() => break,
            _ = idle_checks.tick() => {
                // A cell that ended in debt would come back with a full allowance.
                let now = Instant::now();
                let users_refilled = cell.user_quotas.forget_refilled(now);
                if cell.connections.idle_for(idle_time) && cell.quotas.is_refilled(now) && users_refilled {
                    cell.supervisor.send(FromCell::Idle { connections }).await?;
                }
                continue;
            }
        };
        let descriptor: Option<OwnedFd> = descriptors.pop();
        match message {
            ToCell::Connection => {
                connections += 1;
                descriptor.into_iter().for_each(|socket| serve::accept(cell, socket));
            }
            ToCell::Attested { signed, outcome } => {
                cell.attestations.deliver(signed, outcome, payload)
            }
            ToCell::Engine(model) => cell.models.served[model].engine.granted(descriptor),
            ToCell::Yield(model, urgency) => cell.models.served[model].engine.wanted(urgency),
            ToCell::Ping => tally::report(cell).await?,
            ToCell::Quota(mut quota, adapter_bytes) => {
                quota.adapter_bytes = adapter_bytes;
                cell.quotas.set_quota(quota);
                cell.attestations.set_quota(&quota);
            }
            ToCell::Drain => drop(draining.spawn_local(drain(cell.clone()))),
        }
    }
    tally::report(cell).await?;
    cell.supervisor.flush().await;
    Ok(())
}

async fn drain(cell: Rc<CellState>) {
    cell.connections.drain(cell.start.timers.drain).await;
    cell.models.engines().for_each(EngineHandle::abandon_jobs);
    cell.models.engines().for_each(EngineHandle::retire);
    let _ = time::timeout(SEAL_WAIT, async {
        user_totals::save(&cell).await;
        for engine in cell.models.engines() {
            engine.gone().await;
        }
        cell.blocks.flush().await;
    })
    .await;
}
