//! The OpenAI API, without a transport: request bodies become engine jobs, and the engine's
//! events become replies.
//!
//! Everything here is synchronous, and opens no file and starts no thread. Types that hold
//! tenant text have no `Debug`, and no error repeats any of it.

mod error;
mod exchange;
mod grammar;
mod json;
pub mod limits;
mod model;
mod prompt;
mod reply;
mod request;
mod schema;
mod tokenizer;
mod tool_syntax;

pub use error::{ApiError, ModelError};
pub use exchange::{Action, Context, Exchange, Route};
pub use limits::MAX_BODY_BYTES;
pub use model::{Model, model_json, models_json};
