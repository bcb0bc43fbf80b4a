//! The format of a sealed KV block, and all that is derived from the KV key.
//! `docs/kv-pools.md` describes both.

use anchorite_protocol::{Hex, TenantId, framed, random};
use anchorite_wire::{
    blocks::{BlockName, Slot},
    engine::BlockKey,
};
use aws_lc_rs::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Salt},
};
use bytes::Bytes;

/// Starts every sealed block. The last byte is the format's version.
const MAGIC: [u8; 8] = *b"ANCH-KV\x01";
const SALT_BYTES: usize = 32;
const HEADER_BYTES: usize = MAGIC.len() + SALT_BYTES;
/// The start of a scope says which key made it.
const KEY_MARK_BYTES: usize = 8;

/// What must be the same for a block to be of use.
pub struct Origin<'a> {
    pub tenant: TenantId,
    pub model_digest: Hex<32>,
    pub kv_layout: &'a str,
}

pub struct Sealer<'a> {
    key: &'a [u8; 32],
    origin: Vec<u8>,
}

impl<'a> Sealer<'a> {
    pub fn new(key: &'a [u8; 32], origin: &Origin) -> Self {
        let tenant = origin.tenant.to_string();
        let parts =
            [&MAGIC, tenant.as_bytes(), &origin.model_digest.0, origin.kv_layout.as_bytes()];
        Self { key, origin: framed("anchorite kv origin v1", &parts) }
    }

    /// Blocks are shared only within a scope: one key, one user and one `cache_salt`.
    pub fn scope(&self, user: &str, cache_salt: &str) -> [u8; 32] {
        let mut scope =
            self.derive(&[], "anchorite kv scope v1", &[user.as_bytes(), cache_salt.as_bytes()]);
        scope[..KEY_MARK_BYTES].copy_from_slice(&self.key_mark()[..KEY_MARK_BYTES]);
        scope
    }

    /// The part of a scope that belongs to one of an application's end users.
    pub fn narrowed(&self, scope: [u8; 32], end_user: &str) -> [u8; 32] {
        self.part_of(scope, "anchorite kv end user v1", end_user.as_bytes())
    }

    /// The part of a scope that the adapter with this digest has computed.
    pub fn adapted(&self, scope: [u8; 32], adapter: &Hex<32>) -> [u8; 32] {
        self.part_of(scope, "anchorite kv adapter v1", &adapter.0)
    }

    fn part_of(&self, mut scope: [u8; 32], label: &str, name: &[u8]) -> [u8; 32] {
        let part = self.derive(&[], label, &[&scope, name]);
        scope[KEY_MARK_BYTES..].copy_from_slice(&part[KEY_MARK_BYTES..]);
        scope
    }

    /// False for a block from before the key changed, which must not be sealed under this one.
    pub fn owns(&self, block: &BlockKey) -> bool {
        block.scope[..KEY_MARK_BYTES] == self.key_mark()[..KEY_MARK_BYTES]
    }

    pub fn name(&self, block: &BlockKey) -> BlockName {
        self.derive(&[], "anchorite kv name v1", &[&self.place(block)])
    }

    pub fn seal(&self, block: &BlockKey, plain: &[u8]) -> Option<Vec<u8>> {
        let salt = random::<SALT_BYTES>();
        let mut sealed = Vec::with_capacity(HEADER_BYTES + plain.len() + AES_256_GCM.tag_len());
        [&MAGIC[..], &salt, plain].iter().for_each(|part| sealed.extend_from_slice(part));
        let (key, nonce) = self.cipher(&salt)?;
        let place = Aad::from(self.place(block));
        let tag = key.seal_in_place_separate_tag(nonce, place, &mut sealed[HEADER_BYTES..]).ok()?;
        sealed.extend_from_slice(tag.as_ref());
        Some(sealed)
    }

    /// `None` unless these bytes were sealed under this key, for exactly this place.
    pub fn open(&self, block: &BlockKey, mut sealed: Vec<u8>) -> Option<Bytes> {
        let (header, body) = sealed.split_at_mut_checked(HEADER_BYTES)?;
        let (key, nonce) = self.cipher(header.strip_prefix(&MAGIC)?)?;
        let bytes = key.open_in_place(nonce, Aad::from(self.place(block)), body).ok()?.len();
        Some(Bytes::from(sealed).slice(HEADER_BYTES..HEADER_BYTES + bytes))
    }

    /// Each block has a key of its own, so the fixed nonce is used once, even by a cloned VM.
    fn cipher(&self, salt: &[u8]) -> Option<(LessSafeKey, Nonce)> {
        let key =
            UnboundKey::new(&AES_256_GCM, &self.derive(salt, "anchorite kv block v1", &[])).ok()?;
        Some((LessSafeKey::new(key), Nonce::assume_unique_for_key([0; 12])))
    }

