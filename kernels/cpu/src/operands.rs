//! What every instruction set's products are given.

use anchorite_model::format::PANEL;
use half::f16;

/// The most rows of input that one pass over a panel serves.
pub const TILE: usize = 6;

/// The numbers in which a product takes its input.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Floats,
    /// Of 16 bits, for weights that are small integers apart from their scales.
    Levels,
    /// Kept in place of the levels.
    Bf16,
}

/// Rows to multiply by a panel.
#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub form: Form,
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
