//! Writes the claims, and has the hardware sign them. No other process can do either.

use std::{cell::RefCell, convert::Infallible, sync::Arc, time::Duration};

use anchorite_attester::{Attester, Error};
use anchorite_evidence::{Attestation, MAX_RELEASE_BYTES};
use anchorite_protocol::{
    Binding, ClaimsV2, Device, Hex, ListedModel, ModelClaim, NEWEST_CLAIMS_VERSION,
};
use anchorite_wire::{
    control::Accepts,
    gpu::Compute,
    host::{Report, Tenant},
};
use anyhow::{Result, ensure};
use tokio::{
    sync::{Mutex, watch},
    task,
    time::{self, Instant},
};

use crate::{Appliance, model::SealedModel};

/// A GPU's report holds its driver's locks, and a failed one ends the GPU. All strangers together
/// get one in this time.
const STRANGERS_GPU_INTERVAL: Duration = Duration::from_secs(5);
/// With no client asking, the hardware is tested this long after a report that worked, and after one
/// that failed.
const TRIAL_INTERVALS: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(5)];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Asker {
    Tenant,
    Stranger,
    /// For its meter, or to try the hardware.
    Supervisor,
}

/// How the last report went.
#[derive(Clone, Default, PartialEq)]
struct Condition {
    failure: Option<String>,
    lasting: bool,
}

pub struct AttestationService {
    attester: Arc<Attester>,
    release: RefCell<Option<String>>,
    condition: watch::Sender<Condition>,
    /// The hardware makes one report at a time. Cells take their turns in order.
    turn: Mutex<()>,
    /// All but tenants queue here first, so that together they delay a tenant by one report.
    others_turn: Mutex<()>,
    strangers_next_gpu_report: Mutex<Instant>,
}

impl AttestationService {
    pub fn new(attester: Attester) -> Self {
        Self {
            attester: Arc::new(attester),
            release: RefCell::default(),
            condition: watch::Sender::default(),
            turn: Mutex::new(()),
            others_turn: Mutex::new(()),
            strangers_next_gpu_report: Mutex::new(Instant::now()),
        }
    }

    /// The reply to a client, as JSON.
    pub async fn attest(
        &self,
        binding: Binding,
        claims: &ClaimsV2,
        accepts: Accepts,
        asker: Asker,
    ) -> Result<Vec<u8>> {
        if asker == Asker::Stranger && claims.gpu.is_some() && !accepts.boot_gpu_report {
            let mut next = self.strangers_next_gpu_report.lock().await;
            time::sleep_until(*next).await;
            *next = Instant::now() + STRANGERS_GPU_INTERVAL;
        }
        let (boot_ca, claims) = (claims.boot_ca, claims.to_json(accepts.oldest_claims)?);
        let report_data = binding.report_data(&claims);
        let ask = move |attester: &Attester| match accepts.boot_gpu_report {
            true => attester.evidence_with_boot_report(&report_data, boot_ca),
            false => attester.evidence(&report_data),
        };
        let attestation = Attestation::new(binding, claims, self.in_turn(asker, ask).await?);
        Ok(serde_json::to_vec(&attestation.with_release(self.release.borrow().clone()))?)
    }

    async fn in_turn<T: Send + 'static>(
        &self,
        asker: Asker,
        ask: impl FnOnce(&Attester) -> Result<T, Error> + Send + 'static,
    ) -> Result<T> {
        let _behind =
            if asker == Asker::Tenant { None } else { Some(self.others_turn.lock().await) };
        let (_turn, attester) = (self.turn.lock().await, self.attester.clone());
        let outcome = task::spawn_blocking(move || ask(&attester)).await?;
        self.condition.send_modify(|condition| {
            condition.failure = outcome.as_ref().err().map(ToString::to_string);
            condition.lasting |= matches!(outcome, Err(Error::KeyWiped));
        });
        Ok(outcome?)
    }

    /// Tells the host when the hardware stops or resumes giving reports. Returns if it never will.
    pub async fn guard(&self, report: impl Fn(Report)) -> Result<Infallible> {
        let (mut conditions, mut told) = (self.condition.subscribe(), None);
        loop {
            let Condition { failure, lasting } = conditions.borrow_and_update().clone();
            ensure!(!lasting, Error::KeyWiped);
            let wait = TRIAL_INTERVALS[usize::from(failure.is_some())];
            if failure != told {
                report(Report::Attesting { failure: failure.clone() });
                told = failure;
            }
            if time::timeout(wait, conditions.changed()).await.is_err() {
                let _ = self.in_turn(Asker::Supervisor, Attester::try_cpu).await;
            }
        }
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

/// `models` holds at least one.
pub fn claims(
    appliance: &Appliance,
    tenant: &Tenant,
    models: &[&SealedModel],
    cell_key: Hex<32>,
) -> ClaimsV2 {
    let listed = |SealedModel { listing, precision, device, .. }: &SealedModel| ListedModel {
        name: listing.name.clone(),
        aliases: listing.aliases.clone(),
        kind: listing.kind,
        precision: *precision,
        digest: listing.digest,
        device: *device,
    };
    let ListedModel { name, precision, digest, .. } = listed(models[0]);
    let on_gpu = models.iter().any(|model| model.device != Device::Cpu);
    let compute = if on_gpu { appliance.setup.compute } else { Compute::Cpu };
    ClaimsV2 {
        version: NEWEST_CLAIMS_VERSION,
        tenant: tenant.public_key.tenant_id(),
        cell_key,
        boot_ca: appliance.ca.fingerprint(),
        release: env!("CARGO_PKG_VERSION").into(),
        platform: appliance.attestations.attester.platform(),
        model: ModelClaim { name, precision, digest },
        models: models.iter().filter(|_| models.len() > 1).map(|model| listed(model)).collect(),
        isolation: tenant.terms.isolation,
        sandbox: appliance.spawner.layers().iter().map(ToString::to_string).collect(),
        wipe_delay_ms: tenant.terms.wipe_delay().as_millis() as u32,
        traffic_shaping: tenant.terms.traffic_shaping,
        device: compute.device(),
        weight_placement: compute.weight_placement(),
        gpu: appliance.attestations.attester.gpu_claim(),
        info: Default::default(),
    }
}

#[cfg(test)]
mod tests {
    use anchorite_simulator::{SimulatedCpu, Simulator};

    use super::*;

    #[tokio::test]
    async fn the_host_hears_of_each_change_and_a_wiped_key_ends_the_guest() {
        let attestations =
            AttestationService::new(Attester::simulated(Simulator::generate(SimulatedCpu::Tdx)));
        let heard = RefCell::new(Vec::new());
        let guard = attestations.guard(|report| {
            let Report::Attesting { failure } = report else { panic!("{report:?}") };
            heard.borrow_mut().push(failure);
        });
        let outcomes = [Ok(()), Err(Error::NoQuote), Err(Error::NoQuote), Ok(())];
        let reports = async {
            for outcome in outcomes.into_iter().chain([Err(Error::KeyWiped)]) {
                let _ = attestations.in_turn(Asker::Tenant, |_| outcome).await;
                task::yield_now().await;
                task::yield_now().await;
            }
        };
        let (Err(end), ()) = tokio::join!(guard, reports);
        assert!(matches!(end.downcast_ref(), Some(Error::KeyWiped)), "{end}");
        assert_eq!(*heard.borrow(), [Some(Error::NoQuote.to_string()), None]);
    }
}
