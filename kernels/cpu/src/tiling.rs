//! What the products of both x86 instruction sets share: how they are cut into tiles, and read ahead.

use std::{arch::x86_64::*, ops::Range};

use anchorite_model::NumberFormat;
use bytemuck::Pod;

use crate::operands::TILE;

/// The formats that a tile of levels is compiled for. An `Int4`'s group is known only at run time.
pub const Q8: u8 = 0;
pub const Q4: u8 = 1;
pub const INT4: u8 = 2;
pub const MXFP4: u8 = 3;

/// How far a single pass reads ahead of itself, in bytes, over all its panels together.
const LEAD: usize = 2048;

#[inline(always)]
pub fn level_format<const FORMAT: u8>(group: u32) -> NumberFormat {
    match FORMAT {
        Q8 => NumberFormat::Q8,
        Q4 => NumberFormat::Q4,
        INT4 => NumberFormat::Int4 { group },
        _ => NumberFormat::Mxfp4,
    }
}

/// Calls a kernel that is compiled once for each height of tile.
macro_rules! with_height {
    ($rows:expr, $name:ident => $kernel:expr) => {
        with_height!($rows, [1 2 3 4 5 6], $name => $kernel)
    };
    ($rows:expr, [$($height:literal)+], $name:ident => $kernel:expr) => {
        match $rows {
            $($height => {
                const $name: usize = $height;
                $kernel
            })+
            _ => unreachable!("no tile has this many rows"),
        }
    };
}
pub(crate) use with_height;

/// Cuts the rows evenly into tiles. Each is one pass over a panel of `bytes`.
#[inline(always)]
pub fn passes(rows: usize, bytes: usize) -> impl Iterator<Item = (Range<usize>, Ahead)> {
    let (passes, mut end) = (rows.div_ceil(TILE), 0);
    (0..passes).map(move |pass| {
        let first = end;
        end += (rows - first).div_ceil(passes - pass);
        // Several passes each fetch a part of the next panel, so that memory is never idle.
        let offset = if passes == 1 { LEAD } else { bytes * (passes + pass) / passes };
        (first..end, Ahead { offset, stride: 64usize.div_ceil(passes) })
    })
}

/// Prefetches at an even rate.
#[derive(Clone, Copy)]
pub struct Ahead {
    /// From the start of a panel.
    offset: usize,
    stride: usize,
}

impl Ahead {
    /// For one pass over so many panels side by side.
    pub fn of_streams(panels: usize) -> Self {
        Self { offset: LEAD / panels, stride: 64 }
    }

    /// For so many bytes from `offset` on, in `calls` parts.
    pub fn over(offset: usize, bytes: usize, calls: usize) -> Self {
        Self { offset, stride: bytes.div_ceil(calls) }
    }

    /// Called once for every 64 bytes read from each panel.
    #[inline(always)]
    pub fn advance<const PANELS: usize>(&mut self, panels: [&[u8]; PANELS]) {
        for panel in panels {
            prefetch(panel.as_ptr().wrapping_add(self.offset));
        }
        self.offset += self.stride;
    }

    /// For a group's scales, if this run is the one that has `bytes` of them before it.
    #[inline(always)]
    pub fn advance_over<const PANELS: usize>(
        &mut self,
        panels: [&[u8]; PANELS],
        has_scales: bool,
        bytes: usize,
    ) {
        if has_scales {
            self.advance(panels);
            self.offset -= self.stride * (64 - bytes) / 64;
        }
    }
}

#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 processor has it, and it never faults, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}

/// # Safety
/// A whole `T` lies within `values`, from index `at` on.
#[inline(always)]
pub unsafe fn read<T: Pod, V: Pod>(values: &[V], at: usize) -> T {
    // SAFETY: in bounds by the caller's promise, and any bytes are a `T`.
    unsafe { values.as_ptr().add(at).cast::<T>().read_unaligned() }
}
