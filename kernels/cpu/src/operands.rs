//! What every instruction set's products are given.

use anchorite_model::format::PANEL;
use half::f16;

/// The most rows of input that one pass over a panel serves.
pub const TILE: usize = 6;
/// The most panels of halves that one pass serves.
pub const HALF_PANELS: usize = 4;

/// The numbers in which a product takes its input.
#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Floats,
    /// Of 16 bits, for weights that are small integers apart from their scales.
    Levels,
    /// Floats that are rounded to BF16. They are also in `packed`, two to a word.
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
    /// The rows as an AVX-512 kernel takes them, if they have been packed for one.
    pub packed: &'a [u32],
}

/// Columns of 16 halves from a KV block, and memory that is worth prefetching meanwhile.
#[derive(Clone, Copy, Default)]
pub struct Strip<'a> {
    pub columns: &'a [[f16; PANEL]],
    pub upcoming: &'a [[f16; PANEL]],
}

/// A matrix of halves. Each panel of 16 rows is `pieces` strips, end to end.
#[derive(Clone, Copy)]
pub struct Halves<'a> {
    /// As `[panel][piece]`. A piece is as long in every panel.
    pub strips: &'a [Strip<'a>],
    pub pieces: usize,
}

/// Rows that start `stride` apart.
#[derive(Clone, Copy)]
pub struct Strided<T> {
    pub values: T,
    pub stride: usize,
}

/// Enough for [`Input::packed`], whichever kernel it is for.
pub fn packed_words(rows: usize, columns: usize) -> usize {
    rows * columns.next_multiple_of(256)
}
