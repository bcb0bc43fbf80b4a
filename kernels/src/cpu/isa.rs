//! The two products that all heavy work comes down to, and the choice of instructions for them.

use half::f16;

#[cfg(target_arch = "x86_64")]
use super::avx2;
use super::portable;
use crate::Format;
use crate::panel::PANEL;

/// The most rows of input that one pass over a panel serves.
pub const TILE: usize = 6;

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Isa {
    avx2: bool,
}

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

impl Isa {
    pub const PORTABLE: Self = Self { avx2: false };

    pub fn detect() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            return Self { avx2: true };
        }
        Self::PORTABLE
    }

    pub fn name(self) -> &'static str {
        if self.avx2 { "avx2" } else { "portable" }
    }

    /// Sets `out[i]` to the panel times row `i` of the input.
    pub(super) fn multiply(
        self,
        format: Format,
        panel: &[u8],
        input: Input,
        out: &mut [[f32; PANEL]],
    ) {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: only `detect` sets the flag, having found the instructions.
            return unsafe { avx2::multiply(format, panel, input, out) };
        }
        portable::multiply(format, panel, input, out);
    }

    /// Adds to each of up to [`TILE`] rows of `out` the strips, end to end, times that of `input`.
    pub(super) fn accumulate(
        self,
        strips: &[Strip],
        rows: usize,
        input: Strided<&[f32]>,
        out: Strided<&mut [f32]>,
    ) {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: only `detect` sets the flag, having found the instructions.
            return unsafe { avx2::accumulate(strips, rows, input, out) };
        }
        portable::accumulate(strips, rows, input, out);
    }
}
