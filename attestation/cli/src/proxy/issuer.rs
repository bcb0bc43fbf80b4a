//! An OpenID provider's signing keys, kept up to date.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anchorite_files::one_line;
use anyhow::{Context, Result, ensure};
use jsonwebtoken::jwk::Jwk;
use reqwest::{Url, redirect::Policy};
use serde_json::Value;
use tokio::time::{self, Instant};

use crate::connect::log;

/// A key that the issuer has withdrawn is trusted for at most this long, while the issuer answers.
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// Anyone can name a key that is not known, and so ask for a fetch.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(2);
const FETCH_WAIT: Duration = Duration::from_secs(10);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

pub struct Issuer {
    http: reqwest::Client,
    keys_url: Url,
    keys: Mutex<Arc<[Jwk]>>,
    /// When the last fetch began. It is held during one.
    fetched: tokio::sync::Mutex<Instant>,
}

impl Issuer {
    pub async fn discover(issuer: &str) -> Result<Arc<Self>> {
        let url =
            secure(&format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/')))?;
        let http = reqwest::Client::builder().timeout(FETCH_WAIT).redirect(Policy::none());
        // Plain HTTP must not leave the machine.
        let http =
            if url.scheme() == "http" { http.no_proxy() } else { http.https_only(true) }.build()?;
        let document = fetch(&http, &url).await?;
        let named = document["issuer"].as_str().unwrap_or_default();
        ensure!(named == issuer, "the provider calls itself {named:?}; give exactly that");
        let keys_url =
            secure(document["jwks_uri"].as_str().context("the provider names no `jwks_uri`")?)?;
        let keys = Mutex::new(fetch_keys(&http, &keys_url).await?);
        let issuer = Arc::new(Self { http, keys_url, keys, fetched: Instant::now().into() });
        let follower = issuer.clone();
        tokio::spawn(async move {
            loop {
                time::sleep(REFRESH_INTERVAL).await;
                follower.refresh().await;
            }
        });
        Ok(issuer)
    }

    pub fn keys(&self) -> Arc<[Jwk]> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Returns after a fetch that began after this call did. Those who wait together share one.
    pub async fn refresh(self: &Arc<Self>) {
        // A caller who leaves must not cancel the fetch that others count on.
        let _ = tokio::spawn(self.clone().fetch_in_turn()).await;
    }

    async fn fetch_in_turn(self: Arc<Self>) {
        let asked = Instant::now();
        let mut fetched = self.fetched.lock().await;
        if *fetched > asked {
            return;
        }
        time::sleep_until(*fetched + SHORTEST_INTERVAL).await;
        *fetched = Instant::now();
        match fetch_keys(&self.http, &self.keys_url)
            .await
            .context("the issuer's last keys are kept")
        {
            Ok(keys) => *self.keys.lock().unwrap_or_else(PoisonError::into_inner) = keys,
            Err(error) => log::warn("issuer_unreachable", one_line(&error)),
        }
    }
}

fn secure(text: &str) -> Result<Url> {
    let url = Url::parse(text).context("expected a URL, such as https://login.example.com")?;
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    let is_loopback = host == "localhost" || host.parse().is_ok_and(|it: IpAddr| it.is_loopback());
    ensure!(
        url.scheme() == "https" || is_loopback,
        "{url} must use https, since it is not on loopback"
    );
    Ok(url)
}

async fn fetch(http: &reqwest::Client, url: &Url) -> Result<Value> {
    let (mut response, mut body) = (http.get(url.clone()).send().await?, Vec::new());
    ensure!(response.status().is_success(), "{url} answered {}", response.status());
    while let Some(piece) = response.chunk().await? {
        body.extend(piece);
        ensure!(body.len() <= MAX_DOCUMENT_BYTES, "{url} is larger than 1 MiB");
    }
    serde_json::from_slice(&body).with_context(|| format!("{url} is not JSON"))
}

/// A key of an unknown kind is left out, as RFC 7517 asks.
async fn fetch_keys(http: &reqwest::Client, url: &Url) -> Result<Arc<[Jwk]>> {
    let document = fetch(http, url).await?;
    let keys =
        document["keys"].as_array().with_context(|| format!("{url} is not a set of keys"))?;
    Ok(keys.iter().filter_map(|key| serde_json::from_value(key.clone()).ok()).collect())
}
