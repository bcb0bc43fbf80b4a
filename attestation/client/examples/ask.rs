//! Verifies an appliance, asks it one question, and checks the receipt of the answer.
//!
//!     cargo run -p anchorite-client --example ask -- URL tenant.key policy.toml "Why is the sky blue?"

use std::{env, error::Error, fs, sync::Arc, time::SystemTime};

use anchorite_client::{
    Call, Client, Options, Policy, TenantKeys, VerifiedBoot,
    receipt::{Flaw, Record, Texts, Transcript},
};
use http_body_util::BodyExt;
use serde_json::{Value, json};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    println!("{}", ask(&env::args().skip(1).collect::<Vec<_>>()).await?);
    Ok(())
}

pub async fn ask(arguments: &[String]) -> Result<String, Box<dyn Error>> {
    let [url, key_file, policy_file, question] = arguments else {
        return Err("usage: ask URL KEY_FILE POLICY_FILE QUESTION".into());
    };
    let keys = TenantKeys::from_file(&fs::read(key_file)?)?;
    let policy = Policy::from_file(&fs::read(policy_file)?)?;
    let client = Client::new(url.parse()?, keys, policy.clone(), Options::default());
    // A proxy of this tenant's may be running, whose lease this should not change.
    client.join_lease();

    // Nothing secret is sent unless the appliance meets the policy.
    let request = json!({"messages": [{"role": "user", "content": question}], "max_tokens": 64});
    let call = Call { receipt: true, ..Call::post("/v1/chat/completions", &request) };
    let response = anchorite_client::Error::unless_success(client.send(&call).await?).await?;
    let (head, body) = response.into_parts();
    let reply = Transcript::of(&body.collect().await?.to_bytes())?;

    // Saved as JSON, this record is what `anchorite receipt check` reads.
    let boot: &Arc<VerifiedBoot> = head.extensions.get().ok_or("no boot was recorded")?;
    let record = Record::new(reply.receipt().ok_or(Flaw::Missing)??, boot.attestation().clone());
    let texts = Texts { request: Some(&call.body), reply: Some(&reply) };
    let verdict = record.check(texts, &policy, SystemTime::now());
    if !verdict.accepted() {
        return Err(verdict.to_string().into());
    }
    let reply: Value = serde_json::from_str(reply.text())?;
    Ok(format!("{}\n\n{verdict}", reply["choices"][0]["message"]["content"]))
}
