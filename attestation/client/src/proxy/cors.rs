//! Lets the pages of the origins that are named, and no others, call the proxy.

use hyper::{
    Method, Request, StatusCode, Uri,
    header::{self, HeaderValue},
};

use super::reply::{Reply, refusal, text_reply};

#[derive(Default)]
pub struct Origins(Vec<String>);

impl Origins {
    /// `None` unless it is a scheme, a host and perhaps a port. It is kept as a browser writes it.
    pub fn allow(&mut self, origin: &str) -> Option<()> {
        let uri: Uri = origin.trim().to_ascii_lowercase().parse().ok()?;
        let (scheme, authority) = (uri.scheme_str()?, uri.authority()?.as_str());
        let is_bare = uri.path() == "/" && uri.query().is_none() && !authority.contains(['@', '*']);
        let default_port = if scheme == "https" { ":443" } else { ":80" };
        let authority = authority.strip_suffix(default_port).unwrap_or(authority);
        is_bare.then(|| self.0.push(format!("{scheme}://{authority}")))
    }

    /// The request's origin, if that is named.
    pub fn of<B>(&self, request: &Request<B>) -> Option<HeaderValue> {
        let origin = request.headers().get(header::ORIGIN)?;
        self.0.iter().any(|named| origin == named).then(|| origin.clone())
    }

    /// The answer, if a browser is asking whether a page may send a request.
    pub fn preflight<B>(&self, request: &Request<B>) -> Option<Reply> {
        let asked = request.headers();
        if request.method() != Method::OPTIONS
            || !asked.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
        {
            return None;
        }
        if self.of(request).is_none() {
            let message = "this page's origin may not call the proxy; list it with --allow-origin";
            return Some(refusal(StatusCode::FORBIDDEN, "origin_not_allowed", message));
        }
        let mut reply = text_reply(StatusCode::NO_CONTENT, "text/plain", String::new());
        let headers = reply.headers_mut();
        headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, POST"));
        headers.insert(header::ACCESS_CONTROL_MAX_AGE, 600.into());
        // Each SDK sends headers of its own, and the proxy passes none of them on.
        let wanted = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        headers.extend(wanted.map(|names| (header::ACCESS_CONTROL_ALLOW_HEADERS, names)));
        Some(reply)
    }
}

/// Lets a page of this origin read the reply.
pub fn share(reply: &mut Reply, origin: HeaderValue) {
    let headers = reply.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(
        header::ACCESS_CONTROL_EXPOSE_HEADERS,
        HeaderValue::from_static("retry-after, x-should-retry"),
    );
    headers.insert(header::VARY, HeaderValue::from_static("origin"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_named_origin_is_allowed_however_it_was_typed() {
        let mut origins = Origins::default();
        for typed in ["*", "null", "app.example", "https://*.example", "https://a.example/app"] {
            assert!(origins.allow(typed).is_none(), "{typed}");
        }
        origins.allow(" HTTPS://App.example:443/ ").unwrap();
        let allows = |origin| {
            origins
                .of(&Request::get("/").header(header::ORIGIN, origin).body(()).unwrap())
                .is_some()
        };
        assert!(allows("https://app.example"));
        let others =
            ["http://app.example", "https://app.example:8443", "https://app.example.net", "null"];
        assert!(!others.into_iter().any(allows));
    }
}
