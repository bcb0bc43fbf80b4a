//! Lets a customer test, with two API keys of its own, whether a server keeps tenants apart.

mod checks;

use anchorite_files::{note, one_line};
use anyhow::Result;
use clap::error::ErrorKind;
use serde_json::{Value, json};

use crate::{Passed, openai::Server, say};

#[derive(clap::Args)]
pub struct Audit {
    /// A tenant of yours; give two. For Anchorite, use each tenant's proxy
    #[arg(long, value_name = "BASE_URL,API_KEY", required = true)]
    target: Vec<String>,
    /// The model to ask for [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    /// Trials of the timing test
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = clap::value_parser!(u16).range(20..=5000))]
    trials: u16,
    /// Run only these tests
    #[arg(long, value_name = "TESTS", value_delimiter = ',')]
    only: Vec<Test>,
    /// Print the verdicts and figures as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Test {
    Cache,
    Neighbour,
    Frames,
    Independence,
}

#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Pass,
    Fail,
    /// The test could not be carried out, which is no pass.
    Inconclusive,
}

impl From<bool> for Verdict {
    fn from(passed: bool) -> Self {
        if passed { Self::Pass } else { Self::Fail }
    }
}

impl Verdict {
    fn word(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Fail => "fail",
            Self::Inconclusive => "inconclusive",
        }
    }
}

struct Finding {
    test: &'static str,
    verdict: Verdict,
    summary: String,
    figures: Value,
}

/// Clap would quote a bad value, and with it the API key.
pub fn parse_targets(targets: &[String]) -> Vec<Server> {
    let parse = |target: &String| {
        target.parse().unwrap_or_else(|cause| usage_error(&format!("--target: {cause}")))
    };
    targets.iter().map(parse).collect()
}

fn usage_error(message: &str) -> ! {
    clap::Error::raw(ErrorKind::InvalidValue, format!("{message}\n")).exit()
}

impl Audit {
    pub async fn run(self) -> Result<Passed> {
        let Ok([first, second]) = <[Server; 2]>::try_from(parse_targets(&self.target)) else {
            usage_error("give --target twice, once for each tenant")
        };
        let pair = checks::Pair::meet(first, second, self.model).await?;
        let mut findings = Vec::new();
        for (test, name) in [
            (Test::Cache, "prefix-cache timing"),
            (Test::Frames, "token length"),
            (Test::Independence, "output independence"),
            (Test::Neighbour, "noisy neighbour"),
        ] {
            if !self.only.is_empty() && !self.only.contains(&test) {
                continue;
            }
            note!("Testing {name}...");
            let outcome = match test {
                Test::Cache => pair.cache(self.trials.into()).await,
                Test::Neighbour => pair.neighbour().await,
                Test::Frames => pair.frames().await,
                Test::Independence => pair.independence().await,
            };
            findings.extend(outcome.unwrap_or_else(|error| {
                vec![Finding {
                    test: name,
                    verdict: Verdict::Inconclusive,
                    summary: one_line(&error),
                    figures: json!({}),
                }]
            }));
        }

        let passed = findings.iter().all(|finding| finding.verdict == Verdict::Pass);
        if self.json {
            let tests = findings.iter().map(|Finding { test, verdict, summary, figures }| {
                json!({"test": test, "verdict": verdict.word(), "summary": summary, "figures": figures})
            });
            say!("{}", json!({"passed": passed, "tests": tests.collect::<Vec<_>>()}));
        } else {
            for Finding { test, verdict, summary, .. } in &findings {
                say!("{test:<32} {:<12} {summary}", verdict.word());
            }
            say!("Verdict: {}", if passed { "passed" } else { "not passed" });
        }
        Ok(passed)
    }
}
