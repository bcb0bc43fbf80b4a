//! Keeps a router running. The listening socket stays here, so a restart refuses nobody.

use std::{
    convert::Infallible,
    io,
    os::fd::{AsRawFd, OwnedFd},
    rc::Rc,
    time::Duration,
};

use anchorite_protocol::TenantId;
use anchorite_wire::{
    control::{Listen, Routed},
    host::{Report, StartFailure},
    role::Role,
    socket::{self, Packet},
};
use rustix::process::{Resource, getrlimit};
use tokio::{
    sync::mpsc,
    time::{self, Instant},
};

use crate::{
    Appliance,
    backoff::Backoff,
    child::{SPARE_DESCRIPTORS, fault_of},
    spec::ChildSpec,
};

const ROUTER_MEMORY: u64 = 1 << 30;

type Connections = mpsc::Sender<(TenantId, OwnedFd)>;

pub async fn keep_running(appliance: Rc<Appliance>, listener: OwnedFd, connections: Connections) {
    tokio::join!(restart(&appliance, &listener, &connections), report_shortages(&appliance));
}

/// Connections use up descriptors. Without this, the host would hear only of processes that failed.
async fn report_shortages(appliance: &Appliance) {
    loop {
        socket::next_shortage().await;
        appliance.report(Report::StartFailed(StartFailure::OutOfDescriptors));
        time::sleep(Duration::from_secs(1)).await;
    }
}

async fn restart(appliance: &Appliance, listener: &OwnedFd, connections: &Connections) {
    let mut backoff = Backoff::new(appliance.setup.timers.max_backoff);
    loop {
        let Err(error) = run(appliance, listener, connections).await;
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
    let spec = ChildSpec { memory_bytes: Some(ROUTER_MEMORY), ..Role::Router.into() };
    let (_router, link) = appliance.spawner.start(spec).await.map_err(io::Error::other)?;
    link.send(Packet::with_descriptors(Listen, [listener.try_clone()?])).await?;
    let patience = appliance.setup.timers.hang.max(Duration::from_secs(3));
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    loop {
        let shortages = socket::shortages();
        let Packet { message: Routed(tenant), descriptors, .. } =
            time::timeout(patience, link.receive()).await??;
        // A connection that the kernel dropped for lack of room is not the router's fault.
        let dropped = descriptors.is_empty() && socket::shortages() > shortages;
        if let Some(tenant) = tenant.filter(|_| !dropped) {
            let [client] = socket::exactly(descriptors)?;
            // The kernel gives the lowest free number. Asking for room reports a shortage early.
            if (client.as_raw_fd() as usize + SPARE_DESCRIPTORS) as u64 >= limit {
                socket::has_room(SPARE_DESCRIPTORS);
            }
            connections.send((tenant, client)).await.map_err(io::Error::other)?;
        }
    }
}
