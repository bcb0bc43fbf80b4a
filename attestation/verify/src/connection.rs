//! Judges one attestation exchange: the hardware's evidence, its binding, and the claims.

use std::time::{Duration, SystemTime};

use anchorite_evidence::{
    attestation::known_version,
    refusal::{found, listed},
};
use anchorite_protocol::{
    Binding, Claims, ClaimsV2, Device, GpuMode, Platform, TenantId, TrafficShaping, WeightPlacement,
};
use anchorite_text::{Hex, Span};

use crate::{
    ATTESTATION_VERSION, Appraisal, Attestation, Evidence, Policy, Refusal, Warning,
    appraisal::Stage,
    judge::{Judge, Scope},
    nvidia,
    policy::{Format, ModelDigests, SHORT_WIPE_DELAY},
};

/// What the client knows without the appliance's word: who it is, and what it saw of TLS.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Expected {
    pub tenant: TenantId,
    pub binding: Binding,
    /// SHA-256 of the DER SubjectPublicKeyInfo in the certificate that the server presented.
    pub cell_key: Hex<32>,
    /// SHA-256 of the DER certificate that issued it.
    pub boot_ca: Hex<32>,
}

impl Policy {
    /// Judges the reply to an attestation request on a connection that is open now.
    pub fn appraise(
        &self,
        attestation: &Attestation,
        expected: &Expected,
        now: SystemTime,
    ) -> Appraisal {
        let mut judge = Judge::new(self, Scope::Connection, now.into());
        judge.facts.live = true;
        judge.attestation(attestation, Some(expected));
        judge.finish()
    }
}

