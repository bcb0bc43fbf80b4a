//! Speaks TLS and HTTP on a client's connection, until it closes or its deadline passes.

use std::{convert::Infallible, io, net, os::fd::OwnedFd, pin::pin, rc::Rc, time::Duration};

use anchorite_protocol::{EXPORTER_LABEL, Hex};
use hyper::service::service_fn;
use hyper_util::{rt::TokioIo, server::conn::auto};
use tokio::{io::AsyncWriteExt, net::TcpStream, sync::watch, task, time};

use crate::{
    CellState,
    connection::{Connection, Progress},
    http::{Request, WRITE_WAIT},
    routes,
    wiping_io::WipingIo,
};

/// How long a cell that is ending waits for a new connection's request, to refuse it clearly.
const FAREWELL_WAIT: Duration = Duration::from_secs(2);
const MAX_HEADER_BYTES: usize = 32 << 10;

pub fn accept(cell: &Rc<CellState>, socket: OwnedFd) {
    let draining = cell.connections.draining.subscribe();
    task::spawn_local(run(Connection::open(cell), socket.into(), draining));
}

async fn run(
    connection: Rc<Connection>,
    socket: net::TcpStream,
    draining: watch::Receiver<bool>,
) -> io::Result<()> {
    socket.set_nonblocking(true)?;
    let spare = socket.try_clone()?;
    let served = Box::pin(serve(&connection, socket, draining)).await.unwrap_or(false);
    connection.closed();
    if served {
        // Closing over an unread body resets the connection, and the client loses its refusal.
        let (mut spare, mut sink) = (TcpStream::from_std(spare)?, tokio::io::sink());
        spare.shutdown().await?;
        time::timeout(Duration::from_secs(1), tokio::io::copy(&mut spare, &mut sink)).await??;
    }
    Ok(())
}

/// Returns true if the client may still be sending.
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
        if connection.progress.get() == Progress::Attesting {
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
