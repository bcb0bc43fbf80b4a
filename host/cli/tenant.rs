//! Changes the tenants in the config file, and in the appliance if one runs with it.

use std::path::PathBuf;

use anchorite_files::{note, one_line};
use anchorite_host::{
    admin::{self, Change, Reply, Request},
    config::{Config, Editor},
};
use anchorite_protocol::{Isolation, PublicKey, TenantId, TrafficShaping};
use anchorite_tenant::{say, table};
use anchorite_text::Span;
use anyhow::{Context, Result, anyhow, bail};
use serde_json::json;

#[derive(clap::Args)]
pub struct ConfigFile {
    /// The appliance's config file
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
}

#[derive(clap::Args)]
pub struct Named {
    /// The tenant's name, or its id
    name: String,
    #[command(flatten)]
    file: ConfigFile,
}

#[derive(clap::Args)]
pub struct Add {
    /// For you alone. The guest never sees it
    name: String,
    /// What the tenant's `anchorite keygen` printed
    public_key: PublicKey,
    #[command(flatten)]
    file: ConfigFile,
    /// dedicated, mig, process or pooled [default: process]
    #[arg(long, value_name = "LEVEL")]
    isolation: Option<Isolation>,
    /// From 1s to 1h [default: 2s]
    #[arg(long, value_name = "DELAY")]
    wipe_delay: Option<Span>,
    /// fixed-size or none [default: fixed-size]
    #[arg(long, value_name = "KIND")]
    traffic_shaping: Option<TrafficShaping>,
    /// The name of a model that it may use. May be repeated [default: all]
    #[arg(long, value_name = "NAME")]
    model: Vec<String>,
    /// A quota of its own. May be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = setting)]
    quota: Vec<Setting>,
}

#[derive(clap::Subcommand)]
pub enum TenantCommand {
    /// Admit a tenant
    #[command(
        after_help = "Example:\n  anchorite tenant add acme PUBLIC_KEY --quota weight=2 --config anchorite.toml"
    )]
    Add(Add),
    /// Show the tenants and their quotas
    #[command(after_help = "Example:\n  anchorite tenant list --config anchorite.toml")]
    List {
        #[command(flatten)]
        file: ConfigFile,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Change a tenant's quotas
    #[command(
        after_help = "Example:\n  anchorite tenant quota acme kv_memory=4GiB weight=default --config anchorite.toml"
    )]
    Quota {
        #[command(flatten)]
        tenant: Named,
        /// The value `default` goes back to the shared quota
        #[arg(value_name = "KEY=VALUE", value_parser = setting, required = true)]
        quotas: Vec<Setting>,
    },
    /// Refuse a tenant's new requests, and keep its settings and stored cache
    #[command(after_help = "Example:\n  anchorite tenant suspend acme --config anchorite.toml")]
    Suspend(Named),
    /// Admit a suspended tenant again
    #[command(after_help = "Example:\n  anchorite tenant resume acme --config anchorite.toml")]
    Resume(Named),
    /// Take a tenant out of the config, and delete its stored cache
    #[command(after_help = "Example:\n  anchorite tenant remove acme --config anchorite.toml")]
    Remove(Named),
}

#[derive(Clone)]
pub struct Setting(String, Option<String>);

fn setting(text: &str) -> Result<Setting, &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE, such as weight=2")?;
    let value = Some(value.trim()).filter(|value| *value != "default");
    Ok(Setting(key.trim().replace('-', "_"), value.map(Into::into)))
}

fn set_quotas(editor: &mut Editor, index: usize, quotas: &[Setting]) -> Result<()> {
    quotas.iter().try_for_each(|Setting(key, value)| editor.set_quota(index, key, value.as_deref()))
}

impl TenantCommand {
    pub async fn run(self) -> Result<()> {
        match self {
            Self::Add(add) => add.run().await,
            Self::List { file, json } => list(&Config::load(&file.config)?, json),
            Self::Quota { tenant, quotas } => tenant
                .change("has its new quota", |editor, at| set_quotas(editor, at, &quotas))
                .await
                .map(drop),
            Self::Suspend(tenant) => tenant.suspend("is suspended", Some(true)).await,
            Self::Resume(tenant) => tenant.suspend("is admitted again", None).await,
            Self::Remove(tenant) => tenant.remove().await,
        }
    }
}

impl Add {
    async fn run(self) -> Result<()> {
        let mut editor = Editor::open(&self.file.config)?;
        let index = editor.add(&self.name, self.public_key)?;
        for (key, value) in [
            ("isolation", self.isolation.map(|level| level.to_string())),
            ("wipe_delay", self.wipe_delay.map(|delay| delay.to_string())),
            ("traffic_shaping", self.traffic_shaping.map(|kind| kind.to_string())),
        ] {
            editor.set(index, key, value.map(Into::into));
        }
        editor.set(index, "models", (!self.model.is_empty()).then(|| self.model.iter().collect()));
        set_quotas(&mut editor, index, &self.quota)?;
        let id = self.public_key.tenant_id();
        self.file
            .apply(&editor, id, &format!("{} is added, with the id {id}", self.name.trim()))
            .await
    }
}

