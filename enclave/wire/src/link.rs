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
    frame::{self, Message},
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
        self.write(&mut Outgoing::new(packet.into())?).await
    }

    /// The kernel lends the socket the file's pages, so this process copies none.
    async fn send_file<M: Message>(
        &self,
        message: M,
        file: &(dyn AsFd + Send + Sync),
        bytes: usize,
    ) -> io::Result<()> {
        let (mut head, mut sent) = (Outgoing::raw(frame::encode(&message, bytes)?), 0);
        self.write(&mut head).await?;
        while (sent as usize) < bytes {
            let part = || {
                let left = bytes - sent as usize;
                Ok(rustix::fs::sendfile(&*self.0, file.as_fd(), Some(&mut sent), left)?)
            };
            if !self.0.async_io(Interest::WRITABLE, part).await.is_ok_and(|part| part > 0) {
                break;
            }
        }
        // A file that has shrunk or failed must not cut the frame short.
        self.write(&mut Outgoing::raw(vec![0; bytes - sent as usize])).await
    }

    async fn write(&self, outgoing: &mut Outgoing) -> io::Result<()> {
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
        match queued {
            Queued::Packet(packet) => link.send::<M>(packet).await?,
            Queued::File(message, file, bytes) => link.send_file(message, &*file, bytes).await?,
            Queued::Marker { .. } => {}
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
    File(M, Box<dyn AsFd + Send + Sync>, usize),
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

    /// The same, with so many of a file's first bytes as the payload.
    pub async fn send_file(
        &self,
        message: M,
        file: impl AsFd + Send + Sync + 'static,
        bytes: usize,
    ) -> io::Result<()> {
        self.0
            .send(Queued::File(message, Box::new(file), bytes))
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

#[cfg(test)]
mod tests {
    use std::{fs::File, io::Write};

    use super::*;
    use crate::{blocks::FromVault, socket};

    #[test]
    fn a_file_arrives_whole_and_one_that_is_too_short_keeps_the_link_in_step() {
        let mut file =
            File::from(rustix::fs::memfd_create("block", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        let block: Vec<u8> = (0..1_000_000).map(|at| (at % 251) as u8).collect();
        file.write_all(&block).unwrap();
        run(async {
            let (near, far) = socket::pair()?;
            let ((_, outbox), far) = (Link::new(near)?.split::<FromVault, _>(1), Link::new(far)?);
            for missing in [0, 5, 0] {
                outbox
                    .send_file(
                        FromVault::Block { request: 1 },
                        file.try_clone()?,
                        block.len() + missing,
                    )
                    .await?;
                assert!(
                    far.receive::<FromVault>().await?.payload
                        == [&block, &[0; 5][..missing]].concat()
                );
            }
            Ok(())
        })
        .unwrap();
    }
}
