//! The Rust client, in the few shapes that cross easily into another language: bytes, and JSON as
//! text. The Python and Node packages add only what their own HTTP libraries need.

mod exchange;
mod failure;
mod offline;
mod session;

pub use exchange::Exchange;
pub use failure::Failure;
pub use offline::{check_evidence, check_receipt};
pub use session::Session;

fn parse<T: serde::de::DeserializeOwned>(json: &str) -> Result<T, Failure> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(json))
        .map_err(|error| anyhow::anyhow!("{error}").into())
}
