//! `anchorite serve` in a folder of its own.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    sync::Arc,
};

use anchorite_client::{
    Adapter, Attested, Client, Endpoint, Lease, Options, Policy, TenantKeys, Unverified,
};
use anchorite_files::Readers;
use anchorite_loader::testing;
use anchorite_protocol::{KeyFile, PublicKey};
use anchorite_simulator::Simulator;
use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{PROGRAM, anchorite, processes, until};

#[derive(Clone)]
pub struct Plan {
    /// Config lines that stand before the tenants.
    pub settings: String,
    /// The config lines of each tenant. `None` has a key file, but is not on the roster.
    pub tenants: Vec<Option<&'static str>>,
    /// A command that the appliance is run under.
    pub wrapper: &'static [&'static str],
    pub platform: &'static str,
}

impl Default for Plan {
    fn default() -> Self {
        Self {
            settings: String::new(),
            tenants: vec![Some(""); 2],
            wrapper: &[],
            platform: "simulated",
        }
    }
}

pub struct Rig {
    pub plan: Plan,
    pub folder: TempDir,
    pub port: u16,
    pub ready: Value,
    server: Option<Child>,
}

impl Rig {
    pub fn new(settings: &str) -> Self {
        Self::from(Plan { settings: settings.into(), ..Plan::default() })
    }

    pub fn from(plan: Plan) -> Self {
        let mut rig = Self::prepare(plan);
        rig.start();
        rig
    }

    /// Writes the model, keys and config, and starts nothing.
    pub fn prepare(plan: Plan) -> Self {
        let rig = Self {
            plan,
            folder: TempDir::new().unwrap(),
            port: 0,
            ready: Value::Null,
            server: None,
        };
        // `endless` needs the long context: a fast processor fills 4,096 tokens in seconds.
        let mut config = testing::tiny_config();
        config["max_position_embeddings"] = 16384.into();
        testing::write_folder(rig.path("tiny"), &testing::random_model(&config, 1, "BF16", 1))
            .unwrap();
        for tenant in 0..rig.plan.tenants.len() {
            let (path, keys) = (rig.path(&format!("{tenant}.key")), TenantKeys::generate());
            anchorite_files::create(&path, &keys.expose_file(), Readers::Owner).unwrap();
        }
        rig.write_config();
        rig
    }

    /// From the next start on, it also serves the models `embedder` and `reranker`.
    pub fn add_encoders(&mut self) {
        let embedder = testing::random_encoder(&testing::tiny_encoder_config(), 2);
        self.add_model("embedder", &testing::with_pooling(embedder, "mean"));
        self.plan.settings += "aliases = ['text-embedding-3-small']\n";
        self.add_model("reranker", &testing::random_encoder(&testing::tiny_reranker_config(), 3));
    }

    pub fn add_model(&mut self, name: &str, files: &testing::Files) {
        testing::write_folder(self.path(name), files).unwrap();
        self.plan.settings += &format!("\n[[models]]\nsource = '{name}'\n");
    }

    pub fn with_encoders(plan: Plan) -> Self {
        let mut rig = Self::prepare(plan);
        rig.add_encoders();
        rig.start();
        rig
    }

    /// Another appliance with this one's model, tenants and simulated root. It is not yet started.
    pub fn replica(&self) -> Self {
        let replica = Self::prepare(self.plan.clone());
        let keys = (0..self.plan.tenants.len()).map(|tenant| format!("{tenant}.key"));
        for name in keys.chain(["simulator.key".into()]) {
            fs::copy(self.path(&name), replica.path(&name)).unwrap();
        }
        replica
    }

    pub fn write_config(&self) {
        let Plan { settings, tenants, platform, .. } = &self.plan;
        let mut config = format!(
            "platform = '{platform}'\nmodel = 'tiny'\nlisten = '127.0.0.1:{}'\n{settings}\n",
            self.port
        );
        for (tenant, lines) in
            tenants.iter().enumerate().filter_map(|(n, lines)| Some((n, (*lines)?)))
        {
            let key = self.public_key(tenant);
            config += &format!("[[tenant]]\nname = 't{tenant}'\npublic_key = '{key}'\n{lines}\n");
        }
        fs::write(self.path("anchorite.toml"), config).unwrap();
    }

    /// A second start takes the port of the first.
    pub fn start(&mut self) {
        self.write_config();
        let serve = [
            PROGRAM,
            "serve",
            "--config",
            "anchorite.toml",
            "--json",
            "--write-policy",
            "policy.toml",
        ];
        let words = [self.plan.wrapper, &serve].concat();
        let log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(&self.folder).stdout(Stdio::piped()).stderr(log);
        let server = self.server.insert(command.spawn().unwrap());
        let line = BufReader::new(server.stdout.take().unwrap()).lines().next();
        self.ready =
            serde_json::from_str(&line.unwrap_or_else(|| panic!("{}", self.log())).unwrap())
                .unwrap();
        self.port =
            self.ready["endpoint"].as_str().unwrap().rsplit(':').next().unwrap().parse().unwrap();
    }

