//! The CUDA backend. NVIDIA's libraries are loaded when a [`Gpu`] is opened, and never linked.
//!
//! It has run only on the emulator in `kernels/emulator`, and not on hardware.

mod abi;
mod adapters;
mod backend;
mod blas;
mod buffers;
#[cfg(test)]
mod checks;
mod driver;
mod gpu;
mod kernels;
mod mapping;
mod model;
mod module;
mod operations;
mod params;
mod plan;
mod steps;
mod stream;
mod weights;
mod worker;

pub use backend::Cuda;
pub use buffers::{Footprint, Room};
pub use gpu::{Gpu, Memory};
pub use weights::{SharedWeights, Weights};
