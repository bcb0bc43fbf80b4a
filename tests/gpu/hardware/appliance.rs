//! `anchorite serve`, with a client for each tenant.

use std::{
    ffi::OsString,
    fs::{self, File},
    process::Stdio,
    sync::Arc,
};

use anchorite_client::{Call, Client, Error, Options, Policy, TenantKeys};
use anyhow::{Result, bail};
use http_body_util::BodyExt;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Child,
};

use crate::{Bench, last_lines};

#[derive(Clone, Copy)]
pub enum On {
    Cpu,
    Emulator,
    Device,
}

pub struct Plan<'a> {
    pub on: On,
    pub model: &'a str,
    pub settings: &'a str,
    /// Each tenant's isolation level.
    pub tenants: &'a [&'a str],
    /// Sandbox layers to leave off.
    pub skip: &'a [&'a str],
    /// A command that the appliance is run under.
    pub wrapper: &'a [OsString],
}

impl Plan<'_> {
    pub fn tiny(on: On) -> Self {
        Self { on, model: "tiny", settings: "", tenants: &["process"], skip: &[], wrapper: &[] }
    }

    fn config(&self, bench: &Bench, keys: &[TenantKeys]) -> String {
        // The report says which layers this kernel grants, so none is required.
        let mut config = format!(
            "platform = 'simulated'\nlisten = '127.0.0.1:0'\nmodel = '../{}'\nmodel_name = 'random'\n\
             require_sandbox = []\nskip_sandbox = {:?}\nattest_gpu = false\nquota.kv_memory = '{}'\n\
             quota.concurrent_requests = 64\n{}\n",
            self.model,
            self.skip,
            if self.model.starts_with("tiny") || bench.card.emulated { "16MiB" } else { "1GiB" },
            self.settings
        );
        let emulator = json!([bench.bundle.join("emulator")]);
        config += &match self.on {
            On::Cpu => String::new(),
            On::Emulator => {
                format!("device = 'cuda'\ngpu.libraries = {emulator}\ngpu.root = '.'\n")
            }
            On::Device => format!("device = 'cuda'\ngpu.uuid = '{}'\n", bench.card.uuid()),
        };
        for (number, (level, keys)) in self.tenants.iter().zip(keys).enumerate() {
            config += &format!(
                "[[tenant]]\nname = 't{number}'\npublic_key = '{}'\nisolation = '{level}'\n\
                 wipe_delay = '5m'\n",
                keys.public_key()
            );
        }
        config
    }

    pub async fn serve(&self, bench: &Bench) -> Result<Appliance> {
        let folder = TempDir::new_in(&bench.scratch)?;
        let path = |name| folder.path().join(name);
        let keys: Vec<_> = self.tenants.iter().map(|_| TenantKeys::generate()).collect();
        fs::write(path("anchorite.toml"), self.config(bench, &keys))?;
        let words = [self.wrapper, &[bench.bundle.join("anchorite").into()]].concat();
        let mut command = bench.command(&words[0]);
        command.args(&words[1..]).args(["serve", "--config", "anchorite.toml", "--json"]);
        command.args(["--write-policy", "policy.toml"]).current_dir(&folder);
        let mut process =
            command.stdout(Stdio::piped()).stderr(File::create(path("log"))?).spawn()?;
        let mut lines = BufReader::new(process.stdout.take().expect("it is piped")).lines();
        let Some(ready) = lines.next_line().await? else {
            bail!("the appliance did not start: {}", last_lines(&fs::read_to_string(path("log"))?))
        };
        let ready: Value = serde_json::from_str(&ready)?;

        let policy = fs::read_to_string(path("policy.toml"))?;
        let relax = |line: &str| match line.split_once(" = ") {
            Some((key @ ("allow_unattested" | "allow_shared_weights"), _)) => {
                format!("{key} = true\n")
            }
            Some(("isolation", _)) => "isolation = ['process', 'pooled']\n".into(),
            Some(("sandbox", _)) => "sandbox = []\n".into(),
            _ => format!("{line}\n"),
        };
        let policy: String = policy.lines().map(relax).collect();
        let client = |keys| {
            let endpoint = ready["endpoint"].as_str().unwrap_or_default().parse();
            let policy = Policy::from_file(policy.as_bytes())?;
            Ok(Client::new(endpoint.map_err(anyhow::Error::msg)?, keys, policy, Options::default()))
        };
        let clients = keys.into_iter().map(client).collect::<Result<_>>()?;
        Ok(Appliance { process, folder, ready, clients })
    }
}

pub struct Appliance {
    process: Child,
    folder: TempDir,
    pub ready: Value,
    pub clients: Vec<Arc<Client>>,
}

impl Appliance {
    /// The first tenant's greedy reply: each token's bytes and log probability.
    pub async fn ask(&self, content: &str) -> Result<Vec<(Value, f64)>> {
        let request = json!({
            "model": "random", "messages": [{"role": "user", "content": content}],
            "temperature": 0, "max_tokens": 8, "ignore_eos": true, "logprobs": true,
        });
        let response = self.clients[0].send(&Call::post("/v1/chat/completions", &request)).await?;
        let body = Error::unless_success(response).await?.into_body().collect().await?.to_bytes();
        let reply: Value = serde_json::from_slice(&body)?;
        let tokens = reply["choices"][0]["logprobs"]["content"].as_array().into_iter().flatten();
        let token = |it: &Value| (it["bytes"].clone(), it["logprob"].as_f64().unwrap_or(f64::NAN));
        Ok(tokens.map(token).collect())
    }

    /// Returns once the device's memory is free again. It is an error if any process failed.
    pub async fn stop(mut self) -> Result<()> {
        if let Some(pid) = self.process.id().and_then(|pid| Pid::from_raw(pid as i32)) {
            kill_process(pid, Signal::TERM)?;
        }
        let status = self.process.wait().await?;
        let log = fs::read_to_string(self.folder.path().join("log"))?;
        if !status.success() || log.contains(" engine ") {
            bail!("the appliance had a fault ({status}): {}", last_lines(&log));
        }
        Ok(())
    }
}
