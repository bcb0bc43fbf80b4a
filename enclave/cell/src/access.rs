//! The newest access list that the cell has seen. Clients bring it, the supervisor keeps it for the
//! boot's later cells, and the host stores it, sealed, for later boots.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anchorite_protocol::{
    AccessExchange, AccessList, Bearer, Hex, PADDED_LIST_BYTES, PublicKey, RootSigned, UserQuota,
};
use anchorite_wire::{blocks::Slot, control::FromCell, socket::Packet};
use tokio::sync::{Mutex, watch};

use crate::{
    CellState,
    auth::{self, Signer},
    failure::Failure,
    http::{self, Request, Response},
    lease, seal,
};

/// A store that has failed is not waited for with each request.
const RETRY: Duration = Duration::from_secs(60);

type List = RootSigned<AccessList>;

enum HostCopy {
    Unread {
        retry_at: Instant,
    },
    /// Until a credential or the root brings the list key.
    Sealed(Vec<u8>),
    Read,
}

pub struct Access {
    list: watch::Sender<Option<List>>,
    host_copy: Mutex<HostCopy>,
    is_sealed: Cell<bool>,
    /// The number of the list that the host is known to have.
    stored: Cell<u64>,
    /// The number of the last list that it was given, and when.
    offered: Cell<Option<(u64, Instant)>>,
}

fn open(text: &[u8], root: &PublicKey) -> Option<List> {
    RootSigned::open(str::from_utf8(text).ok()?.trim_end(), root)
}

impl Access {
    /// `kept` is what an earlier cell gave the supervisor.
    pub fn new(kept: &[u8], root: &PublicKey) -> Self {
        let host_copy = Mutex::new(HostCopy::Unread { retry_at: Instant::now() });
        let (is_sealed, stored, offered) = Default::default();
        Self { list: watch::Sender::new(open(kept, root)), host_copy, is_sealed, stored, offered }
    }

    /// 0 without a list.
    pub fn number(&self) -> u64 {
        self.list.borrow().as_ref().map_or(0, |list| list.number)
    }

    /// False without a list.
    pub fn any(&self, holds: impl FnOnce(&AccessList) -> bool) -> bool {
        self.list.borrow().as_deref().is_some_and(holds)
    }

    pub fn quota_of(&self, user: &Hex<16>) -> UserQuota {
        self.list.borrow().as_ref().map(|list| list.quota_of(user)).unwrap_or_default()
    }

    /// Returns once the token is revoked.
    pub async fn revoked(&self, bearer: &Bearer) {
        let revokes = |list: &Option<List>| list.as_ref().is_some_and(|list| list.revokes(bearer));
        let _ = self.list.subscribe().wait_for(revokes).await;
    }

    /// The root's own tokens hold no list key. They wait, since the list may revoke them.
    pub fn require_readable(&self) -> Result<(), Failure> {
        let message = "the appliance has restarted, and cannot yet read the tenant's access list; \
                       it can once anyone has run `anchorite verify` or used a credential";
        let is_blind = self.is_sealed.get() && self.number() == 0;
        if is_blind { Err(Failure::unavailable("access_list_sealed", message)) } else { Ok(()) }
    }
}

/// Takes a list if it is newer than the cell's.
async fn adopt(cell: &CellState, list: List) {
    if list.number > cell.access.number() {
        cell.access.list.send_replace(Some(list.clone()));
        cell.clock.heed(&list);
        lease::heed(cell, &list);
        let kept = Packet::with_payload(FromCell::AccessList, list.text().to_owned());
        let _ = cell.supervisor.send(kept).await;
    }
}

/// Reads the host's copy, once in the cell's life. A host that fails gains no more than one that
/// withholds the list, so the tenant is served all the same.
pub async fn consult_host(cell: &CellState, list_key: Option<Hex<32>>) {
    let copy = &mut *cell.access.host_copy.lock().await;
    if matches!(copy, HostCopy::Unread { retry_at } if Instant::now() >= *retry_at) {
        *copy = match cell.blocks.recall(Slot::AccessList).await {
            None => HostCopy::Unread { retry_at: Instant::now() + RETRY },
            Some(sealed) if sealed.is_empty() => HostCopy::Read,
            Some(sealed) => HostCopy::Sealed(sealed.into()),
        };
    }
    if let (HostCopy::Sealed(sealed), Some(key)) = (&*copy, list_key) {
        let text = seal::open_slot(&key.0, cell.tenant, Slot::AccessList, sealed.clone());
        if let Some(list) = text.and_then(|text| open(&text, &cell.start.tenant.public_key)) {
            cell.access.stored.set(list.number);
            adopt(cell, list).await;
        }
        *copy = HostCopy::Read;
    }
    cell.access.is_sealed.set(matches!(copy, HostCopy::Sealed(_)));
}

/// Gives the host a list that it lacks. A copy that could not be read may be the newer, and stays.
async fn store(cell: &CellState, list_key: Hex<32>) -> Option<()> {
    let Access { list, host_copy, stored, offered, .. } = &cell.access;
    matches!(*host_copy.lock().await, HostCopy::Read).then_some(())?;
    let list = list.borrow().clone().filter(|it| it.number > stored.get())?;
    if offered.get().is_some_and(|(number, at)| number == list.number && at.elapsed() < RETRY) {
        return None;
    }
    offered.set(Some((list.number, Instant::now())));
    let mut text = list.text().as_bytes().to_vec();
    text.resize(PADDED_LIST_BYTES, b' ');
    let sealed = seal::seal_slot(&list_key.0, cell.tenant, Slot::AccessList, &text)?;
    cell.blocks.keep(Slot::AccessList, sealed).await.map(|()| stored.set(list.number))
}

/// Takes the client's list if that is the newer, and otherwise gives the cell's.
pub async fn answer(
    cell: &CellState,
    request: Request,
    signer: Signer,
) -> Result<Response, Failure> {
    let invalid = |message| Failure::new(400, "invalid_body", message);
    let mut memory = cell.quotas.room_for_body();
    let body = http::read_body(request, PADDED_LIST_BYTES, Some(&mut memory)).await?;
    let theirs: AccessExchange = serde_json::from_slice(&body)
        .map_err(|_| invalid(r#"the body must be {"number": N, "list": LIST or null}"#))?;
    let list_key = signer.as_ref().map(|credential| credential.list_key).or(theirs.list_key);
    let list_key = list_key.ok_or_else(|| invalid("the root must give `list_key`"))?;
    consult_host(cell, Some(list_key)).await;
    if let Some(text) = theirs.list {
        let list = open(text.as_bytes(), &cell.start.tenant.public_key);
        adopt(cell, list.ok_or_else(|| Failure::forbidden("only the root signs an access list"))?)
            .await;
    }
    store(cell, list_key).await;
    auth::still_in_force(cell, &signer)?;

    let ours = || {
        let number = cell.access.number();
        let newer = cell.access.list.borrow().clone().filter(|list| list.number > theirs.number);
        let (list, stored) = (newer.map(|it| it.text().into()), cell.access.stored.get() >= number);
        AccessExchange { number, list, list_key: None, stored }
    };
    Ok(if cell.access.number() > theirs.number {
        cell.list_replies.reply(&signer, ours).await
    } else {
        http::json(cell.padding().body(serde_json::json!(ours()).to_string(), None))
    })
}
