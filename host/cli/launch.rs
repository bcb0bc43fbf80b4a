use std::path::PathBuf;

use anchorite_host::{Mode, config::Config};
use anchorite_tenant::say;
use anchorite_vm::PciAddress;
use anyhow::{Result, ensure};
use serde_json::json;

use crate::serve::Serve;

/// Run the appliance in a VM: SEV-SNP, TDX, or emulation for the simulated platform
#[derive(clap::Args)]
#[command(after_help = "Example:\n  anchorite launch --image image --config anchorite.toml")]
pub struct Launch {
    /// The folder that `anchorite image build` wrote. Without it, serves the guest in the config's `[remote]`
    #[arg(long, value_name = "DIR")]
    image: Option<PathBuf>,
    #[command(flatten)]
    serve: Serve,
    /// The GPU to pass through, in place of the config's `vm.gpu`
    #[arg(long, value_name = "PCI_ADDRESS", requires = "image")]
    gpu: Option<PciAddress>,
    /// Print QEMU's command line, and start nothing
    #[arg(long, conflicts_with = "write_policy", requires = "image")]
    dry_run: bool,
}

impl Launch {
    pub async fn run(self) -> Result<()> {
        let mut config = Config::load(&self.serve.config)?;
        config.vm.gpu = self.gpu.or(config.vm.gpu);
        let Some(image) = &self.image else {
            ensure!(
                config.remote.is_some(),
                "give --image, or name a guest in the config's `[remote]`"
            );
            return self.serve.serve(config, Mode::Remote).await;
        };
        if !self.dry_run {
            return self.serve.serve(config, Mode::Vm(image)).await;
        }
        let words = config.vm_plan(image, config.listen)?.command(3, &[4, 5])?;
        if self.serve.json {
            say!("{}", json!({"command": words}));
        } else {
            say!("{}", for_a_shell(&words));
        }
        Ok(())
    }
}

/// One option to a line.
fn for_a_shell(words: &[String]) -> String {
    let plain = |c: char| c.is_ascii_alphanumeric() || "-_=,.:/".contains(c);
    let spaced = words.iter().map(|word| {
        let gap = if word.starts_with('-') { " \\\n  " } else { " " };
        match !word.is_empty() && word.chars().all(plain) {
            true => format!("{gap}{word}"),
            false => format!("{gap}'{}'", word.replace('\'', r"'\''")),
        }
    });
    spaced.collect::<String>().trim_start().into()
}
