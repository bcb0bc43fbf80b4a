//! The host's end of the channel to the guest: it stores blocks, logs faults and passes requests on.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use anchorite_protocol::TenantId;
use anchorite_wire::{
    host::{FromGuest, Report, StoreAction, ToGuest},
    link::{Inbox, Outbox},
    socket::Packet,
};
use bytes::Bytes;
use object_store::ObjectStore;
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time,
};

use crate::{note, store::TenantStore};

const STORE_WAIT: Duration = Duration::from_secs(30);

/// What the host knows of a tenant.
pub struct Known {
    pub name: String,
    pub host_storage_bytes: u64,
}

pub struct Channel {
    pub guest: Outbox<ToGuest>,
    pub store: Arc<dyn ObjectStore>,
    pub tenants: watch::Receiver<HashMap<TenantId, Known>>,
    /// Takes the guest's requests for collateral. A simulator makes its own.
    pub collateral: Option<std::sync::mpsc::Sender<Vec<u8>>>,
    /// Takes the reports that someone is waiting for.
    pub answers: mpsc::UnboundedSender<Report>,
}

impl Channel {
    /// Ends when the guest has, and its last blocks are written.
    pub async fn run(self, mut inbox: Inbox<FromGuest>) {
        let (mut stores, mut work) = (HashMap::new(), JoinSet::new());
        let failing = Arc::new(AtomicBool::new(false));
        while let Ok(Packet { message, payload, .. }) = inbox.receive().await {
            match message {
                FromGuest::Report(report) => self.hear(report),
                FromGuest::Store { request, tenant, action } => {
                    let quota =
                        self.tenants.borrow().get(&tenant).map(|known| known.host_storage_bytes);
                    let store = quota.map(|quota| {
                        let own = stores.entry(tenant).or_insert_with(|| {
                            Arc::new(TenantStore::new(self.store.clone(), tenant))
                        });
                        (own.clone(), quota)
                    });
                    let (guest, failing) = (self.guest.clone(), failing.clone());
                    while work.try_join_next().is_some() {}
                    work.spawn(async move {
                        let outcome = perform(store, action, payload, &failing).await;
                        let message = ToGuest::Stored { request, done: outcome.is_some() };
                        let _ = guest
                            .send(Packet::with_payload(message, outcome.unwrap_or_default()))
                            .await;
                    });
                }
            }
        }
        let _ = time::timeout(Duration::from_secs(2), work.join_all()).await;
    }

    fn hear(&self, report: Report) {
        match report {
            Report::Fault { role, tenant, fault } => {
                let tenants = self.tenants.borrow();
                let name = |id| tenants.get(&id).map_or(id.to_string(), |known| known.name.clone());
                let owner = tenant.map(|id| format!(" of tenant {}", name(id))).unwrap_or_default();
                note!("warning: the {role}{owner} {fault}");
            }
            Report::WantCollateral(request) => {
                drop(self.collateral.as_ref().map(|keeper| keeper.send(request)))
            }
            answer => drop(self.answers.send(answer)),
        }
    }
}

/// A failing store is reported once, until it has taken a block again.
async fn perform(
    store: Option<(Arc<TenantStore>, u64)>,
    action: StoreAction,
    sealed: Bytes,
    failing: &AtomicBool,
) -> Option<Bytes> {
    let Some((store, quota)) = store else { return Some(Bytes::new()) };
    let cause = match time::timeout(STORE_WAIT, store.perform(action, sealed, quota)).await {
        Ok(Ok(found)) => {
            failing.fetch_and(!matches!(action, StoreAction::Put(_)), Relaxed);
            return Some(found);
        }
        Ok(Err(error)) => error.to_string().replace('\n', " "),
        Err(_) => "no answer".into(),
    };
    if !failing.swap(true, Relaxed) {
        note!("warning: the block store failed, so prompts are recomputed: {cause}");
    }
    None
}
