//! The system calls that the driver makes in the sandbox, and those that the sandbox refuses.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs,
    path::Path,
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{
    Bench,
    appliance::{On, Plan},
    output,
    report::Finding,
};

const MOST_LINES: usize = 15_000;
const REFUSALS: [&str; 4] = ["= -1 ENOSYS", "= -1 EACCES", "= -1 EPERM", "= -1 ENOENT"];

pub async fn record(bench: &Bench) -> Result<Finding> {
    let strace = bench.bundle.join("strace/run");
    if output(bench.command(&strace).args(["-o", "/dev/null", "true"])).await.is_err() {
        return Ok(Finding::Skipped("strace does not work on this machine"));
    }
    let folder = bench.scratch.join("trace");
    fs::create_dir(&folder)?;
    // `-D` leaves the appliance as this program's child, and `-ff` gives each thread a file.
    let mut wrapper = vec![OsString::from(strace)];
    wrapper.extend(["-D", "-ff", "-ttt", "-o"].map(Into::into));
    wrapper.push(folder.join("thread").into());
    // A failure is when the trace is wanted most.
    let served = async {
        let appliance = Plan { wrapper: &wrapper, ..Plan::tiny(On::Device) }.serve(bench).await?;
        appliance.ask("A prompt that fills a block or two.").await?;
        appliance.stop().await
    };
    let failure = served.await.err().map(|error| format!("{error:#}"));

    let threads = read_threads(&folder)?;
    let (mut details, mut raw, mut refused) =
        (json!({"failure": failure}), String::new(), BTreeSet::new());
    for role in ["probe", "engine"] {
        let started = format!("[\"anchorite\", \"{role}\"");
        let is_role = |lines: &[String]| lines.iter().any(|line| line.contains(&started));
        if let Some((&main, _)) = threads.iter().find(|(_, lines)| is_role(lines)) {
            let lines = lines_of_process(&threads, main);
            details[role] = summarise(&lines);
            refused.extend(lines.iter().filter_map(|line| refused_call(line)));
            raw += &format!("== {role}\n{}\n", shortened(&lines).join("\n"));
        }
    }
    fs::write(bench.report.beside("gpu-trace.txt"), raw)?;
    details["refused_calls"] = json!(refused);
    ensure!(details["probe"].is_object(), "the trace shows no process on the GPU: {details}");
    Ok(Finding::Measured(details))
}

/// Seccomp answers `ENOSYS`. For `clone3` that is meant, and libc falls back.
fn refused_call(line: &str) -> Option<&str> {
    let (call, rest) = line.split_once(' ')?.1.split_once('(')?;
    (rest.contains("= -1 ENOSYS") && call != "clone3").then_some(call)
}

/// Every failure, and the end, where a process that failed shows why.
fn shortened<'a>(lines: &[&'a str]) -> Vec<&'a str> {
    let (early, late) = lines.split_at(lines.len().saturating_sub(MOST_LINES));
    let failures = early.iter().filter(|line| line.contains(" = -1 ")).take(MOST_LINES);
    failures.chain(late).copied().collect()
}

fn read_threads(folder: &Path) -> Result<BTreeMap<u32, Vec<String>>> {
    let mut threads = BTreeMap::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        let id = path.extension().unwrap_or_default().to_string_lossy().parse()?;
        threads.insert(
            id,
            String::from_utf8_lossy(&fs::read(path)?).lines().map(Into::into).collect(),
        );
    }
    Ok(threads)
}

/// Of all its threads, in the order of their times.
fn lines_of_process(threads: &BTreeMap<u32, Vec<String>>, main: u32) -> Vec<&str> {
    let (mut lines, mut unread) = (Vec::new(), vec![main]);
    while let Some(thread) = unread.pop() {
        for line in threads.get(&thread).into_iter().flatten() {
            let result = line.rsplit_once(" = ").filter(|_| line.contains(" clone"));
            unread.extend(result.and_then(|(_, id)| id.parse::<u32>().ok()));
            lines.push(line.as_str());
        }
    }
    lines.sort_unstable();
    lines
}

/// Each filter begins a stage.
fn summarise(lines: &[&str]) -> Value {
    let stages = lines.split(|line| line.contains(" seccomp(SECCOMP_SET_MODE_FILTER")).skip(1);
    let summary = |lines: &[&str]| {
        let (mut calls, mut opened, mut refused) =
            (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for (_, line) in lines.iter().filter_map(|line| line.split_once(' ')) {
            let Some((call, _)) = line.split_once('(').filter(|_| line.contains(" = ")) else {
                continue;
            };
            let path = line.split('"').nth(1).unwrap_or_default();
            calls.insert(call.to_owned());
            match REFUSALS.iter().find(|refusal| line.contains(*refusal)) {
                // The loader looks for each library in many folders.
                Some(refusal) if refusal.ends_with("ENOENT") && line.contains("/lib") => {}
                Some(refusal) => drop(refused.insert(format!("{call} {path} {refusal}"))),
                None if call == "openat" => drop(opened.insert(path.to_owned())),
                None => {}
            }
        }
        json!({"calls": calls, "opened": opened, "refused_or_missing": refused})
    };
    ["starting", "running"].into_iter().zip(stages.map(summary)).collect()
}
