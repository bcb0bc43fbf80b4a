//! What surrounds an appliance that an operator runs: the admin socket, the monitor's routes, the
//! usage log, and reading the tenants again.

use std::{
    fs,
    net::TcpListener,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anchorite_files::one_line;
use anchorite_protocol::TenantId;
use anyhow::{Context, Result};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time,
};

use crate::{
    Appliance, Booted, Ending,
    admin::{Admin, Change, Reply},
    config::Config,
    guest::Place,
    log::Code,
    monitor,
    status::LiveStatus,
    usage::Ledger,
    warnings,
};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

/// How the appliance runs.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode<'a> {
    Processes,
    /// With this image.
    Vm(&'a Path),
    Remote,
}

pub struct Operator {
    path: PathBuf,
    /// The config as it was when the appliance started.
    pub config: Config,
    /// The file as it was last read, if it is watched.
    watched: Option<Vec<u8>>,
    live_status: LiveStatus,
    admin: Admin,
    hangups: Signal,
    ledger: Arc<Ledger>,
    /// The hard limit on open files, if the guest inherits it.
    descriptor_limit: Option<u64>,
}

fn listen(address: std::net::SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address).with_context(|| format!("cannot listen on {address}"))
}

impl Operator {
    /// From here on `status` and the health routes answer, though a boot may take minutes.
    pub fn open(path: &Path, config: Config) -> Result<Self> {
        let hangups = signal(SignalKind::hangup())?;
        let live_status = LiveStatus::default();
        config.log.apply();
        let admin = Admin::listen(config.admin_socket(path), live_status.clone())?;
        if let Some(listener) = config.monitor.map(|address| listen(address.0)).transpose()? {
            listener.set_nonblocking(true)?;
            tokio::spawn(monitor::serve(listener.try_into()?, live_status.clone()));
        }
        let watched = (config.watch && path.is_file()).then(|| fs::read(path)).transpose()?;
        let ledger = Ledger::open(config.usage_log())?;
        let (path, descriptor_limit) = (path.into(), None);
        Ok(Self { path, config, watched, live_status, admin, hangups, ledger, descriptor_limit })
    }

    pub async fn start(&mut self, mode: Mode<'_>) -> Result<(Appliance, Booted)> {
        let place = match mode {
            Mode::Processes => Place::Here(listen(self.config.listen)?),
            Mode::Vm(image) => Place::Vm(image, listen(self.config.listen)?),
            Mode::Remote => Place::Remote,
        };
        self.descriptor_limit =
            Some(warnings::raise_descriptor_limit()).filter(|_| mode == Mode::Processes);
        warnings::shared_files(&self.config, &self.path);
        self.warn_of_tenants(&self.config);
        Appliance::start_at(
            place,
            &self.config,
            self.live_status.clone(),
            Some(self.ledger.clone()),
        )
        .await
    }

    fn warn_of_tenants(&self, config: &Config) {
        warnings::small_quotas(config);
        if let Some(limit) = self.descriptor_limit {
            warnings::few_descriptors(config, limit);
        }
    }

    /// Returns only if the appliance ends by itself, with the cause.
    pub async fn run(&mut self, appliance: &mut Appliance) -> anyhow::Error {
        let mut looks = time::interval(WATCH_INTERVAL);
        loop {
            tokio::select! {
                error = appliance.failure() => return error,
                _ = self.hangups.recv() => drop(self.reload(appliance).await),
                _ = looks.tick(), if self.watched.is_some() => {
                    if let Ok(text) = fs::read(&self.path) && self.watched.as_ref() != Some(&text) {
                        self.watched = Some(text);
                        let _ = self.reload(appliance).await;
                    }
                }
                Some((change, answer)) = self.admin.next_change() => match change {
                    Change::Reload => drop(answer.send(self.reload(appliance).await.into())),
                    Change::Purge(tenant) => {
                        let store = appliance.store.of(tenant);
                        tokio::spawn(async move {
                            let purged = store.delete_all().await.map_err(anyhow::Error::from);
                            answer.send(purged.map(|()| Vec::new()).into())
                        });
                    }
                },
            }
        }
    }

    pub async fn stop(&mut self, appliance: Appliance) -> Ending {
        Code::Stopping.log("stopping: running requests finish first");
        self.admin.refuse_changes();
        appliance.stop().await
    }

    /// Prints the signed usage that the log has not taken, and fails unless the log has all of it.
    pub fn close(self, ending: Ending) -> Result<()> {
        self.ledger.close(ending, |tenant| self.live_status.name(tenant))
    }

    /// A config with a mistake changes nothing.
    async fn reload(&self, appliance: &mut Appliance) -> Result<Vec<(TenantId, String)>> {
        let outcome = async {
            let config = Config::load(&self.path)?;
            self.warn_of_tenants(&config);
            appliance.set_roster(&config).await
        }
        .await;
        match &outcome {
            Ok(refused) => {
                for (id, line) in refused {
                    Code::TenantRefused.log_for(Some(&self.live_status.name(*id)), line);
                }
                Code::RosterChanged
                    .log("the tenants are reloaded; other settings change at the next start");
            }
            Err(error) => Code::ConfigInvalid
                .log(format_args!("the tenants are left as they were: {}", one_line(error))),
        }
        outcome
    }
}

impl From<Result<Vec<(TenantId, String)>>> for Reply {
    fn from(outcome: Result<Vec<(TenantId, String)>>) -> Self {
        outcome.map_or_else(|error| Self::Failed(one_line(&error)), Self::Done)
    }
}
