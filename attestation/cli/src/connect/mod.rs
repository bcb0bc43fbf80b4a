//! The arguments of every command that talks to an appliance.

pub mod log;

use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anchorite_client::{Client, DEFAULT_USER, Endpoint, Lease, Options, Policy, TenantKeys};
use anchorite_files as files;
use anchorite_protocol::MAX_USER_BYTES;
use anchorite_text::Span;
use anyhow::Result;

pub const SIMULATED_WARNING: &str =
    "warning: the platform is SIMULATED, so nothing is hidden from this appliance's operator";

/// Not `HTTPS_PROXY`, which is often set where the appliance is not behind that proxy.
const EGRESS_VARIABLE: &str = "ANCHORITE_HTTPS_PROXY";

#[derive(clap::Args)]
pub struct Target {
    /// The appliance, such as https://llm.example.com:8443. ANCHORITE_HTTPS_PROXY names an egress proxy
    #[arg(value_parser = endpoint)]
    pub url: Endpoint,
    /// The tenant's key file
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    /// What to trust. The default policy trusts no measurement
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
}

pub fn load_keys(path: &Path) -> Result<TenantKeys> {
    files::parse(path, TenantKeys::from_file)
}

pub fn load_policy(path: Option<&Path>) -> Result<Option<Policy>> {
    path.map(|path| files::parse(path, Policy::from_file)).transpose()
}

fn endpoint(text: &str) -> Result<Endpoint, String> {
    let endpoint: Endpoint = text.parse()?;
    match env::var_os(EGRESS_VARIABLE).filter(|proxy| !proxy.is_empty()) {
        Some(proxy) => endpoint
            .through(&proxy.to_string_lossy())
            .map_err(|error| format!("{EGRESS_VARIABLE}: {error}")),
        None => Ok(endpoint),
    }
}

impl Target {
    pub fn load(&self) -> Result<(TenantKeys, Policy)> {
        Ok((load_keys(&self.key)?, load_policy(self.policy.as_deref())?.unwrap_or_default()))
    }

    /// Connects to nothing yet.
    pub fn client(&self, usage: &Usage) -> Result<Arc<Client>> {
        let (keys, policy) = self.load()?;
        let lease = Lease { host_storage: usage.host_storage, ..Lease::default() };
        let options = Options { user: usage.user.clone(), lease, clock: usage.clock };
        let client = Client::new(self.url.clone(), keys, policy, options);
        client.on_detour(|error| {
            let message = format!("one replica is passed over, and is sent nothing: {error}");
            log::warn("replica_passed_over", message);
        });
        client.on_notice(log::notice);
        Ok(client)
    }
}

#[derive(clap::Args)]
pub struct Usage {
    /// Each user has a prompt cache of its own
    #[arg(long, value_name = "NAME", default_value = DEFAULT_USER, value_parser = user_name)]
    user: String,
    /// Let the sealed prompt cache leave the VM, so that it outlives a restart
    #[arg(long)]
    host_storage: bool,
    /// Stream one frame in each such interval, to hide the timing of tokens, such as 50ms
    #[arg(long, value_name = "INTERVAL", value_parser = clock)]
    clock: Option<Duration>,
}

pub fn user_name(text: &str) -> Result<String, String> {
    match text.len() {
        1..=MAX_USER_BYTES => Ok(text.into()),
        _ => Err(format!("a user's name has 1 to {MAX_USER_BYTES} bytes")),
    }
}

fn clock(text: &str) -> Result<Duration, &'static str> {
    let Span(interval) = text.parse()?;
    (5..=1000)
        .contains(&interval.as_millis())
        .then_some(interval)
        .ok_or("expected an interval from 5ms to 1s")
}
