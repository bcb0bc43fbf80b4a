//! The guest as the host holds it: processes on this machine, a VM here, or one elsewhere.

mod local;
mod remote;
mod vm;

use std::{
    net::{SocketAddr, TcpListener},
    os::fd::OwnedFd,
    path::Path,
    time::Duration,
};

use anchorite_files::{self as files, Readers};
use anchorite_simulator::{SimulatedCpu, Simulator};
use anchorite_wire::{boot::STOPPED_IN_ORDER, host::ModelOffer};
use anyhow::{Result, ensure};
use tokio::task::JoinHandle;

use crate::{
    config::{Config, Platform},
    models::Archives,
};

/// Where a guest is to run.
pub enum Place<'a> {
    /// As processes.
    Here(TcpListener),
    /// In a VM with this image. It takes over the listener's port.
    Vm(&'a Path, TcpListener),
    /// Where the config's `[remote]` says.
    Remote,
}

/// Dropping it kills the guest, unless that is remote.
pub enum Guest {
    Local(local::Supervisor),
    Vm(anchorite_vm::Vm),
    Remote(remote::Remote),
}

/// A guest that now waits for its setup.
pub struct Started {
    pub guest: Guest,
    pub channel: OwnedFd,
    /// Where tenants reach it.
    pub address: SocketAddr,
    pub simulator: Option<Simulator>,
    /// Streams the model, unless the guest has it on a disk.
    pub sending: Option<JoinHandle<Result<()>>>,
}

impl Guest {
    pub async fn start(
        config: &Config,
        place: Place<'_>,
        offers: &[ModelOffer],
        models: Archives,
    ) -> Result<Started> {
        let simulator = simulator(config)?;
        match place {
            Place::Here(listener) => local::start(config, listener, models, simulator),
            Place::Vm(image, listener) => {
                vm::start(config, image, listener, models, simulator).await
            }
            Place::Remote => remote::start(config, offers, models, simulator).await,
        }
    }

    /// `None` where they are this machine's.
    pub fn cores(&self, config: &Config) -> Option<u16> {
        match self {
            Self::Local(_) => None,
            Self::Vm(_) => Some(config.vm.vcpus.get()),
            Self::Remote(remote) => Some(remote.cores),
        }
    }

    pub fn remote(&self) -> Option<&remote::Remote> {
        if let Self::Remote(remote) = self { Some(remote) } else { None }
    }

    /// Waits for the guest to end, and gives the cause. Safe to cancel.
    pub async fn ended(&mut self) -> anyhow::Error {
        match self {
            Self::Local(supervisor) => supervisor.ended().await,
            Self::Vm(vm) => vm.ended().await,
            Self::Remote(remote) => remote.ended().await,
        }
    }

    /// Waits for the guest to end. Safe to cancel.
    pub async fn ended_in_order(&mut self) -> bool {
        match self {
            Self::Local(supervisor) => supervisor.ended_in_order().await,
            // QEMU's status does not say how the guest ended. Init's last line does.
            _ => self.ended().await.to_string().ends_with(STOPPED_IN_ORDER),
        }
    }

    /// Returns, with the cause, once the boot has taken too long. Firmware that refuses just hangs.
    pub fn overdue(&self) -> impl Future<Output = anyhow::Error> + use<> {
        let overdue = match self {
            Self::Local(_) | Self::Remote(_) => None,
            Self::Vm(vm) => Some(vm.overdue()),
        };
        async move {
            match overdue {
                Some(overdue) => overdue.await,
                None => std::future::pending().await,
            }
        }
    }

    /// Frees what only the boot needed.
    pub fn booted(&mut self) {
        if let Self::Vm(vm) = self {
            vm.release_model_disk();
        }
    }

    /// How long to wait for a guest that was told to stop: its drain, and its last blocks.
    pub fn stop_wait(drain: Duration) -> Duration {
        drain + Duration::from_secs(15)
    }
}

/// The simulator's root is kept in a file, so that policies outlive a restart.
fn simulator(config: &Config) -> Result<Option<Simulator>> {
    let cpu = match config.platform {
        Platform::Hardware => return Ok(None),
        Platform::Simulated => SimulatedCpu::Snp,
        Platform::SimulatedTdx => SimulatedCpu::Tdx,
    };
    let path = config.folder.join(config.simulator.as_deref().unwrap_or("simulator.key".as_ref()));
    files::create_once(
        &path,
        || Simulator::generate(cpu).expose_file().to_string(),
        Readers::Owner,
    )?;
    let simulator = files::parse(&path, Simulator::from_file)?;
    ensure!(
        simulator.cpu() == cpu,
        "{} simulates another platform; set `simulator` to a new file",
        path.display()
    );
    Ok(Some(simulator))
}
