//! A gateway's certificate, read again when its files change.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex},
};

use anchorite_files::{self as files, one_line};
use anyhow::{Context, Result, ensure};
use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::default_provider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::{
    connect::log,
    keys::warn_if_readable,
    stamp::{Stamp, stamp},
};

#[derive(Debug)]
struct Files {
    /// The chain's, and the key's.
    paths: [PathBuf; 2],
    read: Mutex<([Stamp; 2], Arc<CertifiedKey>)>,
}

pub fn config(chain: PathBuf, key: PathBuf) -> Result<ServerConfig> {
    let paths = [chain, key];
    let read = Mutex::new((stamps(&paths), read(&paths)?));
    let builder = ServerConfig::builder_with_provider(default_provider().into());
    let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
    Ok(builder.with_cert_resolver(Arc::new(Files { paths, read })))
}

fn stamps(paths: &[PathBuf; 2]) -> [Stamp; 2] {
    paths.each_ref().map(|path| stamp(Some(path)))
}

fn read([chain, key]: &[PathBuf; 2]) -> Result<Arc<CertifiedKey>> {
    let pem = |path| {
        files::read_at_most(path, 1 << 20).map(|it| anchorite_text::without_bom(&it).to_vec())
    };
    let certificates = CertificateDer::pem_slice_iter(&pem(chain)?).collect::<Result<Vec<_>, _>>();
    let certificates = certificates.unwrap_or_default();
    ensure!(!certificates.is_empty(), "{} holds no certificate in PEM", chain.display());
    // The parser's own error may quote the key.
    let secret = PrivateKeyDer::from_pem_slice(&pem(key)?).ok();
    let secret =
        secret.with_context(|| format!("{} holds no unencrypted key in PEM", key.display()))?;
    warn_if_readable(key);
    let pair = CertifiedKey::from_der(certificates, secret, &default_provider());
    Ok(pair.with_context(|| format!("{} is no key for {}", key.display(), chain.display()))?.into())
}

impl ResolvesServerCert for Files {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let (seen, pair) = &mut *self.read.lock().ok()?;
        let present = stamps(&self.paths);
        if present != *seen {
            *seen = present;
            match read(&self.paths).context("the certificate in use is kept") {
                Ok(renewed) => *pair = renewed,
                Err(error) => log::warn("certificate_invalid", one_line(&error)),
            }
        }
        Some(pair.clone())
    }
}
