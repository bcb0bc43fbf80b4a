//! Keeps a router running. The listening socket stays here, so a restart refuses nobody.

use std::{convert::Infallible, io, os::fd::OwnedFd, rc::Rc, time::Duration};

use anchorite_protocol::TenantId;
use anchorite_wire::{
    control::{Listen, Role, Routed},
    socket::{self, Packet},
};
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};

use crate::{
    Appliance,
    backoff::Backoff,
    child::{Post, fault_of},
};

const ROUTER_MEMORY: u64 = 1 << 30;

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
    let post = Post { memory_bytes: Some(ROUTER_MEMORY), ..Role::Router.into() };
    let (_router, link) = appliance.spawner.start(post).await.map_err(io::Error::other)?;
    link.send(Packet::with_descriptors(Listen, [listener.try_clone()?])).await?;
    let patience = appliance.setup.timers.hang.max(Duration::from_secs(3));
    loop {
        let Packet { message: Routed(tenant), descriptors, .. } =
            time::timeout(patience, link.receive()).await??;
        if let Some(tenant) = tenant {
            let [client] = socket::exactly(descriptors)?;
            connections.send((tenant, client)).await.map_err(io::Error::other)?;
        }
    }
}
