//! Measures one load, on an appliance of its own or on any OpenAI-compatible server.

use std::{path::PathBuf, time::Instant};

use anchorite_protocol::{Device, Isolation, Precision};
use anchorite_tenant::{audit::parse_targets, openai::Server, say, statistics::percentile};
use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde_json::{Value, json};

use crate::demo::appliance::{DEFAULT_MODEL, DemoAppliance, DemoPlan, Hardware};

#[derive(clap::Args)]
pub struct Bench {
    /// A Hugging Face id or a folder
    #[arg(long, value_name = "ID_OR_DIR", default_value = DEFAULT_MODEL)]
    model: String,
    /// How the weights are stored: bf16, q8 or q4 [default: q8, and bf16 with cuda]
    #[arg(long)]
    precision: Option<Precision>,
    #[command(flatten)]
    hardware: Hardware,
    /// Tenants that work at once
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=500))]
    tenants: u16,
    /// Their isolation level
    #[arg(long, value_name = "LEVEL", default_value = "process")]
    isolation: Isolation,
    /// Do not let engines read the weights in step, to see what that gains
    #[arg(long)]
    out_of_step: bool,
    /// Streams of each tenant
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=64))]
    streams: u16,
    /// Requests that each stream sends, one after another
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    requests: u16,
    /// Random tokens in each prompt
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    prompt_tokens: u32,
    /// Tokens in each reply
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u32).range(1..))]
    max_tokens: u32,
    /// Sample at temperature 1 with this `top_p`, and not greedily
    #[arg(long, value_name = "P")]
    top_p: Option<f64>,
    /// How often to measure
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Also store sealed blocks on the host, in this folder
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Measure a running server instead; repeat for each tenant
    #[arg(long, value_name = "BASE_URL,API_KEY", conflicts_with_all = ["model", "precision", "device", "shared_weights", "tenants", "isolation", "dir"])]
    target: Vec<String>,
    /// Print each round's figures as JSON
    #[arg(long)]
    json: bool,
}

const FIGURES: [(&str, &str); 3] = [
    ("output_tokens_per_second", "output tokens/s, all streams, prefill included"),
    ("decode_tokens_per_second", "decode tokens/s, one stream"),
    ("prefill_tokens_per_second", "prompt tokens/s, one stream, to its first token"),
];

impl Bench {
    pub async fn run(self) -> Result<()> {
        if !self.target.is_empty() {
            return self.measure(&parse_targets(&self.target)).await;
        }
        let Self { hardware, tenants, isolation, .. } = self;
        let usual = if hardware.device == Device::Cuda { Precision::Bf16 } else { Precision::Q8 };
        let plan = DemoPlan {
            models: vec![self.model.clone()],
            precision: self.precision.unwrap_or(usual),
            hardware,
            tenants,
            isolation,
            dir: self.dir.clone(),
            usual_ports: false,
            read_in_step: !self.out_of_step,
        };
        plan.perform(false, async |demo: &DemoAppliance| {
            let targets =
                demo.tenants.iter().map(|tenant| format!("{},{}", tenant.base_url, tenant.api_key));
            self.measure(&parse_targets(&targets.collect::<Vec<_>>())).await
        })
        .await
    }

    async fn measure(&self, servers: &[Server]) -> Result<()> {
        let model = servers[0].first_model().await?;
        // Processes start and weights are paged in before the clock runs.
        try_join_all(servers.iter().map(|server| one(server, &model, 8, 4, None))).await?;
        let mut rounds = Vec::new();
        for _ in 0..self.rounds {
            let (started, streams) = (
                Instant::now(),
                servers.iter().flat_map(|server| vec![server; self.streams.into()]),
            );
            let in_turn = async |server| {
                let mut rates = Vec::new();
                for _ in 0..self.requests {
                    rates.push(
                        one(server, &model, self.prompt_tokens, self.max_tokens, self.top_p)
                            .await?,
                    );
                }
                anyhow::Ok(rates)
            };
            let all = try_join_all(streams.map(in_turn)).await?.concat();
            let output =
                all.len() as f64 * f64::from(self.max_tokens) / started.elapsed().as_secs_f64();
            let (decode, prefill): (Vec<_>, Vec<_>) = all.into_iter().unzip();
            rounds.push([output, percentile(&decode, 0.5), percentile(&prefill, 0.5)]);
        }
        let figures = FIGURES
            .iter()
            .enumerate()
            .map(|(n, names)| (names, rounds.iter().map(|round| round[n]).collect::<Vec<_>>()));
        if self.json {
            say!("{}", figures.map(|((key, _), values)| (*key, json!(values))).collect::<Value>());
            return Ok(());
        }
        for ((_, label), values) in figures.filter(|(_, values)| values[0].is_finite()) {
            let [least, median, most] = [0.0, 0.5, 1.0].map(|share| percentile(&values, share));
            say!("{median:>8.1} ({least:.1} to {most:.1})  {label}");
        }
        Ok(())
    }
}

/// One stream's decode and prefill rates.
async fn one(
    server: &Server,
    model: &str,
    prompt_tokens: u32,
    max_tokens: u32,
    top_p: Option<f64>,
) -> Result<(f64, f64)> {
    // Ids give an exact length. These are ordinary tokens in any vocabulary.
    let prompt: Vec<_> = (0..prompt_tokens).map(|_| fastrand::u32(40..100)).collect();
    let mut request = json!({
        "model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true,
        "stream_options": {"include_usage": true},
    });
    if let Some(top_p) = top_p {
        (request["temperature"], request["top_p"]) = (json!(1), json!(top_p));
    }
    let sent = Instant::now();
    let mut stream = server.stream("/completions", request).await?;
    let pieces = stream.rest().await?;
    let ended = Instant::now();
    let made = stream.usage["completion_tokens"].as_u64().context("the server reports no usage")?;
    ensure!(made == u64::from(max_tokens), "a reply had {made} tokens instead of {max_tokens}");
    let first = pieces.first().map_or(ended, |piece| piece.arrived);
    let decode =
        if made > 1 { (made - 1) as f64 / (ended - first).as_secs_f64() } else { f64::NAN };
    Ok((decode, f64::from(prompt_tokens) / (first - sent).as_secs_f64()))
}
