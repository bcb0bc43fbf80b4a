//! A plain OpenAI endpoint on the tenant's side, for programs that know nothing of attestation.

mod callers;
mod connection;
mod cors;
mod forward;
mod hosts;
mod keeping;
mod listener;
mod monitor;
mod page;
mod reply;
mod report;
#[cfg(unix)]
mod unix;

use std::{convert::Infallible, io, net::SocketAddr, sync::Arc, time::Duration};

use anchorite_protocol::{Hex, random, sha256};
pub use callers::SignInError;
use callers::{Callers, SignIn};
use cors::Origins;
use forward::Forwarder;
use hosts::Hosts;
pub use keeping::StreamStage;
use keeping::{Keeper, StreamKeeper};
use listener::Listener;
use reply::Failure;
use report::{Reporter, Warner};
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time,
};
use tokio_rustls::TlsAcceptor;

use crate::{
    Caller, Client,
    receipt::{AnyRoute, Record, StartRecord, Transcript},
};

const BODY_WAIT: Duration = Duration::from_secs(60);
const STALL_WAIT: Duration = Duration::from_secs(120);
const HANDSHAKE_WAIT: Duration = Duration::from_secs(10);
/// Further ones wait in the kernel's queue.
const MAX_CONNECTIONS: usize = 8192;

/// Offers a [`Client`] as a plain OpenAI endpoint: on loopback, on a Unix socket, or with TLS on any
/// address. With TLS or sign-on it also takes the tenant's tokens, each as its own user.
pub struct Proxy {
    listener: Listener,
    base_url: String,
    tls: Option<TlsAcceptor>,
    /// Empty if it has none.
    api_key: String,
    sign_in: Option<Box<SignIn>>,
    hosts: Hosts,
    origins: Origins,
    monitor: Option<Listener>,
    keeper: Option<Arc<Keeper>>,
    stream_keeper: Option<Arc<StreamKeeper>>,
    warn: Box<Warner>,
    body_wait: Duration,
}

fn require_loopback(address: SocketAddr) -> io::Result<()> {
    let refusal =
        || io::Error::other("the proxy speaks plain HTTP, so it listens only on loopback");
    address.ip().is_loopback().then_some(()).ok_or_else(refusal)
}

impl Proxy {
    /// A shorter API key is taken, but another user of the machine could guess it.
    pub const MIN_KEY_CHARS: usize = 16;

    /// Any user of a machine can reach its loopback, so the proxy has an API key of its own.
    /// Without one given, it makes one.
    pub async fn bind(address: SocketAddr, api_key: Option<String>) -> io::Result<Self> {
        require_loopback(address)?;
        let listener = TcpListener::bind(address).await?;
        let base_url = format!("http://{}/v1", listener.local_addr()?);
        Ok(Self::new(Listener::Tcp(listener), base_url, api_key))
    }

    /// Listens on any address. It has an API key of its own only if one is given.
    pub async fn bind_tls(
        address: SocketAddr,
        mut tls: ServerConfig,
        api_key: Option<String>,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind(address).await?;
        let base_url = format!("https://{}/v1", listener.local_addr()?);
        tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        let plain = Self::new(Listener::Tcp(listener), base_url, Some(api_key.unwrap_or_default()));
        Ok(Self { tls: Some(Arc::new(tls).into()), ..plain })
    }

    fn new(listener: Listener, base_url: String, api_key: Option<String>) -> Self {
        Self {
            listener,
            base_url,
            api_key: api_key.unwrap_or_else(|| format!("sk-proxy-{}", Hex(random::<16>()))),
            tls: None,
            sign_in: None,
            hosts: Hosts::default(),
            origins: Origins::default(),
            stream_keeper: None,
            monitor: None,
            keeper: None,
            warn: Box::new(|_, _| ()),
            body_wait: BODY_WAIT,
        }
    }

    /// Succeeds if a proxy is serving at this address. It says nothing of the appliance.
    pub async fn probe(address: SocketAddr) -> io::Result<()> {
        require_loopback(address)?;
        monitor::probe(TcpStream::connect(address)).await
    }

    /// Answers to this name in `Host`, besides addresses and `localhost`, and to no unlisted one.
    /// While none is listed, other names are refused only in requests from web pages.
    pub fn allow_host(&mut self, name: &str) -> io::Result<()> {
        let refusal = || io::Error::new(io::ErrorKind::InvalidInput, "this is not a host's name");
        self.hosts.allow(name).ok_or_else(refusal)
    }

