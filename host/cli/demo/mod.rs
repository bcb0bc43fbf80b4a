//! `demo`: the real appliance on the simulated platform.

pub mod appliance;
mod tour;

use std::path::PathBuf;

use anchorite_files::note;
use anchorite_protocol::{Isolation, Precision};
use anchorite_tenant::{connect::SIMULATED_WARNING, say};
use anyhow::Result;
use appliance::{DEFAULT_MODEL, DemoAppliance, DemoPlan, Hardware};
use serde_json::json;

const DEFAULT_EMBEDDER: &str = "sentence-transformers/all-MiniLM-L6-v2";

#[derive(clap::Args)]
pub struct Demo {
    /// A Hugging Face id or a folder. May be repeated
    #[arg(long, value_name = "ID_OR_DIR", default_values = [DEFAULT_MODEL, DEFAULT_EMBEDDER])]
    model: Vec<String>,
    /// How the weights are stored: bf16, q8 or q4
    #[arg(long, default_value = "bf16")]
    precision: Precision,
    #[command(flatten)]
    hardware: Hardware,
    /// How many tenants to start
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=500))]
    tenants: u16,
    /// Keep keys, policy and sealed blocks here, so that a second run has the same tenants and cache
    #[arg(long)]
    dir: Option<PathBuf>,
    /// End after the tour
    #[arg(long)]
    once: bool,
    /// Skip the tour, take free ports, and print one line of JSON when ready
    #[arg(long)]
    json: bool,
}

impl Demo {
    pub async fn run(self) -> Result<()> {
        let Self { model, precision, hardware, tenants, dir, once, json } = self;
        let plan = DemoPlan {
            models: model,
            precision,
            hardware,
            tenants,
            isolation: Isolation::Process,
            dir,
            usual_ports: !json,
            read_in_step: true,
        };
        plan.perform(!once, async |demo: &DemoAppliance| {
            if !json {
                return tour::give(demo, once).await;
            }
            note!("{SIMULATED_WARNING}");
            say!("{}", demo.to_json());
            Ok(())
        })
        .await
    }
}

impl DemoAppliance {
    fn to_json(&self) -> serde_json::Value {
        let tenants = self.tenants.iter().map(|tenant| {
            json!({
                "name": tenant.name, "id": tenant.id, "key_file": tenant.key_file.to_string_lossy(),
                "base_url": tenant.base_url, "api_key": tenant.api_key, "page": tenant.page,
                "direct_url": format!("https://{}:{}/v1", tenant.id.server_name(), self.booted.address.port()),
            })
        });
        json!({
            "endpoint": self.endpoint.to_string(), "policy": self.policy_file.to_string_lossy(),
            "model": self.booted.models[0].name, "models": self.booted.models,
            "tenants": tenants.collect::<Vec<_>>(),
        })
    }
}
