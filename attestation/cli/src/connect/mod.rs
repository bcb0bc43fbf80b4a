//! The arguments of every command that talks to an appliance.

pub mod adapters;
pub mod log;
pub mod visit;

use std::{
    env,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anchorite_client::{
    Client, DEFAULT_USER, Endpoint, Lease, Notice, Options, Policy, TenantKeys,
};
use anchorite_files as files;
use anchorite_protocol::MAX_USER_BYTES;
use anchorite_text::Span;
use anyhow::{Result, anyhow, ensure};

use crate::keys::{load_keys, saved_list};

pub const SIMULATED_WARNING: &str =
    "warning: the platform is SIMULATED, so nothing is hidden from this appliance's operator";

/// Every command obeys this one. Only a gateway obeys `HTTPS_PROXY`, which is often set where the
/// appliance is not behind that proxy.
const EGRESS_VARIABLE: &str = "ANCHORITE_HTTPS_PROXY";

#[derive(clap::Args)]
pub struct Target {
    /// The appliance, such as https://llm.example.com:8443. ANCHORITE_HTTPS_PROXY names an egress proxy
    #[arg(value_parser = endpoint)]
    pub url: Endpoint,
    /// The tenant's key file, or a credential
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    /// What to trust. The default policy trusts no measurement
    #[arg(long, value_name = "FILE")]
    pub policy: Option<PathBuf>,
}

pub fn load_policy(path: Option<&Path>) -> Result<Option<Policy>> {
    path.map(|path| files::parse(path, Policy::from_file)).transpose()
}

pub fn endpoint(text: &str) -> Result<Endpoint, String> {
    let endpoint: Endpoint = text.parse()?;
    match env::var_os(EGRESS_VARIABLE).filter(|proxy| !proxy.is_empty()) {
        Some(proxy) => endpoint
            .through(&proxy.to_string_lossy())
            .map_err(|error| format!("{EGRESS_VARIABLE}: {error}")),
        None => Ok(endpoint),
    }
}

impl Target {
    pub fn policy(&self) -> Result<Policy> {
        Ok(load_policy(self.policy.as_deref())?.unwrap_or_default())
    }

    /// Connects to nothing yet.
    pub fn client(&self, usage: &Usage) -> Result<Arc<Client>> {
        self.client_at(self.url.clone(), load_keys(&self.key)?, usage)
    }

    /// As [`Self::client`], through `HTTPS_PROXY` unless `NO_PROXY` names the appliance.
    pub fn gateway_client(&self, keys: TenantKeys, usage: &Usage) -> Result<Arc<Client>> {
        let endpoint = self.url.clone().through_environment();
        self.client_at(endpoint.map_err(|error| anyhow!("HTTPS_PROXY: {error}"))?, keys, usage)
    }

    pub fn client_at(
        &self,
        endpoint: Endpoint,
        keys: TenantKeys,
        usage: &Usage,
    ) -> Result<Arc<Client>> {
        ensure!(
            keys.lends_key() || !usage.host_storage,
            "--host-storage needs a KV key, and a member has none"
        );
        let lease = Lease { host_storage: usage.host_storage, ..Lease::default() };
        let options = Options { user: user_for(&keys, &usage.user)?, lease, clock: usage.clock };
        let (key_file, root) = (self.key.clone(), keys.public_key());
        let client = Client::new(endpoint, keys, self.policy()?, options);
        client.on_detour(|error| {
            let message = format!("one replica is passed over, and is sent nothing: {error}");
            log::warn("replica_passed_over", message);
        });
        client.on_notice(move |notice| match notice {
            Notice::AccessList(list) => saved_list::save_or_warn(&key_file, &root, list),
            other => log::notice(other),
        });
        Ok(client)
    }
}

#[derive(clap::Args)]
pub struct Usage {
    /// Each user has a prompt cache of its own. A member is always itself
    #[arg(long, value_name = "NAME", default_value = DEFAULT_USER, value_parser = user_name)]
    pub user: String,
    /// Let the sealed prompt cache leave the VM, so that it outlives a restart
    #[arg(long)]
    pub host_storage: bool,
    /// Stream one frame in each such interval, to hide the timing of tokens, such as 50ms
    #[arg(long, value_name = "INTERVAL", value_parser = clock)]
    pub clock: Option<Duration>,
}

/// The user that `--user` comes to with these keys.
pub fn user_for(keys: &TenantKeys, given: &str) -> Result<String> {
    let Some(member) = keys.credential().filter(|_| !keys.lends_key()) else {
        return Ok(given.into());
    };
    ensure!(
        [DEFAULT_USER, &member.user].contains(&given),
        "this is a member's credential, which speaks only for its own user; leave out --user"
    );
    Ok(member.user.clone())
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
