//! The guest as a VM: its model disk, and the first frames of its channel.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    path::Path,
};

use anchorite_simulator::{SimulatedCpu, Simulator};
use anchorite_vm::{Plan, Vm};
use anchorite_wire::{
    boot::{Boot, Greeting},
    host::HOST_VERSION,
    link::Link,
    socket,
};
use anyhow::{Context, Result, ensure};
use tokio::task;

use super::{Guest, Started};
use crate::{
    config::{Config, Platform},
    models::Archives,
};

impl Config {
    pub fn vm_plan(&self, image: &Path, listen: SocketAddr) -> Result<Plan> {
        let passed_through = self.vm.gpu.is_some();
        ensure!(
            passed_through || !self.on_gpu(),
            "`device` is cuda, but `vm.gpu` passes no GPU through"
        );
        ensure!(
            !passed_through || self.on_gpu() || self.attest_gpu(),
            "`vm.gpu` passes a GPU through, but nothing would use it; set `device = \"cuda\"`"
        );
        Plan::new(self.vm.under(&self.folder), image, listen, self.platform != Platform::Hardware)
    }
}

pub async fn start(
    config: &Config,
    image: &Path,
    listener: TcpListener,
    models: Archives,
    mut simulator: Option<Simulator>,
) -> Result<Started> {
    let plan = config.vm_plan(image, listener.local_addr()?)?;
    plan.check_qemu()?;
    if let Some(snp) = simulator.take_if(|simulator| simulator.cpu() == SimulatedCpu::Snp) {
        simulator = Some(snp.with_launch_digest(plan.launch_digest()?));
    }

    let scratch = plan.scratch();
    let mut disk = tempfile::tempfile_in(&scratch).with_context(|| {
        format!(
            "cannot write in {}; set `vm.scratch` to a folder with room for the model",
            scratch.display()
        )
    })?;
    let copy = move || models.write(&mut disk, "Copying").map(|()| disk);
    let disk = task::spawn_blocking(copy).await??;
    let boot = Boot {
        simulator: simulator.as_ref().map(|simulator| simulator.expose_file().to_string()),
        attest_gpu: config.attest_gpu(),
        model_bytes: disk.metadata()?.len(),
        network: plan.network(),
    };
    let (channel, guest_channel) = socket::wide_pair()?;
    // QEMU cannot take over a listening socket, so the port is held only until now.
    drop(listener);
    let mut vm = Vm::start(&plan, disk, guest_channel)?;
    greet(&mut vm, Link::new(channel.try_clone()?)?, boot).await?;
    let guest = Guest::Vm(vm);
    Ok(Started { guest, channel, address: plan.address(), simulator, sending: None })
}

async fn greet(vm: &mut Vm, init: Link, boot: Boot) -> Result<()> {
    let exchange = async {
        let Greeting { version } = init.receive().await?.message;
        ensure!(
            version == HOST_VERSION,
            "the image speaks version {version}, and this launcher {HOST_VERSION}"
        );
        Ok(init.send(boot).await?)
    };
    let overdue = vm.overdue();
    let greeted = async {
        match exchange.await {
            // The channel closes when QEMU ends, which says more.
            Err(error) if error.is::<io::Error>() => Err(vm.ended().await),
            outcome => outcome,
        }
    };
    tokio::select! {
        outcome = greeted => outcome,
        error = overdue => Err(error),
    }
}
