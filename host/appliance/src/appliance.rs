//! Starts the appliance, feeds it, and stops it.

use std::{
    net::{SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use anchorite_protocol::{Hex, ModelKind, Precision, SandboxLayer, TenantId};
use anchorite_simulator::Simulator;
use anchorite_wire::{
    host::{Order, Report, ToGuest},
    link::{Link, Outbox},
};
use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Serialize;
use tokio::{
    sync::mpsc,
    task::{self, JoinHandle},
    time,
};

use crate::{
    channel::{Channel, LAST_WRITES_WAIT},
    collateral,
    config::{Config, Platform},
    guest::{Guest, Place, Started},
    log::Code,
    models::Models,
    status::{LiveStatus, Phase},
    store::Store,
    usage::Ledger,
};

const ROSTER_WAIT: Duration = Duration::from_secs(30);

/// What a boot turned out to be.
pub struct Booted {
    pub address: SocketAddr,
    /// Those that write text come first.
    pub models: Vec<BootedModel>,
    pub sandbox: Vec<SandboxLayer>,
    pub simulator: Option<Simulator>,
}

#[derive(Serialize)]
pub struct BootedModel {
    pub name: String,
    pub kind: ModelKind,
    pub precision: Precision,
    pub digest: Hex<32>,
}

impl Booted {
    pub fn model_names(&self) -> String {
        Vec::from_iter(self.models.iter().map(|model| &*model.name)).join(", ")
    }
}

/// How a guest ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    InOrder,
    /// It says that it ended in order, but its last reports may not have left it.
    Silent,
    /// It failed, or was killed.
    CutShort,
}

/// Dropping it kills the guest, unless that is remote.
pub struct Appliance {
    running: Guest,
    models: Models,
    stop_wait: Duration,
    guest: Outbox<ToGuest>,
    answers: mpsc::UnboundedReceiver<Report>,
    live_status: LiveStatus,
    pub(crate) store: Arc<Store>,
    /// Gives whether the guest was silent at its end.
    channel: JoinHandle<bool>,
}

impl Appliance {
    /// Runs it as processes. The running program must dispatch their roles, as `anchorite` does.
    pub async fn start(config: &Config, listener: TcpListener) -> Result<(Self, Booted)> {
        Self::start_at(Place::Here(listener), config, LiveStatus::default(), None).await
    }

    pub(crate) async fn start_at(
        place: Place<'_>,
        config: &Config,
        live_status: LiveStatus,
        ledger: Option<Arc<Ledger>>,
    ) -> Result<(Self, Booted)> {
        let in_vm = !matches!(place, Place::Here(_));
        config.check_gpu(in_vm)?;
        ensure!(
            config.skip_sandbox.is_empty() || (!in_vm && config.platform != Platform::Hardware),
            "`skip_sandbox` is for `serve` on the simulated platform alone"
        );
        config.release()?;
        let own = config.clone();
        let (models, archives) = task::spawn_blocking(move || Models::find(&own)).await??;
        let store = Arc::new(Store::open(config, live_status.clone())?);
        let fetcher = (config.platform == Platform::Hardware)
            .then(|| collateral::fetcher(config))
            .transpose()?;

        let mut setup = config.setup(&models.offers[0])?;
        let stop_wait = Guest::stop_wait(setup.timers.drain);
        let Started { guest: running, channel, address, simulator, sending } =
            Guest::start(config, place, &models.offers, archives).await?;
        setup.threads =
            running.cores(config).filter(|_| config.threads.is_none()).unwrap_or(setup.threads);
        let resumed = running.remote().is_some_and(|remote| remote.resumed);
        ledger.iter().filter(|_| resumed).for_each(|ledger| ledger.resume());
        let (inbox, guest) = Link::new(channel)?.split(16);
        let (answer, answers) = mpsc::unbounded_channel();
        let collateral = fetcher
            .map(|fetcher| collateral::keep_fresh(fetcher, guest.clone(), live_status.clone()));
        let channel = Channel {
            guest: guest.clone(),
            store: store.clone(),
            collateral,
            live_status: live_status.clone(),
            ledger,
            answers: answer,
        };
        let (channel, overdue) = (tokio::spawn(channel.run(inbox)), running.overdue());
        let mut appliance =
            Self { running, models, stop_wait, guest, answers, live_status, store, channel };
        appliance.live_status.describe(&setup, &appliance.models.offers);

        for order in appliance.models.order().into_iter().chain([Order::Setup(setup.into())]) {
            let _ = appliance.guest.send(ToGuest::Order(order)).await;
        }
        let mut digests = None;
        let ready = async {
            loop {
                match appliance.answer().await {
                    Ok(Report::Models(all)) => digests = Some(all),
                    answer => break answer,
                }
            }
        };
        let answer = tokio::select! {
            answer = ready => answer,
            error = overdue => return Err(error),
        };
        let sent = if let Some(sending) = sending { sending.await? } else { Ok(()) };
        let (model_digest, sandbox) = match (answer, sent) {
            (Ok(Report::Ready { model_digest, sandbox, engines }), Ok(())) => {
                appliance.live_status.set_pool_size(engines);
                (model_digest, sandbox)
            }
            (_, Err(error)) if !guest_stopped_reading(&error) => return Err(error),
            (Ok(Report::Failed(cause)), _) => {
                appliance.stop().await;
                bail!(cause)
            }
            (answer, _) => {
                return Err(answer.err().unwrap_or(anyhow!("the appliance did not start")));
            }
        };
        appliance.running.booted();
        for (_, refusal) in appliance.set_roster(config).await? {
            // A guest that is serving others is not ended for one tenant.
            if !resumed {
                appliance.stop().await;
                bail!(refusal);
            }
            Code::TenantRefused.log(refusal);
        }
        appliance.live_status.booted();
        let Models { offers, kinds } = &appliance.models;
        let all = offers.iter().zip(kinds).zip(digests.unwrap_or(vec![model_digest]));
        let mut models: Vec<_> = all
            .map(|((offer, &kind), digest)| BootedModel {
                name: offer.name.clone(),
                kind,
                precision: offer.precision,
                digest,
            })
            .collect();
        models.sort_by_key(|model| model.kind != ModelKind::Chat);
        Ok((appliance, Booted { address, models, sandbox, simulator }))
    }

    /// Hands over the config's tenants and release. Returns a line for each tenant that is refused.
    pub(crate) async fn set_roster(&mut self, config: &Config) -> Result<Vec<(TenantId, String)>> {
        let (mut release, roster) = (config.release()?, self.models.roster(config)?);
        if let Some(mrtd) = self.running.remote().and_then(|remote| remote.mrtd) {
            release = collateral::with_endorsement(release, config, mrtd).await?;
        }
        self.live_status.set_tenants(config);
        // An answer that came too late is not this one's.
        while self.answers.try_recv().is_ok() {}
        let answer = time::timeout(ROSTER_WAIT, async {
            let _ = self.guest.send(ToGuest::Order(Order::Release(release))).await;
            let _ = self.guest.send(ToGuest::Order(roster)).await;
            loop {
                // A remote guest says again that it is ready on each new connection.
                if let Report::Roster { refused } = self.answer().await? {
                    break anyhow::Ok(refused);
                }
            }
        });
        let refused = answer.await.ok().context("the guest does not answer")??;
        let line = |(id, cause)| {
            (id, format!("tenant `{}` is refused: {cause}", self.live_status.name(id)))
        };
        Ok(refused.into_iter().map(line).collect())
    }

    async fn answer(&mut self) -> Result<Report> {
        match self.answers.recv().await {
            Some(report) => Ok(report),
            None => Err(self.failure().await),
        }
    }

    /// Returns if the appliance ends by itself, with the cause.
    pub async fn failure(&mut self) -> anyhow::Error {
        self.running.ended().await
    }

    /// Lets running requests finish and their blocks reach the store.
    pub async fn stop(mut self) -> Ending {
        self.live_status.set_phase(Phase::Stopping);
        let ended = time::timeout(self.stop_wait, async {
            let _ = self.guest.send(ToGuest::Order(Order::Stop)).await;
            self.running.ended_in_order().await
        });
        let in_order = ended.await.unwrap_or(false);
        drop(self.running);
        let silent = time::timeout(LAST_WRITES_WAIT + Duration::from_secs(1), self.channel).await;
        match (in_order, silent) {
            (true, Ok(Ok(false))) => Ending::InOrder,
            (true, _) => Ending::Silent,
            (false, _) => Ending::CutShort,
        }
    }
}

fn guest_stopped_reading(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| matches!(error.kind(), BrokenPipe | ConnectionReset))
}
