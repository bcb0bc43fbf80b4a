//! The guest as processes on this machine.

use std::{fs::File, net::TcpListener, process::Stdio};

use anchorite_simulator::Simulator;
use anchorite_wire::{
    host::Launch,
    socket::{self, Packet},
};
use anyhow::{Context, Result, anyhow};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    task,
};

use super::{Guest, Started};
use crate::{config::Config, models::Archives};

/// Dropping it kills the supervisor, and so every other process.
pub struct Supervisor(Child);

/// The running program must dispatch the appliance's roles, as `anchorite` does.
pub fn start(
    config: &Config,
    listener: TcpListener,
    models: Archives,
    simulator: Option<Simulator>,
) -> Result<Started> {
    let address = listener.local_addr()?;
    let (launcher, stdin) = socket::pair()?;
    let (archive, guest_archive) = socket::wide_pair()?;
    let (channel, guest_channel) = socket::wide_pair()?;
    // In a group of its own, Ctrl-C reaches the launcher alone, which then stops it in order.
    let supervisor = Command::new("/proc/self/exe")
        .arg0("anchorite")
        .arg("supervisor")
        .env_clear()
        .process_group(0)
        .stdin(stdin)
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .context("cannot start the supervisor")?;
    let launch = Launch {
        simulator: simulator.as_ref().map(|simulator| simulator.expose_file().to_string()),
        attest_gpu: config.attest_gpu(),
        driver: config.driver()?,
        skip_sandbox: config.skip_sandbox.clone(),
        cgroup: config.cgroup.as_ref().map(|path| path.to_string_lossy().into()),
    };
    socket::send(
        launcher,
        Packet::with_descriptors(launch, [listener.into(), guest_archive, guest_channel]),
    )?;
    let sending = task::spawn_blocking(move || models.write(&mut File::from(archive), "Loading"));
    let guest = Guest::Local(Supervisor(supervisor));
    Ok(Started { guest, channel, address, simulator, sending: Some(sending) })
}

impl Supervisor {
    pub async fn ended_in_order(&mut self) -> bool {
        self.0.wait().await.is_ok_and(|status| status.success())
    }

    pub async fn ended(&mut self) -> anyhow::Error {
        let status = self.0.wait().await;
        let mut said = String::new();
        if let Some(stderr) = &mut self.0.stderr {
            let _ = stderr.read_to_string(&mut said).await;
        }
        match (said.lines().find(|line| !line.is_empty()), status) {
            (Some(line), _) => anyhow!("{}", line.trim_start_matches("error: ")),
            (None, Ok(status)) => anyhow!("the supervisor ended ({status})"),
            (None, Err(error)) => error.into(),
        }
    }
}
