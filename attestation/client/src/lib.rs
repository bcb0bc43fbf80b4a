//! Verifies an Anchorite appliance, and only then talks to it.
//!
//! [`Client`] does it all: it attests, lends the KV key, signs tokens, and attests again when the
//! appliance restarts. [`Proxy`] offers a `Client` to any OpenAI SDK. Underneath, a connection
//! starts as [`Unverified`], and only a passed check turns it into an [`Attested`] one.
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

mod client;
mod connection;
mod endpoint;
mod error;
mod events;
mod proxy;
mod tls;

pub use anchorite_protocol::TenantKeys;
pub use anchorite_verify::Policy;
pub use client::{Client, Options};
pub use connection::{Attested, Call, DEFAULT_USER, Lease, Unverified, VerifiedBoot};
pub use endpoint::Endpoint;
pub use error::Error;
pub use events::{EventSplitter, Events};
pub use proxy::Proxy;
