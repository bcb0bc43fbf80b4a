//! The life of the KV key.

use anchorite_client::Lease;
use anchorite_host::{
    files::{self, Readers},
    note,
};
use anchorite_protocol::KeyStatus;
use anyhow::Result;

use crate::connect::Target;

#[derive(clap::Subcommand)]
pub enum KeyCommand {
    /// Show whether the cell holds the key, and what it has sealed
    #[command(
        after_help = "Example:\n  anchorite key status llm.example.com --key tenant.key --policy policy.toml"
    )]
    Status(Arguments),
    /// Wipe the key in the cell now, and delete the stored blocks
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
        let (keys, mut cell) = arguments.target.attested().await?;
        let (done, status) = match self {
            Self::Status(_) => ("", cell.key_status(&keys).await?),
            Self::Forget(_) => (
                "The key is wiped, and the stored blocks are deleted.\n",
                cell.forget_key(&keys).await?,
            ),
            Self::Rotate(_) => {
                let host_storage = cell.key_status(&keys).await?.host_storage;
                let rotated = keys.rotated();
                files::replace(&arguments.target.key, &rotated.expose_file(), Readers::Owner)?;
                // The old blocks are unreadable now, so failing to delete them only wastes space.
                if let Err(error) = cell.forget_key(&rotated).await {
                    note!("warning: {error}");
                }
                let status =
                    cell.lend_key(&rotated, Lease { host_storage, ..Lease::default() }).await?;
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
