//! Downloads a model into the Hugging Face cache, in the layout that other tools share.

use std::{
    env,
    fs::{self, File},
    io::{Read, Write},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anchorite_files::{self as files, Readers, note};
use anchorite_protocol::{Hex, model::DESCRIPTION_FILES};
use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::digest;
use ureq::{
    Agent, Body, RequestBuilder,
    config::RedirectAuthHeaders,
    http::Response,
    tls::{RootCerts, TlsConfig},
    typestate::WithoutBody,
};

use crate::{
    progress,
    shards::{SHARD_INDEX, SINGLE_FILE, is_plain_name, weight_files},
};

pub fn is_id(text: &str) -> bool {
    text.split_once('/').is_some_and(|(owner, name)| is_plain_name(owner) && is_plain_name(name))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn home() -> Result<PathBuf> {
    let cache = variable("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME")
        .map(PathBuf::from)
        .or(cache.map(|cache| cache.join("huggingface")))
        .context("set HF_HOME to a folder for downloads")
}

/// Returns the model's folder. A model that is whole in the cache needs no network.
pub fn fetch(id: &str) -> Result<PathBuf> {
    let hub = variable("HF_HUB_CACHE")
        .map_or_else(|| home().map(|home| home.join("hub")), |path| Ok(path.into()))?;
    let mut repository =
        Repository::new(id, hub.join(format!("models--{}", id.replace('/', "--"))));
    repository.pin()?;
    for name in DESCRIPTION_FILES {
        repository.obtain(name)?;
    }
    ensure!(
        repository.obtain(SINGLE_FILE)? || repository.obtain(SHARD_INDEX)?,
        "it has no safetensors weights"
    );
    for shard in weight_files(&repository.snapshot())? {
        ensure!(repository.obtain(&shard)?, "its file {shard} is missing");
    }
    Ok(repository.snapshot())
}

struct Repository {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    id: String,
    cache: PathBuf,
    revision: String,
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    Some(response.headers().get(name)?.to_str().ok()?.trim_matches('"'))
}

impl Repository {
    fn new(id: &str, cache: PathBuf) -> Self {
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(
                rustls::crypto::aws_lc_rs::default_provider(),
            ));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(Some(Duration::from_secs(300)));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let saved_token =
            || Some(fs::read_to_string(home().ok()?.join("token")).ok()?.trim().to_owned());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token: variable("HF_TOKEN").or_else(saved_token),
            id: id.into(),
            cache,
            revision: "main".into(),
        }
    }

    fn snapshot(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.revision)
    }

    fn url(&self, name: &str) -> String {
        format!("{}/{}/resolve/{}/{name}", self.endpoint, self.id, self.revision)
    }

    /// `None` if there is no such file.
    fn call(&self, mut request: RequestBuilder<WithoutBody>) -> Result<Option<Response<Body>>> {
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = request.call().with_context(|| format!("cannot reach {}", self.endpoint))?;
        match response.status().as_u16() {
            200..=399 => Ok(Some(response)),
            404 => Ok(None),
            status @ (401 | 403) => bail!(
                "{} answered {status}: check the name, or set HF_TOKEN if the model is gated",
                self.endpoint
            ),
            status => bail!("{} answered {status}", self.endpoint),
        }
    }

    /// The commit and the checksum are in the hub's own answer, and not in that of its file server.
    fn describe(&self, name: &str) -> Result<Option<Response<Body>>> {
        let mut url = self.url(name);
        for _ in 0..5 {
            let response = self.call(self.agent.head(&url).config().max_redirects(0).build())?;
            match response.as_ref().and_then(|response| header(response, "location")) {
                Some(path) if path.starts_with('/') => url = format!("{}{path}", self.endpoint),
                _ => return Ok(response),
            }
        }
        bail!("{} redirects without end", self.endpoint)
    }

    /// Fixes the commit, so that all files are of one version and a restart keeps the digest.
    fn pin(&mut self) -> Result<()> {
        let pinned = self.cache.join("refs/main");
        if let Some(commit) =
            fs::read_to_string(&pinned).ok().filter(|commit| is_plain_name(commit.trim()))
        {
            self.revision = commit.trim().into();
            return Ok(());
        }
        let response = self
            .describe("config.json")?
            .with_context(|| format!("{} has no such model", self.endpoint))?;
        self.revision = header(&response, "x-repo-commit")
            .filter(|commit| is_plain_name(commit))
            .unwrap_or("main")
            .into();
        files::replace(&pinned, &self.revision, Readers::Anyone)
    }

    /// Whether the model has this file, which is then in the cache.
    fn obtain(&self, name: &str) -> Result<bool> {
        let absent = self.cache.join(".no_exist").join(&self.revision).join(name);
        if self.snapshot().join(name).exists() || absent.exists() {
            return Ok(!absent.exists());
        }
        let Some(described) = self.describe(name)? else {
            return files::replace(&absent, "", Readers::Anyone).map(|()| false);
        };
        let checksum = header(&described, "x-linked-etag").or(header(&described, "etag"));
        self.download(name, checksum.and_then(|checksum| checksum.parse().ok()))
            .with_context(|| name.to_owned())?;
        Ok(true)
    }

    fn download(&self, name: &str, sha256: Option<Hex<32>>) -> Result<()> {
        let (path, partial) =
            (self.snapshot().join(name), self.snapshot().join(format!("{name}.incomplete")));
        fs::create_dir_all(self.snapshot())?;
        let mut file = File::options().create(true).append(true).open(&partial)?;
        // Another process may be fetching the same file.
        file.lock()?;
        if path.exists() {
            return Ok(());
        }
        file.set_len(0)?;

        let body =
            self.call(self.agent.get(self.url(name)))?.context("the file has gone")?.into_body();
        let bar =
            progress::bytes(format!("Downloading {name}"), body.content_length().unwrap_or(0));
        if bar.is_hidden() && name.ends_with(".safetensors") {
            note!(
                "Downloading {name} of {} ({} MiB)",
                self.id,
                body.content_length().unwrap_or(0) >> 20
            );
        }
        let (mut body, mut buffer) = (bar.wrap_read(body.into_reader()), vec![0; 1 << 20]);
        let mut hash = digest::Context::new(&digest::SHA256);
        while let read @ 1.. = body.read(&mut buffer)? {
            hash.update(&buffer[..read]);
            file.write_all(&buffer[..read])?;
        }
        ensure!(
            sha256.is_none_or(|sha256| sha256.0 == hash.finish().as_ref()),
            "the download is corrupt; try again"
        );
        file.sync_all()?;
        Ok(fs::rename(partial, path)?)
    }
}
