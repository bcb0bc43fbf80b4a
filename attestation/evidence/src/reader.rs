//! A cursor over untrusted bytes that refuses, rather than panics, when they run out.

use crate::refusal::{Refusal, malformed};

#[derive(Clone, Copy)]
pub struct Reader<'a> {
    /// Names the input in refusals.
    pub what: &'static str,
    pub rest: &'a [u8],
}

impl<'a> Reader<'a> {
    pub fn new(what: &'static str, bytes: &'a [u8]) -> Self {
        Self { what, rest: bytes }
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8], Refusal> {
        self.rest.split_off(..length).ok_or_else(|| malformed(self.what, "one that ends early"))
    }

    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Refusal> {
        Ok(field(self.take(N)?, 0))
    }

    pub fn u8(&mut self) -> Result<u8, Refusal> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Refusal> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Refusal> {
        self.array().map(u32::from_le_bytes)
    }

    /// What follows a little-endian length of `width` bytes.
    pub fn prefixed(&mut self, width: usize) -> Result<Self, Refusal> {
        let length = self.take(width)?.iter().rev().fold(0, |sum, &b| sum << 8 | usize::from(b));
        Ok(Self::new(self.what, self.take(length)?))
    }

    /// Drivers return evidence in buffers that they fill up with zeros.
    pub fn end_in_zeros(&self) -> Result<(), Refusal> {
        if is_zero(self.rest) { Ok(()) } else { Err(malformed(self.what, "data after its end")) }
    }

    pub fn is_empty(&self) -> bool {
        self.rest.is_empty()
    }
}

/// A field at a fixed offset of a structure whose length the caller has checked.
pub fn field<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[offset + index])
}

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

pub fn hex(bytes: &[u8]) -> String {
    data_encoding::HEXLOWER.encode(bytes)
}
