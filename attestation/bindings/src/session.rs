//! One client, set up as the proxy's would be.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use anchorite_client::{Adapter, Client, DEFAULT_USER, Error};
use anchorite_tenant::{
    connect::{Target, Usage, endpoint, user_name},
    evidence,
    keys::follow_key_file,
};
use anyhow::{Context, anyhow};
use serde::Deserialize;

use crate::{Failure, parse};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    url: String,
    key: PathBuf,
    policy: PathBuf,
    user: Option<String>,
    #[serde(default, alias = "hostStorage")]
    host_storage: bool,
    #[serde(alias = "clockMs")]
    clock_ms: Option<u64>,
    #[serde(default)]
    adapters: BTreeMap<String, PathBuf>,
    #[serde(default, alias = "adapterBases")]
    adapter_bases: BTreeMap<String, String>,
}

#[derive(Clone)]
pub struct Session {
    pub(crate) client: Arc<Client>,
    adapters: Arc<[String]>,
}

impl Session {
    /// Reads the files, and connects to nothing yet.
    pub fn open(settings: &str) -> Result<Self, Failure> {
        Ok(Self::with(parse(settings)?)?)
    }

    fn with(mut settings: Settings) -> anyhow::Result<Self> {
        let url =
            endpoint(&settings.url).map_err(|cause| anyhow!("the appliance's address: {cause}"))?;
        let user = user_name(settings.user.as_deref().unwrap_or(DEFAULT_USER))
            .map_err(anyhow::Error::msg)?;
        anyhow::ensure!(
            settings.clock_ms.is_none_or(|it| (5..=1000).contains(&it)),
            "the clock must be from 5 to 1000 ms"
        );
        let (host_storage, clock) =
            (settings.host_storage, settings.clock_ms.map(Duration::from_millis));
        // The application may change its folder.
        let target =
            Target { url, key: std::path::absolute(settings.key)?, policy: Some(settings.policy) };
        let client = target.client(&Usage { user, host_storage, clock })?;
        // Other clients of the tenant may be at work, and this one may not live long.
        client.join_lease();
        follow_key_file(&client, target.key);
        for (name, folder) in &settings.adapters {
            let add = |adapter| {
                client.add_adapter(
                    name,
                    settings
                        .adapter_bases
                        .remove(name)
                        .into_iter()
                        .fold(adapter, Adapter::on_model),
                )
            };
            Adapter::open(folder).and_then(add).with_context(|| format!("the adapter {name}"))?;
        }
        if let Some(name) = settings.adapter_bases.keys().next() {
            anyhow::bail!("a base is given for `{name}`, and no adapter has that name");
        }
        Ok(Self { client, adapters: settings.adapters.into_keys().collect() })
    }

    /// Also has the cell check each adapter. Returns what `anchorite verify --json` prints.
    pub async fn verify(self, save_evidence: Option<PathBuf>) -> Result<String, Failure> {
        let boot = self.client.verify().await?;
        for name in self.adapters.iter() {
            self.client.check_adapter(name).await.map_err(|error| match error {
                Error::Status { status: ..429, .. } | Error::AdapterBase(_) => {
                    anyhow!("the adapter {name}: {error}").into()
                }
                _ => Failure::from(error),
            })?;
        }
        save_evidence.map(|folder| evidence::save(boot.attestation(), &folder)).transpose()?;
        Ok(boot.appraisal().to_json().to_string())
    }
}