    fn place(&self, block: &BlockKey) -> Vec<u8> {
        let position = block.position.to_be_bytes();
        framed(
            "anchorite kv place v1",
            &[&self.origin, &block.scope, &position, &block.parent, &block.digest],
        )
    }

    fn key_mark(&self) -> [u8; 32] {
        self.derive(&[], "anchorite kv mark v1", &[])
    }

    fn derive(&self, salt: &[u8], label: &str, parts: &[&[u8]]) -> [u8; 32] {
        let (info, mut output) = (framed(label, parts), [0; 32]);
        let secret = Salt::new(HKDF_SHA256, salt).extract(self.key);
        let filled =
            secret.expand(&[&info], HKDF_SHA256).and_then(|stream| stream.fill(&mut output));
        filled.expect("HKDF-SHA256 gives 32 bytes");
        output
    }
}

/// A slot's record is sealed as the first block of a model that cannot exist.
fn slot_sealer(key: &[u8; 32], tenant: TenantId, slot: Slot) -> (Sealer<'_>, BlockKey) {
    let kv_layout = match slot {
        Slot::AccessList => "access list v1",
        Slot::UserTotals => "user totals v1",
    };
    let place = BlockKey { scope: [0; 32], position: 0, parent: [0; 32], digest: [0; 32] };
    (Sealer::new(key, &Origin { tenant, model_digest: Hex([0; 32]), kv_layout }), place)
}

pub fn seal_slot(key: &[u8; 32], tenant: TenantId, slot: Slot, plain: &[u8]) -> Option<Vec<u8>> {
    let (sealer, place) = slot_sealer(key, tenant, slot);
    sealer.seal(&place, plain)
}

pub fn open_slot(key: &[u8; 32], tenant: TenantId, slot: Slot, sealed: Vec<u8>) -> Option<Bytes> {
    let (sealer, place) = slot_sealer(key, tenant, slot);
    sealer.open(&place, sealed)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOCK: BlockKey =
        BlockKey { scope: [1; 32], position: 2, parent: [3; 32], digest: [4; 32] };

    fn origin() -> Origin<'static> {
        Origin {
            tenant: "a".repeat(32).parse().unwrap(),
            model_digest: Hex([5; 32]),
            kv_layout: "f16",
        }
    }

    #[test]
    fn a_block_opens_only_under_its_key_origin_and_place() {
        let sealer = Sealer::new(&[9; 32], &origin());
        let sealed = sealer.seal(&BLOCK, b"keys and values").unwrap();
        assert_eq!(sealer.open(&BLOCK, sealed.clone()).unwrap(), &b"keys and values"[..]);
        assert_ne!(
            sealer.seal(&BLOCK, b"keys and values").unwrap()[HEADER_BYTES..],
            sealed[HEADER_BYTES..]
        );

        for other in [
            Sealer::new(&[8; 32], &origin()),
            Sealer::new(&[9; 32], &Origin { tenant: "b".repeat(32).parse().unwrap(), ..origin() }),
            Sealer::new(&[9; 32], &Origin { model_digest: Hex([6; 32]), ..origin() }),
            Sealer::new(&[9; 32], &Origin { kv_layout: "f32", ..origin() }),
        ] {
            assert!(other.open(&BLOCK, sealed.clone()).is_none());
            assert_ne!(other.name(&BLOCK), sealer.name(&BLOCK));
        }
        for elsewhere in [
            BlockKey { scope: [0; 32], ..BLOCK },
            BlockKey { position: 0, ..BLOCK },
            BlockKey { parent: [0; 32], ..BLOCK },
            BlockKey { digest: [0; 32], ..BLOCK },
        ] {
            assert!(sealer.open(&elsewhere, sealed.clone()).is_none());
        }
    }

    #[test]
    fn no_changed_or_cut_block_opens() {
        let (sealer, mut rng) = (Sealer::new(&[9; 32], &origin()), fastrand::Rng::with_seed(4));
        let sealed = sealer.seal(&BLOCK, &[7; 100]).unwrap();
        for at in 0..sealed.len() {
            let mut changed = sealed.clone();
            changed[at] ^= rng.u8(1..);
            assert!(sealer.open(&BLOCK, changed).is_none());
            assert!(sealer.open(&BLOCK, sealed[..at].to_vec()).is_none());
        }
    }

    #[test]
    fn scopes_differ_by_key_user_and_salt_and_show_their_key() {
        let (sealer, rotated) =
            (Sealer::new(&[9; 32], &origin()), Sealer::new(&[8; 32], &origin()));
        let scope = sealer.scope("ann", "");
        for other in [
            sealer.scope("bob", ""),
            sealer.scope("ann", "x"),
            sealer.scope("an", "n"),
            rotated.scope("ann", ""),
        ] {
            assert_ne!(other, scope);
        }
        let block = BlockKey { scope, ..BLOCK };
        assert!(sealer.owns(&block) && !rotated.owns(&block));
    }
}
