//! The backend's speed by itself, with no sandbox, appliance or model file in the way.

use std::{
    collections::BTreeMap,
    env,
    fs::File,
    io::{self, Write},
    os::fd::AsRawFd,
    process::Stdio,
    time::{Duration, Instant},
};

use anchorite_cuda::{Cuda, Gpu, Room, Weights};
use anchorite_loader::testing::Uniform;
use anchorite_model::{
    BLOCK_TOKENS, Backend, Batch, Format, NumberFormat, Packing,
    sampling::{Action, Choice, Logits, LogitsRequest},
};
use anchorite_sys::{SealedMap, WritableMap};
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use crate::{Bench, follow, model::Shape, report::Finding, worker};

const SPARE_BYTES: u64 = 4 << 30;

/// Llama 3.1 8B's shape in `bf16`, the same with AWQ's 4 bits, or Qwen3-30B-A3B's in FP8.
fn model(kind: &str, emulated: bool) -> Uniform {
    let (dense, format) =
        (Shape::of(emulated).config(), |number| Format { number, packing: Packing::RowMajor });
    let fp8 = Uniform { format: format(NumberFormat::Fp8 { group: 128 }), qk_norm: true, ..dense };
    match kind {
        "quantised" => Uniform { format: format(NumberFormat::Int4 { group: 128 }), ..dense },
        "experts" if emulated => Uniform { experts: Some((4, 2)), ..fp8 },
        "experts" => Uniform {
            layers: 48,
            hidden: 2048,
            intermediate: 768,
            kv_heads: 4,
            vocab: 151_936,
            experts: Some((128, 8)),
            ..fp8
        },
        _ => dense,
    }
}

pub async fn measure(bench: &Bench, kind: &str) -> Result<Finding> {
    let note = |line: &str| {
        let (name, figures): (String, Value) = serde_json::from_str(line)?;
        bench.report.note(&name, figures)
    };
    follow(bench.command(env::current_exe()?).args(["engine", "all", kind]), note).await?;
    Ok(Finding::Measured(json!({"config": format!("{:?}", model(kind, bench.card.emulated))})))
}

/// What is tried: sequences in a step, tokens before them, and the tokens of a long prompt.
struct Sizes {
    batches: &'static [usize],
    contexts: &'static [usize],
    prompts: &'static [usize],
    each: Duration,
}

const ON_A_GPU: Sizes = Sizes {
    batches: &[1, 8, 64, 256],
    contexts: &[128, 2048, 8192],
    prompts: &[1024, 8192, 32_768],
    each: Duration::from_millis(500),
};
const REHEARSAL: Sizes =
    Sizes { batches: &[1, 2], contexts: &[16], prompts: &[16], each: Duration::ZERO };

pub fn be(job: &[String]) -> Result<()> {
    let gpu = Gpu::open()?;
    let emulated = gpu.name() == "Emulated GPU";
    let (sizes, mut config) =
        (if emulated { REHEARSAL } else { ON_A_GPU }, Shape::of(emulated).config());
    match &job.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["all", kind] => {
            let weights = random_weights(model(kind, emulated))?;
            all(&gpu, &weights, &sizes)?;
            for processes in [2, 4].into_iter().filter(|_| *kind == "dense") {
                say(format!("processes_{processes}"), side_by_side(&weights, processes)?);
            }
            Ok(())
        }
        ["beside", weights] => {
            let mut cuda = start(&gpu, &SealedMap::new(File::open(weights)?)?, 1 << 30)?;
            println!("open");
            io::stdin().read_line(&mut String::new())?;
            println!("{}", decode(&mut cuda, 1, sizes.contexts[0], GREEDY, 6 * sizes.each)?);
            Ok(())
        }
        ["step"] => {
            config.layers = 1;
            let mut cuda = start(&gpu, &SealedMap::new(random_weights(config)?)?, 1 << 30)?;
            gpu.start_profiler()?;
            step(&mut cuda, &batch(8, 2048, 1), GREEDY)
        }
        _ => bail!("there is no job {job:?}"),
    }
}

fn random_weights(config: Uniform) -> Result<File> {
    let allocate = |bytes| WritableMap::new("weights", bytes);
    let weights =
        anchorite_loader::testing::random_weights(config.describe(), config.format, 1, allocate)?
            .finish(usize::MAX)?;
    anchorite_sys::seal(&weights)?;
    Ok(weights.into())
}

fn start(gpu: &Gpu, sealed: &[u8], kv_bytes: u64) -> Result<Cuda> {
    Ok(Cuda::start(Weights::upload(gpu, sealed)?, Room::for_kv(1, kv_bytes))?)
}

fn say(name: String, figures: Value) {
    println!("{}", json!([name, figures]));
}

