//! The KV key: lent by the tenant for a time, and otherwise a random one that dies with the cell.

use std::{cell::RefCell, io, rc::Rc, time::Duration};

use anchorite_api::Exchange;
use anchorite_protocol::{
    AccessList, Grant, Hex, KeyLease, KeyStatus, MAX_LEASE_SECONDS, Role, framed, random, sha256,
};
use anchorite_sys::LockedKey;
use anchorite_wire::blocks::StorageReach;
use hyper::Method;
use tokio::{
    sync::Notify,
    time::{self, Instant},
};

use crate::{
    CellState,
    auth::{self, Signer},
    failure::Failure,
    http::{self, Request, Response},
    jobs::EngineHandle,
    seal::{Origin, Sealer},
};

struct Held {
    key: LockedKey,
    /// `None` for the cell's own key.
    expires: Option<Instant>,
    reach: StorageReach,
    lender: Signer,
}

pub struct KvKeyLease {
    held: RefCell<Held>,
    changed: Notify,
    /// Makes scopes that no lender can compute.
    salt: [u8; 32],
}

impl KvKeyLease {
    pub fn new() -> io::Result<Self> {
        let held =
            Held { key: LockedKey::new()?, expires: None, reach: StorageReach::Cell, lender: None };
        let lease = Self { held: RefCell::new(held), changed: Notify::new(), salt: random() };
        lease.forget();
        Ok(lease)
    }

    pub fn forget(&self) {
        self.hold(&random(), None, StorageReach::Cell, None);
    }

    pub fn reach(&self) -> StorageReach {
        self.held.borrow().reach
    }

    fn hold(&self, key: &[u8; 32], expires: Option<Instant>, reach: StorageReach, lender: Signer) {
        let held = &mut *self.held.borrow_mut();
        held.key.replace(key);
        (held.expires, held.reach, held.lender) = (expires, reach, lender);
        self.changed.notify_one();
    }
}

/// For a model's KV blocks.
pub fn with_sealer<T>(cell: &CellState, model: usize, work: impl FnOnce(&Sealer) -> T) -> T {
    with_sealer_for(cell, model, cell.models.served[model].tokenizer.kv_layout(), work)
}

/// The only way to the key. It is borrowed, so nothing made from it outlives the lease.
pub fn with_sealer_for<T>(
    cell: &CellState,
    model: usize,
    kv_layout: &str,
    work: impl FnOnce(&Sealer) -> T,
) -> T {
    let origin =
        Origin { tenant: cell.tenant, model_digest: cell.models.served[model].digest, kv_layout };
    work(&Sealer::new(cell.lease.held.borrow().key.expose(), &origin))
}

/// The host can hold the cell's clock back, but not the user's. Nothing is sealed under the key of a
/// gateway that has expired by that one.
pub fn may_seal(cell: &CellState, grant: &Grant) -> bool {
    cell.lease.held.borrow().lender.as_ref().is_none_or(|lender| grant.issued < lender.expires)
}

/// The cache scope of a request, which may name an adapter by its digest.
pub fn scope(
    cell: &CellState,
    model: usize,
    adapter: Option<Hex<32>>,
    grant: &Grant,
    exchange: &Exchange,
) -> [u8; 32] {
    let scope = with_sealer(cell, model, |sealer| {
        let scope = sealer.scope(&grant.user, exchange.cache_salt().unwrap_or_default());
        let scope = exchange.end_user().map_or(scope, |end_user| sealer.narrowed(scope, end_user));
        adapter.map_or(scope, |digest| sealer.adapted(scope, &digest))
    });
    match may_seal(cell, grant) {
        true => scope,
        false => sha256(&framed("anchorite unsealed scope v1", &[&cell.lease.salt, &scope])).0,
    }
}

/// Ends the lease of a gateway that the list revokes.
pub fn heed(cell: &CellState, list: &AccessList) {
    if cell.lease.held.borrow().lender.as_ref().is_some_and(|it| list.revokes_credential(it)) {
        cell.lease.forget();
    }
}

/// Leases run on the monotonic clock, which the host cannot set back. On SEV-SNP it can slow it.
pub async fn expire(cell: Rc<CellState>) {
    loop {
        let expires = cell.lease.held.borrow().expires;
        tokio::select! {
            biased;
            () = cell.lease.changed.notified() => cell.stack_used.notify_one(),
            () = time::sleep_until(expires.unwrap_or_else(Instant::now)), if expires.is_some() => cell.lease.forget(),
        }
    }
}

pub async fn answer(
    cell: &CellState,
    request: Request,
    signer: Signer,
) -> Result<Response, Failure> {
    if signer.as_ref().is_some_and(|credential| credential.role != Role::Gateway) {
        return Err(Failure::forbidden("the key routes need the root or a gateway's credential"));
    }
    match *request.method() {
        Method::GET => {}
        Method::PUT => {
            let shape =
                r#"{"key": "64 hexadecimal digits", "ttl_seconds": N, "host_storage": BOOL}"#;
            let lease: KeyLease = http::read_json(request, shape).await?;
            if !(1..=MAX_LEASE_SECONDS).contains(&lease.ttl_seconds) {
                let message = format!("`ttl_seconds` must be from 1 to {MAX_LEASE_SECONDS}");
                return Err(Failure::new(400, "invalid_body", message));
            }
            let expires = Instant::now() + Duration::from_secs(lease.ttl_seconds.into());
            let reach = if lease.host_storage { StorageReach::Host } else { StorageReach::Guest };
            auth::still_in_force(cell, &signer)?;
            cell.lease.hold(&lease.key.0, Some(expires), reach, signer);
        }
        Method::DELETE => {
            cell.lease.forget();
            cell.adapters.forget();
            cell.models.engines().for_each(EngineHandle::retire);
            if !cell.blocks.delete_all().await {
                let message = "the key is wiped, but the host did not confirm that it deleted the sealed blocks";
                return Err(Failure::new(502, "store_failed", message));
            }
        }
        _ => {
            return Err(Failure::new(
                405,
                "method_not_allowed",
                "this route takes GET, PUT and DELETE",
            ));
        }
    }
    let held = cell.lease.held.borrow();
    let status = KeyStatus {
        leased: held.expires.is_some(),
        expires_in_seconds: held.expires.map(|expires| (expires - Instant::now()).as_secs()),
        host_storage: held.reach == StorageReach::Host,
        blocks: cell.blocks.counts(),
    };
    let status = serde_json::json!(status).to_string();
    Ok(http::json(cell.padding().body(status, None)))
}
