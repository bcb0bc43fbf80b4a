//! The checklist that verification fills in, and the verdict that follows from it.

use std::fmt::{self, Display};

use anchorite_protocol::{Claims, ClaimsV2, Isolation};
use anchorite_text::Hex;
use serde::Serialize;
use serde_json::{Value, json};

use crate::{Finding, Measurement, Refusal, Warning, policy::Format};

/// One line of the checklist.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Check {
    Passed(String),
    /// Not required here, and not known to hold.
    Unchecked(String),
    Refused(Refusal),
}

/// The link of the chain, from the vendor to the tenant, that a check is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Stage {
    Root,
    Chip,
    Gpu,
    Image,
    Models,
    Cell,
}

/// The outcome of judging some evidence.
#[derive(Debug, Clone)]
pub struct Appraisal {
    pub(crate) checks: Vec<Check>,
    /// One for each check.
    pub(crate) stages: Vec<Stage>,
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
    /// The same, with all that later versions add.
    pub stated: Option<ClaimsV2>,
    /// Whether the claims were compared with a TLS connection that is open now.
    pub live: bool,
    pub warnings: Vec<Warning>,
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

    /// As [`Self::claims`], with all that later versions add, such as further models.
    pub fn all_claims(&self) -> Option<&ClaimsV2> {
        self.facts.stated.as_ref()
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
        json["checks"] =
            self.checks.iter().zip(&self.stages).map(|(it, &stage)| it.to_json(stage)).collect();
        let warning = |it: &Warning| json!({"code": it.code(), "text": it.to_string()});
        json["warnings"] = self.warnings().iter().map(warning).collect();
        json
    }
}

/// For evidence that could not even be read.
impl From<Refusal> for Appraisal {
    fn from(refusal: Refusal) -> Self {
        Self {
            checks: vec![Check::Refused(refusal)],
            stages: vec![Stage::Chip],
            facts: Facts::default(),
        }
    }
}

impl Check {
    fn to_json(&self, stage: Stage) -> Value {
        let mut json = match self {
            Self::Passed(text) => json!({"result": "passed", "text": text}),
            Self::Unchecked(text) => json!({"result": "unchecked", "text": text}),
            Self::Refused(refusal) => json!({
                "result": "refused", "code": refusal.code(), "text": refusal.to_string(),
                "title": refusal.title(), "advice": refusal.advice(),
                "expected": refusal.finding().expected, "seen": refusal.finding().seen,
            }),
        };
        json["stage"] = json!(stage);
        json
    }
}

impl Appraisal {
    /// A line for each check and each warning. With the verdict after it, it is what `Display` shows.
    pub fn checklist(&self) -> impl Display {
        fmt::from_fn(|f| self.write_checklist(f))
    }

    fn write_checklist(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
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
        Ok(())
    }
}

impl Display for Appraisal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_checklist(f)?;
        match self.refusals().as_slice() {
            [] => write!(f, "Verdict: accepted"),
            [first, ..] => write!(f, "Verdict: refused ({})", first.title()),
        }
    }
}
