//! Where the proxy listens, and for which key.

use std::{
    env, fmt, fs,
    net::SocketAddr,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    str::FromStr,
};

use anchorite_client::Proxy;
use anchorite_files::note;
use anchorite_text::parse_address;
use anyhow::{Context, Result, bail};
use rustls::ServerConfig;

/// A command line is open to every user of a machine, so the key comes from the environment.
pub const API_KEY_VARIABLE: &str = "ANCHORITE_PROXY_KEY";

pub fn given_key() -> Option<String> {
    let key = env::var(API_KEY_VARIABLE).ok()?.trim().to_owned();
    if (1..Proxy::MIN_KEY_CHARS).contains(&key.chars().count()) {
        note!(
            "warning: {API_KEY_VARIABLE} has fewer than {} characters, so other users of this \
             machine can guess it; make one with `openssl rand -hex 32` [key_too_short]",
            Proxy::MIN_KEY_CHARS
        );
    }
    Some(key).filter(|key| !key.is_empty())
}

#[derive(Clone)]
pub enum Listen {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let expected = "expected an address and a port, such as 127.0.0.1:8080, or unix:PATH";
        match text.trim().strip_prefix("unix:") {
            Some("") => Err(expected),
            Some(path) => Ok(Self::Unix(path.into())),
            None => parse_address(text).map(Self::Tcp).or(Err(expected)),
        }
    }
}

impl fmt::Display for Listen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl Listen {
    pub async fn bind(&self, tls: Option<ServerConfig>, api_key: Option<String>) -> Result<Proxy> {
        let bound = match (self, tls) {
            (Self::Tcp(address), Some(tls)) => Proxy::bind_tls(*address, tls, api_key).await,
            (Self::Tcp(address), None) if !address.ip().is_loopback() => bail!(
                "cannot listen on {self}: without TLS the proxy listens only on loopback; give --tls-cert and --tls-key"
            ),
            (Self::Tcp(address), None) => Proxy::bind(*address, api_key).await,
            (Self::Unix(_), Some(_)) => bail!("--tls-cert needs an address, and not a Unix socket"),
            (Self::Unix(path), None) => {
                Proxy::bind_unix(path, api_key).await.inspect(|_| check_folder(path))
            }
        };
        bound.with_context(|| format!("cannot listen on {self}"))
    }

    pub async fn probe(&self) -> Result<()> {
        let probed = match self {
            Self::Tcp(address) => Proxy::probe(*address).await,
            Self::Unix(path) => Proxy::probe_unix(path).await,
        };
        probed.with_context(|| format!("no proxy is serving at {self}"))
    }

    pub fn socket(&self) -> Option<&Path> {
        if let Self::Unix(path) = self { Some(path) } else { None }
    }
}

fn check_folder(socket: &Path) {
    if fs::metadata(socket.with_file_name(".")).is_ok_and(|folder| folder.mode() & 0o002 != 0) {
        note!(
            "warning: any user can write to the folder of {}, and so could take the proxy's place \
             [socket_exposed]",
            socket.display()
        );
    }
}
