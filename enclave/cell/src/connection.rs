//! The life of a client's connection. Strangers and the tenant draw on separate allowances, and a
//! connection that has carried plaintext is closed in time for its buffers to be wiped.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use hyper::header::{CONNECTION, HeaderValue};
use rustls::ServerConfig;
use tokio::{
    sync::{Notify, watch},
    time::{self, Instant},
};
use tokio_rustls::TlsAcceptor;

use crate::{CellState, failure::Failure, http::Response};

/// Past this many connections that have not authenticated, the oldest is closed.
const MAX_STRANGERS: usize = 256;
/// How long a connection has to authenticate, and then to make its first request.
const GREETING_WAIT: Duration = Duration::from_secs(10);
pub struct Connections {
    pub tls: TlsAcceptor,
    strangers: RefCell<VecDeque<Weak<Connection>>>,
    /// Those that count against the quota.
    trusted: RefCell<Vec<Rc<Connection>>>,
    /// Each open connection holds a receiver.
    pub draining: watch::Sender<bool>,
    last_closed: Cell<Instant>,
}

impl Connections {
    pub fn new(tls: ServerConfig) -> Self {
        Self {
            tls: Arc::new(tls).into(),
            strangers: RefCell::default(),
            trusted: RefCell::default(),
            draining: watch::Sender::new(false),
            last_closed: Cell::new(Instant::now()),
        }
    }

    pub fn idle_for(&self, time: Duration) -> bool {
        self.draining.is_closed() && self.last_closed.get().elapsed() >= time
    }

    /// How many have authenticated.
    pub fn trusted(&self) -> u32 {
        self.trusted.borrow().len() as u32
    }

    pub fn is_draining(&self) -> bool {
        *self.draining.borrow()
    }

    pub async fn drain_begins(&self) {
        let _ = self.draining.subscribe().wait_for(|draining| *draining).await;
    }

    pub async fn drain(&self, wait: Duration) {
        self.draining.send_replace(true);
        let _ = time::timeout(wait, self.draining.closed()).await;
    }
}

/// How far a connection has come. It never goes back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    /// It has carried nothing but attestation.
    Attesting,
    /// Its buffers may hold a key or a prompt, but its client is still setting it up.
    Used,
    /// It has reached the API.
    Served,
}

pub struct Connection {
    pub cell: Rc<CellState>,
    pub trusted: Cell<bool>,
    pub progress: Cell<Progress>,
    pub speaks_http1: Cell<bool>,
    pub buffer_grown: Rc<Cell<bool>>,
    /// Authenticated requests that are running. The deadline applies only while there are none.
    running: Cell<usize>,
    deadline: Cell<Instant>,
    changed: Notify,
}

/// Keeps a connection open while a request runs.
pub struct Running(Rc<Connection>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.update(|running| running - 1);
        let wait = match self.0.progress.get() {
            Progress::Attesting => GREETING_WAIT,
            Progress::Used | Progress::Served => self.0.cell.linger(),
        };
        self.0.set_deadline(Instant::now() + wait);
        self.0.cell.stack_used.notify_one();
    }
}

impl Connection {
    /// Counts the connection as the tenant's, once it has shown a token or a proof. Over the
    /// quota, those that have been idle longest make way.
    fn trust(self: &Rc<Self>) -> Result<(), Failure> {
        let mut all = self.cell.connections.trusted.borrow_mut();
        if all.iter().any(|other| Rc::ptr_eq(other, self)) {
            return Ok(());
        }
        let excess = (all.len() + 1).saturating_sub(self.cell.quotas.quota().connections.into());
        let is_idle =
            |other: &Self| other.progress.get() == Progress::Served && other.running.get() == 0;
        if all.iter().filter(|other| is_idle(other)).count() < excess {
            return Err(Failure::over_quota("connections", Duration::ZERO));
        }
        all.sort_by_key(|other| (!is_idle(other), other.deadline.get()));
        all.drain(..excess).for_each(|idle| idle.set_deadline(Instant::now()));
        all.push(self.clone());
        self.trusted.set(true);
        Ok(())
    }

    pub fn has_served(&self) {
        self.progress.set(Progress::Served);
    }

    /// An HTTP/1 read buffer that has grown is no longer wiped in place, so this response is the
    /// connection's last.
    pub fn close_if_unwipeable(&self, response: &mut Response) {
        if self.speaks_http1.get() && self.buffer_grown.get() {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
    }

    pub fn begin_request(self: &Rc<Self>) -> Result<Running, Failure> {
        self.trust()?;
        self.running.update(|running| running + 1);
        Ok(Running(self.clone()))
    }

    /// Even a request that is refused may have brought a prompt into this connection's buffers.
    pub fn may_hold_plaintext(&self) {
        self.progress.update(|progress| progress.max(Progress::Used));
        let wiped = Instant::now() + self.cell.linger();
        self.set_deadline(if self.trusted.get() { wiped } else { wiped.min(self.deadline.get()) });
    }

    fn set_deadline(&self, deadline: Instant) {
        self.deadline.set(deadline);
        self.changed.notify_one();
    }

    pub async fn expired(&self) {
        while self.running.get() > 0 || Instant::now() < self.deadline.get() {
            tokio::select! {
                () = self.changed.notified() => {}
                () = time::sleep_until(self.deadline.get()), if self.running.get() == 0 => {}
            }
        }
    }

    /// Counts a new connection as a stranger's, until it authenticates.
    pub fn open(cell: &Rc<CellState>) -> Rc<Self> {
        let connection = Rc::new(Self {
            cell: cell.clone(),
            trusted: Cell::new(false),
            progress: Cell::new(Progress::Attesting),
            speaks_http1: Cell::new(false),
            buffer_grown: Rc::default(),
            running: Cell::new(0),
            deadline: Cell::new(Instant::now() + GREETING_WAIT),
            changed: Notify::new(),
        });
        let mut strangers = cell.connections.strangers.borrow_mut();
        strangers.retain(|other| other.upgrade().is_some_and(|other| !other.trusted.get()));
        if strangers.len() >= MAX_STRANGERS
            && let Some(oldest) = strangers.pop_front().and_then(|oldest| oldest.upgrade())
        {
            oldest.set_deadline(Instant::now());
        }
        strangers.push_back(Rc::downgrade(&connection));
        connection
    }

    pub fn closed(self: &Rc<Self>) {
        let cell = &self.cell;
        cell.connections.trusted.borrow_mut().retain(|other| !Rc::ptr_eq(other, self));
        self.trusted.set(false);
        cell.connections.last_closed.set(Instant::now());
        cell.stack_used.notify_one();
    }
}