impl Judge<'_> {
    pub fn attestation(&mut self, attestation: &Attestation, expected: Option<&Expected>) {
        let Attestation { version, binding, claims, evidence, release } = attestation;
        if let Err(refusal) = known_version("attestation", *version, ATTESTATION_VERSION) {
            return self.refuse(refusal);
        }
        self.cpu(&evidence.cpu, &evidence.collateral, release.as_deref());

        self.stage = Stage::Chip;
        match expected {
            Some(expected) => self.record(same_exchange(&expected.binding, binding)),
            None => self.unchecked("freshness: only the client that chose the nonce can tell"),
        }
        let report_data = Hex(binding.report_data(claims));
        // Without report data, the report is unreadable and already refused.
        match self.facts.report_data {
            Some(seen) if seen != report_data => {
                self.refuse(Refusal::ReportData(found(report_data, seen)));
            }
            Some(_) => self.pass("the report covers the nonce, the TLS exporter and the claims"),
            None => {}
        }

        let stated = match attestation.unverified_claims() {
            Ok(stated) => stated,
            Err(refusal) => return self.refuse(refusal),
        };
        let mut claims = stated.known();
        self.stage = Stage::Cell;
        if let Some(expected) = expected {
            self.require_one_of("tenant", Refusal::Tenant, &[expected.tenant], claims.tenant);
            self.require_one_of("TLS key", Refusal::CellKey, &[expected.cell_key], claims.cell_key);
            self.require_one_of("boot CA", Refusal::BootCa, &[expected.boot_ca], claims.boot_ca);
        }
        self.stage = Stage::Models;
        stated.model_digests().into_iter().for_each(|digest| self.model(digest));
        self.stage = Stage::Cell;
        self.service(&claims);
        if let layers @ [_, ..] = &stated.unknown_layers()[..] {
            let layers = listed(layers, ", ");
            self.unchecked(format_args!("sandbox layers that this client does not know: {layers}"));
        }
        self.accelerator(&claims, evidence, &report_data.0);
        self.platform(&mut claims);
        self.facts.stated = Some(ClaimsV2 { platform: claims.platform, ..stated });
        self.facts.claims = Some(claims);
    }

    /// The CPU's report names the GPU, and the GPU's report answers the CPU's, or this boot.
    fn accelerator(&mut self, claims: &Claims, evidence: &Evidence, report_data: &[u8; 64]) {
        self.stage = Stage::Gpu;
        let policy = &self.policy.gpu;
        let on_gpu = claims.device == Device::Cuda;
        if let Some(claim) = &claims.gpu {
            self.require_one_of("GPU mode", Refusal::GpuMode, &[GpuMode::Confidential], claim.mode);
        }
        let missing = |seen| Refusal::GpuMissing(found("an engine on an attested GPU", seen));
        let Some(gpu) = &evidence.gpu else {
            if policy.required || claims.gpu.is_some() || (on_gpu && !policy.allow_unattested) {
                self.refuse(missing("no GPU evidence"));
            } else if on_gpu {
                self.unchecked("the GPU is not attested, so the host can read its memory");
            }
            return;
        };
        if policy.required && !on_gpu {
            self.refuse(missing("an engine on the CPU"));
        }
        let mut nonces = vec![nvidia::nonce_for(report_data)];
        if self.scope == Scope::Genuineness || !self.policy.needs_fresh_gpu_report() {
            nonces.push(nvidia::boot_nonce(claims.boot_ca));
        }
        self.gpu(gpu, &evidence.collateral, &nonces);
        let claimed: Vec<_> = claims.gpu.iter().map(|claim| claim.evidence).collect();
        match gpu.identity() {
            Ok(seen) => {
                let holds = claimed == [seen];
                self.require(holds, "attested GPU", Refusal::GpuBinding, listed(claimed, ""), seen);
            }
            Err(refusal) => self.refuse(refusal),
        }
    }

    /// The root decides the platform, so a simulator cannot present itself as hardware.
    fn platform(&mut self, claims: &mut Claims) {
        self.stage = Stage::Chip;
        let signer = match self.facts.format {
            _ if self.facts.simulated => Platform::Simulated,
            Some(Format::Tdx) => Platform::Tdx,
            _ => Platform::Snp,
        };
        // Evidence without a recognised root is already refused.
        if self.facts.rooted && claims.platform != signer {
            let expected = format!("claims that say {signer}, as the evidence does");
            self.refuse(Refusal::Platform(found(expected, claims.platform)));
        }
        if self.facts.simulated || claims.platform == Platform::Simulated {
            (self.facts.simulated, claims.platform) = (true, Platform::Simulated);
        }
    }

    fn model(&mut self, digest: Hex<32>) {
        match &self.policy.model_digests {
            ModelDigests::Listed(digests) if self.scope == Scope::Connection => {
                self.require_one_of("model digest", Refusal::ModelDigest, digests, digest);
            }
            _ => self.unchecked(format_args!("no model digest was required; it is {digest}")),
        }
    }

    fn service(&mut self, claims: &Claims) {
        let policy = self.policy;
        self.require_one_of("isolation", Refusal::Isolation, &policy.isolation, claims.isolation);
        self.require(
            policy.sandbox.iter().all(|layer| claims.sandbox.contains(layer)),
            "sandbox",
            Refusal::Sandbox,
            listed(&policy.sandbox, ", "),
            listed(&claims.sandbox, ", "),
        );
        self.wipe_delay(Span(Duration::from_millis(claims.wipe_delay_ms.into())));
        self.traffic_shaping(claims.traffic_shaping);
        if claims.weight_placement == WeightPlacement::Shared {
            let allowed = policy.gpu.allow_shared_weights;
            self.require(allowed, "weights", Refusal::SharedWeights, "sealed or private", "shared");
        }
    }

    fn wipe_delay(&mut self, seen: Span) {
        match self.policy.max_wipe_delay() {
            Some(longest) if seen.0 > longest.0 => {
                return self.refuse(Refusal::WipeDelay(found(format!("at most {longest}"), seen)));
            }
            Some(_) => self.pass(format_args!("wipe delay: {seen}")),
            None => self.unchecked(format_args!("wipe delay: {seen}; the policy sets no limit")),
        }
        if seen.0 > SHORT_WIPE_DELAY.0 {
            self.warn(Warning::LongWipeDelay(seen));
        }
    }

    fn traffic_shaping(&mut self, seen: TrafficShaping) {
        match self.policy.traffic_shaping() {
            wanted if seen < wanted => self.refuse(Refusal::TrafficShaping(found(wanted, seen))),
            TrafficShaping::None => {
                self.unchecked(format_args!("traffic shaping: {seen}; the policy requires none"));
                if seen == TrafficShaping::None {
                    self.warn(Warning::UnshapedTraffic);
                }
            }
            _ => self.pass(format_args!("traffic shaping: {seen}")),
        }
    }
}

fn same_exchange(ours: &Binding, theirs: &Binding) -> Result<&'static str, Refusal> {
    if theirs.nonce != ours.nonce {
        Err(Refusal::Replayed(found(format!("the nonce {}", ours.nonce), theirs.nonce)))
    } else if theirs.exporter != ours.exporter {
        Err(Refusal::Relayed(found(format!("the exporter {}", ours.exporter), theirs.exporter)))
    } else {
        Ok("the evidence answers this nonce, on this TLS connection")
    }
}
