//! Starts the appliance as processes on this machine, feeds it, and stops it.

use std::{
    collections::HashMap,
    fs::File,
    net::{SocketAddr, TcpListener},
    process::Stdio,
    time::Duration,
};

use anchorite_collateral::Fetcher;
use anchorite_platform::{SimulatedCpu, Simulator};
use anchorite_protocol::{Hex, SandboxLayer, TenantId};
use anchorite_wire::{
    host::{Launch, Order, Report, ToGuest},
    link::{Link, Outbox},
    socket::{self, Packet},
};
use anyhow::{Context, Result, anyhow, bail};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
    sync::{mpsc, watch},
    task::{self, JoinHandle},
    time,
};

use crate::{
    channel::{Channel, Known},
    collateral,
    config::{Config, Platform, StoreConfig},
    files::{self, Readers},
    model::ModelFiles,
    store,
};

/// Longer than the guest takes to drain its cells and hand over its last blocks.
const STOP_WAIT: Duration = Duration::from_secs(25);

/// What a boot turned out to be.
pub struct Booted {
    pub address: SocketAddr,
    pub model_name: String,
    pub model_digest: Hex<32>,
    pub sandbox: Vec<SandboxLayer>,
    pub simulator: Option<Simulator>,
}

/// Dropping it kills the supervisor, and so every other process.
pub struct Appliance {
    supervisor: Child,
    guest: Outbox<ToGuest>,
    answers: mpsc::UnboundedReceiver<Report>,
    tenants: watch::Sender<HashMap<TenantId, Known>>,
    channel: JoinHandle<()>,
}

impl Appliance {
    /// The running program must dispatch the appliance's roles, as `anchorite` does.
    pub async fn start(config: &Config, listener: TcpListener) -> Result<(Self, Booted)> {
        let address = listener.local_addr()?;
        let default_store = StoreConfig::Folder("blocks".into());
        let (model, base) = (config.model.clone(), config.folder.clone());
        let model = task::spawn_blocking(move || ModelFiles::find(&model, &base)).await??;
        let store = store::open(config.store.as_ref().unwrap_or(&default_store), &config.folder)?;
        let simulator = simulator(config)?;
        let cache =
            config.folder.join(config.collateral_cache.as_deref().unwrap_or("collateral".as_ref()));
        let fetcher = simulator.is_none().then(|| Fetcher::new(&cache, config.collateral.clone()));
        let fetcher =
            fetcher.transpose().with_context(|| format!("cannot use {}", cache.display()))?;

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
            attest_gpu: config.attest_gpu,
            cgroup: config.cgroup.as_ref().map(|path| path.to_string_lossy().into()),
        };
        socket::send(
            launcher,
            Packet::with_descriptors(launch, [listener.into(), guest_archive, guest_channel]),
        )?;

        let (inbox, guest) = Link::new(channel)?.split(16);
        let ((tenants, known), (answer, answers)) =
            (watch::channel(HashMap::new()), mpsc::unbounded_channel());
        let collateral = fetcher.map(|fetcher| collateral::keep_fresh(fetcher, guest.clone()));
        let channel =
            Channel { guest: guest.clone(), store, collateral, tenants: known, answers: answer };
        let mut appliance =
            Self { supervisor, guest, answers, tenants, channel: tokio::spawn(channel.run(inbox)) };

        let setup = config.setup(&model.name);
        let model_name = setup.model_name.clone();
        let _ = appliance.guest.send(ToGuest::Order(Order::Setup(setup))).await;
        let sending =
            task::spawn_blocking(move || model.write_archive(&mut File::from(archive), "Loading"));
        let (model_digest, sandbox) = match (appliance.answer().await, sending.await?) {
            (Ok(Report::Ready { model_digest, sandbox }), Ok(())) => (model_digest, sandbox),
            (_, Err(error)) if !guest_stopped_reading(&error) => return Err(error),
            (Ok(Report::Failed(cause)), _) => {
                appliance.stop().await;
                bail!(cause)
            }
            (answer, _) => {
                return Err(answer.err().unwrap_or(anyhow!("the appliance did not start")));
            }
        };
        if let Some(refusal) = appliance.set_roster(config).await?.into_iter().next() {
            appliance.stop().await;
            bail!(refusal);
        }
        Ok((appliance, Booted { address, model_name, model_digest, sandbox, simulator }))
    }

    /// Makes the config's tenants the appliance's. Returns a line for each that it refuses.
    pub async fn set_roster(&mut self, config: &Config) -> Result<Vec<String>> {
        let known = config.tenants.iter().map(|tenant| {
            let host_storage_bytes = tenant.host_storage_bytes(&config.quota);
            (tenant.id(), Known { name: tenant.name.clone(), host_storage_bytes })
        });
        self.tenants.send_replace(known.collect());
        let roster = config.tenants.iter().map(|tenant| tenant.entry(&config.quota)).collect();
        let _ = self.guest.send(ToGuest::Order(Order::Roster(roster))).await;
        let Report::Roster { refused } = self.answer().await? else {
            bail!("the appliance did not take the roster")
        };
        let tenants = self.tenants.borrow();
        let lines = refused.iter().filter_map(|(id, cause)| {
            Some(format!("tenant `{}` is refused: {cause}", tenants.get(id)?.name))
        });
        Ok(lines.collect())
    }

    async fn answer(&mut self) -> Result<Report> {
        match self.answers.recv().await {
            Some(report) => Ok(report),
            None => Err(self.failure().await),
        }
    }

    /// Returns if the appliance ends by itself, with the cause.
    pub async fn failure(&mut self) -> anyhow::Error {
        let status = self.supervisor.wait().await;
        let mut said = String::new();
        if let Some(stderr) = &mut self.supervisor.stderr {
            let _ = stderr.read_to_string(&mut said).await;
        }
        match (said.lines().find(|line| !line.is_empty()), status) {
            (Some(line), _) => anyhow!("{}", line.trim_start_matches("error: ")),
            (None, Ok(status)) => anyhow!("the supervisor ended ({status})"),
            (None, Err(error)) => error.into(),
        }
    }

    /// Lets running requests finish and their blocks reach the store.
    pub async fn stop(mut self) {
        let _ = time::timeout(STOP_WAIT, async {
            let _ = self.guest.send(ToGuest::Order(Order::Stop)).await;
            let _ = self.supervisor.wait().await;
            let _ = (&mut self.channel).await;
        })
        .await;
    }
}

fn guest_stopped_reading(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| matches!(error.kind(), BrokenPipe | ConnectionReset))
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
    anyhow::ensure!(
        simulator.cpu() == cpu,
        "{} simulates another platform; set `simulator` to a new file",
        path.display()
    );
    Ok(Some(simulator))
}
