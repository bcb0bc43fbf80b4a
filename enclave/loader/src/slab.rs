//! Packs some rows of a matrix from a tensor's bytes, on every thread.

use anchorite_cpu::panel::{self, Source, ZERO_BITS};
use anchorite_model::{NumberFormat, format::PANEL, layout::Matrix};
use rayon::prelude::*;

use crate::place::{Content, Order};

/// 6 times this power of two is the last within [`panel::MAX_WEIGHT`].
const MAX_EXPONENT: u8 = 127 + 13;

#[derive(Clone, Copy)]
pub struct Slab {
    /// The rows, which start a panel.
    pub matrix: Matrix,
    pub content: Content,
    pub order: Order,
    pub alternating: bool,
    /// Of weights and scales.
    pub source: Source,
}

impl Slab {
    fn element_bits(&self) -> usize {
        match self.content {
            Content::Weights(_) | Content::Scales { .. } => 8 * self.source.bytes(),
            Content::Codes => self.matrix.format.number.bits(),
            Content::Exponents => 8,
            Content::Zeros => 4,
        }
    }

    /// Of the matrix, for each row of elements.
    pub fn rows_served(&self) -> usize {
        if let Content::Scales { rows, .. } = self.content { rows } else { 1 }
    }

    fn height(&self) -> usize {
        self.matrix.rows.div_ceil(self.rows_served())
    }

    fn width(&self) -> usize {
        let Matrix { columns, format, .. } = self.matrix;
        match self.content {
            Content::Weights(_) | Content::Codes => columns,
            _ => columns.div_ceil(format.number.group()),
        }
    }

    pub fn bytes(&self) -> usize {
        self.height() * self.width() * self.element_bits() / 8
    }

    /// Weights are divided by `divisors`, which may be empty. False if a value is not finite, or is
    /// beyond [`panel::MAX_WEIGHT`].
    pub fn pack(&self, bytes: &[u8], divisors: &[f32], weights: &mut [u8]) -> bool {
        let Matrix { rows, format, .. } = self.matrix;
        let number = format.number;
        let panels = weights[self.matrix.bytes()].par_chunks_mut(self.matrix.panel_bytes());
        panels.enumerate().all(|(index, panel)| {
            let (mut gathered, mut values) = (Vec::new(), vec![0.0; self.width()]);
            (0..PANEL.min(rows - index * PANEL)).all(|lane| {
                let elements = self.row(bytes, index * PANEL + lane, &mut gathered);
                let mut put_scales = |scales: &mut dyn Iterator<Item = u32>| {
                    scales
                        .enumerate()
                        .for_each(|(at, bits)| panel::put_scale(number, panel, lane, at, bits));
                };
                match self.content {
                    Content::Weights(_) | Content::Scales { .. }
                        if !self.source.widen(elements, &mut values) =>
                    {
                        return false;
                    }
                    Content::Exponents if elements.iter().any(|&it| it > MAX_EXPONENT) => {
                        return false;
                    }
                    Content::Codes if number.bits() == 8 && has_nan(elements) => return false,
                    Content::Weights(_) => {
                        panel::divide(&mut values, divisors);
                        panel::pack_row(format, panel, lane, &values);
                    }
                    Content::Codes => panel::put_codes(number, panel, lane, elements),
                    Content::Scales { zero, .. } => {
                        let spare =
                            if matches!(number, NumberFormat::Int4 { .. }) { ZERO_BITS } else { 0 };
                        put_scales(&mut values.iter().map(|scale| scale.to_bits() & !spare | zero));
                    }
                    Content::Exponents | Content::Zeros => {
                        put_scales(&mut elements.iter().map(|&it| it.into()))
                    }
                }
                true
            })
        })
    }

    /// The elements for one row of the matrix, side by side, and each 4-bit one in a byte.
    fn row<'a>(&self, bytes: &'a [u8], row: usize, gathered: &'a mut Vec<u8>) -> &'a [u8] {
        let half = self.matrix.rows / 2;
        let row = if self.alternating { row % half * 2 + row / half } else { row };
        let (width, size) = (self.width(), self.element_bits() / 8);
        let (start, step) = self.order.row(row / self.rows_served(), self.height(), width);
        if size > 0 && step == 1 {
            return &bytes[start * size..][..width * size];
        }
        let places = (0..width).map(|column| start + column * step);
        gathered.clear();
        match size {
            0 => gathered.extend(places.map(|at| bytes[at / 2] >> (at % 2 * 4) & 15)),
            _ => places.for_each(|at| gathered.extend_from_slice(&bytes[at * size..][..size])),
        }
        gathered
    }
}

fn has_nan(e4m3: &[u8]) -> bool {
    e4m3.iter().fold(false, |any, code| any | (code & 0x7f == 0x7f))
}
