mod issuer;
mod listen;
mod oidc;
mod receipts;
mod reload;
mod tls;

use std::{convert::Infallible, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anchorite_client::{Client, Error, Proxy, VerifiedBoot};
use anchorite_files::one_line;
use anchorite_text::parse_address;
use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::time;

use self::{
    listen::{API_KEY_VARIABLE, Listen},
    oidc::Oidc,
    receipts::Folder,
    reload::PolicyFile,
};
use crate::{
    connect::{
        Target, Usage,
        adapters::{self, Adapters},
        log,
    },
    keys::{follow_key_file, load_keys},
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
    #[command(flatten)]
    adapters: Adapters,
    /// Offer an adapter only to these users, such as legal=ann,bob
    #[arg(long, value_name = "NAME=USERS", value_parser = adapters::pair::<String>)]
    adapter_users: Vec<(String, String)>,
    /// A loopback address, unix:PATH, or with TLS any address. Clients need a user's token, the API key in ANCHORITE_PROXY_KEY, or the one that is printed
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: Listen,
    /// Serve TLS with this PEM certificate chain. It is read again when it changes
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's PEM key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    oidc: Oidc,
    /// Let the web pages of these origins call the proxy, such as https://chat.example.com
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',')]
    allow_origin: Vec<String>,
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
    #[arg(long, conflicts_with_all = ["url", "key", "policy", "receipts", "json", "tls_cert"])]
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
            let client = self.client(target)?;
            self.adapters.add_to(&client, &self.adapter_users)?;
            follow_key_file(&client, target.key.clone());
            tokio::select! {
                failure = self.serve(target, &client) => failure,
                never = policy.follow(&client) => Ok(never),
            }
        };
        stop.or(work).await.transpose().map(drop)
    }

    fn client(&self, target: &Target) -> Result<Arc<Client>> {
        let (keys, signs_in) = (load_keys(&target.key)?, self.oidc.oidc_issuer.is_some());
        ensure!(
            keys.lends_key() || !signs_in,
            "--oidc-issuer needs a gateway's credential, and --key is a member's"
        );
        if signs_in || self.tls_cert.is_some() || (keys.lends_key() && keys.credential().is_some())
        {
            target.gateway_client(keys, &self.usage)
        } else {
            target.client_at(target.url.clone(), keys, &self.usage)
        }
    }

    async fn serve(&self, target: &Target, client: &Arc<Client>) -> Result<Infallible> {
        let given = listen::given_key();
        let tls = self.tls_cert.clone().zip(self.tls_key.clone());
        let tls = tls.map(|(chain, key)| tls::config(chain, key)).transpose()?;
        let mut proxy = self.listen.bind(tls, given.clone()).await?;
        let monitor = self.configure(&mut proxy).await?;
        let boot = verify_within_quota(client).await?;
        self.adapters.check(client).await?;
        let (model, has_key) = (&boot.claims().model.name, !proxy.api_key().is_empty());
        let made_key = (has_key && given.is_none()).then(|| proxy.api_key());
        let listed = boot
            .appraisal()
            .all_claims()
            .iter()
            .flat_map(|claims| &claims.models)
            .map(|it| &*it.name)
            .collect::<Vec<_>>();
        let mut models = if listed.is_empty() { vec![&**model] } else { listed };
        models.extend(self.adapters.names());
        let page = proxy.page_url();
        if self.json {
            let socket = self.listen.socket().map(|path| path.to_string_lossy());
            let ready = json!({
                "base_url": proxy.base_url(), "api_key": made_key, "model": model, "models": models,
                "socket": socket, "monitor": monitor, "page": page,
            });
            say!("{ready}");
        } else {
            say!("Verified {}, which serves {}.", target.url, models.join(", "));
            if let Some(socket) = self.listen.socket() {
                say!("Connect through the Unix socket {}, with:", socket.display());
            }
            // A key that was given is never printed, so the page asks for it.
            let key = made_key.map(|key| format!("#key={key}")).unwrap_or_default();
            if let Some(page) = page {
                say!("See the proof, and chat: {page}{key}");
            }
            say!("OPENAI_BASE_URL={}", proxy.base_url());
            match has_key {
                true => {
                    say!("OPENAI_API_KEY={}", made_key.unwrap_or(&format!("${API_KEY_VARIABLE}")))
                }
                false => say!("OPENAI_API_KEY is each user's own token."),
            }
        }
        Ok(proxy.serve(client.clone()).await)
    }

    /// Returns the monitor's address.
    async fn configure(&self, proxy: &mut Proxy) -> Result<Option<SocketAddr>> {
        proxy.on_warning(|code, message| log::warn(code, message));
        for name in &self.allow_host {
            proxy.allow_host(name).with_context(|| format!("--allow-host {name}"))?;
        }
        for origin in &self.allow_origin {
            proxy.allow_origin(origin).with_context(|| format!("--allow-origin {origin}"))?;
        }
        self.oidc.add_to(proxy).await?;
        if let Some(path) = &self.receipts {
            let folder = Folder::open(path, self.keep_texts)?;
            let streams = folder.clone();
            proxy.number_receipts(move |record, stage| {
                Ok(streams.note(record, stage).map_err(|error| one_line(&error))?)
            });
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
