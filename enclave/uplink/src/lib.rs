//! Carries the host channel over TLS, to whichever launcher has the key. The vault sees one
//! unbroken channel while launchers come and go. The channel stays untrusted: the key guards the
//! operator's roster, models and bill, and no promise to a tenant rests on it.

mod door;
mod kept;
pub mod protocol;
pub mod tls;

use std::{cell::RefCell, io, net, rc::Rc, time::Duration};

use anchorite_sandbox::Control;
use anchorite_wire::{
    host::{FromGuest, ToGuest},
    link::{self, Inbox, Link, Outbox},
    socket::{self, Packet},
};
use tokio::{
    io::{ReadHalf, WriteHalf},
    net::TcpStream,
    sync::mpsc,
    task::{self, JoinHandle},
    time::timeout,
};

use crate::{
    door::Door,
    kept::Kept,
    protocol::{Down, LastWords, Start, Up},
};

type Stream = tokio_rustls::server::TlsStream<TcpStream>;

/// The vault waits meanwhile, and tenants' cells with it.
const WRITE_WAIT: Duration = Duration::from_secs(10);

pub fn run(control: Control) -> io::Result<()> {
    let control = control.into_socket();
    let Packet { message: start, descriptors, .. } = socket::receive::<Start>(&control)?;
    let [listener, vault, model] = socket::exactly(descriptors)?;
    let listener = net::TcpListener::from(listener);
    listener.set_nonblocking(true)?;
    link::run(async {
        let (mut from_init, to_init) = Link::new(control)?.split(1);
        let (attach, attached) = mpsc::channel(1);
        let door = Door::new(start, model.into(), to_init, attach)?;
        task::spawn_local(door.admit(listener.try_into()?));
        let launcher = relay(Link::new(vault)?.split(16), attached).await;
        let LastWords(words) = from_init.receive().await?.message;
        if let Some(mut launcher) = launcher {
            launcher.send(&Up::Ended(words), &[]).await?;
            // It hangs up once it has read all. A reset before that would lose the rest.
            let _ = (&mut launcher.hearing).await;
        }
        Ok(())
    })
}

struct Launcher {
    writer: WriteHalf<Stream>,
    hearing: JoinHandle<io::Result<()>>,
}

impl Drop for Launcher {
    fn drop(&mut self) {
        self.hearing.abort();
    }
}

impl Launcher {
    async fn send(&mut self, message: &Up, payload: &[u8]) -> io::Result<()> {
        timeout(WRITE_WAIT, protocol::write(&mut self.writer, message, payload)).await?
    }

    async fn send_all(mut self, messages: &[Up], payload: &[u8]) -> Option<Self> {
        for message in messages {
            self.send(message, payload).await.ok()?;
        }
        Some(self)
    }
}

/// Returns when the vault has ended.
async fn relay(
    (mut from_vault, to_vault): (Inbox<FromGuest>, Outbox<ToGuest>),
    mut attached: mpsc::Receiver<Stream>,
) -> Option<Launcher> {
    let (kept, mut launcher) = (Rc::new(RefCell::new(Kept::default())), None::<Launcher>);
    loop {
        tokio::select! {
            Some(stream) = attached.recv() => {
                if let Some(earlier) = launcher {
                    task::spawn_local(async {
                        let words = [Up::Ended("another launcher has taken over".into())];
                        earlier.send_all(&words, &[]).await.map(drop)
                    });
                }
                let (reader, writer) = tokio::io::split(stream);
                let hearing = task::spawn_local(hear(reader, to_vault.clone(), kept.clone()));
                let missed = kept.borrow().replay();
                launcher = Launcher { writer, hearing }.send_all(&missed, &[]).await;
            }
            packet = from_vault.receive() => {
                let Ok(Packet { message, payload, .. }) = packet else { return launcher };
                let request = match message {
                    FromGuest::Store { request, .. } => Some(request),
                    FromGuest::Report(_) => None,
                };
                let message = [kept.borrow_mut().note(message)];
                if let Some(present) = launcher.take().filter(|it| !it.hearing.is_finished()) {
                    launcher = present.send_all(&message, &payload).await;
                }
                // The cell then computes the block at once, and does not wait for a store.
                if let (Some(request), None) = (request, &launcher) {
                    let _ = to_vault.try_send(ToGuest::Stored { request, done: false });
                }
            }
        }
    }
}

/// Only whole messages pass, so a broken connection leaves the vault's channel in order.
async fn hear(
    mut reader: ReadHalf<Stream>,
    vault: Outbox<ToGuest>,
    kept: Rc<RefCell<Kept>>,
) -> io::Result<()> {
    loop {
        match protocol::read(&mut reader).await? {
            // A vault that has ended still has last words on their way.
            (Down::Host(message), payload) => {
                drop(vault.send(Packet::with_payload(message, payload)).await)
            }
            (Down::Logged(number), _) => kept.borrow_mut().forget_up_to(number),
        }
    }
}
