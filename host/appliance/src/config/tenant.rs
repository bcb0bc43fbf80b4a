//! A tenant in the config, and the roster entry that it becomes.

use std::{
    num::{NonZeroU16, NonZeroU64},
    time::Duration,
};

use anchorite_protocol::{Isolation, PublicKey, TenantId, TrafficShaping};
use anchorite_text::{Size, Span};
use anchorite_wire::host::{Quota, Tenant, Terms};
use serde::Deserialize;

/// A smaller `kv_memory` or `engine_memory` serves no model. Most likely its unit was left out.
pub const MIN_MEMORY: u64 = 64 << 10;

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TenantConfig {
    /// For the operator alone. The guest never sees it.
    #[serde(deserialize_with = "super::trimmed")]
    pub name: String,
    pub public_key: PublicKey,
    /// Left off the roster, with its settings and its stored blocks kept.
    #[serde(default)]
    pub suspended: bool,
    /// Names or aliases. Without the key it may use all.
    pub models: Option<Vec<String>>,
    isolation: Option<Isolation>,
    wipe_delay: Option<WipeDelay>,
    traffic_shaping: Option<TrafficShaping>,
    #[serde(default)]
    quota: Quotas,
}

#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quotas {
    weight: Option<Weight>,
    concurrent_requests: Option<NonZeroU16>,
    queued_requests: Option<u16>,
    tokens_per_minute: Option<NonZeroU64>,
    connections: Option<NonZeroU16>,
    attestations_per_second: Option<NonZeroU16>,
    kv_memory: Option<Size>,
    engine_memory: Option<Size>,
    sealed_memory: Option<Size>,
    host_storage: Option<Size>,
    pub(super) adapter_memory: Option<Size>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "i64")]
struct Weight(u8);

impl TryFrom<i64> for Weight {
    type Error = &'static str;

    fn try_from(weight: i64) -> Result<Self, Self::Error> {
        (1..=100)
            .contains(&weight)
            .then_some(Self(weight as u8))
            .ok_or("expected a weight from 1 to 100")
    }
}

#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(try_from = "Span")]
struct WipeDelay(u32);

impl TryFrom<Span> for WipeDelay {
    type Error = &'static str;

    fn try_from(Span(delay): Span) -> Result<Self, Self::Error> {
        let allowed = (Terms::MIN_WIPE_DELAY..=Duration::from_secs(3600)).contains(&delay);
        allowed.then_some(Self(delay.as_millis() as u32)).ok_or("expected a delay from 1s to 1h")
    }
}

impl Quotas {
    pub(super) fn too_small(&self) -> bool {
        [self.kv_memory, self.engine_memory].iter().flatten().any(|size| size.0 < MIN_MEMORY)
    }

    pub(crate) fn kv_bytes(&self) -> u64 {
        self.kv_memory.map_or(1 << 30, |size| size.0)
    }
}

impl TenantConfig {
    pub fn id(&self) -> TenantId {
        self.public_key.tenant_id()
    }

    pub fn entry(&self, shared: &Quotas) -> Tenant {
        let own = &self.quota;
        let count = |value: Option<NonZeroU16>, default| value.map_or(default, NonZeroU16::get);
        let terms = Terms {
            isolation: self.isolation.unwrap_or(Isolation::Process),
            wipe_delay_ms: self.wipe_delay.map_or(2000, |delay| delay.0),
            traffic_shaping: self.traffic_shaping.unwrap_or(TrafficShaping::FixedSize),
        };
        let quota = Quota {
            weight: own.weight.or(shared.weight).map_or(1, |weight| weight.0),
            concurrent_requests: count(own.concurrent_requests.or(shared.concurrent_requests), 32),
            queued_requests: own.queued_requests.or(shared.queued_requests).unwrap_or(64),
            tokens_per_minute: own
                .tokens_per_minute
                .or(shared.tokens_per_minute)
                .map(NonZeroU64::get),
            connections: count(own.connections.or(shared.connections), 128),
            attestations_per_second: count(
                own.attestations_per_second.or(shared.attestations_per_second),
                10,
            ),
            kv_bytes: own.kv_memory.map_or(shared.kv_bytes(), |size| size.0),
            engine_bytes: own.engine_memory.or(shared.engine_memory).map(|size| size.0),
            sealed_bytes: own
                .sealed_memory
                .or(shared.sealed_memory)
                .map_or(256 << 20, |size| size.0),
            adapter_bytes: own.adapter_memory.or(shared.adapter_memory).map_or(0, |size| size.0),
        };
        Tenant { public_key: self.public_key, terms, quota }
    }

    /// The host keeps this quota itself.
    pub fn host_storage_bytes(&self, shared: &Quotas) -> u64 {
        self.quota.host_storage.or(shared.host_storage).map_or(4 << 30, |size| size.0)
    }
}
