use std::path::PathBuf;

use anchorite_files::{self as files, Readers, one_line};
use anchorite_host::{
    Booted, BootedModel, Ending, Mode, Operator,
    config::{Config, Quotas},
    log::Code,
};
use anchorite_tenant::{connect::SIMULATED_WARNING, say, signals::Stop};
use anchorite_verify::{PolicySeed, simulator_policy};
use anyhow::{Context, Result, anyhow};
use serde_json::json;

#[derive(clap::Args)]
pub struct Serve {
    /// The config file. SIGHUP reads its tenants again
    #[arg(long, value_name = "FILE")]
    pub config: PathBuf,
    /// On the simulated platform, write a policy that accepts this appliance
    #[arg(long, value_name = "FILE")]
    write_policy: Option<PathBuf>,
    /// When ready, print one line of JSON
    #[arg(long)]
    pub json: bool,
}

/// The policy for a simulated boot. A real one's comes from its image, never from its operator.
pub fn policy_seed(booted: &Booted) -> Result<PolicySeed> {
    let simulator =
        booted.simulator.as_ref().context("only a simulated appliance can write its own policy")?;
    Ok(PolicySeed {
        simulated_root: Some(simulator.root()),
        measurements: vec![simulator.measurement()],
        model_digests: booted.models.iter().map(|model| model.digest).collect(),
        ..PolicySeed::default()
    })
}

/// A policy that accepts the terms of each tenant in `config`, and that every release reads.
pub fn policy_for_simulator(seed: &PolicySeed, config: &Config) -> String {
    let terms = config.tenants.iter().map(|tenant| tenant.entry(&Quotas::default()).terms);
    simulator_policy(seed, terms.map(|terms| (terms.wipe_delay(), terms.traffic_shaping)))
}

impl Serve {
    pub async fn run(self) -> Result<()> {
        self.serve(Config::load(&self.config)?, Mode::Processes).await
    }

    pub async fn serve(&self, config: Config, mode: Mode<'_>) -> Result<()> {
        let (mut stop, mut operator) = (Stop::listen()?, Operator::open(&self.config, config)?);
        let (outcome, ending) = match stop.or(operator.start(mode)).await {
            Some(Ok((mut appliance, booted))) => {
                let serving = async {
                    self.announce(&operator.config, &booted)?;
                    Err(operator.run(&mut appliance).await)
                };
                let outcome = stop.or(serving).await.unwrap_or(Ok(()));
                // A second signal kills the guest.
                (outcome, stop.or(operator.stop(appliance)).await.unwrap_or(Ending::CutShort))
            }
            // A guest that never became ready owes no statement, unless it has begun to give them.
            Some(Err(error)) => (Err(error), Ending::InOrder),
            None => (Ok(()), Ending::InOrder),
        };
        match (outcome, operator.close(ending)) {
            (Err(cause), Err(loss)) => Err(anyhow!("{}; {loss}", one_line(&cause))),
            (outcome, closed) => outcome.and(closed),
        }
    }

    fn announce(&self, config: &Config, booted: &Booted) -> Result<()> {
        if let Some(path) = &self.write_policy {
            let policy = policy_for_simulator(&policy_seed(booted)?, config);
            files::replace(path, &policy, Readers::Anyone)?;
        }
        if booted.simulator.is_some() {
            Code::Simulated.log(SIMULATED_WARNING.trim_start_matches("warning: "));
        }
        let (Booted { address, models, sandbox, simulator }, names) =
            (booted, booted.model_names());
        Code::Ready.log(format_args!("serving {names} on {address}"));
        let root = simulator.as_ref().map(|simulator| simulator.root());
        let measurement =
            simulator.as_ref().map(|simulator| simulator.measurement().launch_digest());
        if self.json {
            let ready = json!({
                "endpoint": format!("https://{address}"), "model": models[0].name, "model_digest": models[0].digest,
                "models": models,
                "sandbox": sandbox, "simulated_root": root, "measurement": measurement,
            });
            say!("{ready}");
            return Ok(());
        }
        for BootedModel { name, precision, digest, .. } in models {
            let name = if models.len() > 1 { format!(" {name}") } else { String::new() };
            say!("model digest:   {digest} ({precision}){name}");
        }
        say!(
            "sandbox:        {}",
            sandbox.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
        );
        if let Some((root, measurement)) = root.zip(measurement) {
            say!("simulated root: {root}\nmeasurement:    {measurement}");
        }
        for tenant in &config.tenants {
            say!("tenant:         {} {}", tenant.id(), tenant.name);
        }
        say!("Serving {names} on https://{address}");
        Ok(())
    }
}
