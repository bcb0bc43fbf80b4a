use std::path::PathBuf;

use anchorite_host::config::{Config, Platform};
use anchorite_tenant::say;
use anchorite_vm::{Host, PciAddress, Settings, Status, snp_platform_status};
use anyhow::Result;
use serde_json::json;

/// Check that this host can run `launch`, and say how to fix each gap
#[derive(clap::Args)]
#[command(after_help = "Example:\n  anchorite doctor --config anchorite.toml")]
pub struct Doctor {
    /// The config to check for. Without one: a confidential VM with the default settings
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The GPU to pass through, in place of the config's `vm.gpu`
    #[arg(long, value_name = "PCI_ADDRESS")]
    gpu: Option<PciAddress>,
    /// Print the findings as JSON
    #[arg(long)]
    json: bool,
}

impl Doctor {
    pub fn run(self) -> Result<bool> {
        let config = self.config.as_deref().map(Config::load).transpose()?;
        let simulated = config.as_ref().is_some_and(|config| config.platform != Platform::Hardware);
        let mut settings =
            config.map_or_else(Settings::default, |config| config.vm.under(&config.folder));
        settings.gpu = self.gpu.or(settings.gpu);
        let (machine, findings) =
            Host::default().examine(&settings, simulated, snp_platform_status);
        let ready = findings.iter().all(|finding| finding.status != Status::Failed);
        if self.json {
            say!("{}", json!({"ready": ready, "machine": machine, "checks": findings}));
            return Ok(ready);
        }
        for finding in &findings {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Unknown => "unknown",
                Status::Warning => "warning",
                Status::Failed => "FAILED",
            };
            say!("{status:<8} {:<14} {}", finding.check, finding.found);
            if let Some(fix) = &finding.fix {
                say!("{:<23} fix: {fix}", "");
            }
        }
        if machine.is_confidential() {
            say!("The checks for {machine} have not been run on hardware.");
        }
        say!("This host is {} for {machine}.", if ready { "ready" } else { "not ready" });
        Ok(ready)
    }
}
