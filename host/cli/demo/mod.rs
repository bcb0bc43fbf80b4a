//! The real appliance on the simulated platform, with a proxy for each tenant in this process.

mod tour;

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    sync::Arc,
};

use anchorite_client::{Client, Endpoint, Lease, Options, Policy, Proxy, TenantKeys};
use anchorite_host::{
    Appliance, Booted,
    config::{Config, StoreConfig},
    files::{self, Readers},
    note,
};
use anchorite_protocol::{Device, Precision, TenantId};
use anchorite_verify::policy_template;
use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::{
    connect::{SIMULATED_WARNING, load_keys},
    proxy::follow_key_file,
    serve::policy_seed,
    signals::Stop,
};

const APPLIANCE_PORT: u16 = 8443;
const FIRST_PROXY_PORT: u16 = 8080;

#[derive(clap::Args)]
pub struct Demo {
    /// A Hugging Face id or a folder
    #[arg(long, value_name = "ID_OR_DIR", default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    model: String,
    /// How the weights are stored: bf16, q8 or q4
    #[arg(long, default_value = "bf16")]
    precision: Precision,
    /// What the engines compute on
    #[arg(long, default_value = "cpu")]
    device: Device,
    /// How many tenants to start
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=500))]
    tenants: u16,
    /// Keep keys, policy and sealed blocks here, so that a second run has the same tenants and cache
    #[arg(long)]
    dir: Option<PathBuf>,
    /// End after the tour
    #[arg(long)]
    once: bool,
    /// Skip the tour, take free ports, and print one line of JSON when ready
    #[arg(long)]
    json: bool,
}

struct Tenant {
    name: String,
    id: TenantId,
    key_file: PathBuf,
    client: Arc<Client>,
    base_url: String,
    api_key: String,
}

/// A demo that is ready.
struct Stage {
    booted: Booted,
    endpoint: Endpoint,
    policy_file: PathBuf,
    tenants: Vec<Tenant>,
}

impl Demo {
    pub async fn run(self) -> Result<()> {
        ensure!(self.device == Device::Cpu, "this build has no CUDA backend; use --device cpu");
        let mut stop = Stop::listen()?;
        let scratch;
        let folder = match &self.dir {
            Some(folder) => std::path::absolute(folder)?,
            None => {
                scratch = tempfile::Builder::new().prefix("anchorite-demo-").tempdir()?;
                scratch.path().into()
            }
        };
        let config = self.config(&folder)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, self.port(APPLIANCE_PORT)))
            .or_else(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)))
            .context("cannot listen on loopback")?;
        let Some(started) = stop.or(Appliance::start(&config, listener)).await else {
            return Ok(());
        };
        let (mut appliance, booted) = started?;

        let serving = async {
            let stage = self.stage(&config, &folder, booted).await?;
            if self.json {
                note!("{SIMULATED_WARNING}");
                say!("{}", stage.to_json());
            } else {
                tour::give(&stage, self.once).await?;
            }
            if self.once { Ok(()) } else { Err(appliance.failure().await) }
        };
        let outcome = stop.or(serving).await;
        stop.or(appliance.stop()).await;
        outcome.unwrap_or(Ok(()))
    }

    /// The usual port if it is free. Zero takes any.
    fn port(&self, usual: u16) -> u16 {
        if self.json { 0 } else { usual }
    }

    fn config(&self, folder: &Path) -> Result<Config> {
        let mut text = String::from("platform = 'simulated'\nmodel = 'set below'\n");
        for number in 1..=self.tenants {
            let name = format!("tenant-{number}");
            let path = key_file(folder, &name);
            files::create_once(
                &path,
                || TenantKeys::generate().expose_file().to_string(),
                Readers::Owner,
            )?;
            text += &format!(
                "[[tenant]]\nname = '{name}'\npublic_key = '{}'\n",
                load_keys(&path)?.public_key()
            );
        }
        ensure!(!self.model.trim().is_empty(), "--model is empty");
        Ok(Config {
            model: self.model.trim().into(),
            precision: Some(self.precision),
            simulator: Some(folder.join("simulator.key")),
            store: Some(StoreConfig::Folder(folder.join("blocks"))),
            ..Config::from_file(text.as_bytes())?
        })
    }

    async fn stage(&self, config: &Config, folder: &Path, booted: Booted) -> Result<Stage> {
        let endpoint: Endpoint = booted.address.to_string().parse().map_err(anyhow::Error::msg)?;
        let policy_file = folder.join("policy.toml");
        let policy = policy_template(&policy_seed(&booted)?);
        if fs::read(&policy_file).is_ok_and(|earlier| earlier != policy.as_bytes()) {
            let aside = policy_file.with_extension("toml.old");
            fs::rename(&policy_file, &aside)?;
            note!("The demo needs another policy. The earlier one is now {}.", aside.display());
        }
        files::replace(&policy_file, &policy, Readers::Anyone)?;

        let mut tenants = Vec::new();
        for (port, tenant) in (FIRST_PROXY_PORT..).zip(&config.tenants) {
            let key_file = key_file(folder, &tenant.name);
            let lease = Lease { host_storage: self.dir.is_some(), ..Lease::default() };
            let options = Options { lease, ..Options::default() };
            let client = Client::new(
                endpoint.clone(),
                load_keys(&key_file)?,
                Policy::from_file(policy.as_bytes())?,
                options,
            );
            follow_key_file(&client, key_file.clone());
            let bind = |port| Proxy::bind((Ipv4Addr::LOCALHOST, port).into(), None);
            let proxy = match bind(self.port(port)).await {
                Ok(proxy) => proxy,
                Err(_) => bind(0).await.context("cannot listen on loopback")?,
            };
            let (base_url, api_key) = (proxy.base_url(), proxy.api_key().into());
            tokio::spawn(proxy.serve(client.clone()));
            tenants.push(Tenant {
                name: tenant.name.clone(),
                id: tenant.id(),
                key_file,
                client,
                base_url,
                api_key,
            });
        }
        Ok(Stage { booted, endpoint, policy_file, tenants })
    }
}

fn key_file(folder: &Path, tenant: &str) -> PathBuf {
    folder.join(format!("{tenant}.key"))
}

impl Stage {
    fn to_json(&self) -> serde_json::Value {
        let tenants = self.tenants.iter().map(|tenant| {
            json!({
                "name": tenant.name, "id": tenant.id, "key_file": tenant.key_file.to_string_lossy(),
                "base_url": tenant.base_url, "api_key": tenant.api_key,
                "direct_url": format!("https://{}:{}/v1", tenant.id.server_name(), self.booted.address.port()),
            })
        });
        json!({
            "endpoint": self.endpoint.to_string(), "policy": self.policy_file.to_string_lossy(),
            "model": self.booted.model_name, "tenants": tenants.collect::<Vec<_>>(),
        })
    }
}
