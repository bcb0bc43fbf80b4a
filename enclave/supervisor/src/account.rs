//! One tenant's usage of one model in this boot.

use std::cell::Cell;

use anchorite_protocol::usage::Totals;

#[derive(Default)]
pub struct Account {
    pub used: Cell<Totals>,
    /// What the last signed statement said, and its number.
    pub stated: Cell<Totals>,
    pub sequence: Cell<u64>,
    /// Whether the host has the attestation that ties the signing key to this tenant.
    pub attested: Cell<bool>,
}

impl Account {
    pub fn charge(&self, more: Totals) {
        let mut used = self.used.get();
        used.add(more);
        self.used.set(used);
    }
}
