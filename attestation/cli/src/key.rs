//! The life of the KV key.

use anchorite_client::{Attested, Error, Lease, Policy, Replicas, TenantKeys};
use anchorite_files::{self as files, Readers, note};
use anchorite_protocol::KeyStatus;
use anyhow::{Context, Result, ensure};

use crate::{
    connect::{Target, log::warn_of_weaknesses},
    say,
};

#[derive(clap::Subcommand)]
pub enum KeyCommand {
    /// Show whether the cell holds the key, and what it has sealed
    #[command(
        after_help = "Example:\n  anchorite key status llm.example.com --key tenant.key --policy policy.toml"
    )]
    Status(Arguments),
    /// Wipe the key in every replica now, and delete the stored blocks
    #[command(
        after_help = "Example:\n  anchorite key forget llm.example.com --key tenant.key --policy policy.toml"
    )]
    Forget(Arguments),
    /// Put a new KV key in the key file. The tenant id stays, and the old cache becomes unreadable
    #[command(
        after_help = "Example:\n  anchorite key rotate llm.example.com --key tenant.key --policy policy.toml"
    )]
    Rotate(Arguments),
}

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    target: Target,
    /// Print the key's status as JSON
    #[arg(long)]
    json: bool,
}

impl KeyCommand {
    pub async fn run(self) -> Result<()> {
        let (Self::Status(arguments) | Self::Forget(arguments) | Self::Rotate(arguments)) = &self;
        let (target, (keys, policy)) = (&arguments.target, arguments.target.load()?);
        let (done, status) = match self {
            Self::Status(_) => {
                let mut cell = Visit::new(target, &keys, &policy).first_trusted().await?;
                ("", cell.key_status(&keys).await?)
            }
            Self::Forget(_) => {
                let status = forget(Visit::new(target, &keys, &policy)).await?;
                ("The key is wiped, and the stored blocks are deleted.\n", status)
            }
            Self::Rotate(_) => {
                // First, so that no appliance can stop a rotation.
                let (path, keys) = (&target.key, keys.rotated());
                ensure!(
                    path.is_file(),
                    "{} is not a file, so it cannot keep a new key",
                    path.display()
                );
                files::replace(path, &keys.expose_file(), Readers::Owner)?;
                let status = replace_key(Visit::new(target, &keys, &policy)).await.context(
                    "the key file has a new KV key, so replace any copies of it; \
                     but it was not lent, and the appliance may keep the old key or its blocks",
                )?;
                ("The key file has a new KV key. Replace any copies of it.\n", status)
            }
        };
        if arguments.json {
            say!("{}", serde_json::to_string(&status)?);
        } else {
            say!("{done}{}", describe(&status));
        }
        Ok(())
    }
}

/// No miss is harmless. A replica that is refused today may have been lent the key before, and one
/// that has suspended the tenant keeps its blocks.
async fn forget(mut visit: Visit<'_>) -> Result<KeyStatus> {
    let mut cell = visit.first_trusted().await.context("nothing was wiped or deleted")?;
    let status = cell.forget_key(visit.keys).await.inspect_err(|error| visit.miss(error));
    visit.forget_in_the_rest().await;
    status
        .ok()
        .filter(|_| visit.missed.is_empty())
        .context("a replica may still hold the key or its blocks; try again, or use `key rotate`")
}

async fn replace_key(mut visit: Visit<'_>) -> Result<KeyStatus, Error> {
    let (mut cell, keys) = (visit.first_trusted().await?, visit.keys);
    let lent = async {
        let lease = Lease::default().joining(&cell.key_status(keys).await?);
        if let Err(error) = cell.forget_key(keys).await {
            visit.miss(&error);
        }
        cell.lend_key(keys, lease).await
    };
    let lent = lent.await;
    visit.forget_in_the_rest().await;
    if lent.is_ok() && !visit.missed.is_empty() {
        note!("warning: a replica may keep the old key until its lease ends, and its blocks");
    }
    lent
}

/// Goes through the replicas, and warns of each that it misses.
struct Visit<'a> {
    replicas: Replicas<'a>,
    keys: &'a TenantKeys,
    missed: Vec<String>,
}

impl<'a> Visit<'a> {
    fn new(target: &'a Target, keys: &'a TenantKeys, policy: &'a Policy) -> Self {
        Self { replicas: Replicas::new(&target.url, keys, policy), keys, missed: Vec::new() }
    }

    /// The replica that a proxy would use.
    async fn first_trusted(&mut self) -> Result<Attested, Error> {
        let mut errors = Vec::new();
        while let Some(replica) = self.replicas.next().await {
            match replica {
                Ok(cell) => {
                    errors.iter().for_each(|error| self.miss(error));
                    warn_of_weaknesses(cell.boot());
                    return Ok(cell);
                }
                Err(error) => errors.push(error),
            }
        }
        let main = errors.remove(errors.iter().position(Error::is_distrust).unwrap_or(0));
        self.missed.push(main.to_string());
        errors.iter().for_each(|error| self.miss(error));
        Err(main)
    }

    async fn forget_in_the_rest(&mut self) {
        while let Some(replica) = self.replicas.next().await {
            if let Err(error) = async { replica?.forget_key(self.keys).await }.await {
                self.miss(&error);
            }
        }
    }

    /// Refused replicas come once each. One that is down fails alike under each of its names.
    fn miss(&mut self, error: &Error) {
        let message = error.to_string();
        if error.is_distrust() || !self.missed.contains(&message) {
            note!("warning: a replica is passed over: {message}");
            self.missed.push(message);
        }
    }
}

fn describe(status: &KeyStatus) -> String {
    let key = match status.expires_in_seconds {
        Some(seconds) => format!("lent, for {seconds} more seconds"),
        None => "not lent; the cell uses a random one that ends with it".into(),
    };
    let blocks = status.blocks;
    format!(
        "key:          {key}\nhost storage: {}\n\
         blocks:       {} sealed, {} restored, {} missed, {} rejected, {} store failures",
        if status.host_storage { "on" } else { "off" },
        blocks.sealed,
        blocks.restored,
        blocks.missed,
        blocks.rejected,
        blocks.store_failures,
    )
}
