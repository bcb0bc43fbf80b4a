//! A LoRA adapter, packed for any device. It adds `scale * B * (A * x)` to some projections of `x`.
//!
//! The bytes are their own length, an [`Entry`] for each of the model's projections, and then the
//! `A` and `B` of each. Both are in f16, in panels of [`PANEL`] rows that are stored column by column.

use std::{io, ops::Range};

use crate::{Description, Layer, Mlp, format::PANEL};

pub const MAX_RANK: usize = 256;
/// Those of one layer, in the order of the entries, as transformers names them.
pub const PROJECTIONS: [&str; 7] = [
    "self_attn.q_proj",
    "self_attn.k_proj",
    "self_attn.v_proj",
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
];
/// One column of a panel. Places are counted in these.
pub const UNIT_BYTES: usize = 2 * PANEL;
const LENGTH_BYTES: usize = size_of::<u64>();

/// Names one of an engine's adapters.
pub type AdapterId = u64;
/// A projection's rows and columns. It has no rows if the layer lacks it.
pub type Shape = (u32, u32);
/// The rank or 0, where `A` starts, and the bits of the scale.
type Entry = [u32; 3];

/// The projections that one of a layer's matrices joins, one after another.
#[derive(Debug, Clone, Copy)]
pub struct Site {
    /// The number of the first, among all of the model's.
    pub first: usize,
    /// Of each. Those that it lacks have none.
    pub rows: [usize; 3],
    pub columns: usize,
}

impl Site {
    /// For `qkv`, `out`, `gate_up` and `down`.
    pub fn of(hidden: usize, index: usize, Layer { attention, mlp, .. }: &Layer) -> [Self; 4] {
        let (queries, keys) = (attention.heads.query_width(), attention.heads.kv_width());
        let values = if attention.keys_as_values { 0 } else { keys };
        let (inner, outer) =
            if let Mlp::Dense { intermediate } = *mlp { (intermediate, hidden) } else { (0, 0) };
        let site =
            |at, rows, columns| Self { first: index * PROJECTIONS.len() + at, rows, columns };
        [
            site(0, [queries, keys, values], hidden),
            site(3, [hidden, 0, 0], queries),
            site(4, [inner, inner, 0], hidden),
            site(6, [outer, 0, 0], inner),
        ]
    }

    pub fn width(&self) -> usize {
        self.rows.iter().sum()
    }

    pub fn parts(&self) -> usize {
        self.rows.iter().filter(|&&rows| rows > 0).count()
    }
}

/// Of every projection, layer by layer.
pub fn shapes(model: &Description) -> Vec<Shape> {
    let layers = model.layers.iter().enumerate();
    let sites =
        layers.flat_map(|(at, it)| Site::of(model.hidden, at, it).into_iter().zip([3, 1, 2, 1]));
    let each = |(site, count): (Site, usize)| {
        site.rows.into_iter().take(count).map(move |rows| (rows as u32, site.columns as u32))
    };
    sites.flat_map(each).collect()
}

/// What an adapter adds to one projection.
#[derive(Debug, Clone, PartialEq)]
pub struct Module {
    /// 0 if it adds nothing.
    pub rank: usize,
    pub scale: f32,
    /// In bytes. Its last panel is padded with zeros.
    pub a: Range<usize>,
    pub b: Range<usize>,
}

/// Gives each projection's matrices their place, and returns the length of the whole.
pub fn place(shapes: &[Shape], ranks: impl Iterator<Item = usize>) -> (Vec<Module>, usize) {
    let mut end = (LENGTH_BYTES + shapes.len() * size_of::<Entry>()).next_multiple_of(64);
    let mut take = |panels: usize, columns: usize| {
        let start = end;
        end += panels * columns * UNIT_BYTES;
        start..end
    };
    let module = |(&(rows, columns), rank): (&Shape, usize)| {
        let a = take(rank.div_ceil(PANEL), columns as usize);
        Module { rank, scale: 0.0, a, b: take(rows as usize / PANEL, rank) }
    };
    let modules = shapes.iter().zip(ranks).map(module).collect();
    (modules, end)
}

/// Completes an adapter whose matrices are in their places.
pub fn write_entries(modules: &[Module], packed: &mut [u8]) {
    let entry =
        |it: &Module| [it.rank as u32, (it.a.start / UNIT_BYTES) as u32, it.scale.to_bits()];
    let (length, entries) = (packed.len() as u64, modules.iter().flat_map(entry));
    let head = length.to_le_bytes().into_iter().chain(entries.flat_map(u32::to_le_bytes));
    packed.iter_mut().zip(head).for_each(|(to, byte)| *to = byte);
}

/// Of the adapter that starts with these bytes.
pub fn length(start: &[u8]) -> Option<usize> {
    u64::from_le_bytes(*start.first_chunk()?).try_into().ok()
}

/// An adapter that fits its model, so that no kernel need check a place.
pub struct Adapter {
    pub packed: Vec<u8>,
    pub modules: Vec<Module>,
}

impl Adapter {
    pub fn new(model: &Description, packed: Vec<u8>) -> io::Result<Self> {
        let (shapes, head) = (shapes(model), packed.get(LENGTH_BYTES..).unwrap_or_default());
        let entries = head.chunks_exact(size_of::<Entry>()).take(shapes.len());
        let entries: Vec<Entry> = entries.map(bytemuck::pod_read_unaligned).collect();
        let (mut modules, bytes) = place(&shapes, entries.iter().map(|it| it[0] as usize));
        let mut is_valid = bytes == packed.len() && packed.as_ptr().cast::<u16>().is_aligned();
        for (module, [_, at, scale]) in modules.iter_mut().zip(entries) {
            module.scale = f32::from_bits(scale);
            is_valid &= module.rank <= MAX_RANK && module.a.start == at as usize * UNIT_BYTES;
        }
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "malformed adapter");
        is_valid.then_some(Self { packed, modules }).ok_or_else(malformed)
    }
}
