//! Frames on a Unix socket, with the descriptors that travel beside them.

use std::{
    io::{self, IoSlice, IoSliceMut},
    marker::PhantomData,
    mem::{self, MaybeUninit},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use bytes::Bytes;
use rustix::{
    buffer::spare_capacity,
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    },
};
use tokio::sync::Notify;

use crate::frame::{self, Message, PREFIX_BYTES};

const ANCILLARY_BYTES: usize = rustix::cmsg_space!(ScmRights(crate::model::MAX_MODELS + 1));

/// What the supervisor says when [`shortages`] has grown.
pub const OUT_OF_DESCRIPTORS: &str = "the supervisor is out of file descriptors";

static SHORTAGES: AtomicU64 = AtomicU64::new(0);
static SHORTAGE: Notify = Notify::const_new();

/// How often this process is known to have had no room for a descriptor.
pub fn shortages() -> u64 {
    SHORTAGES.load(Relaxed)
}

/// Returns once [`shortages`] has grown since this last returned.
pub async fn next_shortage() {
    SHORTAGE.notified().await;
}

/// Whether this process can open so many more descriptors. If not, that is one of the [`shortages`].
pub fn has_room(descriptors: usize) -> bool {
    (0..descriptors.div_ceil(2)).map(|_| pair()).collect::<io::Result<Vec<_>>>().is_ok()
}

fn count_shortage() {
    SHORTAGES.fetch_add(1, Relaxed);
    SHORTAGE.notify_one();
}

/// Two connected sockets that no program started later inherits.
pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let pair = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None);
    if let Err(Errno::MFILE | Errno::NFILE) = pair {
        count_shortage();
    }
    Ok(pair?)
}

/// A pair with room for whole KV blocks, as far as the system allows, to save wake-ups.
pub fn wide_pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let (a, b) = pair()?;
    for end in [&a, &b] {
        net::sockopt::set_socket_send_buffer_size(end, 1 << 20)?;
    }
    Ok((a, b))
}