    pub async fn stop(&mut self, signal: Signal) {
        let status = self.end(signal).await;
        assert_eq!(status.success(), signal != Signal::KILL, "{}", self.log());
    }

    /// For a stop that may fail.
    pub async fn end(&mut self, signal: Signal) -> ExitStatus {
        let family = processes::family(self.pid());
        processes::send(self.pid(), signal);
        until("every process ends", || {
            !family.iter().any(|process| processes::is_alive(process.pid))
        })
        .await;
        self.server.take().unwrap().wait().unwrap()
    }

    pub async fn restart(&mut self) {
        self.stop(Signal::TERM).await;
        self.start();
    }

    /// Has the appliance read the plan's tenants again.
    pub async fn reload(&self) {
        self.write_config();
        let reloads = || self.log().matches("are reloaded").count();
        let before = reloads();
        processes::send(self.pid(), Signal::HUP);
        until("the reload", || reloads() > before).await;
    }

    /// This tenant's part of `status --json`.
    pub fn status(&self, tenant: usize) -> Value {
        let output = anchorite(self.folder.path(), "status --config anchorite.toml --json");
        let status: Value = serde_json::from_slice(&output.stdout).unwrap();
        let mut tenants = status["tenants"].as_array().unwrap().iter();
        tenants.find(|row| row["name"] == format!("t{tenant}")).unwrap().clone()
    }

    pub fn pid(&self) -> u32 {
        self.server.as_ref().unwrap().id()
    }

    /// The live process of this role, and of this tenant if the role has one.
    pub fn process(&self, role: &str, tenant: Option<usize>) -> Option<u32> {
        let id = tenant
            .map(|tenant| format!(" {}", self.public_key(tenant).tenant_id()))
            .unwrap_or_default();
        let mut family = processes::family(self.pid()).into_iter();
        family
            .find(|process| process.command == format!("anchorite {role}{id}"))
            .map(|process| process.pid)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.path("log")).unwrap()
    }

    pub fn keys(&self, tenant: usize) -> TenantKeys {
        TenantKeys::from_file(&fs::read(self.path(&format!("{tenant}.key"))).unwrap()).unwrap()
    }

    /// Also of a root that is in a token.
    pub fn public_key(&self, tenant: usize) -> PublicKey {
        KeyFile::parse(&fs::read(self.path(&format!("{tenant}.key"))).unwrap())
            .unwrap()
            .public_key()
    }

    pub fn simulator(&self) -> Simulator {
        Simulator::from_file(&fs::read(self.path("simulator.key")).unwrap()).unwrap()
    }

    pub fn policy(&self) -> Policy {
        Policy::from_file(&fs::read(self.path("policy.toml")).unwrap()).unwrap()
    }

    /// Changes the policy that the appliance wrote, until the next start.
    pub fn edit_policy(&self, from: &str, to: &str) {
        let policy = fs::read_to_string(self.path("policy.toml")).unwrap();
        assert!(policy.contains(from), "{policy}");
        fs::write(self.path("policy.toml"), policy.replace(from, to)).unwrap();
    }

    pub fn accept_pooled(&self) {
        self.edit_policy("\nisolation = [", "\nisolation = ['pooled', ");
    }

    pub fn endpoint(&self) -> Endpoint {
        format!("127.0.0.1:{}", self.port).parse().unwrap()
    }

    /// The arguments that aim a tenant's command at this appliance.
    pub fn target(&self, tenant: usize) -> String {
        format!("{} --key {tenant}.key --policy policy.toml", self.endpoint())
    }

    pub fn client(&self, tenant: usize) -> Arc<Client> {
        self.client_with(
            tenant,
            Options {
                lease: Lease { host_storage: true, ..Lease::default() },
                ..Options::default()
            },
        )
    }

    /// As `client`, with the adapter in each of these folders under that folder's name.
    pub fn client_with_adapters(&self, tenant: usize, names: &[&str]) -> Arc<Client> {
        let client = self.client(tenant);
        for name in names {
            client.add_adapter(name, Adapter::open(self.path(name)).unwrap()).unwrap();
        }
        client
    }

    pub fn client_with(&self, tenant: usize, options: Options) -> Arc<Client> {
        Client::new(self.endpoint(), self.keys(tenant), self.policy(), options)
    }

    pub async fn attested(&self, tenant: usize) -> Result<Attested, anchorite_client::Error> {
        let keys = self.keys(tenant);
        Unverified::connect(&self.endpoint(), keys.tenant_id())
            .await?
            .verify(&keys, &self.policy())
            .await
    }

    /// The files of the block store, in order of name.
    pub fn stored(&self) -> Vec<PathBuf> {
        let entries = |folder: PathBuf| {
            fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path())
        };
        let mut files: Vec<_> = entries(self.path("blocks")).flat_map(entries).collect();
        files.sort();
        files
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if let Some(mut server) = self.server.take() {
            let _ = (server.kill(), server.wait());
            if std::thread::panicking() {
                eprintln!("The appliance said:\n{}", self.log());
            }
        }
    }
}
