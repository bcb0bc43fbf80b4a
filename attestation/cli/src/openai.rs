//! A plain client for any OpenAI-compatible server, which notes when each piece of a reply arrives.

use std::{
    net::Ipv4Addr,
    str::FromStr,
    time::{Duration, Instant},
};

use anchorite_client::EventSplitter;
use anyhow::{Context, Result, bail};
use reqwest::{RequestBuilder, Response, Url};
use serde_json::Value;

const SILENCE_LIMIT: Duration = Duration::from_secs(600);

/// A base URL and its API key.
#[derive(Clone)]
pub struct Server {
    http: reqwest::Client,
    base_url: String,
    api_key: String,
}

impl FromStr for Server {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (url, api_key) = text.split_once(',').ok_or("expected BASE_URL,API_KEY")?;
        let scheme = if url.contains("://") { "" } else { "https://" };
        let url =
            Url::parse(&format!("{scheme}{}", url.trim())).or(Err("the base URL is not a URL"))?;
        let host = url
            .host_str()
            .filter(|_| ["http", "https"].contains(&url.scheme()))
            .ok_or("the base URL must be http or https")?;
        let mut builder = reqwest::Client::builder().read_timeout(SILENCE_LIMIT);
        if host.ends_with(".localhost") || ["localhost", "127.0.0.1", "[::1]"].contains(&host) {
            builder = builder.no_proxy().resolve(host, (Ipv4Addr::LOCALHOST, 0).into());
        }
        let version = if url.path() == "/" { "/v1" } else { "" };
        Ok(Self {
            http: builder.build().or(Err("cannot set up an HTTP client"))?,
            base_url: format!("{}{version}", url.as_str().trim_end_matches('/')),
            api_key: api_key.trim().into(),
        })
    }
}

/// A chunk that carries generated text.
pub struct Piece {
    pub arrived: Instant,
    pub text: String,
    pub logprobs: Value,
    /// The event's size, with its padding.
    pub wire_bytes: usize,
}

pub struct Stream {
    response: Response,
    splitter: EventSplitter,
    arrived: Instant,
    pub usage: Value,
}

impl Server {
    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        let sent =
            request.bearer_auth(&self.api_key).send().await.map_err(reqwest::Error::without_url);
        let response = sent.with_context(|| format!("cannot reach {}", self.base_url))?;
        let status = response.status();
        if !status.is_success() {
            let body = json(response).await.unwrap_or_default();
            bail!(
                "{} answered {status}: {:.200}",
                self.base_url,
                body["error"]["message"].as_str().unwrap_or("no reason given")
            );
        }
        Ok(response)
    }

    async fn post(&self, path: &str, request: &Value) -> Result<Response> {
        let post = self.http.post(format!("{}{path}", self.base_url));
        self.send(post.header("content-type", "application/json").body(request.to_string())).await
    }

    pub async fn first_model(&self) -> Result<String> {
        let models =
            json(self.send(self.http.get(format!("{}/models", self.base_url))).await?).await?;
        Ok(models["data"][0]["id"]
            .as_str()
            .with_context(|| format!("{} lists no model", self.base_url))?
            .into())
    }

    pub async fn whole(&self, path: &str, request: &Value) -> Result<Value> {
        json(self.post(path, request).await?).await
    }

    pub async fn stream(&self, path: &str, mut request: Value) -> Result<Stream> {
        request["stream"] = true.into();
        let response = self.post(path, &request).await?;
        Ok(Stream {
            response,
            splitter: EventSplitter::default(),
            arrived: Instant::now(),
            usage: Value::Null,
        })
    }
}

async fn json(mut response: Response) -> Result<Value> {
    let mut body = Vec::new();
    while let Some(bytes) = response.chunk().await? {
        body.extend(bytes);
        anyhow::ensure!(body.len() < 16 << 20, "the reply is larger than 16 MiB");
    }
    serde_json::from_slice(&body).context("the reply is not JSON")
}

impl Stream {
    /// Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Piece>> {
        loop {
            while let Some((data, wire_bytes)) = self.splitter.next_data() {
                let mut chunk: Value =
                    serde_json::from_slice(&data).ok().filter(Value::is_object).unwrap_or_default();
                if let Some(message) = chunk["error"]["message"].as_str() {
                    bail!("the stream failed: {message:.200}");
                } else if chunk["usage"].is_object() {
                    self.usage = chunk["usage"].take();
                }
                let choice = &chunk["choices"][0];
                let texts = [
                    &choice["delta"]["content"],
                    &choice["delta"]["reasoning_content"],
                    &choice["text"],
                ];
                if let Some(text) =
                    texts.iter().filter_map(|text| text.as_str()).find(|text| !text.is_empty())
                {
                    let (text, logprobs) = (text.into(), choice["logprobs"].clone());
                    return Ok(Some(Piece { arrived: self.arrived, text, logprobs, wire_bytes }));
                }
            }
            let Some(bytes) = self.response.chunk().await? else { return Ok(None) };
            self.arrived = Instant::now();
            self.splitter.push(&bytes)?;
        }
    }

    pub async fn rest(&mut self) -> Result<Vec<Piece>> {
        let mut pieces = Vec::new();
        while let Some(piece) = self.next().await? {
            pieces.push(piece);
        }
        Ok(pieces)
    }
}
