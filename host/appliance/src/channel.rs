//! The host's end of the channel to the guest: it stores blocks, and takes the guest's reports.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use anchorite_files::usage_log::Record;
use anchorite_wire::{
    host::{FromGuest, Report, StartFailure, StoreAction, ToGuest},
    link::{Inbox, Outbox},
    socket::Packet,
    status::EngineState,
};
use bytes::Bytes;
use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{self, MissedTickBehavior},
};

use crate::{
    health::Health,
    log::Code,
    status::{LiveStatus, Phase},
    store::{Found, Store, TenantStore},
    usage::Ledger,
};

const STORE_WAIT: Duration = Duration::from_secs(30);
/// For the writes that are still under way when the guest has ended.
pub const LAST_WRITES_WAIT: Duration = Duration::from_secs(5);

pub struct Channel {
    pub guest: Outbox<ToGuest>,
    pub store: Arc<Store>,
    pub live_status: LiveStatus,
    pub ledger: Option<Arc<Ledger>>,
    /// Takes the guest's requests for collateral. A simulator makes its own.
    pub collateral: Option<std::sync::mpsc::Sender<Vec<u8>>>,
    /// Takes the reports that someone is waiting for.
    pub answers: mpsc::UnboundedSender<Report>,
}

impl Channel {
    /// Ends when the guest has, and its last blocks are written. Returns whether it was silent then.
    pub async fn run(self, mut inbox: Inbox<FromGuest>) -> bool {
        let (mut work, failing) = (JoinSet::new(), Arc::new(AtomicBool::new(false)));
        // Ticks are counted, so that a pause of this process is not taken for the guest's.
        let (mut ticks, mut health) = (time::interval(Duration::from_secs(1)), Health::default());
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let packet = tokio::select! {
                packet = inbox.receive() => packet,
                _ = ticks.tick() => {
                    health.tick(self.live_status.phase());
                    continue;
                }
            };
            let Ok(Packet { message, payload, .. }) = packet else { break };
            match message {
                FromGuest::Report(report) => self.hear(report, &mut health),
                FromGuest::Store { request, tenant, action } => {
                    let store =
                        self.live_status.tenant(tenant, |_| ()).map(|()| self.store.of(tenant));
                    let (guest, failing) = (self.guest.clone(), failing.clone());
                    while work.try_join_next().is_some() {}
                    work.spawn(async move {
                        let outcome = perform(store, action, payload, &failing).await;
                        let message = ToGuest::Stored { request, done: outcome.is_some() };
                        let _ = outcome.unwrap_or_default().send(message, &guest).await;
                    });
                }
            }
        }
        if time::timeout(LAST_WRITES_WAIT, work.join_all()).await.is_err() {
            Code::StoreFailed.log("the block store did not take the last blocks before the stop");
        }
        health.is_silent()
    }

    fn hear(&self, report: Report, health: &mut Health) {
        match report {
            Report::Fault { role, tenant, fault } => {
                health.fault(role, tenant.map(|id| self.live_status.name(id)).as_deref(), fault);
            }
            Report::StartFailed(StartFailure::OutOfDescriptors) => health.out_of_descriptors(),
            Report::StartFailed(StartFailure::Process(cause)) => {
                Code::StartFailed.log(cause.replace(char::is_control, " "));
            }
            Report::StartFailed(StartFailure::Gpu(cause)) => {
                let cause = cause.replace(char::is_control, " ");
                Code::GpuStartFailed
                    .log(format_args!("an engine could not start on the GPU: {cause}"));
            }
            Report::WantCollateral(request) => {
                drop(self.collateral.as_ref().map(|keeper| keeper.send(request)))
            }
            Report::Activity(activities) => {
                health.heard();
                if let Some(ledger) = &self.ledger {
                    let served =
                        activities.iter().filter(|(_, it)| it.engine == EngineState::Leased);
                    served.for_each(|(tenant, _)| ledger.expect(*tenant));
                }
                self.live_status.hear_activity(activities);
            }
            Report::SealedMemory(held) => self.live_status.hear_sealed_memory(held),
            Report::Meter { meter, tenant, attestation } => {
                let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                let attestation = match serde_json::from_slice(&attestation) {
                    Ok(attestation) => attestation,
                    Err(error) => {
                        let cause = format_args!("a meter's attestation is not JSON: {error}");
                        return Code::ProcessStrayed.log(cause);
                    }
                };
                self.record(Record::Meter {
                    meter,
                    tenant,
                    logged_at: now.as_secs() as u32,
                    attestation,
                });
            }
            Report::Usage(signed) => {
                self.live_status.hear_usage(&signed.statement);
                self.record(Record::Usage(signed));
            }
            Report::Attesting { failure } => {
                let failure = failure.map(|cause| cause.replace(char::is_control, " "));
                match &failure {
                    Some(cause) => {
                        Code::AttestationFailed.log(format_args!("cannot attest: {cause}"))
                    }
                    None => Code::AttestationRecovered.log("the hardware gives reports again"),
                }
                self.live_status.set_report_failure(failure);
            }
            Report::HostStrayed => {
                self.live_status.set_phase(Phase::Lost);
                Code::ChannelBroken
                    .log("the guest could not read a message, and hears no more: restart it");
            }
            Report::Ready { .. }
            | Report::Models(_)
            | Report::Failed(_)
            | Report::Roster { .. } => drop(self.answers.send(report)),
        }
    }

    fn record(&self, record: Record) {
        if let Some(ledger) = &self.ledger {
            ledger.add(record);
        }
    }
}

/// A failing store is reported once, until it has taken a block again.
async fn perform(
    store: Option<Arc<TenantStore>>,
    action: StoreAction,
    sealed: Bytes,
    failing: &AtomicBool,
) -> Option<Found> {
    let Some(store) = store else { return Some(Found::default()) };
    let cause = match time::timeout(STORE_WAIT, store.perform(action, sealed)).await {
        Ok(Ok(found)) => {
            failing.fetch_and(!matches!(action, StoreAction::Put(_)), Relaxed);
            return Some(found);
        }
        Ok(Err(error)) => error.to_string(),
        Err(_) => "no answer".into(),
    };
    if !failing.swap(true, Relaxed) {
        Code::StoreFailed
            .log(format_args!("the block store failed, so prompts are recomputed: {cause}"));
    }
    None
}
