//! The life of the KV key.

use std::path::Path;

use anchorite_client::{Error, Lease};
use anchorite_files::{self as files, Readers, note};
use anchorite_protocol::{Identity, KeyFile, KeyStatus, KvKey, KvKeySource};
use anyhow::{Context, Result, bail, ensure};

use crate::{
    connect::{Target, visit::Visit},
    keys::{self, load_keys, load_signing_keys},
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
        let (target, rotates) = (&arguments.target, matches!(self, Self::Rotate(_)));
        let policy = target.policy()?;
        if rotates {
            // First, so that no appliance can stop a rotation.
            rotate_file(&target.key)?;
        }
        let keys = if rotates { load_keys(&target.key) } else { load_signing_keys(&target.key) }?;
        ensure!(
            keys.lends_key(),
            "the key routes need the root or a gateway's credential, and --key is a member's"
        );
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

fn rotate_file(path: &Path) -> Result<()> {
    let KeyFile { identity, kv_key, .. } = keys::read(path)?;
    if matches!(&identity, Identity::Held(keys) if keys.credential().is_some()) {
        bail!(
            "the KV key is replaced in the root's file, from which gateways are then issued anew"
        );
    } else if matches!(kv_key, Some(KvKeySource::Command(_))) {
        bail!("the KV key comes from a command; replace it at its source, then run `key forget`");
    }
    ensure!(path.is_file(), "{} is not a file, so it cannot keep a new key", path.display());
    let rotated = KeyFile::new(identity, Some(KvKeySource::Held(KvKey::generate())));
    files::replace(path, &rotated.expose(), Readers::Owner)
}

/// No miss is harmless. A replica that is refused today may have been lent the key before, and one
/// that has suspended the tenant keeps its blocks.
async fn forget(mut visit: Visit<'_>) -> Result<KeyStatus> {
    let mut cell = visit.first_trusted().await.context("nothing was wiped or deleted")?;
    let status = cell.forget_key(visit.keys).await.inspect_err(|error| visit.miss(error));
    forget_in_the_rest(&mut visit).await;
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
    forget_in_the_rest(&mut visit).await;
    if lent.is_ok() && !visit.missed.is_empty() {
        note!("warning: a replica may keep the old key until its lease ends, and its blocks");
    }
    lent
}

async fn forget_in_the_rest(visit: &mut Visit<'_>) {
    let keys = visit.keys;
    visit.the_rest(async |cell| cell.forget_key(keys).await).await;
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
