use std::path::PathBuf;

use anchorite_host::config::LauncherKey;
use anchorite_tenant::say;
use anyhow::Result;

/// Make the disk from which a rented VM learns its launcher's key
#[derive(clap::Args)]
#[command(after_help = "Example:\n  anchorite key-disk --key launcher.key --out key-disk.tar.gz")]
pub struct KeyDisk {
    /// The launcher's key file. It is made if it is not there
    #[arg(long, value_name = "FILE")]
    key: PathBuf,
    /// The file to make, packed as Google imports it. An existing one is never replaced
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
}

impl KeyDisk {
    pub fn run(self) -> Result<()> {
        LauncherKey::create_once(&self.key)?;
        anchorite_image::pack_secret_disk(&LauncherKey::load(&self.key)?.disk(), &self.out)?;
        say!("Wrote {}. It is as secret as {}.", self.out.display(), self.key.display());
        Ok(())
    }
}
