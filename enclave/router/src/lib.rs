//! Reads the server name of each new connection without consuming a byte, and passes the socket on.

mod hello;

use std::{collections::VecDeque, io, net, time::Duration};

use anchorite_protocol::TenantId;
use anchorite_sandbox::Control;
use anchorite_wire::{
    control::{Listen, Routed},
    link::{self, Link, Outbox},
    socket::{self, Packet},
};
pub use hello::{Hello, MAX_HELLO_BYTES, read_hello};
use tokio::{
    io::Interest,
    net::{TcpListener, TcpStream},
    task::JoinHandle,
    time,
};

/// How long a client has to send its whole ClientHello.
const HELLO_WAIT: Duration = Duration::from_secs(5);
/// Past this many unfinished hellos the oldest is dropped, so silent sockets shut nobody out.
const MAX_WAITING: usize = 512;

pub fn run(control: Control) -> io::Result<()> {
    let control = control.into_socket();
    let [listener] = socket::exactly(socket::receive::<Listen>(&control)?.descriptors)?;
    let listener = net::TcpListener::from(listener);
    listener.set_nonblocking(true)?;
    link::run(async {
        let (_, supervisor) = Link::new(control)?.split::<Listen, Routed>(64);
        tokio::spawn(beat(supervisor.clone()));
        accept_all(TcpListener::from_std(listener)?, supervisor).await
    })
}

async fn beat(supervisor: Outbox<Routed>) {
    while supervisor.send(Routed(None)).await.is_ok() {
        time::sleep(Duration::from_secs(1)).await;
    }
}

async fn accept_all(listener: TcpListener, supervisor: Outbox<Routed>) -> io::Result<()> {
    let mut waiting = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((client, _)) = listener.accept().await else {
            // Out of descriptors, or the client has already left.
            time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        waiting.retain(|task| !task.is_finished());
        if waiting.len() >= MAX_WAITING {
            waiting.pop_front().inspect(|oldest| oldest.abort());
        }
        waiting
            .push_back(tokio::spawn(time::timeout(HELLO_WAIT, route(client, supervisor.clone()))));
    }
}

async fn route(client: TcpStream, supervisor: Outbox<Routed>) -> io::Result<()> {
    let Some(tenant) = peek_tenant(&client).await? else {
        socket::refuse_name(&client);
        return Ok(());
    };
    client.set_nodelay(true)?;
    supervisor
        .send(Packet::with_descriptors(Routed(Some(tenant)), [client.into_std()?.into()]))
        .await
}

async fn peek_tenant(client: &TcpStream) -> io::Result<Option<TenantId>> {
    let mut bytes = vec![0; MAX_HELLO_BYTES];
    // Peeked bytes stay readable. Answering `WouldBlock` makes tokio wait until more arrive.
    let mut peek = || {
        let (peeked, _) = rustix::net::recv(client, &mut bytes[..], rustix::net::RecvFlags::PEEK)?;
        match read_hello(&bytes[..peeked]) {
            _ if peeked == 0 => Err(io::ErrorKind::UnexpectedEof.into()),
            Hello::Incomplete => Err(io::ErrorKind::WouldBlock.into()),
            Hello::For(tenant) => Ok(Some(tenant)),
            Hello::Unroutable => Ok(None),
        }
    };
    loop {
        // A closed socket stays ready for good, so waiting on it would spin.
        let closed = client.ready(Interest::READABLE).await?.is_read_closed();
        match client.try_io(Interest::READABLE, &mut peek) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && !closed => {}
            outcome => return outcome,
        }
    }
}
