//! The checks that need a real GPU. `tests/run gpu` bundles this program, and `docs/gpu.md`
//! explains its report.

mod appliance;
mod card;
mod engine;
mod kernels;
mod model;
mod report;
mod speed;
mod tiny;
mod trace;
mod worker;

use std::{
    cell::Cell,
    env,
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
};

use anchorite_loader::testing;
use anyhow::{Context, Result, bail, ensure};
use card::Card;
use clap::Parser;
use report::{Finding, Report};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::Command,
};

/// Each check's group, name and limit in seconds, in the order of running. What needs no sandbox
/// comes first, and what could upset the GPU last. Each group is meant to fit in the deadline.
const CHECKS: &[(&str, &str, u64)] = &[
    ("basics", "kernels_match_the_cpu", 150),
    ("basics", "speed_engine", 150),
    ("basics", "syscall_trace", 60),
    ("basics", "sandbox_profile", 90),
    ("basics", "device_emulator_and_cpu_agree", 60),
    ("basics", "vmm_export_and_import", 30),
    ("basics", "importer_can_write", 30),
    ("basics", "context_memory", 30),
    ("models", "quantised_experts_agree", 60),
    ("models", "speed_experts", 240),
    ("models", "speed_quantised", 180),
    ("serving", "speed_private", 270),
    ("serving", "speed_shared", 240),
    ("serving", "switch_cost", 1),
    ("serving", "confidential_overhead", 1),
    ("basics", "speed_attention", 45),
    ("serving", "speed_transformers", 120),
    ("basics", "compute_sanitizer", 120),
    ("basics", "profile_of_a_step", 60),
    ("basics", "context_cap", 60),
    ("basics", "a_fault_spares_the_others", 40),
];

#[derive(Parser)]
#[command(after_help = "Example:\n  gpu-hardware --out gpu-report.json --only basics")]
struct Arguments {
    /// Where the report goes
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Run only these checks, or the group `basics`, `models` or `serving`
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    only: Vec<String>,
    /// A report from the same kind of card outside confidential mode, to find that mode's cost
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Leave out whatever has not ended after this many seconds
    #[arg(long, value_name = "SECONDS", default_value_t = 560)]
    deadline: u64,
}

/// What every check works with.
pub struct Bench {
    /// The folder of this program, `anchorite`, `cuda-checks` and the emulator.
    pub bundle: PathBuf,
    pub scratch: PathBuf,
    pub card: Card,
    pub report: Report,
    /// The sandbox layers without which the driver works, once that is known.
    pub skipped_layers: Cell<Option<&'static [&'static str]>>,
}

impl Bench {
    /// It runs on the chosen device, and ends if its check is cut short.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.env("CUDA_VISIBLE_DEVICES", &self.card.target).current_dir(&self.scratch);
        command.stdin(Stdio::null()).kill_on_drop(true);
        command
    }
}

/// What a program prints, if it succeeds.
pub async fn output(command: &mut Command) -> Result<String> {
    follow(command, |_| Ok(())).await
}

/// The same, with each line handed on as it comes.
pub async fn follow(
    command: &mut Command,
    mut take: impl FnMut(&str) -> Result<()>,
) -> Result<String> {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
    let (mut said, mut errors) = (String::new(), Vec::new());
    let read = async {
        while let Some(line) = lines.next_line().await? {
            take(&line)?;
            said += &(line + "\n");
        }
        anyhow::Ok(())
    };
    let mut stderr = child.stderr.take().expect("it is piped");
    tokio::try_join!(read, async { Ok(stderr.read_to_end(&mut errors).await?) })?;
    let status = child.wait().await?;
    ensure!(
        status.success(),
        "{status}: {}",
        last_lines(&(said + &String::from_utf8_lossy(&errors)))
    );
    Ok(said)
}

pub fn last_lines(text: &str) -> String {
    let lines: Vec<_> = text.trim().lines().collect();
    lines[lines.len().saturating_sub(60)..].join("\n")
}

