//! Remembers every tenant of this boot, so that claims once made stay true until it ends.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
};

use anchorite_protocol::{Isolation, TenantId, random};
use anchorite_wire::{
    host::{RosterRefusal, Tenant},
    status::{Activity, EngineState},
};
use tokio::sync::{Mutex, watch};

use crate::{account::Account, gpu::Gpu, model::SealedModel};

/// Bounds the memory that a host can fill by changing the roster.
const MAX_EVER_ADMITTED: usize = 1 << 16;

/// What outlives a tenant's cells, and its removal from the roster.
pub struct Record {
    pub id: TenantId,
    /// Only the quota ever changes.
    pub entry: watch::Sender<Tenant>,
    /// The latest time that the tenant has signed.
    pub clock_floor: Cell<u64>,
    /// As its last cell gave it. It names nobody, and is not read here.
    pub access_list: RefCell<Vec<u8>>,
    /// Seals its users' totals, which only the vault keeps.
    pub totals_key: [u8; 32],
    pub activity: Cell<Activity>,
    /// In the order in which its cells number them.
    pub models: Vec<ModelUse>,
    /// Held while it is served, so that a tenant who returns during its drain has one cell.
    pub served: Mutex<()>,
}

/// One of a tenant's models.
pub struct ModelUse {
    /// Its place among the appliance's models.
    pub index: usize,
    pub account: Account,
    engine: Cell<EngineState>,
}

impl Record {
    pub fn model_indices(&self) -> impl Iterator<Item = usize> {
        self.models.iter().map(|model| model.index)
    }

    /// The host hears one state for all of a tenant's engines: that of the furthest.
    pub fn set_engine(&self, model: usize, state: EngineState) {
        self.models[model].engine.set(state);
        let furthest = self.models.iter().map(|model| model.engine.get()).max();
        self.update(|activity| activity.engine = furthest.unwrap_or_default());
    }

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
        models: &[&SealedModel],
        gpu: Option<&Gpu>,
    ) -> Result<Rc<Record>, RosterRefusal> {
        match gpu {
            _ if models.is_empty() => return Err(RosterRefusal::NoModel),
            Some(gpu) => gpu.admit(tenant, models)?,
            None if tenant.terms.isolation == Isolation::Mig => return Err(RosterRefusal::NoMig),
            None => {}
        }
        let indices = models.iter().map(|model| model.index);
        let id = tenant.public_key.tenant_id();
        if let Some(record) = self.admitted.get(&id) {
            if record.tenant().terms != tenant.terms || record.model_indices().ne(indices) {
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
            access_list: RefCell::default(),
            totals_key: random(),
            activity: Cell::default(),
            models: indices
                .map(|index| ModelUse {
                    index,
                    account: Account::default(),
                    engine: Cell::default(),
                })
                .collect(),
            served: Mutex::new(()),
        });
        self.admitted.insert(id, record.clone());
        Ok(record)
    }

    pub fn records(&self) -> Vec<Rc<Record>> {
        self.admitted.values().cloned().collect()
    }
}
