//! Transformer kernels behind one backend interface, and the packed weights that they read.
//!
//! Every result is a function of one sequence's tokens alone: each sum runs in an order that no
//! batch, chunk or thread count changes.

mod backend;
mod config;
pub mod cpu;
pub mod layout;
pub mod logits;
pub mod panel;
mod vector;

pub use backend::{Backend, Batch, Checkpoint, MAX_OUTPUTS, MAX_ROWS, Row};
pub use config::{BLOCK_TOKENS, Config, Format};