    /// Lets the pages of this origin, such as `https://chat.example.com`, call the proxy.
    pub fn allow_origin(&mut self, origin: &str) -> io::Result<()> {
        let message = "expected an origin, such as https://chat.example.com";
        self.origins
            .allow(origin)
            .ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, message))
    }

    /// Gives `check` each API key that is neither the proxy's own nor an Anchorite token. The
    /// client's keys must be the root or a gateway's, to speak for the user that it finds.
    pub fn sign_in_with<F>(&mut self, check: impl Fn(String) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Caller, SignInError>> + Send + 'static,
    {
        self.sign_in = Some(Box::new(move |token| Box::pin(check(token))));
    }

    /// Also offers `/metrics` and `/healthz`, and nothing else, on any address. Returns the one bound.
    pub async fn bind_monitor(&mut self, address: SocketAddr) -> io::Result<SocketAddr> {
        let listener = TcpListener::bind(address).await?;
        let bound = listener.local_addr();
        self.monitor = Some(Listener::Tcp(listener));
        bound
    }

    /// Gives `listener` a code and a message for each request that is refused or fails. Neither
    /// holds any part of the request. Anyone on the machine can cause one, so limit what you log.
    pub fn on_warning(&mut self, listener: impl Fn(&'static str, &str) + Send + Sync + 'static) {
        self.warn = Box::new(listener);
    }

    /// Asks for a receipt of every completion, checks it, and hands it to `keeper` with the
    /// request and the reply. If either fails, the application gets an error in place of the
    /// reply's end. `keeper` may block. A reply at any other route is withheld: see
    /// [`Self::keep_receipts_any`].
    pub fn keep_receipts(
        &mut self,
        keeper: impl Fn(&Record, &[u8], &Transcript) -> Result<(), Failure> + Send + Sync + 'static,
    ) {
        self.keep_receipts_any(move |record, request, reply| {
            keeper(&record.to_v1()?, request, reply)
        });
    }

    /// As [`Self::keep_receipts`], for every route that takes a body.
    pub fn keep_receipts_any(
        &mut self,
        keeper: impl Fn(&Record<AnyRoute>, &[u8], &Transcript) -> Result<(), Failure>
        + Send
        + Sync
        + 'static,
    ) {
        self.keeper = Some(Arc::new(keeper));
    }

    /// Has each receipt that is kept name its user and bear a number, and tells `keeper` of each
    /// stream as it begins and if it is cut short. If `keeper` fails, the stream does not begin.
    pub fn number_receipts(
        &mut self,
        keeper: impl Fn(&StartRecord, StreamStage<'_>) -> Result<(), Failure> + Send + Sync + 'static,
    ) {
        self.stream_keeper = Some(Arc::new(keeper));
    }

    /// The value for `OPENAI_BASE_URL`.
    pub fn base_url(&self) -> String {
        self.base_url.clone()
    }

    /// Where a browser shows the proof and a chat. With `#key=KEY` after it, the page asks for no
    /// key. There is none on a Unix socket.
    pub fn page_url(&self) -> Option<String> {
        let root = self.base_url.strip_suffix("v1")?;
        matches!(self.listener, Listener::Tcp(_)).then(|| root.into())
    }

    /// The value for `OPENAI_API_KEY`. It is empty if the proxy has no key of its own.
    pub fn api_key(&self) -> &str {
        &self.api_key
    }

    /// Accepts connections until it is dropped.
    pub async fn serve(self, client: Arc<Client>) -> Infallible {
        let key_hash = (!self.api_key.is_empty()).then(|| sha256(self.api_key.as_bytes()));
        let checks_host = matches!(self.listener, Listener::Tcp(_))
            && !(self.tls.is_some() && self.hosts.is_empty());
        let forwarder = Arc::new(Forwarder {
            client: client.clone(),
            callers: Callers {
                is_gateway: self.tls.is_some() || self.sign_in.is_some(),
                client: client.clone(),
                key_hash,
                sign_in: self.sign_in,
            },
            keeper: self.keeper,
            stream_keeper: self.stream_keeper.map(|keeper| (keeper, Hex(random()))),
            hosts: checks_host.then_some(self.hosts),
            origins: self.origins,
            offers_metrics: self.tls.is_none(),
            body_wait: self.body_wait,
            reporter: Reporter::new(client.clone(), self.warn),
        });
        let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        let forward = async {
            loop {
                let (permit, tls) = (permits.clone().acquire_owned().await, self.tls.clone());
                let (stream, forwarder) = (self.listener.accept().await, forwarder.clone());
                let answer = move |request| forwarder.clone().answer(request);
                tokio::spawn(async move {
                    let stream = match tls {
                        Some(tls) => Box::new(
                            time::timeout(HANDSHAKE_WAIT, tls.accept(stream)).await.ok()?.ok()?,
                        ),
                        None => stream,
                    };
                    connection::serve(stream, STALL_WAIT, answer).await;
                    permit.ok().map(drop)
                });
            }
        };
        tokio::select! {
            never = forward => never,
            never = monitor::serve(self.monitor, client) => never,
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::{Options, Policy, TenantKeys};

    #[tokio::test]
    async fn a_body_that_stops_halfway_gets_408() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let mut proxy = Proxy::new(Listener::Tcp(listener), String::new(), Some("k".into()));
        proxy.body_wait = Duration::from_millis(50);
        // No request gets as far as the appliance.
        let (appliance, keys) = (address.to_string().parse().unwrap(), TenantKeys::generate());
        tokio::spawn(proxy.serve(Client::new(
            appliance,
            keys,
            Policy::default(),
            Options::default(),
        )));

        let (mut application, mut reply) =
            (TcpStream::connect(address).await.unwrap(), String::new());
        let half = b"POST / HTTP/1.1\r\nauthorization: Bearer k\r\ncontent-length: 2\r\n\r\n{";
        application.write_all(half).await.unwrap();
        application.read_to_string(&mut reply).await.unwrap();
        assert!(reply.starts_with("HTTP/1.1 408") && reply.contains("request_timeout"), "{reply}");
    }
}
