//! Packets between processes that run an event loop.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
};

use rustix::net::RecvFlags;
use tokio::{
    io::Interest,
    net::UnixStream,
    sync::{mpsc, oneshot},
};

use crate::{
    frame::Message,
    socket::{Incoming, Outgoing, Packet},
};

/// A socket on which the two ends still take turns.
pub struct Link(Arc<UnixStream>);

impl Link {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self(Arc::new(UnixStream::from_std(socket.into())?)))
    }

    pub async fn send<M: Message>(&self, packet: impl Into<Packet<M>>) -> io::Result<()> {
        let mut outgoing = Outgoing::new(packet.into())?;
        self.0.async_io(Interest::WRITABLE, || outgoing.write(self.0.as_fd())).await
    }

    pub async fn receive<M: Message>(&self) -> io::Result<Packet<M>> {
        Inbox { socket: self.0.clone(), incoming: Incoming::default() }.receive().await
    }

    /// Lets both ends speak at once. At most `queue` packets wait to be written.
    pub fn split<In, Out>(self, queue: usize) -> (Inbox<In>, Outbox<Out>)
    where
        Out: Message + Send + 'static,
    {
        let inbox = Inbox { socket: self.0.clone(), incoming: Incoming::default() };
        let (sender, packets) = mpsc::channel(queue);
        tokio::spawn(write_all(self, packets));
        (inbox, Outbox(sender))
    }
}

async fn write_all<M: Message>(link: Link, mut queue: mpsc::Receiver<Queued<M>>) -> io::Result<()> {
    while let Some(queued) = queue.recv().await {
        if let Queued::Packet(packet) = queued {
            link.send::<M>(packet).await?;
        }
    }
    // The peer sees the end of the stream once all that was queued has been written.
    Ok(rustix::net::shutdown(&*link.0, rustix::net::Shutdown::Write)?)
}

pub struct Inbox<M> {
    socket: Arc<UnixStream>,
    incoming: Incoming<M>,
}

impl<M: Message> Inbox<M> {
    /// Safe to cancel. After an error the link is of no further use.
    pub async fn receive(&mut self) -> io::Result<Packet<M>> {
        self.socket
            .async_io(Interest::READABLE, || self.incoming.read(self.socket.as_fd(), false))
            .await
    }

    /// Throws away all that the peer still sends, and returns when it hangs up.
    pub async fn discard(self) -> io::Result<()> {
        let mut bytes = vec![0; 64 << 10];
        let mut read = || Ok(rustix::net::recv(&*self.socket, &mut bytes, RecvFlags::DONTWAIT)?.0);
        while self.socket.async_io(Interest::READABLE, &mut read).await? > 0 {
            tokio::task::yield_now().await;
        }
        Ok(())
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
    pub fn try_send(&self, packet: impl Into<Packet<M>>) -> io::Result<()> {
        self.0.try_send(Queued::Packet(packet.into())).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }
}

/// Runs a process's event loop on this thread. Tasks from `spawn_local` end with it.
pub fn run<T>(main: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime =
        builder.enable_all().max_blocking_threads(8).thread_stack_size(8 << 20).build()?;
    let tasks = tokio::task::LocalSet::new();
    let outcome = tasks.block_on(&runtime, main);
    // A task may spawn another as it is dropped.
    let context = runtime.enter();
    drop(tasks);
    drop(context);
    runtime.shutdown_background();
    outcome
}
