//! Reaches an appliance through an egress proxy. TLS runs end to end, inside HTTP's CONNECT.

use std::{error::Error, io};

use hyper::{Uri, header::HeaderValue};
use hyper_util::client::{
    legacy::connect::{HttpConnector, proxy},
    proxy::matcher::{Intercept, Matcher},
};
use tokio::net::TcpStream;
use tower_service::Service;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Tunnel {
    /// Without the user and password.
    proxy: Uri,
    credentials: Option<HeaderValue>,
    target: Uri,
}

impl Tunnel {
    /// `None` unless `proxy` is an `http` URL.
    pub fn new(proxy: &str, target: Uri) -> Option<Self> {
        Self::through(&Matcher::builder().all(proxy.trim()).build().intercept(&target)?, target)
    }

    /// As [`Self::new`], if the environment names a proxy for this target.
    pub fn from_environment(target: Uri) -> Option<Option<Self>> {
        Matcher::from_env().intercept(&target).map(|found| Self::through(&found, target))
    }

    fn through(found: &Intercept, target: Uri) -> Option<Self> {
        let (proxy, credentials) = (found.uri().clone(), found.basic_auth().cloned());
        // What follows a second `@` is part of a password, which errors must not show.
        let is_plain = proxy.scheme_str() == Some("http") && !proxy.to_string().contains('@');
        is_plain.then_some(Self { proxy, credentials, target })
    }

    pub async fn open(&self) -> io::Result<TcpStream> {
        let mut tunnel = proxy::Tunnel::new(self.proxy.clone(), HttpConnector::new());
        if let Some(credentials) = &self.credentials {
            tunnel = tunnel.with_auth(credentials.clone());
        }
        let opened = tunnel.call(self.target.clone()).await.map_err(|error| {
            let cause = std::iter::successors(Some(&error as &dyn Error), |&it| it.source()).last();
            io::Error::other(format!(
                "the egress proxy {}: {}",
                self.proxy,
                cause.unwrap_or(&error)
            ))
        });
        Ok(opened?.into_inner())
    }
}
