use anchorite_host::{
    admin::{self, Reply, Request},
    status::{Pool, Status, Tier},
};
use anchorite_tenant::{say, table};
use anchorite_wire::status::EngineState;
use anyhow::{Result, bail};
use bytesize::ByteSize;

use crate::tenant::ConfigFile;

#[derive(clap::Args)]
pub struct ShowStatus {
    #[command(flatten)]
    file: ConfigFile,
    /// Print JSON, with usage and refusals too
    #[arg(long)]
    json: bool,
}

impl ShowStatus {
    pub async fn run(self) -> Result<()> {
        match admin::ask(&self.file.config, Request::Status).await? {
            Some(Reply::Status(status)) if self.json => say!("{}", serde_json::to_string(&status)?),
            Some(Reply::Status(status)) => print(&status)?,
            Some(_) => bail!("the appliance gave no status"),
            None => {
                bail!("no appliance runs with {}", self.file.config.display())
            }
        }
        Ok(())
    }
}

fn print(status: &Status) -> Result<()> {
    let uptime = anchorite_text::Span(std::time::Duration::from_secs(status.uptime_seconds));
    say!(
        "Anchorite {} is {}. Model: {}. Up for {uptime}.",
        status.release,
        status.phase,
        if status.models.len() > 1 { status.models.join(", ") } else { status.model.clone() }
    );
    if let Some(cause) = &status.cannot_attest {
        say!("It cannot attest, and so takes no traffic from a balancer: {cause}.");
    }
    let pool =
        |pool: Pool| format!("{} of {} leased, {} awaited", pool.leased, pool.size, pool.waiting);
    say!("Engines: {}. Pooled lanes: {}.\n", pool(status.engines), pool(status.pooled_lanes));
    let tier = |tier: Tier| format!("{} of {}", ByteSize(tier.bytes), ByteSize(tier.quota_bytes));
    table::print(
        [
            "TENANT",
            "CELL",
            "ENGINE",
            "CONNECTIONS",
            "RUNNING",
            "QUEUED",
            "LIVE KV",
            "SEALED IN GUEST",
            "SEALED IN STORE",
        ],
        status.tenants.iter().map(|tenant| {
            let cell = match (tenant.suspended, tenant.cell) {
                (true, true) => "draining",
                (true, false) => "suspended",
                (false, true) => "up",
                (false, false) => "-",
            };
            let (engine, live) = match tenant.engine {
                EngineState::None => ("-", "-".into()),
                EngineState::Waiting => ("waiting", "-".into()),
                EngineState::Leased => {
                    ("leased", format!("up to {}", ByteSize(tenant.cache.live_quota_bytes)))
                }
            };
            [
                tenant.name.clone(),
                cell.into(),
                engine.into(),
                tenant.connections.to_string(),
                tenant.running.to_string(),
                tenant.queued.to_string(),
                live,
                tier(tenant.cache.sealed_memory),
                tier(tenant.cache.host_storage),
            ]
        }),
    )
}
