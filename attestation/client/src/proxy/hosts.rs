//! Guards against DNS rebinding, in which a web page's own name comes to mean loopback.

use std::net::IpAddr;

use hyper::{
    Request,
    header::{HOST, ORIGIN},
    http::uri::Authority,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Host {
    Allowed,
    /// Another name, while none is listed. A sidecar or a forwarder may well have one.
    Unlisted,
    Refused,
}

/// The names that are allowed, besides addresses and `localhost`.
#[derive(Default)]
pub struct Hosts(Vec<String>);

impl Hosts {
    /// `None` if it is not a host's name.
    pub fn allow(&mut self, name: &str) -> Option<()> {
        host_name(name.trim().as_bytes()).map(|name| self.0.push(name))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn judge<B>(&self, request: &Request<B>) -> Host {
        let authority = request.uri().authority().map(|authority| authority.as_str().as_bytes());
        // A browser always sends one or the other.
        let Some(given) = authority.or(request.headers().get(HOST).map(|host| host.as_bytes()))
        else {
            return Host::Allowed;
        };
        if host_name(given).is_some_and(|name| is_beyond_dns(&name) || self.0.contains(&name)) {
            Host::Allowed
        } else if self.0.is_empty() && !request.headers().contains_key(ORIGIN) {
            // No page can POST without an `Origin`.
            Host::Unlisted
        } else {
            Host::Refused
        }
    }
}

fn host_name(authority: &[u8]) -> Option<String> {
    let authority = Authority::try_from(authority).ok()?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

fn is_beyond_dns(name: &str) -> bool {
    name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || name == "localhost"
        || name.ends_with(".localhost")
}

#[cfg(test)]
mod tests {
    use super::{Host::*, *};

    #[test]
    fn another_name_is_refused_from_a_page_and_from_anyone_once_names_are_listed() {
        let mut listed = Hosts::default();
        listed.allow(" LLM.internal:8080").unwrap();
        assert!(listed.allow("http://llm/v1").is_none());
        // By default, by default from a page, and with the list.
        for (host, expected) in [
            ("127.0.0.1:8080", [Allowed; 3]),
            ("[::1]:8080", [Allowed; 3]),
            ("LocalHost.", [Allowed; 3]),
            ("app.localhost:1", [Allowed; 3]),
            ("llm.internal", [Unlisted, Refused, Allowed]),
            ("localhost.example", [Unlisted, Refused, Refused]),
            ("127.0.0.1.example", [Unlisted, Refused, Refused]),
            ("notlocalhost", [Unlisted, Refused, Refused]),
        ] {
            // As HTTP/1.1 names it, and as HTTP/2 does.
            let by_header = || Request::post("/").header(HOST, host);
            let by_uri = || Request::post(format!("http://{host}/"));
            for head in [&by_header as &dyn Fn() -> _, &by_uri] {
                let plain = head().body(()).unwrap();
                let paged = head().header(ORIGIN, "null").body(()).unwrap();
                let none = Hosts::default();
                let seen = [none.judge(&plain), none.judge(&paged), listed.judge(&plain)];
                assert_eq!(seen, expected, "{host}");
            }
        }
    }
}
