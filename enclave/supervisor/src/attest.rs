//! Writes the claims, and has the hardware sign them. No other process can do either.

use std::{cell::RefCell, sync::Arc};

use anchorite_platform::Attester;
use anchorite_protocol::{Binding, ClaimsV2, Hex, ModelClaim, NEWEST_CLAIMS_VERSION};
use anchorite_verify::{Attestation, MAX_RELEASE_BYTES};
use anchorite_wire::host::Tenant;
use anyhow::Result;
use tokio::{sync::Mutex, task};

use crate::Appliance;

pub struct Attestor {
    attester: Arc<Attester>,
    release: RefCell<Option<String>>,
    /// The hardware makes one report at a time. Cells take their turns in order.
    turn: Mutex<()>,
    /// Strangers queue here first, so that all of them together delay a tenant by one report.
    strangers_turn: Mutex<()>,
}

impl Attestor {
    pub fn new(attester: Attester) -> Self {
        Self {
            attester: Arc::new(attester),
            release: RefCell::default(),
            turn: Mutex::new(()),
            strangers_turn: Mutex::new(()),
        }
    }

    /// The reply to a client, as JSON.
    pub async fn attest(
        &self,
        binding: Binding,
        claims: &ClaimsV2,
        oldest_claims: u32,
        signed: bool,
    ) -> Result<Vec<u8>> {
        let claims = claims.to_json(oldest_claims)?;
        let (attester, report_data) = (self.attester.clone(), binding.report_data(&claims));
        let _strangers_turn = if signed { None } else { Some(self.strangers_turn.lock().await) };
        let _turn = self.turn.lock().await;
        let evidence = task::spawn_blocking(move || attester.evidence(&report_data)).await??;
        let attestation = Attestation::new(binding, claims, evidence);
        Ok(serde_json::to_vec(&attestation.with_release(self.release.borrow().clone()))?)
    }

    /// One that is too large would make every attestation so, and is ignored.
    pub fn staple_release(&self, release: Option<String>) {
        if release.as_ref().is_none_or(|text| text.len() <= MAX_RELEASE_BYTES) {
            self.release.replace(release);
        }
    }

    pub fn wanted_collateral(&self) -> Option<Vec<u8>> {
        postcard::to_stdvec(&self.attester.wanted()?).ok()
    }

    /// Clients verify what is stapled, so bad collateral can only deny service.
    pub fn staple(&self, collateral: &[u8]) {
        if let Ok(collateral) = postcard::from_bytes(collateral) {
            let _ = self.attester.staple(collateral);
        }
    }
}

pub fn claims(appliance: &Appliance, tenant: &Tenant, cell_key: Hex<32>) -> ClaimsV2 {
    ClaimsV2 {
        version: NEWEST_CLAIMS_VERSION,
        tenant: tenant.public_key.tenant_id(),
        cell_key,
        boot_ca: appliance.ca.fingerprint(),
        release: env!("CARGO_PKG_VERSION").into(),
        platform: appliance.attestor.attester.platform(),
        model: ModelClaim {
            name: appliance.setup.model_name.clone(),
            precision: appliance.setup.precision,
            digest: appliance.model.digest,
        },
        isolation: tenant.terms.isolation,
        sandbox: appliance.spawner.layers().iter().map(ToString::to_string).collect(),
        wipe_delay_ms: tenant.terms.wipe_delay().as_millis() as u32,
        traffic_shaping: tenant.terms.traffic_shaping,
        device: appliance.setup.compute.device(),
        weight_placement: appliance.setup.compute.weight_placement(),
        gpu: appliance.attestor.attester.gpu_claim(),
        info: Default::default(),
    }
}
