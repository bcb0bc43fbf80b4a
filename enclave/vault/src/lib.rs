//! Holds each tenant's sealed blocks, also while its cell is down, and is the only process that
//! reads the host channel. It has no key, so all that it could leak is what the host may see.

mod host;
mod memory;
mod tenant;

use std::{collections::HashMap, io, rc::Rc};

use anchorite_sandbox::Control;
use anchorite_wire::{
    control::VaultOrder,
    host::{FromGuest, Order, ToGuest},
    link::{self, Inbox, Link, Outbox},
    socket,
};
use tokio::task::JoinSet;

use crate::{host::Host, tenant::Shelf};

pub fn run(control: Control) -> io::Result<()> {
    let control = control.into_socket();
    let [channel] = socket::exactly(socket::receive::<VaultOrder>(&control)?.descriptors)?;
    link::run(async {
        let (orders, supervisor) = Link::new(control)?.split(4);
        let (from_host, to_host) = Link::new(channel)?.split(64);
        let host = Rc::new(Host::new(to_host.clone()));
        tokio::select! {
            outcome = hear_host(from_host, &host, supervisor) => outcome,
            outcome = obey(orders, &host, to_host) => outcome,
        }
    })
}

async fn hear_host(
    mut inbox: Inbox<ToGuest>,
    host: &Host,
    supervisor: Outbox<Order>,
) -> io::Result<()> {
    loop {
        let packet = inbox.receive().await?;
        match packet.message {
            ToGuest::Order(order) => supervisor.send(order).await?,
            ToGuest::Stored { request, done } => {
                host.answer(request, done.then_some(packet.payload))
            }
        }
    }
}

async fn obey(
    mut orders: Inbox<VaultOrder>,
    host: &Rc<Host>,
    reports: Outbox<FromGuest>,
) -> io::Result<()> {
    let (mut shelves, mut cells) = (HashMap::new(), JoinSet::new());
    loop {
        let packet = orders.receive().await?;
        match packet.message {
            VaultOrder::Attach { tenant, sealed_bytes } => {
                let [cell] = socket::exactly(packet.descriptors)?;
                let shelf = shelves
                    .entry(tenant)
                    .or_insert_with(|| Rc::new(Shelf::new(tenant, host.clone())));
                while cells.try_join_next().is_some() {}
                cells.spawn_local(shelf.clone().serve(cell, sealed_bytes));
            }
            VaultOrder::Evict(tenant) => drop(shelves.remove(&tenant)),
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
