//! The checklist that verification fills in, and the verdict that follows from it.

use std::fmt::{self, Display};

use anchorite_protocol::{Claims, ClaimsV2, Isolation};
use anchorite_text::Hex;
use serde_json::{Value, json};

use crate::{
    Collateral, CpuEvidence, Finding, Measurement, Policy, Refusal, Time, Warning,
    pki::Certificate,
    policy::{Format, Revocation},
    refusal::{found, listed, printable},
    snp, tdx,
};

/// One line of the checklist.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Check {
    Passed(String),
    /// Not required here, and not known to hold.
    Unchecked(String),
    Refused(Refusal),
}

/// The outcome of judging some evidence.
#[derive(Debug, Clone)]
pub struct Appraisal {
    checks: Vec<Check>,
    pub(crate) facts: Facts,
}

/// What the evidence says of itself, whether or not it was accepted.
#[derive(Debug, Clone, Default)]
pub(crate) struct Facts {
    pub format: Option<Format>,
    /// Whether a root was recognised, so that `simulated` is known.
    pub rooted: bool,
    pub simulated: bool,
    pub measurement: Option<Measurement>,
    /// The number of a release that a trusted publisher signed.
    pub release: Option<u32>,
    pub report_data: Option<Hex<64>>,
    pub gpu_nonce: Option<Hex<32>>,
    pub claims: Option<Claims>,
    /// The same, with the parts that no policy judges.
    pub stated: Option<ClaimsV2>,
    /// Whether the claims were compared with a TLS connection that is open now.
    pub live: bool,
    warnings: Vec<Warning>,
}

/// Proof that a policy accepted a live connection. Only [`Appraisal::verified`] makes one.
#[derive(Debug, Clone)]
pub struct Verified {
    claims: Claims,
}

impl Verified {
    pub fn claims(&self) -> &Claims {
        &self.claims
    }
}

impl Appraisal {
    pub fn accepted(&self) -> bool {
        self.refusals().is_empty()
    }

    pub fn checks(&self) -> &[Check] {
        &self.checks
    }

    pub fn refusals(&self) -> Vec<&Refusal> {
        let refusals = self.checks.iter().filter_map(|check| match check {
            Check::Refused(refusal) => Some(refusal),
            _ => None,
        });
        refusals.collect()
    }

    /// Every weakness to tell the user of, a simulated platform and a shared engine included.
    pub fn warnings(&self) -> Vec<Warning> {
        let pooled = self.claims().is_some_and(|claims| claims.isolation == Isolation::Pooled);
        let mut warnings = self.facts.warnings.clone();
        warnings.extend(pooled.then_some(Warning::SharedEngine));
        warnings.extend(self.simulated().then_some(Warning::Simulated));
        warnings
    }

    /// What the appliance claims. It is true only if the appraisal was accepted.
    pub fn claims(&self) -> Option<&Claims> {
        self.facts.claims.as_ref()
    }

    /// What the evidence says was booted. It is true only if the appraisal was accepted.
    pub fn measurement(&self) -> Option<Measurement> {
        self.facts.measurement
    }

    pub fn simulated(&self) -> bool {
        self.facts.simulated
    }

    /// Saved evidence never gives one: it says nothing about a connection that is open now.
    pub fn verified(&self) -> Option<Verified> {
        let claims = self.claims().filter(|_| self.facts.live && self.accepted())?;
        Some(Verified { claims: claims.clone() })
    }

