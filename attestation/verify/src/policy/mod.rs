//! What a tenant accepts, as a TOML file. `docs/attestation.md` describes every key.

mod template;
mod values;

pub use template::{PolicySeed, policy_template, simulator_policy};
pub(crate) use values::{Format, MinimumTcb, ModelDigests, Revocation, WipeLimit, date};
pub use values::{Measurement, Publisher, TcbStatus};

use std::{collections::BTreeSet, time::Duration};

use anchorite_evidence::nvidia::VbiosVersion;
use anchorite_protocol::{Isolation, SandboxLayer, TrafficShaping};
use anchorite_text::{Hex, Span, TextError};
use serde::Deserialize;

use crate::{
    TdxMeasurement, Time,
    google::GooglePolicy,
    snp::{Generation, Signer},
};

/// The version that the template writes. A version chooses defaults: every key is valid in each.
const POLICY_VERSION: u32 = 2;
/// The longest wipe delay that needs no exception in a policy, and draws no warning.
pub(crate) const SHORT_WIPE_DELAY: Span = Span(Duration::from_secs(60));

/// The default is an empty file: it is of version 1, and trusts no measurement and no model.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    version: u32,
    pub(crate) platforms: Vec<Format>,
    pub(crate) simulated_root: Option<Hex<32>>,
    pub(crate) model_digests: ModelDigests,
    pub(crate) isolation: Vec<Isolation>,
    pub(crate) sandbox: Vec<SandboxLayer>,
    max_wipe_delay: Option<WipeLimit>,
    traffic_shaping: Option<TrafficShaping>,
    pub(crate) revocation: Option<Revocation>,
    max_age: Span,
    pub(crate) publishers: Vec<Publisher>,
    pub(crate) snp: SnpPolicy,
    pub(crate) tdx: TdxPolicy,
    pub(crate) google: Option<GooglePolicy>,
    pub(crate) gpu: GpuPolicy,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SnpPolicy {
    measurements: Vec<Hex<48>>,
    pub generations: Vec<Generation>,
    pub signers: Vec<Signer>,
    pub vmpl: u32,
    pub chip_ids: Option<Vec<Hex<64>>>,
    pub mitigations: u64,
    pub min_tcb: MinimumTcbs,
    require_alias_check: Option<bool>,
    pub require_smt_off: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MinimumTcbs {
    milan: Option<MinimumTcb>,
    genoa: Option<MinimumTcb>,
    turin: Option<MinimumTcb>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TdxPolicy {
    measurements: Vec<TdxMeasurement>,
    /// The machine shapes on which a released image is trusted.
    pub rtmr0: Vec<Hex<48>>,
    pub fmspcs: Option<Vec<Hex<6>>>,
    pub chip_ids: Option<Vec<Hex<16>>>,
    pub tcb_statuses: Vec<TcbStatus>,
    pub min_tcb_evaluation: Option<u32>,
    pub min_tee_tcb_svn: Option<Hex<16>>,
    pub exceptions: Vec<Exception>,
}

/// Tolerates one of Intel's advisories for a while.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Exception {
    pub advisory: String,
    #[serde(deserialize_with = "date")]
    pub expires: Time,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct GpuPolicy {
    pub required: bool,
    pub allow_unattested: bool,
    pub allow_shared_weights: bool,
    pub min_vbios: Option<VbiosVersion>,
    fresh_report: Option<bool>,
}

impl Policy {
    pub fn from_file(bytes: &[u8]) -> Result<Self, TextError> {
        // The version comes first, so that a newer format's keys are not reported as misspelt.
        #[derive(Deserialize)]
        struct Versioned {
            version: Option<u32>,
        }
        if let Versioned { version: Some(version) } = anchorite_text::from_toml(bytes)? {
            anchorite_text::check_version("policies", version, POLICY_VERSION)?;
        }
        let policy: Self = anchorite_text::from_toml(bytes)?;
        let MinimumTcbs { milan, genoa, .. } = &policy.snp.min_tcb;
        let keys: BTreeSet<_> = policy.publishers.iter().map(|publisher| publisher.key).collect();
        let fault = if policy.tdx.tcb_statuses.contains(&TcbStatus::Revoked) {
            "`tdx.tcb_statuses` cannot allow Revoked"
        } else if milan.iter().chain(genoa).any(|minimum| minimum.fmc.is_some_and(|fmc| fmc != 0)) {
            "in `snp.min_tcb`, only turin has `fmc`"
        } else if policy.gpu.required && policy.gpu.allow_unattested {
            "`gpu.required` and `gpu.allow_unattested` contradict each other"
        } else if policy.publishers.len() > keys.len() {
            "`publishers` lists a key twice"
        } else {
            return Ok(policy);
        };
        Err(TextError::new(fault))
    }

    /// How long a verified cell key stands in for attesting each connection.
    pub fn max_age(&self) -> Duration {
        self.max_age.0
    }

    /// The accepted isolation levels.
    pub fn isolation(&self) -> &[Isolation] {
        &self.isolation
    }

    pub(crate) fn is_version_1(&self) -> bool {
        self.version == 1
    }

    pub(crate) fn max_wipe_delay(&self) -> Option<Span> {
        match self.max_wipe_delay {
            Some(WipeLimit::AtMost(longest)) => Some(longest),
            None if !self.is_version_1() => Some(SHORT_WIPE_DELAY),
            Some(WipeLimit::Any) | None => None,
        }
    }

    pub(crate) fn traffic_shaping(&self) -> TrafficShaping {
        let default =
            if self.is_version_1() { TrafficShaping::None } else { TrafficShaping::FixedSize };
        self.traffic_shaping.unwrap_or(default)
    }

    /// Whether the GPU must sign a report for each exchange, and not one for the boot.
    pub fn needs_fresh_gpu_report(&self) -> bool {
        self.gpu.fresh_report.unwrap_or(self.is_version_1())
    }

    pub(crate) fn requires_alias_check(&self) -> bool {
        self.snp.require_alias_check.unwrap_or(!self.is_version_1())
    }

    pub(crate) fn measurements(&self) -> Vec<Measurement> {
        let snp = self.snp.measurements.iter().copied().map(Measurement::Snp);
        snp.chain(self.tdx.measurements.iter().copied().map(Measurement::Tdx)).collect()
    }
}

impl MinimumTcbs {
    pub fn get(&self, generation: Generation) -> Option<MinimumTcb> {
        match generation {
            Generation::Milan => self.milan,
            Generation::Genoa => self.genoa,
            Generation::Turin => self.turin,
        }
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            version: 1,
            platforms: vec![Format::Snp, Format::Tdx],
            simulated_root: None,
            model_digests: ModelDigests::Listed(Vec::new()),
            isolation: Isolation::UNSHARED.into(),
            sandbox: vec![SandboxLayer::Seccomp, SandboxLayer::Landlock],
            max_wipe_delay: None,
            traffic_shaping: None,
            revocation: None,
            max_age: Span(Duration::from_secs(3600)),
            publishers: Vec::new(),
            snp: SnpPolicy::default(),
            tdx: TdxPolicy::default(),
            google: None,
            gpu: GpuPolicy::default(),
        }
    }
}

impl Default for SnpPolicy {
    fn default() -> Self {
        Self {
            measurements: Vec::new(),
            generations: Generation::ALL.into(),
            signers: vec![Signer::Vcek],
            vmpl: 0,
            chip_ids: None,
            mitigations: 0,
            min_tcb: MinimumTcbs::default(),
            require_alias_check: None,
            require_smt_off: false,
        }
    }
}

impl TdxPolicy {
    /// The oldest of Intel's TCB evaluations that a connection may rely on by default.
    pub const DEFAULT_MIN_EVALUATION: u32 = 18;
}

impl Default for TdxPolicy {
    fn default() -> Self {
        Self {
            measurements: Vec::new(),
            rtmr0: Vec::new(),
            fmspcs: None,
            chip_ids: None,
            tcb_statuses: vec![TcbStatus::UpToDate],
            min_tcb_evaluation: None,
            min_tee_tcb_svn: None,
            exceptions: Vec::new(),
        }
    }
}
