//! Holds each tenant's sealed blocks, also while its cell is down, and is the only process that
//! reads the host channel. It has no key, so all that it could leak is what the host may see.

mod host;
mod memory;
mod tenant;

use std::{collections::HashMap, io, rc::Rc, time::Duration};

use anchorite_protocol::TrafficShaping;
use anchorite_sandbox::Control;
use anchorite_wire::{
    control::VaultOrder,
    host::{FromGuest, Order, Report, ToGuest},
    link::{self, Inbox, Link, Outbox},
    socket,
    status::SHAPED_INTERVAL,
};
use tokio::{task::JoinSet, time};

use crate::{host::Host, tenant::TenantBlocks};

pub fn run(control: Control) -> io::Result<()> {
    let control = control.into_socket();
    let [channel] = socket::exactly(socket::receive::<VaultOrder>(&control)?.descriptors)?;
    link::run(async {
        let (orders, supervisor) = Link::new(control)?.split(4);
        let (from_host, to_host) = Link::new(channel)?.split(64);
        let host = Rc::new(Host::new(to_host.clone()));
        tokio::select! {
            outcome = hear_host(from_host, &host, supervisor, &to_host) => outcome,
            outcome = obey(orders, &host, &to_host) => outcome,
        }
    })
}

async fn hear_host(
    mut inbox: Inbox<ToGuest>,
    host: &Host,
    supervisor: Outbox<Order>,
    reports: &Outbox<FromGuest>,
) -> io::Result<()> {
    loop {
        let packet = match inbox.receive().await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => break,
            packet => packet?,
        };
        match packet.message {
            ToGuest::Order(order) => supervisor.send(order).await?,
            ToGuest::Stored { request, done } => {
                host.answer(request, done.then_some(packet.payload))
            }
        }
    }
    // The next frame's start is now unknown. Tenants lose only the host's store.
    reports.send(FromGuest::Report(Report::HostStrayed)).await?;
    inbox.discard().await?;
    Err(io::ErrorKind::UnexpectedEof.into())
}

async fn obey(
    mut orders: Inbox<VaultOrder>,
    host: &Rc<Host>,
    reports: &Outbox<FromGuest>,
) -> io::Result<()> {
    let (mut tenants, mut cells) = (HashMap::<_, Rc<TenantBlocks>>::new(), JoinSet::new());
    let mut ticks = time::interval(Duration::from_secs(1));
    // What is reported of each tenant with traffic shaping, until the next of these ticks.
    let (mut sampled, mut samples) = (HashMap::new(), time::interval(SHAPED_INTERVAL));
    loop {
        let packet = tokio::select! {
            packet = orders.receive() => packet?,
            _ = ticks.tick() => {
                let held = tenants.iter().map(|(tenant, blocks)| {
                    (*tenant, sampled.get(tenant).copied().unwrap_or_else(|| blocks.coarse_bytes()))
                });
                let _ = reports.try_send(FromGuest::Report(Report::SealedMemory(held.collect())));
                continue;
            }
            _ = samples.tick() => {
                for (tenant, blocks) in &tenants {
                    sampled.entry(*tenant).and_modify(|bytes| *bytes = blocks.coarse_bytes());
                }
                continue;
            }
        };
        match packet.message {
            VaultOrder::Attach { tenant, shaping, sealed_bytes } => {
                if shaping != TrafficShaping::None {
                    sampled.entry(tenant).or_insert(0);
                }
                let [cell] = socket::exactly(packet.descriptors)?;
                let blocks = tenants
                    .entry(tenant)
                    .or_insert_with(|| Rc::new(TenantBlocks::new(tenant, host.clone())));
                while cells.try_join_next().is_some() {}
                blocks.set_quota(sealed_bytes);
                cells.spawn_local(blocks.clone().serve(cell));
            }
            VaultOrder::Resize { tenant, sealed_bytes } => {
                if let Some(blocks) = tenants.get(&tenant) {
                    blocks.set_quota(sealed_bytes);
                }
            }
            VaultOrder::Evict(tenant) => drop((tenants.remove(&tenant), sampled.remove(&tenant))),
            VaultOrder::Report(report) => reports.send(FromGuest::Report(report)).await?,
            VaultOrder::Flush => {
                cells.join_all().await;
                reports.flush().await;
                return Ok(());
            }
            VaultOrder::Connect => return Err(io::ErrorKind::InvalidData.into()),
        }
    }
}
