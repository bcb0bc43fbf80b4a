//! How a matrix is stored. Each backend says which formats it takes.

use serde::{Deserialize, Serialize};

use crate::Description;

/// Rows that are stored together. A matrix is padded with zeros to a whole number of panels.
pub const PANEL: usize = 16;
/// Columns that are multiplied together. A scale covers a whole number of these runs.
pub const RUN: usize = 32;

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
    /// A checkpoint's E4M3 floats, and an f32 scale for every `group`.
    Fp8 {
        group: u32,
    },
    /// A checkpoint's 4-bit integers. Every `group` has an f32 scale, whose 4 lowest bits give way
    /// to the level that stands for zero.
    Int4 {
        group: u32,
    },
    /// A checkpoint's E2M1 floats, and a power of two in one byte for every 32.
    Mxfp4,
}

/// The order of the weights within a panel.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Packing {
    /// The rows are interleaved, so that vector instructions read a panel front to back.
    Interleaved,
    /// One row after another, as BLAS libraries want them. It applies only to [`NumberFormat::Bf16`].
    RowMajor,
}

impl NumberFormat {
    /// For a matrix whose errors matter most.
    pub fn at_least_8_bits(self) -> Self {
        if self == Self::Q4 { Self::Q8 } else { self }
    }

    pub const fn bits(self) -> usize {
        match self {
            Self::Bf16 => 16,
            Self::Q8 | Self::Fp8 { .. } => 8,
            Self::Q4 | Self::Int4 { .. } | Self::Mxfp4 => 4,
        }
    }

    /// Columns that share a scale. A row's last group may have fewer.
    pub const fn group(self) -> usize {
        match self {
            Self::Fp8 { group } | Self::Int4 { group } => group as usize,
            _ => RUN,
        }
    }

    /// Of one scale.
    pub const fn scale_bytes(self) -> usize {
        match self {
            Self::Bf16 => 0,
            Self::Mxfp4 => 1,
            Self::Q8 | Self::Q4 => 2,
            Self::Fp8 { .. } | Self::Int4 { .. } => 4,
        }
    }

    pub const fn run_bytes(self) -> usize {
        PANEL * RUN * self.bits() / 8
    }

    /// A panel holds, for each group, the scales of its rows and then its runs.
    pub const fn panel_bytes(self, columns: usize) -> usize {
        PANEL * (columns.div_ceil(self.group()) * self.scale_bytes() + columns * self.bits() / 8)
    }

    /// Where the scales of each run start in a panel, and where its weights do.
    #[inline(always)]
    pub fn runs(self, columns: usize) -> impl Iterator<Item = (usize, usize)> {
        let (mut scales, mut next, mut left) = (0, 0, 0);
        (0..columns / RUN).map(move |_| {
            if left == 0 {
                (scales, next, left) =
                    (next, next + PANEL * self.scale_bytes(), self.group() / RUN);
            }
            let weights = next;
            (next, left) = (next + self.run_bytes(), left - 1);
            (scales, weights)
        })
    }

    pub(crate) fn is_valid(self) -> bool {
        self.group() > 0 && self.group().is_multiple_of(RUN)
    }
}

/// The number formats of a whole model.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Formats {
    pub packing: Packing,
    pub embedding: NumberFormat,
    pub output: NumberFormat,
    pub layers: Vec<LayerFormats>,
    /// Whether the CPU rounds the inputs to BF16 weights to BF16 too, as a GPU always does.
    pub bf16_inputs: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LayerFormats {
    pub qkv: NumberFormat,
    pub out: NumberFormat,
    pub gate_up: NumberFormat,
    pub down: NumberFormat,
}

impl Formats {
    pub fn uniform(model: &Description, Format { number, packing }: Format) -> Self {
        // An error in the output matrix lands on the logits undiluted.
        let output = number.at_least_8_bits();
        let layer = LayerFormats { qkv: number, out: number, gate_up: number, down: number };
        let embedding = if model.head.tied { output } else { number };
        Self {
            packing,
            embedding,
            output,
            layers: vec![layer; model.layers.len()],
            bf16_inputs: false,
        }
    }

    pub(crate) fn fit(&self, model: &Description) -> bool {
        let layers = self.layers.iter().flat_map(|it| [it.qkv, it.out, it.gate_up, it.down]);
        self.layers.len() == model.layers.len()
            && layers.chain([self.embedding, self.output]).all(NumberFormat::is_valid)
    }
}

impl Format {
    pub const BF16_ROW_MAJOR: Self =
        Self { number: NumberFormat::Bf16, packing: Packing::RowMajor };

    pub const fn interleaved(number: NumberFormat) -> Self {
        Self { number, packing: Packing::Interleaved }
    }
}
