//! The tenant's LoRA adapters. One is in the clear only while requests use it, and as long after as
//! an idle engine is kept. The vault may have it sealed, and the client can always send it again.

mod sealed;
mod upload;

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use anchorite_protocol::{
    Hex, Isolation, ModelKind,
    adapter::{self, LIST_HEADER, Listed, MISSING_STATUS, USE_HEADER, Use},
};
use bytes::Bytes;
use hyper::HeaderMap;
use serde::de::DeserializeOwned;
use tokio::{
    sync::{Mutex, mpsc::UnboundedSender},
    task,
    time::{self, Instant},
};

pub use self::upload::answer;
use crate::{CellState, failure::Failure, jobs::Command};

/// The adapter that a request names. Its client has shown that it has the files.
pub struct Choice {
    pub name: String,
    pub id: Identity,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Identity {
    pub digest: Hex<32>,
    /// The base's place among the tenant's models.
    pub model: usize,
}

/// Dropping it erases it here and in the engine.
pub struct Adapter {
    /// As the engine knows it. None is used twice.
    pub number: u64,
    pub packed: Bytes,
    id: Identity,
    used_at: Cell<Instant>,
    engine: UnboundedSender<Command>,
    _room: Room,
}

impl Drop for Adapter {
    fn drop(&mut self) {
        let _ = self.engine.send(Command::EraseAdapter(self.number));
    }
}

/// So many bytes of the quota, until it is dropped.
struct Room(Rc<Cell<u64>>, u64);

impl Drop for Room {
    fn drop(&mut self) {
        self.0.update(|used| used - self.1);
    }
}

#[derive(Default)]
pub struct Adapters {
    live: RefCell<Vec<Rc<Adapter>>>,
    used_bytes: Rc<Cell<u64>>,
    last_number: Cell<u64>,
    /// So that requests which arrive together restore one copy.
    restoring: Mutex<()>,
    uploads: upload::Turns,
}

impl Adapters {
    /// Those that requests hold go when those end.
    pub fn forget(&self) {
        self.live.take();
    }

    fn live(&self, id: Identity) -> Option<Rc<Adapter>> {
        let found = self.live.borrow().iter().find(|it| it.id == id).cloned();
        found.inspect(|adapter| adapter.used_at.set(Instant::now()))
    }
}

fn header<T: DeserializeOwned>(headers: &HeaderMap, name: &str) -> Result<T, Failure> {
    let invalid = || {
        let message = format!(
            "`{name}` is missing or malformed; give the adapter to `anchorite proxy --adapter`"
        );
        Failure::new(400, "invalid_header", message)
    };
    headers.get(name).and_then(|it| serde_json::from_slice(it.as_bytes()).ok()).ok_or_else(invalid)
}

/// Those that the client offers to this request's user.
pub fn listed(headers: &HeaderMap) -> Result<Vec<Listed>, Failure> {
    if headers.contains_key(LIST_HEADER) { header(headers, LIST_HEADER) } else { Ok(Vec::new()) }
}

impl Choice {
    pub fn read(cell: &CellState, digest: Hex<32>, headers: &HeaderMap) -> Result<Self, Failure> {
        if cell.start.tenant.terms.isolation == Isolation::Pooled {
            return Err(Failure::forbidden(
                "a `pooled` tenant shares its engine with others, so an adapter would not be private; \
                 ask the operator for the isolation level `process`",
            ));
        }
        let Use { name, base, secret } = header(headers, USE_HEADER)?;
        if adapter::digest(&secret) != digest {
            return Err(Failure::forbidden(
                "an adapter's digest is not enough to use it; that takes its files",
            ));
        }
        let mut listings = cell.start.models.iter();
        let model =
            listings.position(|model| model.digest == base && model.kind == ModelKind::Chat);
        let unknown = || {
            Failure::new(
                404,
                "model_not_found",
                "the adapter's base is none of this tenant's chat models",
            )
        };
        Ok(Self { name, id: Identity { digest, model: model.ok_or_else(unknown)? } })
    }
}

/// The live adapter, or else the sealed one.
pub async fn find(cell: &Rc<CellState>, id: Identity) -> Result<Rc<Adapter>, Failure> {
    if let Some(adapter) = cell.adapters.live(id) {
        return Ok(adapter);
    }
    let cell = cell.clone();
    // A task of its own, since the vault's answer must be read even if the client leaves.
    let restore = task::spawn_local(async move {
        let _turn = cell.adapters.restoring.lock().await;
        if let Some(adapter) = cell.adapters.live(id) {
            return Ok(adapter);
        }
        let restored = sealed::restore(&cell, id).await;
        cell.stack_used.notify_one();
        let missing = || {
            Failure::new(
                MISSING_STATUS,
                "adapter_missing",
                "this cell lacks the adapter; send that first",
            )
        };
        restored?.map(|(packed, room)| hold(&cell, id, packed, room)).ok_or_else(missing)
    });
    restore.await.unwrap_or_else(|_| Err(Failure::internal()))
}

/// Makes room by erasing idle adapters, those that have been so longest first.
fn reserve(cell: &CellState, bytes: usize) -> Result<Room, Failure> {
    // This process's own limit was set by the quota that it started with.
    let quota = cell.quotas.quota().adapter_bytes.min(cell.start.adapter_bytes);
    let (Adapters { live, used_bytes, .. }, bytes) = (&cell.adapters, bytes as u64);
    if bytes > quota {
        let message = format!(
            "the adapter takes {} KiB, and the tenant's quota `adapter_memory` is {} KiB; ask the operator to raise it",
            bytes.div_ceil(1024),
            quota / 1024
        );
        return Err(Failure::new(413, "adapter_too_large", message));
    }
    let mut live = live.borrow_mut();
    live.sort_by_key(|adapter| adapter.used_at.get());
    while used_bytes.get() + bytes > quota {
        let idle = live.iter().position(|adapter| Rc::strong_count(adapter) == 1);
        live.remove(
            idle.ok_or_else(|| Failure::over_quota("memory for adapters", Duration::ZERO))?,
        );
    }
    used_bytes.update(|used| used + bytes);
    Ok(Room(used_bytes.clone(), bytes))
}

fn hold(cell: &Rc<CellState>, id: Identity, packed: Vec<u8>, room: Room) -> Rc<Adapter> {
    if let Some(adapter) = cell.adapters.live(id) {
        return adapter;
    }
    cell.adapters.last_number.update(|number| number + 1);
    let (number, engine) =
        (cell.adapters.last_number.get(), cell.models.served[id.model].engine.commands());
    let used_at = Cell::new(Instant::now());
    let adapter =
        Rc::new(Adapter { number, packed: packed.into(), id, used_at, engine, _room: room });
    cell.adapters.live.borrow_mut().push(adapter.clone());
    task::spawn_local(erase_when_idle(cell.clone(), number));
    adapter
}

async fn erase_when_idle(cell: Rc<CellState>, number: u64) -> Option<()> {
    loop {
        time::sleep(cell.linger() / 16).await;
        let mut live = cell.adapters.live.borrow_mut();
        let at = live.iter().position(|adapter| adapter.number == number)?;
        if Rc::strong_count(&live[at]) > 1 {
            live[at].used_at.set(Instant::now());
        } else if live[at].used_at.get().elapsed() >= cell.linger() {
            live.remove(at);
        }
    }
}
