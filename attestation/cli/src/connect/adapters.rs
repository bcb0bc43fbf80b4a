//! The adapters that a command offers.

use std::path::PathBuf;

use anchorite_client::{Adapter, Client, Error};
use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{log, user_name};

#[derive(clap::Args)]
pub struct Adapters {
    /// Offer a LoRA adapter, as PEFT saves it, as the model NAME. It can be given more than once
    #[arg(long = "adapter", value_name = "NAME=DIR", value_parser = pair::<PathBuf>)]
    folders: Vec<(String, PathBuf)>,
    /// The model that an adapter runs on [default: the only chat model, or the one that its config names]
    #[arg(long = "adapter-base", value_name = "NAME=MODEL", value_parser = pair::<String>)]
    bases: Vec<(String, String)>,
}

/// An adapter's name, and something about it.
pub fn pair<T: for<'a> From<&'a str>>(text: &str) -> Result<(String, T), &'static str> {
    let parts = text.split_once('=').map(|(name, value)| (name.trim(), value.trim()));
    let parts = parts.filter(|(name, value)| !name.is_empty() && !value.is_empty());
    parts
        .map(|(name, value)| (name.into(), value.into()))
        .ok_or("expected the adapter's name, `=` and a value")
}

impl Adapters {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.folders.iter().map(|(name, _)| &**name)
    }

    /// `users` limits some of them, each to a list with commas.
    pub fn add_to(&self, client: &Client, users: &[(String, String)]) -> Result<()> {
        for (flag, settings) in [("--adapter-base", &self.bases[..]), ("--adapter-users", users)] {
            if let Some((name, _)) =
                settings.iter().find(|it| self.names().all(|name| name != it.0))
            {
                bail!("{flag} names `{name}`, and no --adapter does");
            }
        }
        for (name, folder) in &self.folders {
            ensure!(
                self.names().filter(|it| it == name).count() == 1,
                "two adapters are named `{name}`"
            );
            let about = || format!("--adapter {name}");
            let mut adapter = Adapter::open(folder).with_context(about)?;
            if let Some((_, base)) = self.bases.iter().rfind(|it| it.0 == *name) {
                adapter = adapter.on_model(base);
            }
            let listed = users.iter().filter(|it| it.0 == *name).flat_map(|it| it.1.split(','));
            let listed: Result<Vec<_>, _> = listed.map(|user| user_name(user.trim())).collect();
            let listed = listed.map_err(|cause| anyhow!("--adapter-users {name}: {cause}"))?;
            let adapter = if listed.is_empty() { adapter } else { adapter.only_for(listed) };
            client.add_adapter(name, adapter).with_context(about)?;
        }
        Ok(())
    }

    pub async fn check(&self, client: &Client) -> Result<()> {
        for name in self.names() {
            match client.check_adapter(name).await {
                Ok(()) => {}
                // The tenant's other clients may be using all of a quota, which is no reason not to start.
                Err(error @ Error::Status { status: 429, .. }) => log::warn(
                    "adapter_unchecked",
                    format_args!("--adapter {name} is not yet checked: {error}"),
                ),
                Err(Error::Status { status: 404, .. }) => {
                    bail!("the appliance's release is too old to take adapters")
                }
                Err(error @ Error::AdapterBase(_)) => {
                    bail!("--adapter {name}: {error}; use --adapter-base {name}=MODEL")
                }
                Err(error) => return Err(error).context(format!("--adapter {name}")),
            }
        }
        Ok(())
    }
}
