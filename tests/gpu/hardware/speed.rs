//! Speed as tenants get it, by `anchorite bench`: through the proxy, attested, confined and sealing.

use std::{net::Ipv4Addr, ops::Range};

use anchorite_client::Proxy;
use anyhow::{Context, Result};
use serde_json::{Value, json};
use tokio::{task::JoinSet, time::Instant};

use crate::{
    Bench,
    appliance::{On, Plan},
    model::{self, FOLDER, Shape},
    output,
    report::Finding,
    tiny,
};

/// Of each prompt, and of each reply.
fn tokens(bench: &Bench) -> &'static str {
    if bench.card.emulated { "2" } else { "128" }
}

/// These tenants work at once, with these further options of `bench`.
type Run = (Range<usize>, &'static str);

/// Four engines with weights of their own, and then the pooled one, which takes the room of one.
pub async fn private(bench: &Bench) -> Result<Finding> {
    let tenants = &[&["process"; 4][..], &["pooled"; 8]].concat();
    let mut runs = vec![(0..1, ""), (0..4, ""), (4..5, ""), (4..12, "")];
    if !bench.card.emulated {
        runs.extend([
            (0..1, "--streams=32"),
            (4..12, "--streams=8"),
            (0..1, "--prompt-tokens=8000"),
        ]);
    }
    runs.push((0..1, "--top-p=0.9"));
    measure(bench, "max_engines = 4\nmax_pooled = 8", tenants, &runs).await
}

pub async fn shared(bench: &Bench) -> Result<Finding> {
    let settings = "max_engines = 16\ngpu.weights = 'shared'\ngpu.check_interval = '10m'";
    measure(bench, settings, &["process"; 16], &[1, 2, 4, 8, 16].map(|count| (0..count, ""))).await
}

async fn measure(bench: &Bench, settings: &str, tenants: &[&str], runs: &[Run]) -> Result<Finding> {
    let skip = tiny::layers_to_skip(bench).await?;
    model::write(bench).await?;
    let started = Instant::now();
    let plan = Plan { model: FOLDER, settings, tenants, skip, ..Plan::tiny(On::Device) };
    let appliance = plan.serve(bench).await?;
    bench.report.note("boot_seconds", started.elapsed().as_secs_f64().into())?;
    let (mut proxies, mut targets) = (JoinSet::new(), Vec::new());
    for client in &appliance.clients {
        let proxy = Proxy::bind((Ipv4Addr::LOCALHOST, 0).into(), None).await?;
        targets.push(format!("--target={},{}", proxy.base_url(), proxy.api_key()));
        proxies.spawn(proxy.serve(client.clone()));
    }
    let started = Instant::now();
    appliance.ask("hi").await?;
    bench.report.note("first_reply_seconds", started.elapsed().as_secs_f64().into())?;

    let bytes = Shape::of(bench.card.emulated).bytes_for_a_step() as f64;
    let (steps, mut done) = (bench.card.bandwidth.map(|rate| rate / bytes), json!({}));
    for (run, options) in runs {
        let (level, count) = (tenants[run.start], run.len());
        let mut command = bench.command(bench.bundle.join("anchorite"));
        command.args(["bench", "--json", "--rounds", "1"]).args(&targets[run.clone()]);
        command.args(["--max-tokens", tokens(bench)]).args(options.split_whitespace());
        if !options.contains("--prompt-tokens") {
            command.args(["--prompt-tokens", tokens(bench)]);
        }
        let figures: Value = serde_json::from_str(&output(&mut command).await?)?;
        let figure = |name: &str| figures[format!("{name}_tokens_per_second")][0].as_f64();
        // Engines take turns, and each reads all the weights. The pooled one reads them once for all.
        let limit = steps.map(|steps| if level == "pooled" { steps } else { steps / count as f64 });
        done[format!("{level}_{count} {options}").trim()] = json!({
            "tenants": count,
            "output_tokens_per_second": figure("output"),
            "decode_tokens_per_second_each": figure("decode"),
            "prefill_tokens_per_second_each": figure("prefill"),
            "bandwidth_limit_each": limit,
            "share_of_the_limit": figure("decode").zip(limit).map(|(decode, limit)| decode / limit),
            "gpu_memory_used_bytes": bench.card.used_bytes(),
        });
        bench.report.note("runs", done.clone())?;
    }
    drop(proxies);
    appliance.stop().await?;
    Ok(Finding::Measured(json!({"tokens": tokens(bench)})))
}

/// How much longer a step holds the GPU when several contexts take turns. It can be negative,
/// since another context fills the gap between one's steps.
pub fn switch_cost(shared: &Value) -> Result<Finding> {
    let Some(runs) = shared["runs"].as_object() else {
        return Ok(Finding::Skipped("it needs `speed_shared`"));
    };
    let step = |run: &Value| {
        let rate = run["tenants"].as_f64().zip(run["decode_tokens_per_second_each"].as_f64());
        rate.map(|(tenants, each)| 1e6 / (tenants * each)).context("a run has no decoding rate")
    };
    let alone = step(&runs["process_1"])?;
    let extra = runs.iter().skip(1).map(|(name, run)| Ok((name, step(run)? - alone)));
    let extra = extra.collect::<Result<Value>>()?;
    Ok(Finding::Measured(json!({"step_microseconds_alone": alone, "extra_microseconds": extra})))
}

/// The share of each run's output that is lost against the baseline's.
pub fn overhead(bench: &Bench, baseline: Option<&Value>) -> Result<Finding> {
    let Some(baseline) = baseline.filter(|_| bench.card.confidential) else {
        return Ok(Finding::Skipped("it needs confidential mode, and --baseline"));
    };
    let mut lost = json!({"baseline": baseline["card"]});
    for check in ["speed_private", "speed_shared"] {
        let ours = &bench.report.details(check)["runs"];
        let theirs = &baseline["checks"][check]["details"]["runs"];
        for (name, run) in ours.as_object().into_iter().flatten() {
            let [ours, theirs] =
                [run, &theirs[name]].map(|run| run["output_tokens_per_second"].as_f64());
            lost[check][name] = json!(ours.zip(theirs).map(|(ours, theirs)| 1.0 - ours / theirs));
        }
    }
    Ok(Finding::Measured(lost))
}

pub async fn transformers(bench: &Bench) -> Result<Finding> {
    if !python_has(bench, "transformers").await {
        return Ok(Finding::Skipped("python3 has no torch or no transformers"));
    }
    model::write(bench).await?;
    python(bench, "with_transformers.py", &[FOLDER, tokens(bench)]).await
}

/// A yardstick for our attention kernels.
pub async fn attention(bench: &Bench) -> Result<Finding> {
    if !python_has(bench, "torch").await {
        return Ok(Finding::Skipped("python3 has no torch"));
    }
    python(bench, "with_sdpa.py", &[]).await
}

async fn python_has(bench: &Bench, module: &str) -> bool {
    let look =
        format!("import importlib.util as u; assert all(map(u.find_spec, ['torch', '{module}']))");
    output(bench.command("python3").args(["-c", &look])).await.is_ok()
}

async fn python(bench: &Bench, script: &str, arguments: &[&str]) -> Result<Finding> {
    let mut command = bench.command("python3");
    let device = if bench.card.emulated { "cpu" } else { "cuda" };
    command.arg(bench.bundle.join(script)).arg(device).args(arguments);
    // PyTorch brings libraries of its own, which ours must not shadow.
    command.env("LD_LIBRARY_PATH", std::env::var_os("CALLERS_LIBRARY_PATH").unwrap_or_default());
    let said = output(command.env("HF_HUB_OFFLINE", "1")).await?;
    Ok(Finding::Measured(serde_json::from_str(said.lines().last().unwrap_or_default())?))
}
