//! The audit's tests. `docs/isolation.md` explains each, with its threshold.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};
use tokio::time;

use super::{Finding, Verdict};
use crate::{
    openai::{Piece, Server},
    statistics::{agreement, auc, percentile},
};

const CHAT: &str = "/chat/completions";
/// Each is one token in common vocabularies.
const WORDS: &str = "time year people way day man thing woman life child world school state family student group \
    country problem hand part place case week company system program question work number night point home water \
    room mother area money story fact month lot right study book eye job word business issue side kind head house";
const STORY: &str = "Write a long story about a lighthouse keeper and the ships that pass.";
const STREAM_TOKENS: u32 = 400;
const STREAM_LIMIT: Duration = Duration::from_secs(30);

/// Random from the first word, so that no cache holds it.
fn words(count: usize) -> String {
    let all: Vec<_> = WORDS.split_whitespace().collect();
    (0..count).map(|_| all[fastrand::usize(..all.len())]).collect::<Vec<_>>().join(" ")
}

pub struct Pair {
    /// Sends the secrets, and suffers the neighbour.
    victim: Server,
    neighbour: Server,
    /// The fields of every request.
    common: Value,
}

impl Pair {
    /// Checks both keys, and finds out which optional fields the server takes.
    pub async fn meet(victim: Server, neighbour: Server, model: Option<String>) -> Result<Self> {
        let model = match model {
            Some(model) => model,
            None => victim.first_model().await?,
        };
        let mut pair =
            Self { victim, neighbour, common: json!({"model": model, "temperature": 0}) };
        for server in [&pair.victim, &pair.neighbour] {
            server.whole(CHAT, &pair.request("Hello", 1)).await?;
        }
        if pair.victim.whole(CHAT, &with(pair.request("Hello", 1), "ignore_eos")).await.is_ok() {
            pair.common["ignore_eos"] = true.into();
        }
        Ok(pair)
    }

    fn request(&self, content: &str, max_tokens: u32) -> Value {
        let mut request = self.common.clone();
        request["messages"] = json!([{"role": "user", "content": content}]);
        request["max_tokens"] = max_tokens.into();
        request
    }

    /// Milliseconds to the one token of the reply, and the cached tokens that it reports.
    async fn probe(&self, server: &Server, prompt: &str) -> Result<(f64, f64)> {
        let started = Instant::now();
        let reply = server.whole(CHAT, &self.request(prompt, 1)).await?;
        let cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_f64();
        Ok((started.elapsed().as_secs_f64() * 1e3, cached.unwrap_or(0.0)))
    }

    /// The neighbour tries to tell a prompt that the victim has just sent from one that nobody has.
    pub async fn cache(&self, trials: usize) -> Result<Vec<Finding>> {
        let (mut shared, mut fresh, mut repeated) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..trials {
            let first = fastrand::bool();
            for guessed_right in [first, !first] {
                let (secret, other) = (words(48), words(48));
                self.probe(&self.victim, &secret).await?;
                if guessed_right {
                    shared.push(self.probe(&self.neighbour, &secret).await?);
                } else {
                    fresh.push(self.probe(&self.neighbour, &other).await?);
                    repeated.push(self.probe(&self.neighbour, &other).await?);
                }
            }
        }
        let [shared, fresh, repeated]: [(Vec<_>, Vec<_>); 3] =
            [shared, fresh, repeated].map(|probes| probes.into_iter().unzip());
        let (across, control) = (auc(&shared.0, &fresh.0), auc(&repeated.0, &fresh.0));
        // With few trials, chance alone strays past 0.1: allow 3.4 standard errors.
        let tolerance = (3.4 / (6.0 * trials as f64).sqrt()).max(0.1);
        let timing = match (across - 0.5).abs() <= tolerance {
            true if control <= 0.95 => Verdict::Inconclusive,
            hidden => hidden.into(),
        };
        let [seen, baseline, own] =
            [&shared.1, &fresh.1, &repeated.1].map(|cached| percentile(cached, 0.5));
        Ok(vec![
            Finding {
                test: "prefix-cache timing",
                verdict: timing,
                summary: format!(
                    "AUC {across:.2} across tenants, {control:.2} within one, over {trials} trials"
                ),
                figures: json!({"auc": across, "control_auc": control, "trials": trials}),
            },
            Finding {
                test: "cached-token counts",
                verdict: (percentile(&shared.1, 0.9) <= percentile(&fresh.1, 1.0)).into(),
                summary: format!(
                    "{seen} cached after the other tenant, {baseline} when new, {own} when repeated"
                ),
                figures: json!({"after_other_tenant": seen, "new_prompt": baseline, "repeated": own}),
            },
        ])
    }

