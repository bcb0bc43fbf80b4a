//! How a matrix is stored. Each backend says which formats it takes.

use serde::{Deserialize, Serialize};

/// Rows that are stored together. A matrix is padded with zeros to a whole number of panels.
pub const PANEL: usize = 16;
/// Columns that share a scale.
pub const GROUP: usize = 32;
/// The f16 scales of one group, for each row of a panel.
pub const SCALE_BYTES: usize = 2 * PANEL;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Format {
    pub number: NumberFormat,
    pub packing: Packing,
}

/// How one weight is written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum NumberFormat {
    Bf16,
    /// 8 bits a weight, and an f16 scale for every 32.
    Q8,
    /// 4 bits a weight, and an f16 scale for every 32.
    Q4,
}

/// The order of the weights within a panel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Packing {
    /// The rows are interleaved, so that vector instructions read a panel front to back.
    Interleaved,
    /// One row after another, as BLAS libraries want them. Only for [`NumberFormat::Bf16`].
    RowMajor,
}

impl NumberFormat {
    /// For a matrix whose errors matter most.
    pub fn at_least_8_bits(self) -> Self {
        if self == Self::Q4 { Self::Q8 } else { self }
    }

    pub const fn panel_bytes(self, columns: usize) -> usize {
        match self {
            Self::Bf16 => 2 * PANEL * columns,
            Self::Q8 => columns / GROUP * (SCALE_BYTES + PANEL * GROUP),
            Self::Q4 => columns / GROUP * (SCALE_BYTES + PANEL * GROUP / 2),
        }
    }
}

impl Format {
    pub const BF16_ROW_MAJOR: Self =
        Self { number: NumberFormat::Bf16, packing: Packing::RowMajor };

    pub const fn interleaved(number: NumberFormat) -> Self {
        Self { number, packing: Packing::Interleaved }
    }
}
