//! A simulated appliance, with a proxy for each tenant in this process.

use std::{
    fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    sync::Arc,
};

use anchorite_client::{Client, Endpoint, Lease, Options, Policy, Proxy, TenantKeys};
use anchorite_files::{self as files, Readers, note};
use anchorite_host::{
    Appliance, Booted,
    config::{Config, GpuConfig, ModelConfig, StoreConfig, Weights},
};
use anchorite_protocol::{Device, Isolation, Precision, TenantId};
use anchorite_tenant::{
    keys::{follow_key_file, load_keys},
    signals::Stop,
};
use anchorite_verify::PolicySeed;
use anyhow::{Context, Result, ensure};

use crate::serve::policy_seed;

const APPLIANCE_PORT: u16 = 8443;
const FIRST_PROXY_PORT: u16 = 8080;

pub const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

const UNATTESTED_GPU: &str = "warning: the GPU is not attested here, and the policy allows that";

#[derive(Clone, Copy, clap::Args)]
pub struct Hardware {
    /// What the engines compute on: cpu or cuda. LD_LIBRARY_PATH can lead to NVIDIA's libraries
    #[arg(long, default_value = "cpu")]
    pub device: Device,
    /// With cuda, keep one copy of the weights for all engines, and not one for each
    #[arg(long)]
    pub shared_weights: bool,
    /// In bf16, round the first model's inputs to BF16 too. Prompts are then much faster with AVX-512
    #[arg(long)]
    pub bf16_inputs: bool,
}

/// What to start.
pub struct DemoPlan {
    pub models: Vec<String>,
    pub precision: Precision,
    pub hardware: Hardware,
    pub tenants: u16,
    pub isolation: Isolation,
    /// Keeps keys, policy and sealed blocks. Without it nothing outlives the run.
    pub dir: Option<PathBuf>,
    pub usual_ports: bool,
    pub read_in_step: bool,
}

pub struct Tenant {
    pub name: String,
    pub id: TenantId,
    pub key_file: PathBuf,
    pub client: Arc<Client>,
    pub base_url: String,
    pub api_key: String,
    /// A link with the key in it.
    pub page: String,
}

/// An appliance that is ready.
pub struct DemoAppliance {
    pub booted: Booted,
    pub endpoint: Endpoint,
    pub policy_file: PathBuf,
    pub tenants: Vec<Tenant>,
}

impl DemoPlan {
    /// Starts everything, runs `show`, and stops in order: at once, or on a signal if it `keeps_serving`.
    pub async fn perform(
        self,
        keeps_serving: bool,
        show: impl AsyncFnOnce(&DemoAppliance) -> Result<()>,
    ) -> Result<()> {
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
            show(&self.demo(&config, &folder, booted).await?).await?;
            if keeps_serving { Err(appliance.failure().await) } else { Ok(()) }
        };
        let outcome = stop.or(serving).await;
        stop.or(appliance.stop()).await;
        outcome.unwrap_or(Ok(()))
    }

    /// The usual port if it is free. Zero takes any.
    fn port(&self, usual: u16) -> u16 {
        if self.usual_ports { usual } else { 0 }
    }

    fn config(&self, folder: &Path) -> Result<Config> {
        let Hardware { device, shared_weights, bf16_inputs } = self.hardware;
        ensure!(device == Device::Cuda || !shared_weights, "--shared-weights needs --device cuda");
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
            text += &format!("isolation = '{}'\n", self.isolation);
            if device == Device::Cuda {
                // An engine takes seconds to start there.
                text += "wipe_delay = '1m'\n";
            }
        }
        ensure!(self.models.iter().all(|model| !model.trim().is_empty()), "--model is empty");
        let model = |(index, source): (usize, &String)| ModelConfig {
            source: source.trim().into(),
            bf16_inputs: bf16_inputs && index == 0,
            ..ModelConfig::default()
        };
        Ok(Config {
            model: None,
            models: self.models.iter().enumerate().map(model).collect(),
            precision: Some(self.precision),
            device: Some(device),
            gpu: GpuConfig {
                weights: shared_weights.then_some(Weights::Shared),
                ..GpuConfig::default()
            },
            // Only a confidential VM can attest a real GPU.
            attest_gpu: Some(false),
            read_in_step: Some(self.read_in_step),
            simulator: Some(folder.join("simulator.key")),
            store: Some(StoreConfig::Folder(folder.join("blocks"))),
            ..Config::from_file(text.as_bytes())?
        })
    }

    async fn demo(&self, config: &Config, folder: &Path, booted: Booted) -> Result<DemoAppliance> {
        let endpoint: Endpoint = booted.address.to_string().parse().map_err(anyhow::Error::msg)?;
        let policy_file = folder.join("policy.toml");
        let seed = PolicySeed {
            allow_pooled: self.isolation == Isolation::Pooled,
            allow_unattested_gpu: config.on_gpu(),
            allow_shared_weights: self.hardware.shared_weights,
            ..policy_seed(&booted)?
        };
        let policy = crate::serve::policy_for_simulator(&seed, config);
        if config.on_gpu() {
            note!("{UNATTESTED_GPU}");
        }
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
            let (base_url, api_key) = (proxy.base_url(), proxy.api_key().to_owned());
            let page = format!("{}#key={api_key}", proxy.page_url().unwrap_or_default());
            tokio::spawn(proxy.serve(client.clone()));
            tenants.push(Tenant {
                name: tenant.name.clone(),
                id: tenant.id(),
                key_file,
                client,
                base_url,
                api_key,
                page,
            });
        }
        Ok(DemoAppliance { booted, endpoint, policy_file, tenants })
    }
}

fn key_file(folder: &Path, tenant: &str) -> PathBuf {
    folder.join(format!("{tenant}.key"))
}
