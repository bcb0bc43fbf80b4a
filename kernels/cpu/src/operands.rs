//! What every instruction set's products are given.

use anchorite_model::format::PANEL;
use half::f16;

/// The most rows of input that one pass over a panel serves.
pub const TILE: usize = 6;

/// Rows to multiply by a panel: floats for `Bf16`, and otherwise 16-bit levels.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub columns: usize,
    pub floats: &'a [f32],
    pub levels: &'a [i16],
    /// The value of one level, for each row.
    pub steps: &'a [f32],
}

/// Columns of 16 halves from a KV block, and memory that is worth prefetching meanwhile.
#[derive(Clone, Copy, Default)]
pub struct Strip<'a> {
    pub columns: &'a [[f16; PANEL]],
    pub upcoming: &'a [[f16; PANEL]],
}

/// Rows that start `stride` apart.
pub struct Strided<T> {
    pub values: T,
    pub stride: usize,
}
