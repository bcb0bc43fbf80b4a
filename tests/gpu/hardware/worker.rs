//! The checks that open the device themselves. Each is a process, so that its contexts end with it.

use std::{
    env,
    io::{self, BufRead, BufReader, Read},
    os::fd::AsFd,
    process::{Child, Command, Stdio},
};

use anchorite_cuda::{Gpu, SharedWeights, Weights};
use anchorite_loader::testing::archive_folder;
use anchorite_protocol::{Device, Precision};
use anchorite_sys::WritableMap;
use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use crate::{Bench, output, report::Finding};

/// Above the 18 that confidential mode is said to allow.
const MOST_CONTEXTS: usize = 24;

pub async fn run(bench: &Bench, job: &str) -> Result<Finding> {
    let said = output(bench.command(env::current_exe()?).args(["worker", job])).await?;
    let details = serde_json::from_str(&said)?;
    Ok(if job == "share" { Finding::Passed(details) } else { Finding::Measured(details) })
}

/// The context lasts as long as the process does.
pub fn keep_a_context(bench: &Bench) -> io::Result<tokio::process::Child> {
    let mut command = bench.command(env::current_exe()?);
    command.args(["worker", "hold"]).stdin(Stdio::piped()).stdout(Stdio::null()).spawn()
}

pub fn be(job: &str) -> Result<()> {
    let gpu = Gpu::open()?;
    let answer = match job {
        "share" => share(&gpu, "import")?,
        "tamper" => share(&gpu, "overwrite")?,
        "import" | "overwrite" => {
            let weights = Weights::import(&gpu, &tiny()?, io::stdin().as_fd())?;
            let write = (job == "overwrite").then(|| weights.overwrite(4096, b"another's"));
            json!(write.and_then(Result::err).map(|refusal| refusal.to_string()))
        }
        "memory" => {
            let before = gpu.memory()?.free;
            let mut other = spawn(&["worker", "hold"], Stdio::piped())?;
            ensure!(holds_a_context(&mut other), "a second context did not open");
            json!({"bytes": before.saturating_sub(gpu.memory()?.free)})
        }
        "contexts" => {
            let others = (1..MOST_CONTEXTS).map(|_| spawn(&["worker", "hold"], Stdio::piped()));
            let mut others = others.collect::<io::Result<Vec<_>>>()?;
            let held = others.iter_mut().map(holds_a_context).filter(|&holds| holds).count();
            json!({"tried": MOST_CONTEXTS, "opened_beside_the_keeper": 1 + held})
        }
        "hold" => {
            println!("open");
            return Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?);
        }
        "fault" => match gpu.provoke_fault() {
            Ok(()) => bail!("the kernel did not fault"),
            Err(fault) => json!({"fault": fault.to_string()}),
        },
        _ => bail!("there is no job `{job}`"),
    };
    println!("{answer}");
    Ok(())
}

fn tiny() -> Result<WritableMap> {
    let allocate = |bytes| WritableMap::new("weights", bytes);
    Ok(anchorite_loader::load(
        &mut archive_folder("tiny")?,
        Precision::Bf16,
        Device::Cuda,
        allocate,
    )?
    .0)
}

pub fn spawn(arguments: &[&str], input: Stdio) -> io::Result<Child> {
    let mut command = Command::new(env::current_exe()?);
    anchorite_sys::end_with_parent(command.args(arguments));
    command.stdin(input).stdout(Stdio::piped()).spawn()
}

/// It keeps the context for as long as its `Child` lives.
pub fn holds_a_context(child: &mut Child) -> bool {
    let line = child.stdout.as_mut().and_then(|said| BufReader::new(said).lines().next());
    line.is_some_and(|line| line.is_ok_and(|line| line == "open"))
}

fn share(gpu: &Gpu, importer: &str) -> Result<Value> {
    let sealed = tiny()?;
    let shared = SharedWeights::upload(gpu, &sealed)?;
    ensure!(shared.matches(&sealed)?, "the copy differs from its source");
    let answer = spawn(&["worker", importer], shared.export()?.into())?.wait_with_output()?;
    ensure!(answer.status.success(), "another process could not import the copy");
    let refusal: Value = serde_json::from_slice(&answer.stdout)?;
    Ok(json!({"the_copy_was_changed": !shared.matches(&sealed)?, "write_refused_with": refusal}))
}
