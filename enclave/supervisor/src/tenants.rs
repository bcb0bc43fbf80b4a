//! The tenants now on the roster, and the way from a connection to its tenant's cell.

use std::{collections::HashMap, mem, os::fd::OwnedFd, rc::Rc};

use anchorite_protocol::TenantId;
use anchorite_wire::{
    control::VaultOrder,
    host::{MAX_TENANTS, Report, Tenant},
    model::ModelSet,
    socket,
};
use tokio::{sync::mpsc, task::JoinSet};

use crate::{Appliance, cell, engine::EngineSize};

/// Connections that may wait for one tenant's cell.
const BACKLOG: usize = 128;

pub struct Tenants {
    appliance: Rc<Appliance>,
    /// Dropping a sender drains that tenant's cell.
    connection_queues: HashMap<TenantId, mpsc::Sender<OwnedFd>>,
    tasks: JoinSet<()>,
}

impl Tenants {
    pub fn new(appliance: Rc<Appliance>) -> Self {
        Self { appliance, connection_queues: HashMap::new(), tasks: JoinSet::new() }
    }

    /// Tenants who stay are not disturbed. One whose new terms are refused keeps its old ones.
    /// The host hears of each refusal.
    pub fn replace(&mut self, roster: impl IntoIterator<Item = (Tenant, ModelSet, u64)>) {
        let (mut before, mut refused) = (mem::take(&mut self.connection_queues), Vec::new());
        while self.tasks.try_join_next().is_some() {}
        for (mut tenant, set, adapter_bytes) in roster.into_iter().take(MAX_TENANTS) {
            tenant.quota.adapter_bytes = adapter_bytes;
            let tenant = &tenant;
            let models = self.appliance.models_in(set);
            let id = tenant.public_key.tenant_id();
            self.connection_queues.extend(before.remove_entry(&id));
            match self.appliance.roster.borrow_mut().admit(
                tenant,
                &models,
                self.appliance.gpu.as_ref(),
            ) {
                Err(refusal) => refused.push((id, refusal)),
                Ok(record) => {
                    for model in &models {
                        self.appliance.spares[model.index].suggest(EngineSize::of(
                            &self.appliance,
                            tenant,
                            model,
                        ));
                    }
                    if record
                        .entry
                        .send_if_modified(|entry| mem::replace(entry, *tenant) != *tenant)
                    {
                        let sealed_bytes = tenant.quota.sealed_bytes;
                        let _ = self
                            .appliance
                            .vault
                            .try_send(VaultOrder::Resize { tenant: id, sealed_bytes });
                    }
                    self.connection_queues.entry(id).or_insert_with(|| {
                        let (queue, connections) = mpsc::channel(BACKLOG);
                        self.tasks.spawn_local(cell::on_demand(
                            self.appliance.clone(),
                            record,
                            connections,
                        ));
                        queue
                    });
                }
            }
        }
        for id in before.into_keys() {
            let _ = self.appliance.vault.try_send(VaultOrder::Evict(id));
        }
        self.appliance.report(Report::Roster { refused });
    }

    pub fn connect(&self, tenant: TenantId, client: OwnedFd) {
        match self.connection_queues.get(&tenant) {
            Some(queue) => drop(queue.try_send(client)),
            None => socket::refuse_name(client),
        }
    }

    pub async fn drain(self) {
        drop(self.connection_queues);
        self.tasks.join_all().await;
    }
}
