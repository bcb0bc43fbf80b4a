//! Mutual TLS 1.3 from one shared key. Both ends make the same certificate of it, and trust no other.

use std::{error::Error, sync::Arc};

use anchorite_protocol::Hex;
use aws_lc_rs::signature::Ed25519KeyPair;
use rcgen::{CertificateParams, KeyPair};
use rustls::{
    RootCertStore, ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer},
    server::WebPkiClientVerifier,
    version::TLS13,
};

pub const SERVER_NAME: &str = "uplink.anchorite.invalid";

type Failure = Box<dyn Error + Send + Sync>;

pub struct Identity {
    pub chain: Vec<CertificateDer<'static>>,
    pub key: PrivateKeyDer<'static>,
    pub roots: Arc<RootCertStore>,
}

impl Identity {
    pub fn of(key: &Hex<32>) -> Result<Self, Failure> {
        let der = Ed25519KeyPair::from_seed_unchecked(&key.0)?.to_pkcs8v1()?;
        let key = PrivatePkcs8KeyDer::from(der.as_ref().to_vec());
        let made =
            CertificateParams::new([SERVER_NAME.into()])?.self_signed(&KeyPair::try_from(&key)?)?;
        let mut roots = RootCertStore::empty();
        roots.add(made.der().clone())?;
        Ok(Self { chain: vec![made.into()], key: key.into(), roots: roots.into() })
    }
}

pub(crate) fn server(key: &Hex<32>) -> Result<ServerConfig, Failure> {
    let (Identity { chain, key, roots }, provider) =
        (Identity::of(key)?, Arc::new(default_provider()));
    let launchers = WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(launchers)
        .with_single_cert(chain, key)?;
    config.send_tls13_tickets = 0;
    Ok(config)
}
