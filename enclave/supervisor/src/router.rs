//! Keeps a router running. The listening socket stays here, so a restart refuses nobody.

use std::{convert::Infallible, io, os::fd::OwnedFd, rc::Rc};

use anchorite_protocol::TenantId;
use anchorite_wire::{
    control::{Listen, Role, Routed},
    socket::{self, Packet},
};
use tokio::{sync::mpsc, time::Instant};

use crate::{Appliance, backoff::Backoff, child::fault_of};

type Connections = mpsc::Sender<(TenantId, OwnedFd)>;

pub async fn keep_running(appliance: Rc<Appliance>, listener: OwnedFd, connections: Connections) {
    let mut backoff = Backoff::new(appliance.setup.timers.max_backoff);
    loop {
        let Err(error) = run(&appliance, &listener, &connections).await;
        appliance.fault(Role::Router, None, fault_of(&error));
        backoff.failed(Instant::now());
        backoff.wait().await;
    }
}

/// A hijacked router can misdirect a connection, but the wrong cell's certificate then shows it.
async fn run(
    appliance: &Appliance,
    listener: &OwnedFd,
    connections: &Connections,
) -> io::Result<Infallible> {
    let (_router, link) =
        appliance.spawner.start(Role::Router.into()).await.map_err(io::Error::other)?;
    link.send(Packet::with_descriptors(Listen, [listener.try_clone()?])).await?;
    loop {
        let Packet { message: Routed(tenant), descriptors, .. } = link.receive().await?;
        let [client] = socket::exactly(descriptors)?;
        connections.send((tenant, client)).await.map_err(io::Error::other)?;
    }
}
