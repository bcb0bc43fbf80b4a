//! Where keys and values lie in a KV block.
//!
//! A block holds, for each layer and then each KV head, a page of keys and a page of values.
//! Keys are `[dimension][token]`; values are `[dimension / 16][token][dimension % 16]`.
//! Either way, attention reads columns of 16 halves front to back.

use anchorite_model::{BLOCK_TOKENS, WIDE_HEAD_DIM, format::PANEL, layout::AttentionWeights};
use half::{f16, slice::HalfFloatSliceExt};

use crate::buffer::Split;

/// Where one head's page of keys starts, in columns. A page has one for each dimension.
pub fn keys_at(block_bytes: usize, block: u32, layer: &AttentionWeights, head: usize) -> usize {
    (block as usize * block_bytes / 2 + layer.kv_at) / PANEL + head * 2 * layer.reach.heads.dim
}

/// Writes one token's key and value into the pages at `keys_at`.
///
/// # Safety
/// No other thread uses this slot of these pages.
pub unsafe fn store(
    cache: &Split<f16>,
    keys_at: usize,
    slot: usize,
    key: &mut [f32],
    value: &mut [f32],
) {
    let mut halves = [f16::ZERO; WIDE_HEAD_DIM];
    let halves = &mut halves[..key.len()];
    narrow(key, halves);
    for (dimension, &half) in halves.iter().enumerate() {
        // SAFETY: this element is in the caller's slot.
        unsafe { cache.part((keys_at + dimension) * BLOCK_TOKENS + slot, 1)[0] = half };
    }
    narrow(value, halves);
    for (index, halves) in halves.chunks_exact(PANEL).enumerate() {
        let column = keys_at + key.len() + index * BLOCK_TOKENS + slot;
        // SAFETY: this column is in the caller's slot.
        unsafe { cache.part(column * PANEL, PANEL) }.copy_from_slice(halves);
    }
}

/// Saturates, since an infinity would turn even a weight of 0 into NaN.
fn narrow(values: &mut [f32], halves: &mut [f16]) {
    let most = f16::MAX.to_f32_const();
    values.iter_mut().for_each(|value| *value = value.clamp(-most, most));
    halves.convert_from_f32_slice(values);
}
