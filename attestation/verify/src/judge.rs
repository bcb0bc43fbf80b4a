//! Fills in the checklist. The checks of each vendor, and of a connection, extend [`Judge`].

use std::fmt::Display;

use anchorite_evidence::{
    pki::Root,
    refusal::{found, listed, printable},
};

use crate::{
    Appraisal, Check, Collateral, CpuEvidence, Finding, Measurement, Policy, Refusal, Time,
    Warning,
    appraisal::{Facts, Stage},
    google,
    pki::Certificate,
    policy::{Format, Revocation},
    snp, tdx,
};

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
    /// Of the checks that come next.
    pub stage: Stage,
    checks: Vec<(Check, Stage)>,
}

impl<'a> Judge<'a> {
    pub fn new(policy: &'a Policy, scope: Scope, now: Time) -> Self {
        Self { policy, scope, now, facts: Facts::default(), stage: Stage::Chip, checks: Vec::new() }
    }

    pub fn finish(self) -> Appraisal {
        let (checks, stages) = self.checks.into_iter().unzip();
        Appraisal { checks, stages, facts: self.facts }
    }

    /// Several chains can share a root or a CA, which deserves only one line.
    fn add(&mut self, check: Check) {
        if self.checks.iter().all(|(earlier, _)| *earlier != check) {
            self.checks.push((check, self.stage));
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
        (self.facts.format, self.stage) = (Some(format), Stage::Chip);
        self.require_one_of("report format", Refusal::Platform, &self.policy.platforms, format);
        if let Some(measurement) = self.facts.measurement {
            self.measurement(measurement, release);
        }
    }

    fn measurement(&mut self, seen: Measurement, release: Option<&str>) {
        self.stage = Stage::Image;
        let trusted = self.policy.measurements();
        let stapled @ (release, endorsement) = google::unstaple(release);
        // Where no endorsement comes, a publisher's own firmware may still be meant.
        if let (Measurement::Tdx(tdx), Some(policy)) = (seen, &self.policy.google)
            && !trusted.contains(&seen)
            && (endorsement.is_some() || self.policy.publishers.is_empty())
        {
            return self
                .on_googles_firmware(policy, tdx, stapled)
                .unwrap_or_else(|refusal| self.refuse(refusal));
        }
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
        let vouched_for = self.stage;
        if vouched_for == Stage::Chip {
            self.stage = Stage::Root;
        }
        let root = root.as_root(pinned, self.policy.simulated_root)?;
        self.facts.rooted = true;
        self.facts.simulated |= !matches!(root, Root::Vendor(_));
        self.record(match root {
            Root::Vendor(seen) => Ok(format!("vendor's root: {seen}")),
            Root::NamedSimulator(seen) => Ok(format!("root that the policy names: {seen}")),
            Root::UnnamedSimulator(refusal) => Err(refusal),
        });
        self.stage = vouched_for;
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
