//! A policy, and its verdict on each cell that a client has met, so that a cell is attested once.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anchorite_protocol::{Hex, TenantKeys};
use anchorite_verify::Policy;

use crate::{Attested, Error, Unverified, VerifiedBoot, connection::CellId, lock};

const MAX_CELLS: usize = 64;
/// Short, because fresh collateral can mend a refusal.
const DISTRUST_LASTS: Duration = Duration::from_secs(10);

enum Verdict {
    Verified(Arc<VerifiedBoot>),
    Distrusted(Instant, Error),
}

/// Held while attesting, so that connections opened together share one attestation.
type Entry = Arc<tokio::sync::Mutex<Option<Verdict>>>;

pub struct Verdicts {
    pub policy: Policy,
    /// The least recently met first.
    cells: Mutex<VecDeque<(CellId, Entry)>>,
}

impl Verdicts {
    pub fn new(policy: Policy) -> Arc<Self> {
        Arc::new(Self { policy, cells: Mutex::default() })
    }

    /// `attested` is told the outcome, unless a remembered verdict decided it.
    pub async fn admit(
        &self,
        mut connection: Unverified,
        keys: &TenantKeys,
        attested: impl FnOnce(&Result<Attested, Error>),
    ) -> Result<Attested, Error> {
        let cell = connection.cell_id();
        let entry = self.entry(cell);
        let mut verdict = entry.lock().await;
        match &*verdict {
            Some(Verdict::Verified(boot)) => match connection.resume(boot) {
                Ok(resumed) => return Ok(resumed),
                Err(unverified) => connection = *unverified,
            },
            Some(Verdict::Distrusted(since, error)) if since.elapsed() < DISTRUST_LASTS => {
                error.as_distrust().map_or(Ok(()), Err)?;
            }
            _ => {}
        }
        let outcome = connection.verify(keys, &self.policy).await;
        *verdict = match &outcome {
            Ok(connection) => {
                self.forget_predecessors(cell);
                Some(Verdict::Verified(connection.boot().clone()))
            }
            Err(error) => error.as_distrust().map(|why| Verdict::Distrusted(Instant::now(), why)),
        };
        attested(&outcome);
        outcome
    }

    /// `None` unless a cell of that boot has met the policy, and is still remembered.
    pub async fn boot(&self, boot_ca: Hex<32>) -> Option<Arc<VerifiedBoot>> {
        let of_boot =
            |(id, entry): &(CellId, Entry)| (id.boot_ca == boot_ca).then(|| entry.clone());
        let entries = Vec::from_iter(lock(&self.cells).iter().filter_map(of_boot));
        for entry in entries {
            if let Some(Verdict::Verified(boot)) = &*entry.lock().await {
                return Some(boot.clone());
            }
        }
        None
    }

    fn entry(&self, cell: CellId) -> Entry {
        let mut cells = lock(&self.cells);
        let known = cells.iter().position(|(id, _)| *id == cell).and_then(|at| cells.remove(at));
        let (_, entry) = known.unwrap_or((cell, Entry::default()));
        if cells.len() >= MAX_CELLS {
            cells.pop_front();
        }
        cells.push_back((cell, entry.clone()));
        entry
    }

    /// A tenant has one cell at a time in a boot, so only a thief still holds an earlier one's key.
    fn forget_predecessors(&self, cell: CellId) {
        lock(&self.cells).retain(|(id, _)| id.boot_ca != cell.boot_ca || *id == cell);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cells_met_most_recently_are_remembered() {
        let verdicts = Verdicts::new(Policy::default());
        let entry = |n| verdicts.entry(CellId { boot_ca: Hex([0; 32]), key: Hex([n; 32]) });
        let (forgotten, in_use) = (entry(0), entry(1));
        for other in 2..=u8::MAX {
            entry(other);
            assert!(Arc::ptr_eq(&entry(1), &in_use));
        }
        assert!(!Arc::ptr_eq(&entry(0), &forgotten));
        assert_eq!(lock(&verdicts.cells).len(), MAX_CELLS);
    }
}
