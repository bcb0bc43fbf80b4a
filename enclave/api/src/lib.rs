//! The API, without a transport. One request takes this path:
//!
//! 1. The route's dialect parses the body into a neutral `Request`.
//! 2. A `Generation` turns that into jobs for the engine, and the engine's tokens into neutral events.
//! 3. The dialect renders those events, or an error, for the client.
//!
//! An [`Exchange`] joins the three, so that the cell needs to know no dialect. For embeddings and
//! reranking a `Batch` takes the `Generation`'s place, and the tokenizer's routes need no engine.
//!
//! Everything here is synchronous, and opens no file and starts no thread. Types that hold
//! tenant text have no `Debug`, and no error repeats any of it.

mod catalog;
mod dialect;
mod encoding;
mod error;
mod exchange;
mod generation;
mod grammar;
mod json;
pub mod limits;
mod model;
mod prompt;
mod reply;
mod request;
mod routes;
mod run;
mod schema;
mod template;
mod tokenizer;
mod tool_syntax;

pub use catalog::Catalog;
pub use dialect::{Context, ServerEvent};
pub use error::{ApiError, ModelError};
pub use exchange::{Action, Exchange};
pub use limits::MAX_BODY_BYTES;
pub use model::Model;
pub use routes::{Endpoint, Route, error_body};