    pub fn to_json(&self) -> Value {
        let facts = &self.facts;
        let platform = match facts.format {
            _ if facts.simulated => Some("simulated"),
            Some(Format::Snp) => Some("sev-snp"),
            Some(Format::Tdx) => Some("tdx"),
            None => facts.gpu_nonce.map(|_| "nvidia"),
        };
        let mut json = json!({
            "accepted": self.accepted(),
            "reasons": self.refusals().iter().map(ToString::to_string).collect::<Vec<_>>(),
            "platform": platform,
            "measurement": facts.measurement.map(|measurement| measurement.launch_digest()),
            "report_data": facts.report_data,
        });
        if let Some(Measurement::Tdx(tdx)) = facts.measurement {
            json["rtmr"] = json!([tdx.rtmr0, tdx.rtmr1, tdx.rtmr2, tdx.rtmr3]);
        }
        if let Some(number) = facts.release {
            json["release"] = json!(number);
        }
        if let Some(nonce) = facts.gpu_nonce {
            json["nonce"] = json!(nonce);
        }
        if let Some(claims) = &facts.stated {
            json["claims"] = json!(claims);
        }
        json["checks"] = self.checks.iter().map(Check::to_json).collect();
        let warning = |it: &Warning| json!({"code": it.code(), "text": it.to_string()});
        json["warnings"] = self.warnings().iter().map(warning).collect();
        json
    }
}

/// For evidence that could not even be read.
impl From<Refusal> for Appraisal {
    fn from(refusal: Refusal) -> Self {
        Self { checks: vec![Check::Refused(refusal)], facts: Facts::default() }
    }
}

impl Check {
    fn to_json(&self) -> Value {
        match self {
            Self::Passed(text) => json!({"result": "passed", "text": text}),
            Self::Unchecked(text) => json!({"result": "unchecked", "text": text}),
            Self::Refused(refusal) => {
                json!({"result": "refused", "code": refusal.code(), "text": refusal.to_string()})
            }
        }
    }
}

impl Display for Appraisal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for check in &self.checks {
            match check {
                Check::Passed(text) => writeln!(f, "  ok         {text}")?,
                Check::Unchecked(text) => writeln!(f, "  unchecked  {text}")?,
                Check::Refused(refusal) => {
                    let Finding { expected, seen } = refusal.finding();
                    writeln!(f, "  FAILED     {}", refusal.title())?;
                    writeln!(f, "               expected: {expected}")?;
                    writeln!(f, "               seen:     {seen}")?;
                    writeln!(f, "               {}", refusal.advice())?;
                }
            }
        }
        for warning in self.warnings() {
            writeln!(f, "Warning: {warning}")?;
        }
        match self.refusals().as_slice() {
            [] => write!(f, "Verdict: accepted"),
            [first, ..] => write!(f, "Verdict: refused ({})", first.title()),
        }
    }
}

/// How much is asked of the evidence where the policy is silent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// Saved evidence and no policy: is it genuine, and safely configured?
    Genuineness,
    /// A bare report and a policy: also whatever the policy spells out.
    Report,
    /// A connection and a policy: silence means the strict default.
    Connection,
}

/// One verification in progress. A check that later ones depend on returns its refusal as an
/// error. The others record theirs and carry on, so that people see every reason at once.
pub(crate) struct Judge<'a> {
    pub policy: &'a Policy,
    pub scope: Scope,
    pub now: Time,
    pub facts: Facts,
    checks: Vec<Check>,
}

impl<'a> Judge<'a> {
    pub fn new(policy: &'a Policy, scope: Scope, now: Time) -> Self {
        Self { policy, scope, now, facts: Facts::default(), checks: Vec::new() }
    }

    pub fn finish(self) -> Appraisal {
        Appraisal { checks: self.checks, facts: self.facts }
    }

    /// Several chains can share a root or a CA, which deserves only one line.
    fn add(&mut self, check: Check) {
        if !self.checks.contains(&check) {
            self.checks.push(check);
        }
    }

    pub fn pass(&mut self, text: impl Display) {
        self.add(Check::Passed(printable(text)));
    }

    pub fn unchecked(&mut self, text: impl Display) {
        self.add(Check::Unchecked(printable(text)));
    }

    pub fn refuse(&mut self, refusal: Refusal) {
        self.add(Check::Refused(refusal));
    }

    pub fn warn(&mut self, warning: Warning) {
        self.facts.warnings.push(warning);
    }

