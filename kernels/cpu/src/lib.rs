//! The CPU backend, and the packing of weights.
//!
//! Every result is a function of one sequence's tokens alone: each sum runs in an order that no
//! batch, chunk or thread count changes.

mod adapters;
mod attention;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod backend;
mod buffer;
mod cache;
mod encoder;
mod experts;
mod full_attention;
mod isa;
mod linear;
pub mod logits;
mod operands;
mod operations;
mod paced;
pub mod panel;
mod pool;
mod portable;
pub mod sampling;
#[cfg(target_arch = "x86_64")]
mod tiling;
pub mod vector;

pub use backend::Cpu;
pub use encoder::Encoder;
pub use isa::Isa;

/// The most tokens in one step.
pub const MAX_ROWS: usize = 192;
