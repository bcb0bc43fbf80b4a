//! The backend's own checks, alone and under NVIDIA's tools.

use std::{env, fs};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{Bench, follow, output, report::Finding};

pub async fn compare(bench: &Bench) -> Result<Finding> {
    let mut command = bench.command(bench.bundle.join("cuda-checks"));
    command.args(["--ignored", "--test-threads=1"]);
    if bench.card.emulated {
        // `tests/run gpu-emulated` runs the others.
        command.arg("checks::rows");
    }
    let note = |line: &str| match line.strip_prefix("test ").and_then(|it| it.split_once(" ... ")) {
        Some((check, outcome)) => bench.report.note(check, outcome.into()),
        None => Ok(()),
    };
    let said = follow(&mut command, note).await?;
    ensure!(said.contains(" ... ok"), "no check ran: {said}");
    Ok(Finding::Passed(json!({})))
}

async fn has_tool(bench: &Bench, tool: &str) -> bool {
    !bench.card.emulated && output(bench.command(tool).arg("--version")).await.is_ok()
}

pub async fn sanitise(bench: &Bench) -> Result<Finding> {
    if !has_tool(bench, "compute-sanitizer").await {
        return Ok(Finding::Skipped("it needs a GPU, and compute-sanitizer on the path"));
    }
    for tool in ["memcheck", "synccheck", "racecheck"] {
        let mut command = bench.command("compute-sanitizer");
        command
            .args(["--tool", tool, "--error-exitcode", "1"])
            .arg(bench.bundle.join("cuda-checks"));
        command.args([
            "--ignored",
            "--test-threads=1",
            "checks::rows",
            "checks::attention",
            "checks::products",
            "checks::experts",
        ]);
        let said = output(command.arg("checks::sampling").env("CHECK_8B_WIDTH", "0")).await?;
        bench.report.note(tool, json!(said.lines().last()))?;
    }
    Ok(Finding::Passed(json!({})))
}

pub async fn profile(bench: &Bench) -> Result<Finding> {
    if !has_tool(bench, "ncu").await {
        return Ok(Finding::Skipped("it needs a GPU, and ncu on the path"));
    }
    let mut command = bench.command("ncu");
    command.args(["--clock-control", "none", "--profile-from-start", "off", "--csv"]);
    command.args(["--section", "SpeedOfLight"]).arg(env::current_exe()?).args(["engine", "step"]);
    fs::write(bench.report.beside("gpu-step.csv"), output(&mut command).await?)?;
    Ok(Finding::Measured(json!({"file": "gpu-step.csv"})))
}
