//! Remembers every tenant of this boot, so that claims once made stay true until it ends.

use std::{cell::Cell, collections::HashMap, rc::Rc};

use anchorite_protocol::{Isolation, TenantId};
use anchorite_wire::{
    host::{RosterRefusal, Tenant},
    status::Activity,
};
use tokio::sync::{Mutex, watch};

use crate::{account::Account, gpu::Gpu};

/// Bounds the memory that a host can fill by changing the roster.
const MAX_EVER_ADMITTED: usize = 1 << 16;

/// What outlives a tenant's cells, and its removal from the roster.
pub struct Record {
    pub id: TenantId,
    /// Only the quota ever changes.
    pub entry: watch::Sender<Tenant>,
    /// The latest time that the tenant has signed.
    pub clock_floor: Cell<u64>,
    pub activity: Cell<Activity>,
    pub account: Account,
    /// Held while it is served, so that a tenant who returns during its drain has one cell.
    pub served: Mutex<()>,
}

impl Record {
    pub fn tenant(&self) -> Tenant {
        *self.entry.borrow()
    }

    pub fn update(&self, change: impl FnOnce(&mut Activity)) {
        let mut activity = self.activity.get();
        change(&mut activity);
        self.activity.set(activity);
    }
}

#[derive(Default)]
pub struct Roster {
    admitted: HashMap<TenantId, Rc<Record>>,
    dedicated: bool,
}

impl Roster {
    pub fn admit(
        &mut self,
        tenant: &Tenant,
        gpu: Option<&Gpu>,
    ) -> Result<Rc<Record>, RosterRefusal> {
        match gpu {
            Some(gpu) => gpu.admit(tenant)?,
            None if tenant.terms.isolation == Isolation::Mig => return Err(RosterRefusal::NoMig),
            None => {}
        }
        let id = tenant.public_key.tenant_id();
        if let Some(record) = self.admitted.get(&id) {
            if record.tenant().terms != tenant.terms {
                return Err(RosterRefusal::TermsChanged);
            }
            return Ok(record.clone());
        }
        match tenant.terms.isolation {
            _ if self.dedicated => return Err(RosterRefusal::NotAlone),
            _ if self.admitted.len() >= MAX_EVER_ADMITTED => {
                return Err(RosterRefusal::TooManyTenants);
            }
            Isolation::Dedicated if !self.admitted.is_empty() => {
                return Err(RosterRefusal::NotAlone);
            }
            Isolation::Dedicated => self.dedicated = true,
            Isolation::Mig | Isolation::Process | Isolation::Pooled => {}
        }
        let record = Rc::new(Record {
            id,
            entry: watch::Sender::new(*tenant),
            clock_floor: Cell::new(0),
            activity: Cell::default(),
            account: Account::default(),
            served: Mutex::new(()),
        });
        self.admitted.insert(id, record.clone());
        Ok(record)
    }

    pub fn records(&self) -> Vec<Rc<Record>> {
        self.admitted.values().cloned().collect()
    }
}
