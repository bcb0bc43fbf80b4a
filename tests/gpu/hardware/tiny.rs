//! The whole appliance on the device, with a model that the emulator can run too.

use anyhow::{Result, bail, ensure};
use serde_json::json;

use crate::{
    Bench,
    appliance::{On, Plan},
    report::Finding,
    worker,
};

const PROMPT: &str = "A prompt that crosses a few pages of the cache.";
/// In nats. Activations are rounded to BF16 on the device, and not on the CPU.
const TOLERANCE: f64 = 0.1;

/// The sandbox layers to leave off, in the order of trying.
const FALLBACKS: [&[&str]; 4] = [
    &[],
    &["seccomp"],
    &["seccomp", "landlock", "namespaces"],
    &["seccomp", "landlock", "namespaces", "uid", "no-dumps"],
];

/// The fewest layers without which an engine prefills, decodes and reuses blocks.
pub async fn layers_to_skip(bench: &Bench) -> Result<&'static [&'static str]> {
    if let Some(known) = bench.skipped_layers.get() {
        return Ok(known);
    }
    for skip in FALLBACKS {
        let attempt = async {
            let appliance = Plan { skip, ..Plan::tiny(On::Device) }.serve(bench).await?;
            appliance.ask(PROMPT).await.and(appliance.ask(PROMPT).await)?;
            let layers = appliance.ready["sandbox"].clone();
            appliance.stop().await.map(|()| layers)
        };
        match attempt.await {
            Ok(layers) => {
                bench.skipped_layers.set(Some(skip));
                return bench.report.describe("sandbox_that_served", layers).map(|()| skip);
            }
            Err(error) => {
                bench.report.note(&format!("skipping {skip:?}"), format!("{error:#}").into())?
            }
        }
    }
    bail!("no engine serves, even without a sandbox")
}

pub async fn sandbox(bench: &Bench) -> Result<Finding> {
    let skipped = layers_to_skip(bench).await?;
    let refused = &bench.report.details("syscall_trace")["refused_calls"];
    ensure!(
        skipped.is_empty(),
        "an engine serves only without {}, as the later checks do; the calls that the trace shows \
         refused are {refused}",
        skipped.join(", ")
    );
    Ok(Finding::Passed(json!({})))
}

pub async fn agreement(bench: &Bench, model: &str, settings: &str) -> Result<Finding> {
    let (mut replies, skip) = (Vec::new(), layers_to_skip(bench).await?);
    for on in [On::Device, On::Emulator, On::Cpu] {
        let appliance = Plan { model, settings, skip, ..Plan::tiny(on) }.serve(bench).await?;
        replies.push(appliance.ask(PROMPT).await?);
        appliance.stop().await?;
    }
    let mut details = json!({});
    for (name, other) in [("emulator", &replies[1]), ("cpu", &replies[2])] {
        let pairs = || replies[0].iter().zip(other);
        let same = pairs().take_while(|(ours, theirs)| ours.0 == theirs.0).count();
        // Two tokens may be all but tied. Their probabilities must still agree; what follows need not.
        let gaps: Vec<_> = pairs().take(same + 1).map(|(a, b)| (a.1 - b.1).abs()).collect();
        ensure!(
            !gaps.is_empty() && gaps.iter().all(|gap| *gap < TOLERANCE),
            "log probabilities differ from the {name}'s by {gaps:?}"
        );
        details[name] = json!({"same_tokens": same, "of": other.len(), "logprob_gaps": gaps});
    }
    Ok(Finding::Passed(details))
}

/// An engine answers throughout, while another process's context faults.
pub async fn fault(bench: &Bench) -> Result<Finding> {
    let skip = layers_to_skip(bench).await?;
    let appliance = Plan { skip, ..Plan::tiny(On::Device) }.serve(bench).await?;
    let expected = appliance.ask("hi").await?[0].clone();
    let same = async || {
        let (token, logprob) = appliance.ask("hi").await?.swap_remove(0);
        ensure!(token == expected.0 && (logprob - expected.1).abs() < TOLERANCE, "a reply changed");
        Ok(())
    };
    let busy = async {
        loop {
            same().await?;
        }
    };
    let fault =
        tokio::select! { fault = worker::run(bench, "fault") => fault, failed = busy => failed };
    same().await?;
    appliance.stop().await?;
    Ok(match fault? {
        Finding::Measured(fault) => Finding::Passed(fault),
        other => other,
    })
}
