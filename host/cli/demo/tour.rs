//! The demo's tour. Every verdict and figure in it comes from the running appliance.

use std::time::Instant;

use anchorite_client::{Call, Error, Events, Policy, Unverified};
use anchorite_host::BootedModel;
use anchorite_protocol::{Hex, ModelKind, random};
use anchorite_tenant::{chat::print_answer, keys::load_keys, say};
use anchorite_verify::{Measurement, PolicySeed, policy_template};
use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use super::appliance::{DemoAppliance, Tenant};
use crate::serve::policy_seed;

const QUESTION: &str = "What is the capital of France, and what is it known for?";

pub async fn give(demo: &DemoAppliance, ends_after: bool) -> Result<()> {
    let (first, model) = (&demo.tenants[0], &demo.booted.models[0]);
    let chats = (model.kind == ModelKind::Chat).then_some(&*model.name);
    say!("Anchorite is serving {} on {}.", demo.booted.model_names(), demo.endpoint);
    say!("The platform is SIMULATED: the processes, sandboxes and checks are real, but no");
    say!("hardware hides anything from this machine's owner.");

    say!("\n1. Before it sends a key or a prompt, {} verifies its cell.\n", first.name);
    say!("{}", first.client.verify().await?.appraisal().to_string().trim_end());

    say!("\n2. It asks: {QUESTION}\n");
    if let Some(model) = chats {
        let messages = json!([{"role": "user", "content": QUESTION}]);
        let request =
            json!({"model": model, "messages": messages, "temperature": 0, "max_tokens": 64});
        print_answer(&first.client, request).await?;
    } else {
        say!("  Skipped: this needs a chat model.");
    }

    say!("\n3. A client whose policy expects another image stops before it sends any key.\n");
    wrong_measurement(demo, first).await?;

    say!("\n4. One tenant gains nothing from another's prompt.\n");
    match chats.zip(demo.tenants.get(1)) {
        Some((model, second)) => separate_caches(model, first, second).await?,
        None => say!("  Skipped: this needs two tenants, and a chat model."),
    }

    let lasts = if ends_after {
        "Without --once the demo keeps serving, and these work"
    } else {
        "Try it yourself"
    };
    say!("\n{lasts}:");
    for model in &demo.booted.models {
        say!("\n{}", snippets(model, first));
    }
    if !ends_after {
        say!("\nSee the proof and chat in a browser: {}", first.page);
        say!("\nThe keys and the policy are in {}.", demo.policy_file.with_file_name("").display());
        say!("Serving. Ctrl-C stops.");
    }
    Ok(())
}

async fn wrong_measurement(demo: &DemoAppliance, tenant: &Tenant) -> Result<()> {
    let seed = PolicySeed {
        measurements: vec![Measurement::Snp(Hex(random()))],
        ..policy_seed(&demo.booted)?
    };
    let (policy, keys) =
        (Policy::from_file(policy_template(&seed).as_bytes())?, load_keys(&tenant.key_file)?);
    match Unverified::connect(&demo.endpoint, tenant.id).await?.verify(&keys, &policy).await {
        Err(Error::Refused(appraisal)) => {
            for refusal in appraisal.refusals() {
                say!("  Refused: {refusal}");
            }
            Ok(())
        }
        Err(error) => Err(error.into()),
        Ok(_) => bail!("a wrong measurement was accepted"),
    }
}

async fn separate_caches(model: &str, first: &Tenant, second: &Tenant) -> Result<()> {
    // The number comes first, so that no earlier run has cached this prompt.
    let clauses =
        "The buyer pays in three parts, and the seller keeps the patents until the last. ";
    let prompt =
        format!("Contract {}. {}Who keeps the patents?", Hex(random::<4>()), clauses.repeat(8));
    let request = json!({
        "model": model, "max_tokens": 1, "stream": true, "stream_options": {"include_usage": true},
        "messages": [{"role": "system", "content": prompt}, {"role": "user", "content": "Answer briefly."}],
    });
    let mut cached = 0;
    for (tenant, what) in
        [(first, "sends a contract"), (first, "sends it again"), (second, "sends the same")]
    {
        let started = Instant::now();
        let mut events =
            Events::new(tenant.client.send(&Call::post("/v1/chat/completions", &request)).await?)
                .await?;
        let mut usage = json!(null);
        while let Some(mut chunk) = events.next().await? {
            usage = chunk["usage"].take();
        }
        cached = usage["prompt_tokens_details"]["cached_tokens"]
            .as_u64()
            .context("the reply has no usage")?;
        let (total, time) = (&usage["prompt_tokens"], started.elapsed().as_millis());
        say!("  {} {what:<17} {cached:>3} of {total} tokens cached, {time:>5} ms", tenant.name);
    }
    ensure!(cached == 0, "the second tenant's prompt was found in a cache");
    Ok(())
}

fn snippets(model: &BootedModel, tenant: &Tenant) -> String {
    let (Tenant { base_url, api_key, .. }, name) = (tenant, json!(model.name));
    let curl = |path: &str, fields: &str| {
        let body = format!(r#"{{"model": {name}, {fields}}}"#).replace('\'', r"'\''");
        format!(
            "curl {base_url}/{path} -H 'Authorization: Bearer {api_key}' \
             -H 'Content-Type: application/json' -d '{body}'"
        )
    };
    let messages = r#"[{"role": "user", "content": "Name three rivers."}]"#;
    match model.kind {
        ModelKind::Embedding => curl("embeddings", r#""input": "Name three rivers.""#),
        ModelKind::Rerank => {
            curl("rerank", r#""query": "A river", "documents": ["Everest", "The Nile"]"#)
        }
        ModelKind::Chat => format!(
            "{}\n\n\
             # Python, after `pip install openai`\n\
             from openai import OpenAI\n\
             client = OpenAI(base_url=\"{base_url}\", api_key=\"{api_key}\")\n\
             messages = {messages}\n\
             reply = client.chat.completions.create(model={name}, messages=messages, max_tokens=64)\n\
             print(reply.choices[0].message.content)",
            curl("chat/completions", &format!(r#""max_tokens": 64, "messages": {messages}"#))
        ),
    }
}
