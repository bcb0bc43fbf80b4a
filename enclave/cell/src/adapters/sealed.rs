//! An adapter at rest: a power of two of sealed blocks, in the same tiers as KV.

use anchorite_model::adapter::length;
use anchorite_protocol::adapter::{PIECE_BYTES, padded_bytes};
use anchorite_wire::{blocks::StorageReach, engine::BlockKey};

use super::{Identity, Room, reserve};
use crate::{CellState, failure::Failure, lease::with_sealer_for, seal::Sealer};

/// In place of a KV layout. Raise it with any change to how an adapter is packed.
const LAYOUT: &str = "adapter v1";

/// The digest and the base model are sealed in, so the host can pass off no other piece as this one.
fn with_piece<T>(
    cell: &CellState,
    id: Identity,
    index: usize,
    work: impl FnOnce(&Sealer, &BlockKey) -> T,
) -> T {
    let place =
        BlockKey { scope: id.digest.0, position: index as u32, parent: [0; 32], digest: [0; 32] };
    with_sealer_for(cell, id.model, LAYOUT, |sealer| work(sealer, &place))
}

pub async fn store(cell: &CellState, id: Identity, packed: &[u8]) -> Option<()> {
    let (bytes, quota) = (padded_bytes(packed.len()), cell.quotas.quota().sealed_bytes);
    // One that no tier can hold whole would only push out the cache.
    if quota == 0 || (bytes as u64 >= quota && cell.lease.reach() != StorageReach::Host) {
        return None;
    }
    for (index, piece) in packed
        .chunks(PIECE_BYTES)
        .chain(std::iter::repeat(&[][..]))
        .take(bytes / PIECE_BYTES)
        .enumerate()
    {
        let mut padded = vec![0; PIECE_BYTES];
        padded[..piece.len()].copy_from_slice(piece);
        let seal =
            |sealer: &Sealer, place: &_| Some((sealer.name(place), sealer.seal(place, &padded)?));
        let (name, sealed) = with_piece(cell, id, index, seal)?;
        cell.blocks.put(name, cell.lease.reach(), sealed).await?;
    }
    Some(())
}

/// `None` unless every piece is there, and opens.
pub async fn restore(cell: &CellState, id: Identity) -> Result<Option<(Vec<u8>, Room)>, Failure> {
    let mut packed = Vec::new();
    let Some(bytes) =
        read(cell, id, 0..1, PIECE_BYTES, &mut packed).await.and_then(|()| length(&packed))
    else {
        return Ok(None);
    };
    let room = reserve(cell, bytes)?;
    packed.truncate(bytes);
    packed.shrink_to_fit();
    packed.reserve_exact(bytes - packed.len());
    // The padding is read too, or the host could count the rest.
    let rest = read(cell, id, 1..padded_bytes(bytes) / PIECE_BYTES, bytes, &mut packed).await;
    Ok(rest.map(|()| (packed, room)))
}

/// Appends these pieces, up to a length of `most`.
async fn read(
    cell: &CellState,
    id: Identity,
    mut pieces: std::ops::Range<usize>,
    most: usize,
    packed: &mut Vec<u8>,
) -> Option<()> {
    let names =
        pieces.clone().map(|index| with_piece(cell, id, index, |sealer, place| sealer.name(place)));
    // A piece that does not open leaves the rest in the wrong place, where they do not open either.
    let take = |sealed: bytes::Bytes| {
        let plain =
            with_piece(cell, id, pieces.start, |sealer, place| sealer.open(place, sealed.into()));
        if let Some(plain) = plain.filter(|plain| plain.len() == PIECE_BYTES) {
            packed.extend_from_slice(&plain[..PIECE_BYTES.min(most - packed.len())]);
            pieces.start += 1;
        }
    };
    cell.blocks.read(Vec::from_iter(names), cell.lease.reach(), take).await;
    pieces.is_empty().then_some(())
}