impl Named {
    async fn change(
        &self,
        result: &str,
        edit: impl FnOnce(&mut Editor, usize) -> Result<()>,
    ) -> Result<(Editor, TenantId)> {
        let mut editor = Editor::open(&self.file.config)?;
        let (index, tenant) = editor.find(&self.name)?;
        let (id, result) = (tenant.id(), format!("{} {result}", tenant.name));
        edit(&mut editor, index)?;
        self.file.apply(&editor, id, &result).await?;
        Ok((editor, id))
    }

    async fn suspend(&self, result: &str, suspended: Option<bool>) -> Result<()> {
        let edit = |editor: &mut Editor, index| {
            editor.set(index, "suspended", suspended.map(Into::into));
            Ok(())
        };
        self.change(result, edit).await.map(drop)
    }

    async fn remove(&self) -> Result<()> {
        let edit = |editor: &mut Editor, index| {
            editor.remove(index);
            Ok(())
        };
        let (editor, id) = self.change("is removed", edit).await?;
        for other in editor.config.neighbours(&self.file.config) {
            if let Some(store) = other.store
                && let Ok(Some(Reply::Status(status))) =
                    admin::ask(&other.path, Request::Status).await
                && status.tenants.iter().any(|tenant| tenant.id == id)
            {
                note!(
                    "Its sealed blocks stay in {}, because the appliance of {} serves it from that \
                     folder too. They are deleted when it is removed there.",
                    store.join(id.to_string()).display(),
                    other.path.display()
                );
                return Ok(());
            }
        }
        // A running appliance has the store's credentials, which this shell may lack.
        let purged = match self.file.ask(Change::Purge(id)).await {
            Ok(None) => anchorite_host::purge(editor.config, id).await,
            outcome => outcome.map(drop),
        };
        purged.with_context(|| format!("its sealed blocks are still in the store, under {id}"))
    }
}

impl ConfigFile {
    /// The tenants that the guest refuses, or `None` if no appliance runs.
    async fn ask(&self, change: Change) -> Result<Option<Vec<(TenantId, String)>>> {
        match admin::ask(&self.config, Request::Change(change)).await? {
            None => Ok(None),
            Some(Reply::Done(refused)) => Ok(Some(refused)),
            Some(Reply::Failed(cause)) => bail!(cause),
            Some(Reply::Status(_)) => bail!("the appliance answered another question"),
        }
    }

    /// Either the file and the appliance both have the change, or neither has.
    async fn apply(&self, editor: &Editor, tenant: TenantId, result: &str) -> Result<()> {
        editor.save()?;
        let refusal = match self.ask(Change::Reload).await {
            Ok(Some(refused)) => {
                refused.into_iter().find(|(id, _)| *id == tenant).map(|(_, line)| line)
            }
            Ok(None) => {
                note!(
                    "No appliance runs with this config, so the change applies from its next start."
                );
                None
            }
            Err(error) => Some(one_line(&error)),
        };
        if let Some(cause) = refusal {
            editor.undo().context(cause.clone())?;
            let _ = self.ask(Change::Reload).await;
            return Err(anyhow!("{cause}; nothing is changed"));
        }
        say!("Tenant {result}.");
        Ok(())
    }
}

fn list(config: &Config, json: bool) -> Result<()> {
    let tenants = config.tenants.iter().map(|tenant| (tenant, tenant.entry(&config.quota)));
    if json {
        let tenants = tenants.map(|(tenant, entry)| {
            let mut quota = json!(entry.quota);
            quota["host_storage_bytes"] = tenant.host_storage_bytes(&config.quota).into();
            json!({
                "name": tenant.name, "id": tenant.id(), "public_key": tenant.public_key, "suspended": tenant.suspended,
                "isolation": entry.terms.isolation, "wipe_delay_ms": entry.terms.wipe_delay_ms,
                "traffic_shaping": entry.terms.traffic_shaping, "quota": quota, "models": tenant.models,
            })
        });
        say!("{}", json!({"tenants": tenants.collect::<Vec<_>>()}));
        return Ok(());
    }
    table::print(
        ["NAME", "ID", "STATE", "ISOLATION", "WEIGHT", "REQUESTS", "TOKENS/MIN", "KV MEMORY"],
        tenants.map(|(tenant, entry)| {
            [
                tenant.name.clone(),
                tenant.id().to_string(),
                if tenant.suspended { "suspended" } else { "active" }.into(),
                entry.terms.isolation.to_string(),
                entry.quota.weight.to_string(),
                entry.quota.concurrent_requests.to_string(),
                entry.quota.tokens_per_minute.map_or("no limit".into(), |limit| limit.to_string()),
                bytesize::ByteSize(entry.quota.kv_bytes).to_string(),
            ]
        }),
    )
}