/// Tells a TLS client that no tenant has the name it asked for.
pub fn refuse_name(client: impl AsFd) {
    const UNRECOGNIZED_NAME: [u8; 7] = [21, 3, 3, 0, 2, 2, 112];
    // Closing over an unread hello would reset the connection and lose the alert. `TRUNC`
    // discards it in the kernel.
    let _ = net::recv(&client, &mut [0; 16 << 10], RecvFlags::TRUNC | RecvFlags::DONTWAIT);
    let _ = net::send(&client, &UNRECOGNIZED_NAME, SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}

/// A message and what came with it.
pub struct Packet<M> {
    pub message: M,
    pub payload: Bytes,
    pub descriptors: Vec<OwnedFd>,
}

impl<M> Packet<M> {
    pub fn with_payload(message: M, payload: impl Into<Bytes>) -> Self {
        Self { message, payload: payload.into(), descriptors: Vec::new() }
    }

    pub fn with_descriptors(message: M, descriptors: impl Into<Vec<OwnedFd>>) -> Self {
        Self { message, payload: Bytes::new(), descriptors: descriptors.into() }
    }
}

impl<M: Message> From<M> for Packet<M> {
    fn from(message: M) -> Self {
        Self::with_payload(message, Bytes::new())
    }
}

/// The descriptors of a message that must have exactly `N`.
pub fn exactly<const N: usize>(descriptors: Vec<OwnedFd>) -> io::Result<[OwnedFd; N]> {
    descriptors.try_into().map_err(|_| frame::malformed())
}

/// Sends a packet on a blocking socket.
pub fn send<M: Message>(socket: impl AsFd, packet: impl Into<Packet<M>>) -> io::Result<()> {
    Outgoing::new(packet.into())?.write(socket.as_fd())
}

/// Waits for a packet on a blocking socket.
pub fn receive<M: Message>(socket: impl AsFd) -> io::Result<Packet<M>> {
    Incoming::default().read(socket.as_fd(), true)
}

/// A packet on its way out. After `WouldBlock`, `write` goes on where it stopped.
pub(crate) struct Outgoing {
    head: Bytes,
    payload: Bytes,
    descriptors: Vec<OwnedFd>,
}

impl Outgoing {
    pub(crate) fn new<M: Message>(packet: Packet<M>) -> io::Result<Self> {
        let head = frame::encode(&packet.message, packet.payload.len())?.into();
        Ok(Self { head, payload: packet.payload, descriptors: packet.descriptors })
    }

    /// Part of a frame.
    pub(crate) fn raw(bytes: Vec<u8>) -> Self {
        Self { head: bytes.into(), payload: Bytes::new(), descriptors: Vec::new() }
    }

    pub(crate) fn write(&mut self, socket: BorrowedFd) -> io::Result<()> {
        while !(self.head.is_empty() && self.payload.is_empty()) {
            let descriptors: Vec<_> = self.descriptors.iter().map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            if !descriptors.is_empty()
                && !ancillary.push(SendAncillaryMessage::ScmRights(&descriptors))
            {
                return Err(frame::malformed());
            }
            let parts = [IoSlice::new(&self.head), IoSlice::new(&self.payload)];
            let sent = rustix::io::retry_on_intr(|| {
                net::sendmsg(socket, &parts, &mut ancillary, SendFlags::NOSIGNAL)
            })?;
            let of_head = sent.min(self.head.len());
            self.head = self.head.slice(of_head..);
            self.payload = self.payload.slice(sent - of_head..);
            self.descriptors.clear();
        }
        Ok(())
    }
}

/// A packet on its way in. After `WouldBlock`, `read` goes on where it stopped.
pub struct Incoming<M> {
    prefix: [u8; PREFIX_BYTES],
    head: Vec<u8>,
    payload: Vec<u8>,
    payload_bytes: usize,
    /// Of the prefix and the head.
    filled: usize,
    descriptors: Vec<OwnedFd>,
    kind: PhantomData<fn() -> M>,
}

impl<M> Default for Incoming<M> {
    fn default() -> Self {
        Self {
            prefix: [0; PREFIX_BYTES],
            head: Vec::new(),
            payload: Vec::new(),
            payload_bytes: 0,
            filled: 0,
            descriptors: Vec::new(),
            kind: PhantomData,
        }
    }
}

impl<M: Message> Incoming<M> {
    /// Never reads past the end of the packet, so the socket can change hands after it.
    pub fn read(&mut self, socket: BorrowedFd, wait: bool) -> io::Result<Packet<M>> {
        let flags =
            RecvFlags::CMSG_CLOEXEC | if wait { RecvFlags::empty() } else { RecvFlags::DONTWAIT };
        while self.filled < PREFIX_BYTES + self.head.len() {
            let mut parts = [&mut self.prefix[..], &mut self.head].map(IoSliceMut::new);
            let mut parts = &mut parts[..];
            IoSliceMut::advance_slices(&mut parts, self.filled);
            let mut space = [MaybeUninit::uninit(); ANCILLARY_BYTES];
            let mut ancillary = RecvAncillaryBuffer::new(&mut space);
            let received =
                rustix::io::retry_on_intr(|| net::recvmsg(socket, parts, &mut ancillary, flags))?;
            for item in ancillary.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = item {
                    self.descriptors.extend(descriptors);
                }
            }
            if received.bytes == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            // The kernel drops the descriptors that this process has no room for.
            let dropped = received.flags.contains(ReturnFlags::CTRUNC);
            if self.descriptors.len() + usize::from(dropped) > M::MAX_DESCRIPTORS {
                return Err(frame::malformed());
            }
            if dropped {
                count_shortage();
            }
            self.filled += received.bytes;
            if self.filled == PREFIX_BYTES {
                let (head, payload) = frame::lengths::<M>(self.prefix)?;
                (self.head, self.payload, self.payload_bytes) =
                    (vec![0; head], Vec::with_capacity(payload), payload);
            }
        }
        // Into memory that is not cleared first. A vector's capacity is exactly what was asked for.
        while self.payload.len() < self.payload_bytes {
            if rustix::io::retry_on_intr(|| {
                net::recv(socket, spare_capacity(&mut self.payload), flags)
            })?
            .0 == 0
            {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let Self { head, payload, descriptors, .. } = mem::take(self);
        Ok(Packet { message: frame::decode(&head)?, payload: payload.into(), descriptors })
    }
}

#[cfg(test)]
mod tests {
    use std::{io::Write, os::unix::net::UnixStream};

    use super::*;
    use crate::control::{FromCell, Routed};

    #[test]
    fn a_packet_survives_any_split() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (mut near, far) = UnixStream::pair().unwrap();
        let mut incoming = Incoming::<(u32, String)>::default();
        for number in 0..300 {
            let (message, payload) =
                ((number, "x".repeat(rng.usize(..9))), vec![7; rng.usize(..9)]);
            let mut bytes = Vec::new();
            frame::write(&mut bytes, &message, &payload).unwrap();
            let (first, rest) = bytes.split_at(rng.usize(..bytes.len()));
            near.write_all(first).unwrap();
            let early = incoming.read(far.as_fd(), false).err().unwrap();
            assert_eq!(early.kind(), io::ErrorKind::WouldBlock);
            near.write_all(rest).unwrap();
            let packet = incoming.read(far.as_fd(), false).unwrap();
            assert_eq!((packet.message, packet.payload.to_vec()), (message, payload));
        }
    }

    #[test]
    fn descriptors_arrive_only_with_messages_that_may_carry_them() {
        let (near, far) = pair().unwrap();
        let descriptor = || [pair().unwrap().0];
        let routed = Routed("a".repeat(32).parse().ok());
        send(&near, Packet::with_descriptors(routed, descriptor())).unwrap();
        assert_eq!(receive::<Routed>(&far).unwrap().descriptors.len(), 1);
        send(&near, Packet::with_descriptors(FromCell::WantEngine(0), descriptor())).unwrap();
        assert!(receive::<FromCell>(&far).is_err());
    }
}
