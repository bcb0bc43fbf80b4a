mod listen;
mod receipts;
mod reload;

use std::{convert::Infallible, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anchorite_client::{Client, Error, Proxy, VerifiedBoot};
use anchorite_files::one_line;
use anchorite_text::parse_address;
use anyhow::{Context, Result};
use serde_json::json;
use tokio::time;

use self::{
    listen::{API_KEY_VARIABLE, Listen},
    receipts::Folder,
    reload::PolicyFile,
};
use crate::{
    connect::{Target, Usage, load_keys, log},
    say,
    signals::Stop,
};

const QUOTA_PAUSE: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct RunProxy {
    #[command(flatten)]
    target: Option<Target>,
    #[command(flatten)]
    usage: Usage,
    /// A loopback address, or unix:PATH. Clients need the API key in ANCHORITE_PROXY_KEY, or the one that is printed
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: Listen,
    /// Answer to these names in `Host`, besides addresses and localhost, and refuse all others
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Also offer /metrics and /healthz, and nothing else, on this address, such as 0.0.0.0:9465
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    monitor: Option<SocketAddr>,
    /// Keep a signed receipt of every answer in this folder, for `receipt check`
    #[arg(long, value_name = "DIR")]
    receipts: Option<PathBuf>,
    /// Beside each receipt, keep the request and the reply, in the clear
    #[arg(long, requires = "receipts")]
    keep_texts: bool,
    /// Start nothing, and exit with 0 if a proxy is serving at --listen
    #[arg(long, conflicts_with_all = ["url", "key", "policy", "receipts", "json"])]
    probe: bool,
    /// When ready, print one line of JSON
    #[arg(long)]
    json: bool,
}

impl RunProxy {
    pub async fn run(self) -> Result<()> {
        let Some(target) = &self.target else { return self.listen.probe().await };
        let (mut stop, policy) = (Stop::listen()?, PolicyFile::watch(target.policy.as_deref())?);
        let work = async {
            let client = target.client(&self.usage)?;
            follow_key_file(&client, target.key.clone());
            tokio::select! {
                failure = self.serve(target, &client) => failure,
                never = policy.follow(&client) => Ok(never),
            }
        };
        stop.or(work).await.transpose().map(drop)
    }

    async fn serve(&self, target: &Target, client: &Arc<Client>) -> Result<Infallible> {
        let given = listen::given_key();
        let mut proxy = self.listen.bind(given.clone()).await?;
        let monitor = self.configure(&mut proxy).await?;
        let boot = verify_within_quota(client).await?;
        let (model, made_key) =
            (&boot.claims().model.name, given.is_none().then(|| proxy.api_key()));
        let listed = boot
            .appraisal()
            .all_claims()
            .iter()
            .flat_map(|claims| &claims.models)
            .map(|it| &*it.name)
            .collect::<Vec<_>>();
        let models = if listed.is_empty() { vec![&**model] } else { listed };
        if self.json {
            let socket = self.listen.socket().map(|path| path.to_string_lossy());
            let ready = json!({
                "base_url": proxy.base_url(), "api_key": made_key, "model": model, "models": models,
                "socket": socket, "monitor": monitor,
            });
            say!("{ready}");
        } else {
            say!("Verified {}, which serves {}.", target.url, models.join(", "));
            if let Some(socket) = self.listen.socket() {
                say!("Connect through the Unix socket {}, with:", socket.display());
            }
            say!("OPENAI_BASE_URL={}", proxy.base_url());
            say!("OPENAI_API_KEY={}", made_key.unwrap_or(&format!("${API_KEY_VARIABLE}")));
        }
        Ok(proxy.serve(client.clone()).await)
    }

    /// Returns the monitor's address.
    async fn configure(&self, proxy: &mut Proxy) -> Result<Option<SocketAddr>> {
        proxy.on_warning(|code, message| log::warn(code, message));
        for name in &self.allow_host {
            proxy.allow_host(name).with_context(|| format!("--allow-host {name}"))?;
        }
        if let Some(path) = &self.receipts {
            let folder = Folder::open(path, self.keep_texts)?;
            proxy.keep_receipts_any(move |record, request, reply| {
                Ok(folder.keep(record, request, reply).map_err(|error| one_line(&error))?)
            });
        }
        let Some(address) = self.monitor else { return Ok(None) };
        let bound = proxy.bind_monitor(address).await;
        bound.map(Some).with_context(|| format!("cannot listen on {address}"))
    }
}

/// The tenant's other clients may be using all of a quota, which is no reason not to start.
async fn verify_within_quota(client: &Client) -> Result<Arc<VerifiedBoot>, Error> {
    loop {
        match client.verify().await {
            Err(error @ Error::Status { status: 429, .. }) => {
                log::warn("start_delayed", format_args!("waiting to start: {error}"));
                time::sleep(QUOTA_PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}

/// After `key rotate`, a running proxy must not lend the old key again.
pub fn follow_key_file(client: &Arc<Client>, path: PathBuf) {
    // A pipe cannot be read twice.
    client.follow_keys(move || path.is_file().then(|| load_keys(&path).ok())?);
}