    pub fn record(&mut self, result: Result<impl Display, Refusal>) {
        match result {
            Ok(text) => self.pass(text),
            Err(refusal) => self.refuse(refusal),
        }
    }

    /// Records that `name` is `seen`, and refuses unless `holds`.
    pub fn require(
        &mut self,
        holds: bool,
        name: &str,
        refusal: fn(Finding) -> Refusal,
        expected: impl Display,
        seen: impl Display,
    ) {
        match holds {
            true => self.pass(format_args!("{name}: {seen}")),
            false => self.refuse(refusal(found(expected, seen))),
        }
    }

    pub fn require_one_of<T: PartialEq + Display>(
        &mut self,
        name: &str,
        refusal: fn(Finding) -> Refusal,
        allowed: &[T],
        seen: T,
    ) {
        let expected = match allowed {
            [] => format!("a {name} that the policy lists (it lists none)"),
            _ => listed(allowed, " or "),
        };
        self.require(allowed.contains(&seen), name, refusal, expected, seen);
    }

    pub fn cpu(&mut self, evidence: &CpuEvidence, collateral: &Collateral, release: Option<&str>) {
        let (format, outcome) = match evidence {
            CpuEvidence::Snp { report } => {
                (Format::Snp, snp::verify(self, report, collateral.amd.as_ref()))
            }
            CpuEvidence::Tdx { quote, event_log } => {
                let intel = collateral.intel.as_ref();
                (Format::Tdx, tdx::verify(self, quote, event_log.as_deref(), intel))
            }
        };
        if let Err(refusal) = outcome {
            self.refuse(refusal);
        }
        self.facts.format = Some(format);
        self.require_one_of("report format", Refusal::Platform, &self.policy.platforms, format);
        if let Some(measurement) = self.facts.measurement {
            self.measurement(measurement, release);
        }
    }

    fn measurement(&mut self, seen: Measurement, release: Option<&str>) {
        let trusted = self.policy.measurements();
        if !trusted.contains(&seen) && !self.policy.publishers.is_empty() {
            return self.released(release, seen).unwrap_or_else(|refusal| self.refuse(refusal));
        }
        if trusted.is_empty() && self.scope != Scope::Connection {
            return self.unchecked(format_args!("no measurement was required; it is {seen}"));
        }
        self.require_one_of("measurement", Refusal::Measurement, &trusted, seen);
    }

    /// Checks the root that came with the evidence against the vendor's `pinned` fingerprints.
    pub fn root(&mut self, root: &Certificate, pinned: &[&str]) -> Result<(), Refusal> {
        let fingerprint = root.fingerprint();
        let seen = format!("{} with fingerprint {fingerprint}", root.name());
        if pinned.contains(&fingerprint.to_string().as_str()) {
            self.pass(format_args!("vendor's root: {seen}"));
            self.facts.rooted = true;
            return Ok(());
        }
        let named = self.policy.simulated_root;
        if named != Some(fingerprint) && !root.says_simulated() {
            return Err(Refusal::Root(found(listed(pinned, " or "), seen)));
        }
        (self.facts.rooted, self.facts.simulated) = (true, true);
        let expected = match named {
            Some(named) => format!("a vendor's root or the simulated root {named}"),
            None => "a hardware vendor's root".into(),
        };
        let trusted = named == Some(fingerprint);
        self.require(trusted, "root that the policy names", Refusal::Simulated, expected, seen);
        Ok(())
    }

    /// Records that nothing current says whether `what` is revoked.
    pub fn revocation_unknown(&mut self, what: impl Display, wanted: &str) {
        let required = match self.policy.revocation {
            Some(revocation) => revocation == Revocation::Required,
            None => self.scope == Scope::Connection,
        };
        if required {
            self.refuse(Refusal::RevocationUnknown(found(format!("{wanted} for {what}"), "none")));
        } else {
            self.unchecked(format_args!("revocation of {what}: that takes {wanted}"));
        }
    }
}
