//! Lets in those who have the key. Anyone else learns only that something speaks TLS here.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    io,
    os::unix::net,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use anchorite_wire::{
    boot::{Boot, Greeting},
    link::Outbox,
};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream, UnixStream},
    sync::mpsc,
    task::{self, JoinHandle},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Stream,
    protocol::{self, Guest, Purpose, Start, VERSION},
    tls,
};

const HANDSHAKE_WAIT: Duration = Duration::from_secs(30);
/// Past this many the oldest is dropped, so silent sockets shut nobody out.
const MAX_WAITING: usize = 128;
/// Bounds the handshakes that strangers can have this machine compute.
const ACCEPT_PAUSE: Duration = Duration::from_millis(5);
/// A launcher whose machine vanishes in the middle of a model must not hold the boot for ever.
const MODEL_WAIT: Duration = Duration::from_secs(120);

pub struct Door {
    tls: TlsAcceptor,
    guest: RefCell<Guest>,
    loader: Cell<Option<UnixStream>>,
    init: Outbox<Boot>,
    attach: mpsc::Sender<Stream>,
}

impl Door {
    pub fn new(
        Start { key, guest }: Start,
        loader: net::UnixStream,
        init: Outbox<Boot>,
        attach: mpsc::Sender<Stream>,
    ) -> io::Result<Rc<Self>> {
        loader.set_nonblocking(true)?;
        let tls = Arc::new(tls::server(&key).map_err(io::Error::other)?).into();
        let loader = Some(loader.try_into()?).into();
        Ok(Rc::new(Self { tls, guest: guest.into(), loader, init, attach }))
    }

    pub async fn admit(self: Rc<Self>, listener: TcpListener) {
        let mut waiting = VecDeque::<JoinHandle<_>>::new();
        loop {
            sleep(ACCEPT_PAUSE).await;
            let Ok((stream, _)) = listener.accept().await else { continue };
            waiting.retain(|task| !task.is_finished());
            if waiting.len() >= MAX_WAITING {
                waiting.pop_front().inspect(|oldest| oldest.abort());
            }
            waiting
                .push_back(task::spawn_local(timeout(HANDSHAKE_WAIT, self.clone().greet(stream))));
        }
    }

    async fn greet(self: Rc<Self>, stream: TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let (mut stream, guest) = (self.tls.accept(stream).await?, self.guest.borrow().clone());
        protocol::write(&mut stream, &Greeting { version: VERSION }, &[]).await?;
        protocol::write(&mut stream, &guest, &[]).await?;
        match protocol::read(&mut stream).await?.0 {
            Purpose::Attach => drop(self.attach.send(stream).await),
            Purpose::Boot { boot, models } => {
                let loader = self.loader.take().ok_or(io::ErrorKind::AlreadyExists)?;
                self.guest.borrow_mut().models = Some(models);
                task::spawn_local(stream_models(stream, loader));
                self.init.send(boot).await?;
            }
        }
        Ok(())
    }
}

/// A failure cuts the archive short, which the loader refuses.
async fn stream_models(mut stream: Stream, mut loader: UnixStream) -> io::Result<()> {
    let mut piece = vec![0; 256 << 10];
    while let bytes @ 1.. = timeout(MODEL_WAIT, stream.read(&mut piece)).await?? {
        tokio::io::AsyncWriteExt::write_all(&mut loader, &piece[..bytes]).await?;
    }
    Ok(())
}