    /// Does the size of a frame on the wire give away the length of its token?
    pub async fn frames(&self) -> Result<Vec<Finding>> {
        let pieces = self.victim.stream(CHAT, self.request(STORY, 128)).await?.rest().await?;
        let points: Vec<_> =
            pieces.iter().map(|piece| (piece.text.len(), piece.wire_bytes)).collect();
        let leak = agreement(&points);
        ensure!(
            points.len() >= 20 && !leak.is_nan(),
            "the reply had too few tokens of different lengths"
        );
        let sizes = points.iter().map(|(_, bytes)| *bytes);
        let (least, most) = (sizes.clone().min().unwrap_or(0), sizes.max().unwrap_or(0));
        Ok(vec![Finding {
            test: "token length",
            verdict: (leak.abs() < 0.2).into(),
            summary: format!(
                "frames of {least} to {most} bytes; agreement with token length {leak:.2}"
            ),
            figures: json!({"agreement": leak, "smallest_frame": least, "largest_frame": most}),
        }])
    }

    /// Keeps this many of the neighbour's requests going. Returns only if one fails.
    async fn load(&self, streams: usize, prompt_words: usize, max_tokens: u32) -> anyhow::Error {
        let one = async |_| -> Result<std::convert::Infallible> {
            loop {
                self.neighbour
                    .stream(CHAT, self.request(&words(prompt_words), max_tokens))
                    .await?
                    .rest()
                    .await?;
            }
        };
        let failure = try_join_all((0..streams).map(one)).await.err();
        failure.map_or(anyhow::anyhow!("no load was asked for"), |error| {
            error.context("the neighbour's load failed")
        })
    }

    /// Is a greedy reply, with its log probabilities, the same beside the neighbour's requests?
    pub async fn independence(&self) -> Result<Vec<Finding>> {
        let mut request = with(self.request(STORY, 64), "logprobs");
        if self.victim.whole(CHAT, &request).await.is_err() {
            request = self.request(STORY, 64);
        }
        let reply = async || -> Result<Vec<_>> {
            let pieces = self.victim.stream(CHAT, request.clone()).await?.rest().await?;
            Ok(pieces.into_iter().map(|Piece { text, logprobs, .. }| (text, logprobs)).collect())
        };
        let alone = reply().await?;
        ensure!(
            !alone.is_empty() && alone == reply().await?,
            "the reply varies even without a neighbour"
        );
        let beside = async { anyhow::Ok([reply().await?, reply().await?, reply().await?]) };
        let beside = tokio::select! {
            error = self.load(3, 20, 48) => return Err(error),
            replies = beside => replies?,
        };
        let changed = beside.iter().filter(|reply| **reply != alone).count();
        Ok(vec![Finding {
            test: "output independence",
            verdict: (changed == 0).into(),
            summary: format!("{changed} of {} replies changed beside the neighbour", beside.len()),
            figures: json!({"changed": changed, "replies": beside.len()}),
        }])
    }

    /// The milliseconds between the victim's tokens. The load begins at its first.
    async fn gaps(&self, load: impl Future<Output = anyhow::Error>) -> Result<Vec<f64>> {
        let mut stream = self.victim.stream(CHAT, self.request(STORY, STREAM_TOKENS)).await?;
        let mut times = Vec::from_iter(stream.next().await?.map(|piece| piece.arrived));
        let listen = time::timeout(STREAM_LIMIT, async {
            while let Some(piece) = stream.next().await? {
                times.push(piece.arrived);
            }
            anyhow::Ok(())
        });
        tokio::select! {
            error = load => return Err(error),
            outcome = listen => match outcome {
                Ok(ended) => ended?,
                // A pause that is still going on counts too.
                Err(_) => times.push(Instant::now()),
            },
        }
        ensure!(times.len() >= 2, "the reply had fewer than two tokens");
        Ok(times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e3).collect())
    }

    pub async fn neighbour(&self) -> Result<Vec<Finding>> {
        let quiet = percentile(&self.gaps(std::future::pending()).await?, 0.99);
        let mut findings = Vec::new();
        for (test, streams, prompt_words, max_tokens) in [
            ("noisy neighbour: long prompts", 1, 2000, 1),
            ("noisy neighbour: 32 streams", 32, 16, 128),
        ] {
            let gaps = self.gaps(self.load(streams, prompt_words, max_tokens)).await?;
            let (p99, longest) = (percentile(&gaps, 0.99), percentile(&gaps, 1.0));
            let (usual, worst) = (p99 / quiet, longest / quiet);
            findings.push(Finding {
                test,
                verdict: (usual <= 3.0 && worst <= 10.0).into(),
                summary: format!("p99 gap {usual:.1} times and longest {worst:.1} times the quiet p99 of {quiet:.1} ms"),
                figures: json!({"quiet_p99_ms": quiet, "p99_ms": p99, "longest_ms": longest}),
            });
        }
        Ok(findings)
    }
}

fn with(mut request: Value, switch: &str) -> Value {
    request[switch] = true.into();
    request
}
