//! Where one tensor lies among the packed weights.

use std::ops::Range;

use crate::{Format, NumberFormat, Packing, format::PANEL};

/// What cuBLASLt assumes of a matrix, and a multiple of the cache line.
const ALIGNMENT: usize = 256;

/// Rows in panels of [`PANEL`], the last one padded with zeros.
#[derive(Debug, Clone, Copy)]
pub struct Matrix {
    pub offset: usize,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
}

impl Matrix {
    pub fn panel_bytes(&self) -> usize {
        self.format.number.panel_bytes(self.columns)
    }

    /// `rows` rows from `start`, which begins a panel.
    pub fn part(&self, start: usize, rows: usize) -> Self {
        Self { offset: self.panel(start / PANEL).start, rows, ..*self }
    }

    pub fn panels(&self) -> usize {
        self.rows.div_ceil(PANEL)
    }

    pub fn bytes(&self) -> Range<usize> {
        self.offset..self.panel(self.panels()).start
    }

    pub fn panel(&self, index: usize) -> Range<usize> {
        let start = self.offset + index * self.panel_bytes();
        start..start + self.panel_bytes()
    }
}

/// Native `f32`s. Empty where the architecture has no such tensor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Vector {
    pub offset: usize,
    pub len: usize,
}

impl Vector {
    pub const NONE: Self = Self { offset: 0, len: 0 };

    pub fn part(&self, start: usize, len: usize) -> Self {
        Self { offset: self.offset + start * size_of::<f32>(), len }
    }

    pub fn write(&self, weights: &mut [u8], values: &[f32]) {
        weights[self.bytes()].copy_from_slice(bytemuck::cast_slice(values));
    }

    pub fn scale(&self, weights: &mut [u8], factors: &[f32]) {
        for (bytes, factor) in weights[self.bytes()].as_chunks_mut().0.iter_mut().zip(factors) {
            *bytes = (f32::from_ne_bytes(*bytes) * factor).to_ne_bytes();
        }
    }

    fn bytes(&self) -> Range<usize> {
        self.offset..self.offset + self.len * size_of::<f32>()
    }

    pub fn of<'a>(&self, weights: &'a [u8]) -> &'a [f32] {
        bytemuck::cast_slice(&weights[self.bytes()])
    }
}

/// Hands out places in order.
pub(crate) struct Places {
    pub offset: usize,
    packing: Packing,
}

impl Places {
    pub fn after(header: &[u8], packing: Packing) -> Self {
        Self { offset: header.len().next_multiple_of(ALIGNMENT), packing }
    }

    pub fn vector(&mut self, len: usize) -> Vector {
        Vector { offset: self.take(len * size_of::<f32>()), len }
    }

    pub fn matrix(&mut self, number: NumberFormat, rows: usize, columns: usize) -> Matrix {
        let offset = self.take(rows.div_ceil(PANEL) * number.panel_bytes(columns));
        Matrix { offset, format: Format { number, packing: self.packing }, rows, columns }
    }

    fn take(&mut self, bytes: usize) -> usize {
        let offset = self.offset;
        self.offset += bytes.next_multiple_of(ALIGNMENT);
        offset
    }
}