async fn perform(
    bench: &Bench,
    check: &str,
    baseline: Option<&serde_json::Value>,
) -> Result<Finding> {
    match check {
        "kernels_match_the_cpu" => kernels::compare(bench).await,
        "speed_engine" => engine::measure(bench, "dense").await,
        "speed_experts" => engine::measure(bench, "experts").await,
        "speed_quantised" => engine::measure(bench, "quantised").await,
        "syscall_trace" => trace::record(bench).await,
        "sandbox_profile" => tiny::sandbox(bench).await,
        "device_emulator_and_cpu_agree" => tiny::agreement(bench, "tiny", "").await,
        "quantised_experts_agree" => {
            tiny::agreement(bench, "tiny-experts", "precision = 'q4'").await
        }
        "vmm_export_and_import" => worker::run(bench, "share").await,
        "importer_can_write" => worker::run(bench, "tamper").await,
        "context_memory" => worker::run(bench, "memory").await,
        "speed_private" => speed::private(bench).await,
        "speed_shared" => speed::shared(bench).await,
        "switch_cost" => speed::switch_cost(&bench.report.details("speed_shared")),
        "confidential_overhead" => speed::overhead(bench, baseline),
        "speed_attention" => speed::attention(bench).await,
        "speed_transformers" => speed::transformers(bench).await,
        "compute_sanitizer" => kernels::sanitise(bench).await,
        "profile_of_a_step" => kernels::profile(bench).await,
        "context_cap" => worker::run(bench, "contexts").await,
        "a_fault_spares_the_others" => tiny::fault(bench).await,
        _ => bail!("there is no check `{check}`"),
    }
}

async fn run(Arguments { out, only, baseline, deadline }: Arguments) -> Result<bool> {
    let is_named =
        |word: &str, (group, name, _): &(&str, &str, u64)| [*group, *name].contains(&word);
    if let Some(word) = only.iter().find(|word| !CHECKS.iter().any(|it| is_named(word, it))) {
        bail!("there is no check or group `{word}`");
    }
    let scratch = tempfile::Builder::new().prefix("anchorite-gpu-").tempdir()?;
    let baseline = baseline.as_deref().map(Report::read).transpose()?;
    let report = Report::begin(out, deadline)?;
    // On a new machine the driver may make its nodes only for root's first use of CUDA.
    let mut warm = Command::new(env::current_exe()?);
    let _ = output(warm.args(["worker", "hold"]).stdin(Stdio::null())).await;
    report.describe("machine", card::machine().await)?;
    let card = Card::find()
        .inspect_err(|error| drop(report.describe("error", format!("{error:#}").into())))?;
    report.describe_card(&card)?;
    let (bundle, skipped_layers) = (env::current_exe()?.with_file_name(""), Cell::default());
    let bench = &Bench { bundle, scratch: scratch.path().into(), card, report, skipped_layers };
    testing::write_tiny_model(bench.scratch.join("tiny"), 1)?;
    let experts = testing::random_model(&testing::tiny_experts_config(), 1, "BF16", 1);
    testing::write_folder(bench.scratch.join("tiny-experts"), &experts)?;

    bench
        .report
        .check("confidential_mode_admits_the_gpu", 20, async { bench.card.admit() })
        .await?;
    // As in the appliance, unified memory never loses its last client.
    let _keeper = worker::keep_a_context(bench)?;
    for check @ (_, name, seconds) in CHECKS {
        if only.is_empty() || only.iter().any(|word| is_named(word, check)) {
            bench.report.check(name, *seconds, perform(bench, name, baseline.as_ref())).await?;
        }
    }
    bench.report.finish()
}

fn main() -> ExitCode {
    let outcome = match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [first, job] if first == "worker" => worker::be(job).map(|()| true),
        [first, job @ ..] if first == "engine" => engine::be(job).map(|()| true),
        _ => (tokio::runtime::Builder::new_current_thread().enable_all().build())
            .context("cannot start")
            .and_then(|runtime| {
                let outcome = runtime.block_on(run(Arguments::parse()));
                runtime.shutdown_background();
                outcome
            }),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |passed| ExitCode::from(u8::from(!passed)),
    )
}
