//! Times the bare engine: no cell, TLS, sandbox or sealing. Prints one JSON line for each work.
//!
//!     cargo run --release -p anchorite-engine --example bench -- MODEL_DIR q8 2 [WORK...]
//!
//! The works are `decode`, `depth`, `prefill`, `streams` and `restore`. A work named `-` reads
//! further names from standard input, so that a script can interleave runs with another program.

#[path = "../tests/support/mod.rs"]
mod support;

use std::{io, process::ExitCode, time::Duration};

use anchorite_engine::testing::Settings;
use anchorite_loader::testing;
use anchorite_wire::engine::JobSpec;
use rustix::time::{ClockId, clock_gettime};
use serde_json::json;
use support::*;

const WORKS: [&str; 5] = ["decode", "depth", "prefill", "streams", "restore"];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [dir, precision, threads, works @ ..] = &arguments[..] else { return usage() };
    let (Ok(precision), Ok(threads)) = (precision.parse(), threads.parse()) else { return usage() };
    let weights = load(testing::archive_folder(dir).expect("a model's folder"), precision);
    let works: Box<dyn Iterator<Item = String>> = match works {
        [] => Box::new(WORKS.into_iter().map(String::from)),
        [dash] if dash == "-" => Box::new(io::stdin().lines().map_while(Result::ok)),
        _ => Box::new(works.iter().cloned()),
    };
    for work in works {
        let Some([wall, cpu]) = measure(&weights, Settings { threads, ..ROOMY }, &work) else {
            return usage();
        };
        println!(
            "{}",
            json!({"work": work, "tokens_per_second": wall, "tokens_per_cpu_second": cpu})
        );
    }
    ExitCode::SUCCESS
}

fn usage() -> ExitCode {
    eprintln!("usage: bench MODEL_DIR bf16|q8|q4 THREADS [{}|-]...", WORKS.join("|"));
    ExitCode::from(2)
}

fn measure(weights: &[u8], settings: Settings, work: &str) -> Option<[f64; 2]> {
    let job = |seed, len, reply| JobSpec { logprobs: None, ..greedy(prompt(seed, len), reply) };
    let decode = |cell: &mut Cell, depth| {
        let id = cell.submit(job(0, depth, 129));
        cell.until(|cell| !cell.replies[id].tokens.is_empty());
        rate(128, || cell.settle())
    };
    Some(match work {
        "decode" => with_engine(weights, settings, |cell| decode(cell, 1)),
        "depth" => with_engine(weights, settings, |cell| decode(cell, 2048)),
        "prefill" => with_engine(weights, settings, |cell| rate(512, || cell.run(job(0, 512, 1)))),
        // Output tokens, with the prompts' time counted.
        "streams" => with_engine(weights, settings, |cell| {
            rate(8 * 128, || cell.run_all((0..8).map(|seed| job(seed, 128, 128))))
        }),
        // Prompt tokens up to the first reply token, in a new engine that is given their blocks.
        "restore" => {
            let settings = Settings { export_blocks: true, ..settings };
            let store = with_engine(weights, settings, |cell| {
                cell.run(job(0, 2000, 1));
                std::mem::take(&mut cell.store)
            });
            with_engine(weights, settings, |cell| {
                cell.store = store;
                rate(2000, || cell.run(job(0, 2000, 1)))
            })
        }
        _ => return None,
    })
}

/// By the wall clock, and by CPU time, which other programs disturb less.
fn rate<T>(tokens: u32, work: impl FnOnce() -> T) -> [f64; 2] {
    let now = |clock| Duration::try_from(clock_gettime(clock)).unwrap_or_default().as_secs_f64();
    let starts = [ClockId::Monotonic, ClockId::ProcessCPUTime].map(|clock| (clock, now(clock)));
    work();
    starts.map(|(clock, start)| (10.0 * f64::from(tokens) / (now(clock) - start)).round() / 10.0)
}
