//! Packets between processes that run an event loop.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::{mpsc, oneshot},
};

use crate::{
    frame::Message,
    socket::{Incoming, Outgoing, Packet},
};

/// Takes over a socket. At most `queue` packets wait to be written.
pub fn open<In, Out>(socket: OwnedFd, queue: usize) -> io::Result<(Inbox<In>, Outbox<Out>)>
where
    In: Message,
    Out: Message + Send + 'static,
{
    rustix::io::ioctl_fionbio(&socket, true)?;
    let socket = Arc::new(AsyncFd::new(socket)?);
    let (sender, packets) = mpsc::channel(queue);
    tokio::spawn(write_all(socket.clone(), packets));
    Ok((Inbox { socket, incoming: Incoming::default() }, Outbox(sender)))
}

async fn write_all<M: Message>(
    socket: Arc<AsyncFd<OwnedFd>>,
    mut packets: mpsc::Receiver<Queued<M>>,
) -> io::Result<()> {
    while let Some(queued) = packets.recv().await {
        let Queued::Packet(packet) = queued else { continue };
        let mut outgoing = Outgoing::new(packet)?;
        socket.async_io(Interest::WRITABLE, |fd| outgoing.write(fd.as_fd())).await?;
    }
    // The peer sees the end of the stream once all that was queued has been written.
    Ok(rustix::net::shutdown(&*socket, rustix::net::Shutdown::Write)?)
}

pub struct Inbox<M> {
    socket: Arc<AsyncFd<OwnedFd>>,
    incoming: Incoming<M>,
}

impl<M: Message> Inbox<M> {
    /// Safe to cancel. After an error the link is of no further use.
    pub async fn receive(&mut self) -> io::Result<Packet<M>> {
        self.socket.async_io(Interest::READABLE, |fd| self.incoming.read(fd.as_fd(), false)).await
    }
}

enum Queued<M> {
    Packet(Packet<M>),
    /// Dropped once all that came before it is written.
    Marker {
        _reached: oneshot::Sender<()>,
    },
}

pub struct Outbox<M>(mpsc::Sender<Queued<M>>);

impl<M> Clone for Outbox<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> Outbox<M> {
    /// Waits for room in the queue.
    pub async fn send(&self, packet: impl Into<Packet<M>>) -> io::Result<()> {
        self.0
            .send(Queued::Packet(packet.into()))
            .await
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    /// Waits until all that is queued has been written, or never can be.
    pub async fn flush(&self) {
        let (_reached, passed) = oneshot::channel();
        drop(self.0.send(Queued::Marker { _reached }).await);
        let _ = passed.await;
    }

    /// Never waits, so a peer that has stopped reading cannot hold up the caller.
    pub fn post(&self, packet: impl Into<Packet<M>>) -> io::Result<()> {
        self.0.try_send(Queued::Packet(packet.into())).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Runs a process's event loop on this thread. Tasks from `spawn_local` end with it.
pub fn run<T>(main: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime =
        builder.enable_all().max_blocking_threads(8).thread_stack_size(8 << 20).build()?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, main);
    runtime.shutdown_background();
    outcome
}
