//! `anchorite proxy`, and an application that calls it.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
};

use serde_json::Value;

use super::{PROGRAM, Rig};

pub struct RunningProxy {
    process: Child,
    pub address: String,
    pub api_key: String,
    pub ready: Value,
}

impl RunningProxy {
    /// Runs in the rig's folder, and logs to `proxy.log` there. The arguments are split at spaces.
    pub async fn start(rig: &Rig, arguments: &str) -> Self {
        Self::start_with(rig, &format!("{arguments} --listen 127.0.0.1:0"), &[]).await
    }

    pub async fn start_with(rig: &Rig, arguments: &str, variables: &[(&str, &str)]) -> Self {
        let mut process = Command::new(PROGRAM)
            .current_dir(&rig.folder)
            .args(format!("proxy {arguments} --json").split(' '))
            .env_remove("ANCHORITE_PROXY_KEY")
            .envs(variables.iter().copied())
            .stdout(Stdio::piped())
            .stderr(File::create(rig.path("proxy.log")).unwrap())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let line = tokio::task::spawn_blocking(move || lines.next()).await.unwrap();
        let ready: Value = serde_json::from_str(&line.expect("it started").unwrap()).unwrap();
        let address = ready["base_url"].as_str().unwrap().split('/').nth(2).unwrap().into();
        let given = variables.iter().find(|(name, _)| *name == "ANCHORITE_PROXY_KEY");
        let api_key =
            ready["api_key"].as_str().or(given.map(|(_, key)| *key)).unwrap_or_default().into();
        Self { process, address, api_key, ready }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    pub fn post(&self, path: &str, request: &Value) -> reqwest::RequestBuilder {
        let http = reqwest::Client::builder().no_proxy().build().unwrap();
        let url = format!("http://{}{path}", self.address);
        http.post(url).bearer_auth(&self.api_key).body(request.to_string())
    }
}

impl Drop for RunningProxy {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}