fn all(gpu: &Gpu, weights: &File, sizes: &Sizes) -> Result<()> {
    let (sealed, began) = (SealedMap::new(weights)?, Instant::now());
    let uploaded = Weights::upload(gpu, &sealed)?;
    let (upload, began) = (began.elapsed().as_secs_f64(), Instant::now());
    let most = if sizes.each.is_zero() { 1 << 20 } else { 40 << 30 };
    let kv_bytes = gpu.memory()?.free.saturating_sub(SPARE_BYTES).min(most);
    let mut cuda = Cuda::start(uploaded, Room::for_kv(1, kv_bytes))?;
    say(
        "start".into(),
        json!({"upload_seconds": upload, "start_seconds": began.elapsed().as_secs_f64()}),
    );

    for &context in sizes.contexts {
        for &sequences in sizes.batches {
            if sequences * (context / BLOCK_TOKENS + 1) <= cuda.blocks() {
                let figures = decode(&mut cuda, sequences, context, GREEDY, sizes.each)?;
                say(format!("decode_{sequences}_at_{context}"), figures);
            }
        }
    }
    // Random weights give a nearly flat distribution, which is the ranked sampler's worst case.
    for (name, sampling) in [("temperature", (1.0, 1.0)), ("top_p", (1.0, 0.9))] {
        for &sequences in sizes.batches {
            let figures = decode(&mut cuda, sequences, sizes.contexts[0], sampling, sizes.each)?;
            say(format!("decode_{sequences}_with_{name}"), figures);
        }
    }
    for &tokens in sizes.prompts {
        let rows = tokens.min(cuda.limits().rows);
        let mut starts = (0..tokens).step_by(rows);
        let began = Instant::now();
        starts.try_for_each(|start| step(&mut cuda, &batch(1, start, rows), GREEDY))?;
        let rate = tokens as f64 / began.elapsed().as_secs_f64();
        say(format!("prefill_{tokens}"), json!({"tokens_per_second": rate}));
    }
    Ok(())
}

/// Each has a context and weights of its own, as `process` tenants do.
fn side_by_side(weights: &File, processes: usize) -> Result<Value> {
    let path = format!("/proc/{}/fd/{}", std::process::id(), weights.as_raw_fd());
    let engines =
        (0..processes).map(|_| worker::spawn(&["engine", "beside", &path], Stdio::piped()));
    let mut engines = engines.collect::<io::Result<Vec<_>>>()?;
    if !engines.iter_mut().all(worker::holds_a_context) {
        return Ok(json!("they did not all start"));
    }
    for engine in &mut engines {
        writeln!(engine.stdin.as_mut().context("it is piped")?)?;
    }
    let figures = |engine: std::process::Child| {
        anyhow::Ok(serde_json::from_slice::<Value>(&engine.wait_with_output()?.stdout)?)
    };
    engines.into_iter().map(figures).collect()
}

/// The temperature and `top_p`.
type Sampling = (f32, f32);
const GREEDY: Sampling = (0.0, 1.0);

fn decode(
    cuda: &mut Cuda,
    sequences: usize,
    context: usize,
    sampling: Sampling,
    time: Duration,
) -> Result<Value> {
    let batch = batch(sequences, context, 1);
    step(cuda, &batch, sampling)?;
    let (began, mut steps) = (Instant::now(), 0.0);
    while steps == 0.0 || began.elapsed() < time {
        step(cuda, &batch, sampling)?;
        steps += 1.0;
    }
    let seconds = began.elapsed().as_secs_f64() / steps;
    Ok(json!({"step_milliseconds": 1e3 * seconds, "tokens_per_second": sequences as f64 / seconds}))
}

/// Each sequence has blocks of its own. What they hold does not change a step's time.
fn batch(sequences: usize, start: usize, rows: usize) -> Batch {
    let (mut batch, pages) = (Batch::default(), (start + rows).div_ceil(BLOCK_TOKENS) as u32);
    for sequence in 0..sequences as u32 {
        let blocks: Vec<_> = (sequence * pages..(sequence + 1) * pages).collect();
        // Tokens that differ, so that they pick different experts.
        let tokens = Vec::from_iter((0..rows as u32).map(|at| 40 + (sequence + 7 * at) % 256));
        batch.push(&tokens, start, &blocks, 1);
    }
    batch
}

fn step(cuda: &mut Cuda, batch: &Batch, (temperature, top_p): Sampling) -> Result<()> {
    let counts = &BTreeMap::new();
    let request = |output| LogitsRequest {
        logits: Logits::Output(output),
        action: Action::Choose(Choice {
            temperature,
            top_k: 0,
            top_p,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            counts,
            bias: &[],
            mask: None,
            fraction: 0.5,
            alternatives: None,
        }),
    };
    let requests: Vec<_> = (0..batch.outputs().len() as u32).map(request).collect();
    Ok(cuda.step(batch, &requests, &mut || 1).map(drop)?)
}
