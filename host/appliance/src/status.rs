//! All that the host knows of a running appliance. `status`, the metrics and the health routes
//! show this and nothing else.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anchorite_protocol::{
    Hex, Isolation, TenantId,
    usage::{Statement, Totals},
};
use anchorite_wire::{
    host::{ModelOffer, Setup},
    status::{Activities, EngineState, Refusals, SealedMemory},
};
use serde::{Deserialize, Serialize};

use crate::config::Config;

/// The guest reports each second.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    #[default]
    Starting,
    Ready,
    Stopping,
    /// The guest is silent, or no longer hears the host.
    Lost,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Stopping => "stopping",
            Self::Lost => "lost",
        })
    }
}

/// What `status --json` prints.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Status {
    pub release: String,
    pub phase: Phase,
    /// Why clients would now get no evidence that they accept.
    #[serde(default)]
    pub cannot_attest: Option<String>,
    /// The first of `models`.
    pub model: String,
    #[serde(default)]
    pub models: Vec<String>,
    pub uptime_seconds: u64,
    pub engines: Pool,
    pub pooled_lanes: Pool,
    pub tenants: Vec<TenantStatus>,
}

impl Status {
    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Ready && self.cannot_attest.is_none()
    }
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Pool {
    pub size: u16,
    pub leased: usize,
    pub waiting: usize,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TenantStatus {
    pub name: String,
    pub id: TenantId,
    pub isolation: Isolation,
    pub suspended: bool,
    pub cell: bool,
    pub engine: EngineState,
    pub connections: u32,
    pub running: u32,
    pub queued: u32,
    pub cache: Cache,
    /// Since the boot, as last signed.
    pub usage: Totals,
    pub refusals: Refusals,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Cache {
    /// What its engine may fill, or 0 without one. How full it is would give a prompt's length.
    pub live_quota_bytes: u64,
    pub sealed_memory: Tier,
    pub host_storage: Tier,
}

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tier {
    pub bytes: u64,
    pub quota_bytes: u64,
}

struct Row {
    status: TenantStatus,
    kv_bytes: u64,
    /// By meter, of which each model has its own.
    usage: BTreeMap<Hex<32>, Totals>,
}

#[derive(Default)]
struct State {
    phase: Phase,
    report_failure: Option<String>,
    collateral_gap: Option<String>,
    models: Vec<String>,
    pool_sizes: (u16, u16),
    booted: Option<Instant>,
    heard: Option<Instant>,
    tenants: BTreeMap<TenantId, Row>,
}

#[derive(Clone, Default)]
pub struct LiveStatus(Arc<Mutex<State>>);

impl LiveStatus {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set_phase(&self, phase: Phase) {
        self.state().phase = phase;
    }

    pub fn phase(&self) -> Phase {
        let state = self.state();
        let silent = state.heard.is_some_and(|heard| heard.elapsed() > LONGEST_SILENCE);
        if silent && state.phase == Phase::Ready { Phase::Lost } else { state.phase }
    }

    pub(crate) fn set_report_failure(&self, failure: Option<String>) {
        self.state().report_failure = failure;
    }

    pub(crate) fn set_collateral_gap(&self, gap: Option<String>) {
        self.state().collateral_gap = gap;
    }

    pub fn cannot_attest(&self) -> Option<String> {
        let state = self.state();
        state.report_failure.clone().or(state.collateral_gap.clone())
    }

    pub(crate) fn describe(&self, setup: &Setup, models: &[ModelOffer]) {
        let mut state = self.state();
        state.models = models.iter().map(|model| model.name.clone()).collect();
        state.pool_sizes = (setup.max_engines, setup.pooled_lanes);
    }

    /// A GPU may hold fewer engines than the config allows.
    pub(crate) fn set_pool_size(&self, engines: u16) {
        self.state().pool_sizes.0 = engines;
    }

    pub(crate) fn booted(&self) {
        let (mut state, now) = (self.state(), Some(Instant::now()));
        (state.phase, state.booted, state.heard) = (Phase::Ready, now, now);
    }

    /// Tenants who stay keep their counts.
    pub(crate) fn set_tenants(&self, config: &Config) {
        let mut state = self.state();
        let mut before = std::mem::take(&mut state.tenants);
        for tenant in &config.tenants {
            let (id, entry) = (tenant.id(), tenant.entry(&config.quota));
            let usage = before.get(&id).map(|row| row.usage.clone()).unwrap_or_default();
            let mut status = before.remove(&id).map_or_else(
                || TenantStatus {
                    name: String::new(),
                    id,
                    isolation: entry.terms.isolation,
                    suspended: false,
                    cell: false,
                    engine: EngineState::None,
                    connections: 0,
                    running: 0,
                    queued: 0,
                    cache: Cache::default(),
                    usage: Totals::default(),
                    refusals: Refusals::default(),
                },
                |row| row.status,
            );
            (status.name, status.suspended) = (tenant.name.clone(), tenant.suspended);
            status.cache.sealed_memory.quota_bytes = entry.quota.sealed_bytes;
            status.cache.host_storage.quota_bytes = tenant.host_storage_bytes(&config.quota);
            state.tenants.insert(id, Row { status, kv_bytes: entry.quota.kv_bytes, usage });
        }
    }

    /// `None` if the config has no such tenant.
    pub(crate) fn tenant<T>(
        &self,
        id: TenantId,
        work: impl FnOnce(&mut TenantStatus) -> T,
    ) -> Option<T> {
        self.state().tenants.get_mut(&id).map(|row| work(&mut row.status))
    }

    pub(crate) fn name(&self, id: TenantId) -> String {
        self.tenant(id, |tenant| tenant.name.clone()).unwrap_or_else(|| id.to_string())
    }

    pub(crate) fn hear_activity(&self, activities: Activities) {
        let (mut state, activities) = (self.state(), HashMap::<_, _>::from_iter(activities));
        state.heard = Some(Instant::now());
        for (id, Row { status, kv_bytes, .. }) in &mut state.tenants {
            let now = activities.get(id).copied().unwrap_or_default();
            (status.cell, status.engine) = (now.cell, now.engine);
            (status.connections, status.running, status.queued) =
                (now.load.connections, now.load.running, now.load.queued);
            status.refusals.add(now.load.refusals);
            status.cache.live_quota_bytes =
                *kv_bytes * u64::from(now.engine == EngineState::Leased);
        }
    }

    pub(crate) fn hear_usage(&self, statement: &Statement) {
        if let Some(row) = self.state().tenants.get_mut(&statement.tenant) {
            row.usage.insert(statement.meter.0, statement.totals);
            row.status.usage = Totals::default();
            row.usage.values().for_each(|totals| row.status.usage.add(*totals));
        }
    }

    pub(crate) fn hear_sealed_memory(&self, held: SealedMemory) {
        let held = HashMap::<_, _>::from_iter(held);
        for (id, row) in &mut self.state().tenants {
            row.status.cache.sealed_memory.bytes = held.get(id).copied().unwrap_or(0);
        }
    }

    pub fn status(&self) -> Status {
        let (phase, cannot_attest) = (self.phase(), self.cannot_attest());
        let state = self.state();
        let mut tenants: Vec<_> = state.tenants.values().map(|row| row.status.clone()).collect();
        for Tier { bytes, quota_bytes } in tenants.iter_mut().map(|it| &mut it.cache.sealed_memory)
        {
            // The vault keeps to the quota, but rounds up what it reports.
            *bytes = (*bytes).min(*quota_bytes);
        }
        tenants.sort_by(|a, b| a.name.cmp(&b.name));
        let pool = |size, pooled: bool| {
            let members = tenants.iter().filter(|it| (it.isolation == Isolation::Pooled) == pooled);
            let count = |engine| members.clone().filter(|it| it.engine == engine).count();
            Pool { size, leased: count(EngineState::Leased), waiting: count(EngineState::Waiting) }
        };
        Status {
            release: env!("CARGO_PKG_VERSION").into(),
            phase,
            cannot_attest,
            model: state.models.first().cloned().unwrap_or_default(),
            models: state.models.clone(),
            uptime_seconds: state.booted.map_or(0, |booted| booted.elapsed().as_secs()),
            engines: pool(state.pool_sizes.0, false),
            pooled_lanes: pool(state.pool_sizes.1, true),
            tenants,
        }
    }
}
