//! On a rented VM there is no launcher on the host. Init takes an address by DHCP and the launcher's
//! key from a disk, and starts the uplink, which a launcher on another machine then calls.

pub mod dhcp;
mod network;

use std::{
    fs::File,
    net::{Ipv4Addr, TcpListener},
    os::{fd::OwnedFd, unix::fs::FileExt},
    thread,
    time::Duration,
};

use anchorite_attester::Attester;
use anchorite_evidence::{CpuEvidence, tdx::Quote};
use anchorite_protocol::{
    Hex,
    SandboxLayer::{Landlock, Namespaces, NoDumps, Seccomp, Uid},
    random,
};
use anchorite_uplink::protocol::{Guest, KEY_DISK_MAGIC, LastWords, PORT, Start};
use anchorite_wire::{
    boot::Boot,
    control::{Confine, Confined},
    role::Role,
    socket::{self, Packet},
};
use anyhow::{Context, Result, anyhow};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use crate::{console, devices, spawn};

const FINISH_WAIT: Duration = Duration::from_secs(15);

/// The control socket of that process.
pub struct Uplink(OwnedFd);

impl Uplink {
    /// Also gives the vault's end of the channel, and the loader's end of the models.
    pub fn start(in_tee: bool) -> Result<(Self, OwnedFd, OwnedFd)> {
        let address = network::bring_up().context("cannot set up the network")?;
        let mut key = Hex([0; 32]);
        let disk = devices::disk_with(0, KEY_DISK_MAGIC).context("the VM has no key disk")?;
        File::open(disk)?.read_exact_at(&mut key.0, KEY_DISK_MAGIC.len() as u64)?;
        let cores = thread::available_parallelism()?.get().try_into()?;
        let mrtd = in_tee.then(mrtd).transpose().context("the hardware gives no quote")?.flatten();
        let guest = Guest { boot: Hex(random()), cores, mrtd, models: None };

        let (_, control) = spawn(Role::Uplink.name())?;
        let layers = Some(vec![Seccomp, Landlock, NoDumps, Uid, Namespaces]);
        socket::send(&control, Confine { layers, memory_bytes: Some(1 << 30), gpu: None })?;
        let Confined(outcome) = socket::receive(&control)?.message;
        outcome.map_err(|cause| anyhow!("cannot confine the uplink: {cause}"))?;
        let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, PORT))?.into();
        let ((vault, channel), (loader, models)) = (socket::wide_pair()?, socket::wide_pair()?);
        socket::send::<Start>(
            &control,
            Packet::with_descriptors(Start { key, guest }, [listener, vault, loader]),
        )?;
        console::say(&format!("waiting for a launcher at {address}:{PORT}"));
        Ok((Self(control), channel, models))
    }

    pub fn boot(&self) -> Result<Boot> {
        Ok(socket::receive(&self.0).context("the uplink has ended")?.message)
    }

    /// Waits until the launcher has heard why the guest ends, or has had its time.
    pub fn finish(self, words: String) {
        let _ = socket::send(&self.0, LastWords(words));
        let _ = set_socket_timeout(&self.0, Timeout::Recv, Some(FINISH_WAIT));
        let _ = rustix::io::read(&self.0, &mut [0]);
    }
}

/// No exchange has report data of zeros, and this quote never leaves init.
fn mrtd() -> Result<Option<Hex<48>>> {
    Ok(match Attester::hardware()?.evidence(&[0; 64])?.cpu {
        CpuEvidence::Tdx { quote, .. } => Some(Quote::parse(&quote)?.measurement.mrtd),
        CpuEvidence::Snp { .. } => None,
    })
}
