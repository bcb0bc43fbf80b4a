//! Verifies an Anchorite appliance, and only then talks to it.
//!
//! [`Client`] does it all: it attests each cell that it meets, lends the KV key, signs tokens,
//! and tries again when that is safe. [`Proxy`] offers a `Client` to any OpenAI SDK, and
//! [`receipt`] shows an auditor what answered. `examples/ask.rs` is a whole program.
//!
//! ```no_run
//! use anchorite_client::{Call, Client, Events, Options, Policy, TenantKeys};
//!
//! # async fn example() -> Result<(), Box<dyn std::error::Error>> {
//! let keys = TenantKeys::from_file(&std::fs::read("tenant.key")?)?;
//! let policy = Policy::from_file(&std::fs::read("policy.toml")?)?;
//! let client = Client::new("llm.example.com:8443".parse()?, keys, policy, Options::default());
//!
//! let request = serde_json::json!({
//!     "messages": [{"role": "user", "content": "Why is the sky blue?"}],
//!     "stream": true,
//! });
//! let response = client.send(&Call::post("/v1/chat/completions", &request)).await?;
//! let mut events = Events::new(response).await?;
//! while let Some(chunk) = events.next().await? {
//!     print!("{}", chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default());
//! }
//! # Ok(()) }
//! ```
//!
//! Underneath, a connection starts as [`Unverified`], and only a passed check turns it into an
//! [`Attested`] one:
//!
//! ```no_run
//! # use anchorite_client::*;
//! # async fn example(keys: TenantKeys, policy: Policy) -> Result<(), Box<dyn std::error::Error>> {
//! let connection = Unverified::connect(&"llm.example.com".parse()?, keys.tenant_id()).await?;
//! let mut connection = connection.verify(&keys, &policy).await?;
//! connection.lend_key(&keys, Lease::default()).await?;
//! # Ok(()) }
//! ```
//!
//! Without the line that verifies, the same program does not compile:
//!
//! ```compile_fail,E0599
//! # use anchorite_client::*;
//! # async fn example(keys: TenantKeys, policy: Policy) -> Result<(), Box<dyn std::error::Error>> {
//! let mut connection = Unverified::connect(&"llm.example.com".parse()?, keys.tenant_id()).await?;
//! connection.lend_key(&keys, Lease::default()).await?;
//! # Ok(()) }
//! ```

#![warn(missing_docs)]

mod adapter;
mod adapters;
mod caller;
mod client;
mod connection;
mod endpoint;
mod error;
mod events;
mod metrics;
mod organisation;
mod padding;
mod pool;
mod proxy;
pub mod receipt;
mod replicas;
mod retry;
mod server_name;
mod sse;
mod tls;
mod tunnel;
mod verdicts;
mod wire;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use adapter::Adapter;
pub use anchorite_protocol::TenantKeys;
pub use anchorite_verify::Policy;
pub use caller::Caller;
pub use client::{Client, Notice, Options};
pub use connection::{Attested, Call, DEFAULT_USER, Lease, Unverified, VerifiedBoot};
pub use endpoint::Endpoint;
pub use error::Error;
pub use events::{EventSplitter, Events};
pub use organisation::Exchanged;
pub use proxy::{Proxy, SignInError, StreamStage};
pub use replicas::Replicas;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
