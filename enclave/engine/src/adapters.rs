//! The adapters that one cell has sent, within its quota.

use std::{collections::BTreeMap, io};

use anchorite_model::{
    Backend,
    adapter::{self, Adapter, AdapterId},
};

pub struct Adapters {
    /// What is left of the quota. A lane of the pooled engine has none.
    room: u64,
    /// The length of each that the backend has.
    loaded: BTreeMap<AdapterId, u64>,
    arriving: Option<(AdapterId, Vec<u8>)>,
}

impl Adapters {
    pub fn new(room: u64) -> Self {
        Self { room, loaded: BTreeMap::new(), arriving: None }
    }

    pub fn has(&self, id: AdapterId) -> bool {
        self.loaded.contains_key(&id)
    }

    /// An adapter that is malformed or over the quota is dropped, and so its jobs fail.
    pub fn receive(
        &mut self,
        backend: &mut dyn Backend,
        id: AdapterId,
        piece: &[u8],
    ) -> io::Result<()> {
        let mut packed = self.arriving.take().filter(|it| it.0 == id).unwrap_or_default().1;
        let length = adapter::length(if packed.is_empty() { piece } else { &packed });
        let Some(length) = length.filter(|&it| it as u64 <= self.room && !self.has(id)) else {
            return Ok(());
        };
        let missing = length.saturating_sub(packed.len());
        packed.reserve_exact(missing);
        packed.extend_from_slice(&piece[..piece.len().min(missing)]);
        if packed.len() < length {
            self.arriving = Some((id, packed));
        } else if let Ok(adapter) = Adapter::new(backend.description(), packed) {
            backend.add_adapter(id, adapter)?;
            self.loaded.insert(id, length as u64);
            self.room -= length as u64;
        }
        Ok(())
    }

    pub fn erase(&mut self, backend: &mut dyn Backend, id: AdapterId) -> io::Result<()> {
        let Some(length) = self.loaded.remove(&id) else { return Ok(()) };
        self.room += length;
        backend.erase_adapter(id)
    }

    pub fn erase_all(&mut self, backend: &mut dyn Backend) -> io::Result<()> {
        Vec::from_iter(self.loaded.keys().copied())
            .into_iter()
            .try_for_each(|id| self.erase(backend, id))
    }
}
