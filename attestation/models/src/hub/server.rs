//! Requests to the hub: their timeouts, and which of them are worth another try.

use std::{fmt, fs, sync::Arc, thread, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use ureq::{
    Agent, Body, RequestBuilder,
    config::RedirectAuthHeaders,
    http::Response,
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use super::{home, variable};

const TRIES: u32 = 6;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Marks a failure that may pass, with how long the server asked to be left alone.
#[derive(Debug)]
pub struct Unreachable {
    cause: String,
    retry_after: Option<Duration>,
}

impl Unreachable {
    pub fn because(cause: impl fmt::Display) -> anyhow::Error {
        anyhow!(Self { cause: cause.to_string(), retry_after: None })
    }
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

/// Repeats `attempt` while it fails as [`Unreachable`]. It can set its argument to say that it got
/// further than before, which starts the count again.
pub fn retrying<T>(mut attempt: impl FnMut(&mut bool) -> Result<T>) -> Result<T> {
    let mut failures = 0;
    loop {
        let mut progressed = false;
        let error = match attempt(&mut progressed) {
            Err(error) => error,
            done => return done,
        };
        failures = if progressed { 1 } else { failures + 1 };
        let Some(Unreachable { retry_after, .. }) =
            error.downcast_ref().filter(|_| failures < TRIES)
        else {
            return Err(error);
        };
        thread::sleep(
            retry_after.unwrap_or(FIRST_PAUSE * (1 << (failures - 1))).min(LONGEST_PAUSE),
        );
    }
}

pub enum Lookup {
    Found(Described),
    /// The hub says that this commit has no such file.
    Absent,
    /// A 404 that does not say why.
    NotFound,
}

/// What the hub says of a file.
pub struct Described {
    pub commit: Option<String>,
    pub etag: Option<String>,
    pub bytes: Option<u64>,
}

pub struct Server {
    agent: Agent,
    pub endpoint: String,
    token: Option<String>,
}

pub fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    Some(response.headers().get(name)?.to_str().ok()?.trim_start_matches("W/").trim_matches('"'))
}

impl Server {
    pub fn from_environment() -> Result<Self> {
        let seconds =
            variable("HF_HUB_DOWNLOAD_TIMEOUT").map(|text| text.parse::<u32>()).transpose();
        let seconds =
            seconds.context("HF_HUB_DOWNLOAD_TIMEOUT must be a whole number of seconds")?;
        let patience = Duration::from_secs(seconds.unwrap_or(20).max(1).into());
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_resolve(Some(patience))
            .timeout_connect(Some(patience))
            .timeout_per_read(Some(patience));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let saved_token =
            || Some(fs::read_to_string(home().ok()?.join("token")).ok()?.trim().to_owned());
        Ok(Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: variable("HF_TOKEN").or_else(saved_token),
        })
    }

    /// Any answer but a success, a redirect, a 404 or a 416 is an error.
    fn call(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let endpoint = &self.endpoint;
        let response = request.call();
        let response = response
            .map_err(|cause| Unreachable::because(format!("cannot reach {endpoint}: {cause}")))?;
        match response.status().as_u16() {
            200..=399 | 404 | 416 => Ok(response),
            status @ (401 | 403) => {
                bail!(
                    "{endpoint} answered {status}: check the name, or set HF_TOKEN if the model is gated"
                )
            }
            status @ (408 | 429 | 500..) => {
                let seconds = header(&response, "retry-after").and_then(|text| text.parse().ok());
                let cause = format!("{endpoint} answered {status}");
                Err(anyhow!(Unreachable { cause, retry_after: seconds.map(Duration::from_secs) }))
            }
            status => bail!("{endpoint} answered {status}"),
        }
    }

    /// From this byte on.
    pub fn get(&self, path: &str, start: u64) -> Result<Response<Body>> {
        let request = self.agent.get(format!("{}{path}", self.endpoint));
        self.call(if start == 0 {
            request
        } else {
            request.header("range", format!("bytes={start}-"))
        })
    }

    /// With `insist`, a failure is tried again, and a 404 without a reason is believed only the third time.
    pub fn look_up(&self, path: &str, insist: bool) -> Result<Lookup> {
        let ask =
            || if insist { retrying(|_| self.look_up_once(path)) } else { self.look_up_once(path) };
        let mut lookup = ask()?;
        for _ in 0..2 {
            if insist && matches!(lookup, Lookup::NotFound) {
                lookup = ask()?;
            }
        }
        Ok(lookup)
    }

    /// The commit and the checksum are in the hub's own answer, and not in that of its file server.
    fn look_up_once(&self, path: &str) -> Result<Lookup> {
        let mut path = path.to_owned();
        for _ in 0..5 {
            let request = self.agent.head(format!("{}{path}", self.endpoint));
            let response = self.call(request.config().max_redirects(0).build())?;
            let field = |name| header(&response, name);
            match (response.status().as_u16(), field("location"), field("x-error-code")) {
                (404, _, Some("EntryNotFound")) => return Ok(Lookup::Absent),
                (404, _, None) => return Ok(Lookup::NotFound),
                (404, _, Some(_)) => bail!("{} has no such model or revision", self.endpoint),
                (_, Some(moved), _) if moved.starts_with('/') => path = moved.into(),
                (_, elsewhere, _) => {
                    // A redirect's own length and tag are those of its note.
                    let own = |name| field(name).filter(|_| elsewhere.is_none());
                    let bytes = field("x-linked-size").or(own("content-length"));
                    return Ok(Lookup::Found(Described {
                        commit: field("x-repo-commit").map(Into::into),
                        etag: field("x-linked-etag").or(own("etag")).map(Into::into),
                        bytes: bytes.and_then(|text| text.parse().ok()).filter(|&bytes| bytes > 0),
                    }));
                }
            }
        }
        bail!("{} redirects without end", self.endpoint)
    }
}
