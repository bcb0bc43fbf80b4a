//! The guest as a VM on another machine, which outlives this launcher.

mod dial;
mod relay;

use std::{
    io::{self, BufWriter, Write},
    net::{Ipv4Addr, SocketAddr},
};

use anchorite_protocol::{Hex, sha256};
use anchorite_simulator::Simulator;
use anchorite_uplink::protocol::{self, PORT, Purpose};
use anchorite_wire::{
    boot::{Boot, Network},
    host::ModelOffer,
    link::Link,
    socket,
};
use anyhow::{Context, Result, anyhow, ensure};
use tokio::{
    io::AsyncWriteExt,
    runtime::Handle,
    sync::watch,
    task::{self, JoinSet},
    time,
};

use self::dial::{Dialler, Stream};
use super::{Guest, Started};
use crate::{
    config::{Config, LauncherKey},
    log::Code,
    models::Archives,
};

/// Dropping it only hangs up.
pub struct Remote {
    _relay: JoinSet<()>,
    last_words: watch::Receiver<Option<String>>,
    pub cores: u16,
    pub mrtd: Option<Hex<48>>,
    /// An earlier launcher started it.
    pub resumed: bool,
}

impl Remote {
    pub async fn ended(&mut self) -> anyhow::Error {
        let words = self.last_words.wait_for(Option::is_some).await.ok().and_then(|it| it.clone());
        anyhow!("the guest has left this launcher: {}", words.unwrap_or_default())
    }
}

pub async fn start(
    config: &Config,
    offers: &[ModelOffer],
    archives: Archives,
    simulator: Option<Simulator>,
) -> Result<Started> {
    let remote = config.remote.as_ref().context("the config has no `[remote]`")?;
    let port = config.listen.port();
    ensure!(
        ![0, PORT].contains(&port),
        "a remote guest cannot serve tenants on port {port}; change `listen`"
    );
    let dialler =
        Dialler::new(&remote.address, &LauncherKey::load(&config.folder.join(&remote.key))?)?;
    let (mut stream, guest) = first_contact(&dialler, config).await?;
    // A roster names models by their place in the boot's list.
    let models = sha256(&postcard::to_stdvec(offers)?);
    ensure!(
        guest.models.is_none_or(|running| running == models),
        "the guest is running with other models than this config's; put them back, or reset the VM"
    );
    let address = SocketAddr::new(stream.get_ref().0.peer_addr()?.ip(), port);
    protocol::write(&mut stream, &Purpose::Attach, &[]).await?;

    let ((channel, far), (ended, last_words), mut relay) =
        (socket::wide_pair()?, watch::channel(None), JoinSet::new());
    let relaying = relay::run(dialler.clone(), guest.boot, stream, Link::new(far)?.split(16));
    relay.spawn(async move { drop(ended.send(Some(relaying.await))) });
    let mut sending = None;
    if guest.models.is_none() {
        let boot = Boot {
            simulator: simulator.as_ref().map(|simulator| simulator.expose_file().to_string()),
            attest_gpu: config.attest_gpu(),
            model_bytes: offers.iter().map(|offer| offer.archive_bytes).sum(),
            // DHCP has given the rest.
            network: Network {
                address: Ipv4Addr::UNSPECIFIED,
                prefix_bits: 0,
                gateway: None,
                port,
            },
        };
        let (mut stream, _) = first_contact(&dialler, config).await?;
        protocol::write(&mut stream, &Purpose::Boot { boot, models }, &[]).await?;
        let mut out = BufWriter::with_capacity(1 << 20, Blocking(stream, Handle::current()));
        sending = Some(task::spawn_blocking(move || {
            archives.write(&mut out, "Sending")?;
            out.flush()?;
            let Blocking(stream, runtime) = out.get_mut();
            Ok(runtime.block_on(stream.shutdown())?)
        }));
    } else {
        Code::ChannelRestored
            .log("the guest is already running, and keeps the settings that it started with");
    }
    let (cores, mrtd, resumed) = (guest.cores, guest.mrtd, guest.models.is_some());
    let guest = Guest::Remote(Remote { _relay: relay, last_words, cores, mrtd, resumed });
    Ok(Started { guest, channel, address, simulator, sending })
}

async fn first_contact(dialler: &Dialler, config: &Config) -> Result<(Stream, protocol::Guest)> {
    let (address, wait, mut cause) = (&dialler.address, config.vm.boot_timeout, None);
    let dialling = dialler.dial(|error| {
        if cause.replace(error).is_none() {
            Code::ChannelLost.log(format_args!("waiting for the guest at {address}"));
        }
    });
    let outcome = time::timeout(wait.0, dialling).await;
    outcome.unwrap_or_else(|elapsed| {
        let cause = cause.unwrap_or(elapsed.into());
        Err(anyhow!("no guest answered at {address} within {wait} (`vm.boot_timeout`): {cause}; its serial console may say why"))
    })
}

struct Blocking(Stream, Handle);

impl Write for Blocking {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1.block_on(self.0.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.block_on(self.0.flush())
    }
}
