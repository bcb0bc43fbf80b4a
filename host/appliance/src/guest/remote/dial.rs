//! Reaches a guest on another machine.

use std::{io, sync::Arc, time::Duration};

use anchorite_uplink::{
    protocol::{self, Guest, VERSION},
    tls::{Identity, SERVER_NAME},
};
use anchorite_wire::boot::Greeting;
use anyhow::{Context, Result, anyhow, bail, ensure};
use rustls::{ClientConfig, crypto::aws_lc_rs::default_provider, version::TLS13};
use tokio::{net::TcpStream, time};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::config::LauncherKey;

const ATTEMPT_WAIT: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(500);

pub type Stream = TlsStream<TcpStream>;

#[derive(Clone)]
pub struct Dialler {
    pub address: String,
    tls: TlsConnector,
}

impl Dialler {
    pub fn new(address: &str, key: &LauncherKey) -> Result<Self> {
        let Identity { chain, key, roots } =
            Identity::of(&key.0).map_err(|error| anyhow!(error))?;
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        Ok(Self { address: address.into(), tls: Arc::new(config).into() })
    }

    /// Tries until the guest answers, and tells `waiting` the cause of each failure.
    pub async fn dial(&self, mut waiting: impl FnMut(io::Error)) -> Result<(Stream, Guest)> {
        loop {
            match time::timeout(ATTEMPT_WAIT, self.attempt()).await {
                Ok(Ok(answered)) => return Ok(answered),
                Ok(Err(error)) => match error.downcast::<io::Error>()? {
                    error
                        if error.get_ref().is_some_and(|it| {
                            matches!(it.downcast_ref(), Some(rustls::Error::InvalidCertificate(_)))
                        }) =>
                    {
                        bail!(
                            "what answers at {} does not have this launcher's key; check `remote.key` against the VM's key disk",
                            self.address
                        )
                    }
                    error => waiting(error),
                },
                Err(elapsed) => waiting(elapsed.into()),
            }
            time::sleep(PAUSE).await;
        }
    }

    async fn attempt(&self) -> Result<(Stream, Guest)> {
        let tcp = TcpStream::connect(&self.address).await?;
        tcp.set_nodelay(true)?;
        let mut stream = self.tls.connect(SERVER_NAME.try_into().context("the name")?, tcp).await?;
        let (Greeting { version }, _) = protocol::read(&mut stream).await?;
        ensure!(
            version == VERSION,
            "the image speaks version {version}, and this launcher {VERSION}"
        );
        let (guest, _) = protocol::read(&mut stream).await?;
        Ok((stream, guest))
    }
}
