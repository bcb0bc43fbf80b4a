//! One whole exchange, with every part of it open to change.

use std::{
    sync::LazyLock,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anchorite_attester::GpuDriver;
use anchorite_protocol::*;
use anchorite_simulator::{Authority, GpuPlan, SimulatedCpu, Simulator, SnpPlan, TdxPlan};
use anchorite_verify::{
    nvidia::{boot_nonce, nonce_for},
    snp::{Generation, Signer},
    *,
};

pub const ACCEPTED: &str = "";
/// 2030-03-17.
pub const NOW: Time = Time(1_900_000_000);
pub const EXPIRED: Period = Period { from: Time(NOW.0 - 1000), until: Time(NOW.0 - 1) };
pub const NOT_YET: Period = Period { from: Time(NOW.0 + 1), until: Time(NOW.0 + 1000) };
pub const MODEL: Hex<32> = Hex([7; 32]);

pub static AMD: LazyLock<Simulator> = LazyLock::new(|| Simulator::generate(SimulatedCpu::Snp));
pub static INTEL: LazyLock<Simulator> = LazyLock::new(|| Simulator::generate(SimulatedCpu::Tdx));
/// A root that no policy names, and that does not admit to being simulated.
pub static FORGER: LazyLock<Authority> =
    LazyLock::new(|| Authority::named(SimulatedCpu::Tdx, "ARK-Genoa"));

type Tampering = Box<dyn Fn(&mut Attestation)>;

pub struct Scene {
    cpu: SimulatedCpu,
    pub authority: &'static Authority,
    pub snp: SnpPlan,
    pub tdx: TdxPlan,
    pub gpu: GpuPlan,
    pub has_gpu: bool,
    /// The boot whose report the GPU gives, in place of one for this exchange.
    pub gpu_boot: Option<Hex<32>>,
    /// What the guest claims of its GPU, given the truth.
    pub gpu_claim: fn(GpuClaim) -> Option<GpuClaim>,
    pub claims: Claims,
    /// Changes the text of the claims before it is signed.
    pub restate: fn(&mut serde_json::Value),
    pub binding: Binding,
    pub expected: Expected,
    pub policy: toml::Table,
    tampering: Vec<Tampering>,
}

impl Scene {
    pub fn snp() -> Self {
        Self::on(&AMD)
    }

    pub fn tdx() -> Self {
        Self::on(&INTEL)
    }

    /// Under a policy that requires the GPU.
    pub fn gpu() -> Self {
        let mut scene = Self::tdx();
        scene.has_gpu = true;
        scene.claims.device = Device::Cuda;
        scene.claims.weight_placement = WeightPlacement::Private;
        scene.set("gpu.required = true");
        scene
    }

    fn on(simulator: &'static Simulator) -> Self {
        let binding = Binding { nonce: Hex([1; 32]), exporter: Hex([2; 32]) };
        let (tenant, cell_key, boot_ca) =
            (PublicKey(Hex([3; 32])).tenant_id(), Hex([4; 32]), Hex([5; 32]));
        let seed = PolicySeed {
            simulated_root: Some(simulator.root()),
            measurements: vec![simulator.measurement()],
            model_digests: vec![MODEL],
            ..PolicySeed::default()
        };
        Self {
            cpu: simulator.cpu(),
            authority: simulator.authority(),
            snp: SnpPlan::new(Generation::Genoa, Signer::Vcek),
            tdx: TdxPlan::default(),
            gpu: GpuPlan::default(),
            has_gpu: false,
            gpu_boot: None,
            gpu_claim: Some,
            claims: Claims {
                version: CLAIMS_VERSION,
                tenant,
                cell_key,
                boot_ca,
                release: "0.1.0".into(),
                platform: Platform::Simulated,
                model: ModelClaim { name: "model".into(), precision: Precision::Q8, digest: MODEL },
                isolation: Isolation::Process,
                sandbox: vec![SandboxLayer::Seccomp, SandboxLayer::Landlock],
                wipe_delay_ms: 60_000,
                traffic_shaping: TrafficShaping::FixedSize,
                device: Device::Cpu,
                weight_placement: WeightPlacement::Sealed,
                gpu: None,
            },
            restate: |_| (),
            binding,
            expected: Expected { tenant, binding, cell_key, boot_ca },
            policy: policy_template(&seed).parse().unwrap(),
            tampering: Vec::new(),
        }
    }

    /// Overrides keys of the policy.
    pub fn set(&mut self, toml: &str) -> &mut Self {
        fn merge(into: &mut toml::Table, from: toml::Table) {
            for (key, value) in from {
                match (into.get_mut(&key), value) {
                    (Some(toml::Value::Table(old)), toml::Value::Table(new)) => merge(old, new),
                    (_, value) => drop(into.insert(key, value)),
                }
            }
        }
        merge(&mut self.policy, toml.parse().unwrap());
        self
    }

    /// Leaves a key of the policy, such as `snp.min_tcb`, to its default.
    pub fn unset(&mut self, key: &str) -> &mut Self {
        let removed = match key.split_once('.') {
            Some((table, key)) => self.policy[table].as_table_mut().unwrap().remove(key),
            None => self.policy.remove(key),
        };
        assert!(removed.is_some());
        self
    }

    /// Makes the policy one of version 1 that leaves both terms to their defaults.
    pub fn version_1(&mut self) -> &mut Self {
        self.set("version = 1").unset("max_wipe_delay").unset("traffic_shaping")
    }

    /// Changes the attestation after everything has been signed.
    pub fn tamper(&mut self, change: impl Fn(&mut Attestation) + 'static) -> &mut Self {
        self.tampering.push(Box::new(change));
        self
    }

    pub fn policy(&self) -> Policy {
        Policy::from_file(self.policy.to_string().as_bytes()).unwrap()
    }

    pub fn attestation(&self) -> Attestation {
        let (mut claims, mut collateral) = (self.claims.clone(), Collateral::default());
        let gpu = self.has_gpu.then(|| self.authority.gpu(&self.gpu));
        let gpu_evidence = |nonce: Hex<32>| {
            let (report, chain) = (gpu.as_ref()?.report(&nonce.0), gpu.as_ref()?.chain());
            Some(GpuEvidence { report: report.unwrap().into(), chain: chain.unwrap().into() })
        };
        if let Some(at_boot) = gpu_evidence(Hex([0; 32])) {
            let evidence = at_boot.identity().unwrap_or(Hex([0; 32]));
            claims.gpu = (self.gpu_claim)(GpuClaim { evidence, mode: GpuMode::Confidential });
        }
        collateral.nvidia = gpu.as_ref().map(|gpu| gpu.collateral.clone());

        let mut claims = serde_json::json!(claims);
        (self.restate)(&mut claims);
        let claims = claims.to_string();
        let report_data = self.binding.report_data(&claims);
        let cpu = if self.cpu == SimulatedCpu::Snp {
            let machine = self.authority.snp(&self.snp);
            collateral.amd = Some(machine.collateral.clone());
            machine.report(&report_data)
        } else {
            let machine = self.authority.tdx(&self.tdx);
            collateral.intel = Some(machine.collateral.clone());
            machine.report(&report_data)
        };
        let gpu_nonce = self.gpu_boot.map_or(nonce_for(&report_data), boot_nonce);
        let evidence = Evidence { cpu, gpu: gpu_evidence(gpu_nonce), collateral };
        let mut attestation = Attestation::new(self.binding, claims, evidence);
        self.tampering.iter().for_each(|change| change(&mut attestation));
        attestation
    }

    pub fn appraise(&self) -> Appraisal {
        self.appraise_at(now())
    }

    /// Another verifier must agree about the CPU's evidence, or differ for a known reason.
    pub fn appraise_at(&self, at: SystemTime) -> Appraisal {
        let attestation = self.attestation();
        let root = if self.cpu == SimulatedCpu::Snp { AMD.root() } else { INTEL.root() };
        crate::oracles::compare(&save_evidence(&attestation), Some(root), at);
        self.policy().appraise(&attestation, &self.expected, at)
    }

    /// `outcome` is [`ACCEPTED`], or the code of every refusal. Words after a colon must be in the checklist.
    #[track_caller]
    pub fn gives(&self, outcome: &str) {
        let (expected, words) = outcome.split_once(": ").unwrap_or((outcome, ""));
        let appraisal = self.appraise();
        assert_eq!(codes(&appraisal), expected, "\n{appraisal}");
        assert!(appraisal.to_string().contains(words), "\n{appraisal}");
        assert_eq!(appraisal.verified().is_some(), expected == ACCEPTED);
    }

    /// The policy accepts it, with warnings of these codes besides that it is simulated.
    #[track_caller]
    pub fn warns_of(&self, expected: &[&str]) {
        self.gives(ACCEPTED);
        let appraisal = self.appraise();
        let (warnings, json) = (appraisal.warnings(), appraisal.to_json());
        let codes: Vec<_> = warnings.iter().map(Warning::code).collect();
        assert_eq!(codes, [expected, &["Simulated"]].concat());
        for (index, warning) in warnings.iter().enumerate() {
            assert!(appraisal.to_string().contains(&format!("\nWarning: {warning}\n")));
            assert_eq!(json["warnings"][index]["code"], warning.code());
        }
    }
}

pub fn now() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(NOW.0 as u64)
}

/// The distinct kinds of refusal, in order.
pub fn codes(appraisal: &Appraisal) -> String {
    let mut codes: Vec<_> = appraisal.refusals().iter().map(|refusal| refusal.code()).collect();
    codes.dedup();
    codes.join(" ")
}

/// The SNP report or TDX quote.
pub fn report(attestation: &mut Attestation) -> &mut Vec<u8> {
    match &mut attestation.evidence.cpu {
        CpuEvidence::Snp { report: blob } | CpuEvidence::Tdx { quote: blob, .. } => &mut blob.0,
    }
}

/// Spoils the signature at the end of a certificate, CRL or report.
pub fn flip_last(blob: &mut Blob) {
    *blob.0.last_mut().unwrap() ^= 1;
}

/// Spoils the signature of the first certificate in a DER chain.
pub fn flip_first_signature(chain: &mut Blob) {
    let end = pki::Chain::parse(chain).unwrap().leaf().der().len();
    chain.0[end - 1] ^= 1;
}
