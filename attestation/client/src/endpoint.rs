//! Where an appliance listens, written as people write URLs.

use std::{fmt, io, str::FromStr, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;

use crate::tunnel::Tunnel;

/// A reply may take any time, so only TCP can tell that its machine has vanished.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(30))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

const NOT_A_PROXY: &str = "expected a proxy's URL, as http://[USER:PASSWORD@]HOST:PORT";

/// A host and a port. It says nothing of trust: the evidence does that.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Endpoint {
    host: String,
    port: u16,
    tunnel: Option<Box<Tunnel>>,
}

impl FromStr for Endpoint {
    type Err = &'static str;

    /// `https://` and a trailing `/v1` are optional.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let rest = match text.split_once("://") {
            Some(("https", rest)) => rest,
            Some(_) => return Err("an appliance speaks only https"),
            None => &text,
        };
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        if !matches!(path.trim_end_matches('/'), "" | "v1") {
            return Err("the URL's path must be empty or /v1");
        }
        let (host, port) = match authority.rsplit_once(':') {
            Some((host, port)) if !authority.ends_with(']') => (
                host,
                port.parse()
                    .ok()
                    .filter(|&port| port > 0)
                    .ok_or("the port must be from 1 to 65535")?,
            ),
            _ => (authority, 443),
        };
        let valid = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
            None => {
                !host.is_empty()
                    && host.bytes().all(|b| b.is_ascii_alphanumeric() || b".-_".contains(&b))
            }
        };
        valid
            .then(|| Self { host: host.into(), port, tunnel: None })
            .ok_or("expected a URL such as https://llm.example.com:8443")
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}:{}", self.host, self.port)
    }
}

impl Endpoint {
    /// The same appliance, reached through an egress proxy, given as
    /// `http://[USER:PASSWORD@]HOST:PORT`. That proxy sees only TLS.
    pub fn through(self, proxy: &str) -> Result<Self, &'static str> {
        let tunnel = self.to_string().parse().ok().and_then(|target| Tunnel::new(proxy, target));
        let tunnel = tunnel.ok_or(NOT_A_PROXY)?;
        Ok(Self { tunnel: Some(Box::new(tunnel)), ..self })
    }

    /// The same appliance, reached as `HTTPS_PROXY` and `NO_PROXY` say, unless it already has an
    /// egress proxy.
    pub fn through_environment(self) -> Result<Self, &'static str> {
        let target = self.to_string().parse().ok().filter(|_| self.tunnel.is_none());
        match target.and_then(Tunnel::from_environment) {
            Some(Some(tunnel)) => Ok(Self { tunnel: Some(Box::new(tunnel)), ..self }),
            Some(None) => Err(NOT_A_PROXY),
            None => Ok(self),
        }
    }

    pub(crate) async fn dial(&self) -> io::Result<TcpStream> {
        // Names under `localhost` are loopback by RFC 6761, but not every resolver knows it.
        let host = if self.host.ends_with(".localhost") { "localhost" } else { &self.host };
        let stream = match &self.tunnel {
            Some(tunnel) => tunnel.open().await?,
            None => TcpStream::connect(format!("{host}:{}", self.port)).await?,
        };
        stream.set_nodelay(true)?;
        SockRef::from(&stream).set_tcp_keepalive(&KEEPALIVE)?;
        Ok(stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_reads_the_same_however_it_is_typed() {
        let shown = |text: &str| text.parse::<Endpoint>().map(|endpoint| endpoint.to_string());
        for text in ["a.io", " HTTPS://A.io/ ", "a.io:443/v1", "https://a.io/v1/\r\n"] {
            assert_eq!(shown(text).unwrap(), "https://a.io:443");
        }
        assert_eq!(shown("[::1]").unwrap(), "https://[::1]:443");
        assert_eq!(shown("[::1]:9/v1").unwrap(), "https://[::1]:9");
        for text in
            ["", "http://a.io", "a.io/v2", "a.io:0", "a.io:99999", "me@a.io", "a.io?x", "::1"]
        {
            assert!(shown(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_egress_proxy_must_speak_plain_http_and_its_password_is_never_shown() {
        let through = |proxy| "a.io".parse::<Endpoint>().unwrap().through(proxy);
        for proxy in ["p:3128", " http://p:3128/ ", "http://me:hunter2@p:3128"] {
            let endpoint = through(proxy).unwrap();
            assert!(!format!("{endpoint} {endpoint:?}").contains("hunter2"));
        }
        for proxy in ["", "socks5://p:1080", "https://p", "http://me:a@hunter2@p", "a b"] {
            assert!(through(proxy).is_err(), "{proxy}");
        }
    }

    #[test]
    fn whatever_parses_prints_as_itself() {
        let pieces = ["https://", "a", ".", ":", "/", "v1", "[", "]", "::1", "80", "é", " "];
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..7)).map(|_| rng.choice(pieces).unwrap()).collect();
            if let Ok(endpoint) = text.parse::<Endpoint>() {
                assert_eq!(endpoint.to_string().parse(), Ok(endpoint));
            }
        }
    }
}
