//! The life of a client's connection. Strangers and the tenant draw on separate allowances, and a
//! connection that has carried plaintext is closed in time for its buffers to be wiped.

use std::{
    cell::{Cell as Value, RefCell},
    collections::VecDeque,
    convert::Infallible,
    io, net,
    os::fd::OwnedFd,
    pin::pin,
    rc::{Rc, Weak},
    sync::Arc,
    time::Duration,
};

use anchorite_protocol::{EXPORTER_LABEL, Hex};
use hyper::{
    header::{CONNECTION, HeaderValue},
    service::service_fn,
};
use hyper_util::{rt::TokioIo, server::conn::auto};
use rustls::ServerConfig;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    sync::{Notify, watch},
    task,
    time::{self, Instant},
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Cell,
    http::{Failure, Request, Response, WRITE_WAIT},
    routes,
    wiping_io::WipingIo,
};

/// Past this many connections that have not authenticated, the oldest is closed.
const MAX_STRANGERS: usize = 256;
/// How long a connection has to authenticate, and then to make its first request.
const GREETING_WAIT: Duration = Duration::from_secs(10);
/// How long a cell that is ending waits for a new connection's request, to refuse it clearly.
const FAREWELL_WAIT: Duration = Duration::from_secs(2);
const MAX_HEADER_BYTES: usize = 32 << 10;

pub struct Connections {
    tls: TlsAcceptor,
    strangers: RefCell<VecDeque<Weak<Connection>>>,
    /// Those that count against the quota.
    trusted: RefCell<Vec<Rc<Connection>>>,
    /// Each open connection holds a receiver.
    draining: watch::Sender<bool>,
    last_closed: Value<Instant>,
}

impl Connections {
    pub fn new(tls: ServerConfig) -> Self {
        Self {
            tls: Arc::new(tls).into(),
            strangers: RefCell::default(),
            trusted: RefCell::default(),
            draining: watch::Sender::new(false),
            last_closed: Value::new(Instant::now()),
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

pub struct Connection {
    pub cell: Rc<Cell>,
    trusted: Value<bool>,
    /// Whether it has carried more than attestation.
    used: Value<bool>,
    /// Whether it has got as far as the API. Until then its client is still setting it up.
    served: Value<bool>,
    speaks_http1: Value<bool>,
    buffer_grown: Rc<Value<bool>>,
    /// Authenticated requests that are running. Only they hold off the deadline.
    running: Value<usize>,
    deadline: Value<Instant>,
    changed: Notify,
}

/// Keeps a connection open while a request runs.
pub struct Running(Rc<Connection>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.update(|running| running - 1);
        let wait = if self.0.used.get() { self.0.cell.linger() } else { GREETING_WAIT };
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
        let excess = (all.len() + 1).saturating_sub(self.cell.gate.quota().connections.into());
        let is_idle = |other: &Self| other.served.get() && other.running.get() == 0;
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
        self.served.set(true);
    }

    /// A buffer that cannot be wiped in place must not be held by a later request.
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
        self.used.set(true);
        let wiped = Instant::now() + self.cell.linger();
        self.set_deadline(if self.trusted.get() { wiped } else { wiped.min(self.deadline.get()) });
    }

    fn set_deadline(&self, deadline: Instant) {
        self.deadline.set(deadline);
        self.changed.notify_one();
    }

    async fn expired(&self) {
        while self.running.get() > 0 || Instant::now() < self.deadline.get() {
            tokio::select! {
                () = self.changed.notified() => {}
                () = time::sleep_until(self.deadline.get()), if self.running.get() == 0 => {}
            }
        }
    }
}

pub fn accept(cell: &Rc<Cell>, socket: OwnedFd) {
    let connection = Rc::new(Connection {
        cell: cell.clone(),
        trusted: Value::new(false),
        used: Value::new(false),
        served: Value::new(false),
        speaks_http1: Value::new(false),
        buffer_grown: Rc::default(),
        running: Value::new(0),
        deadline: Value::new(Instant::now() + GREETING_WAIT),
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
    task::spawn_local(live(connection, socket.into(), cell.connections.draining.subscribe()));
}

async fn live(
    connection: Rc<Connection>,
    socket: net::TcpStream,
    draining: watch::Receiver<bool>,
) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    let spare = socket.try_clone()?;
    let served = Box::pin(serve(&connection, socket, draining)).await.unwrap_or(false);
    let cell = &connection.cell;
    cell.connections.trusted.borrow_mut().retain(|other| !Rc::ptr_eq(other, &connection));
    connection.trusted.set(false);
    cell.connections.last_closed.set(Instant::now());
    cell.stack_used.notify_one();
    if served {
        // Closing over an unread body resets the connection, and the client loses its refusal.
        let (mut spare, mut sink) = (TcpStream::from_std(spare)?, tokio::io::sink());
        spare.shutdown().await?;
        time::timeout(Duration::from_secs(1), tokio::io::copy(&mut spare, &mut sink)).await??;
    }
    Ok(())
}

/// True if the client may still be sending.
async fn serve(
    connection: &Rc<Connection>,
    socket: net::TcpStream,
    mut draining: watch::Receiver<bool>,
) -> io::Result<bool> {
    let socket = WipingIo { inner: TcpStream::from_std(socket)?, grown: Rc::default() };
    let tls = tokio::select! {
        tls = connection.cell.connections.tls.accept(socket) => tls?,
        () = connection.expired() => return Ok(false),
    };
    let exporter = tls.get_ref().1.export_keying_material([0; 32], EXPORTER_LABEL, None);
    let exporter = Hex(exporter.map_err(io::Error::other)?);

    let mut builder = auto::Builder::new(OnThisThread);
    builder.http1().max_buf_size(2 * MAX_HEADER_BYTES);
    builder.http2().max_header_list_size(MAX_HEADER_BYTES as u32).max_concurrent_streams(128);
    let service = service_fn(|request: Request| {
        connection.speaks_http1.set(request.version() < hyper::Version::HTTP_2);
        let answer = routes::answer(connection.clone(), exporter, request);
        async { Ok::<_, Infallible>(answer.await) }
    });
    let tls = WipingIo { inner: tls, grown: connection.buffer_grown.clone() };
    let mut http = pin!(builder.serve_connection(TokioIo::new(tls), service));
    let mut farewell = pin!(async {
        let _ = draining.wait_for(|draining| *draining).await;
        if !connection.used.get() {
            time::sleep(FAREWELL_WAIT).await;
        }
    });
    let mut closing = false;
    loop {
        tokio::select! {
            _ = http.as_mut() => return Ok(true),
            () = connection.expired() => break,
            () = &mut farewell, if !closing => closing = true,
        }
        http.as_mut().graceful_shutdown();
    }
    // An idle HTTP/1 connection now closes at once, and a slow reader gets the end of its reply.
    // HTTP/2 would wait on an idle client, and buffers only what that client has room for.
    if connection.trusted.get() && connection.speaks_http1.get() {
        http.as_mut().graceful_shutdown();
        let _ = time::timeout(WRITE_WAIT, http).await;
    }
    Ok(false)
}

#[derive(Clone)]
struct OnThisThread;

impl<F: Future + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, future: F) {
        task::spawn_local(future);
    }
}
