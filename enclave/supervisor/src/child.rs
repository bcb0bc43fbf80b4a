//! Starts each child as a fresh program, and hands it over only once it is confined.

use std::{
    io,
    path::PathBuf,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use anchorite_protocol::SandboxLayer;
use anchorite_wire::{
    control::{Confine, Confined},
    host::Fault,
    link::Link,
    role::Role,
    socket,
};
use anyhow::{Context, Result, anyhow, ensure};
use tokio::{process::Command, time};

use crate::{
    cgroup::{Cgroup, CgroupRoot},
    spec::{ChildSpec, GpuSpec},
};

const CONFINE_WAIT: Duration = Duration::from_secs(30);
/// Kept free for the children that are already starting, so that a shortage shows before any fails.
pub const SPARE_DESCRIPTORS: usize = 32;
const ROOM_WAIT: Duration = Duration::from_secs(2);

/// Killed when dropped.
pub struct Child {
    pub pid: u32,
    process: tokio::process::Child,
    cgroup: Option<Cgroup>,
}

impl Child {
    pub fn set_weight(&self, weight: i32) {
        // The group of a process that has just ended may be gone.
        let _ = self.cgroup.as_ref().map(|group| group.set_weight(weight));
    }

    /// Gives the child this long to exit, then kills it. Returns its status if it ended by itself.
    pub async fn end(&mut self, wait: Duration) -> Option<ExitStatus> {
        let exit = time::timeout(wait, self.process.wait()).await;
        let _ = self.process.kill().await;
        exit.ok()?.ok()
    }
}

/// What a failed read from a child says about it.
pub fn fault_of(error: &io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::InvalidData => Fault::Strayed,
        io::ErrorKind::TimedOut => Fault::Hung,
        _ => Fault::Crashed,
    }
}

pub struct Spawner {
    layers: Vec<SandboxLayer>,
    cgroups: Option<CgroupRoot>,
}

impl Spawner {
    /// The first child finds out which layers this kernel grants. Every later one must get them all,
    /// but for those to skip.
    pub async fn start_vault(
        cgroup: Option<PathBuf>,
        skip: &[SandboxLayer],
    ) -> Result<(Self, Child, Link)> {
        let cgroups = cgroup.map(CgroupRoot::open).transpose()?;
        let mut spawner = Self { layers: Vec::new(), cgroups };
        let (vault, link, mut layers) = spawner.launch(Role::Vault.into(), None).await?;
        layers.retain(|layer| !skip.contains(layer));
        layers.extend(spawner.cgroups.as_ref().map(|_| SandboxLayer::Cgroup));
        spawner.layers = layers;
        Ok((spawner, vault, link))
    }

    pub fn layers(&self) -> &[SandboxLayer] {
        &self.layers
    }

    pub async fn start(&self, spec: ChildSpec) -> Result<(Child, Link)> {
        let mut wanted = self.layers.clone();
        wanted.retain(|layer| *layer != SandboxLayer::Cgroup);
        let (child, link, layers) = self.launch(spec, Some(wanted.clone())).await?;
        ensure!(layers == wanted, "a process did not enter every sandbox layer");
        Ok((child, link))
    }

    async fn launch(
        &self,
        spec: ChildSpec,
        layers: Option<Vec<SandboxLayer>>,
    ) -> Result<(Child, Link, Vec<SandboxLayer>)> {
        if !socket::has_room(SPARE_DESCRIPTORS) {
            // The host hears of the shortage meanwhile, and so does not take this for a crash.
            time::sleep(ROOM_WAIT).await;
            let room = socket::has_room(SPARE_DESCRIPTORS);
            ensure!(room, "cannot start the {}: {}", spec.role, socket::OUT_OF_DESCRIPTORS);
        }
        let (near, far) = socket::pair()?;
        // A child's output could hold a tenant's text, so it goes nowhere.
        let process = Command::new("/proc/self/exe")
            .arg0("anchorite")
            .arg(spec.role.name())
            .args(&spec.label)
            .env_clear()
            .envs(spec.gpu.as_ref().map(GpuSpec::environment).transpose()?.unwrap_or_default())
            .stdin(far)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start the {}", spec.role))?;
        let pid = process.id().context("a new process has an id")?;
        let cgroup = self.cgroups.as_ref().map(|root| root.place(pid, &spec)).transpose()?;
        let (child, link) = (Child { pid, process, cgroup }, Link::new(near)?);

        let gpu = spec.gpu.map(|gpu| gpu.reach);
        link.send(Confine { layers, memory_bytes: spec.memory_bytes, gpu }).await?;
        let Confined(outcome) = time::timeout(CONFINE_WAIT, link.receive()).await??.message;
        let layers =
            outcome.map_err(|cause| anyhow!("cannot confine the {}: {cause}", spec.role))?;
        Ok((child, link, layers))
    }
}
