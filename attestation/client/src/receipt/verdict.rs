//! What the check of a receipt found.

use std::fmt;

use anchorite_protocol::receipt::{AnyRoute, Statement};
use anchorite_verify::Appraisal;
use serde_json::{Value, json};

/// Why a receipt is refused, its evidence aside. None quotes a text.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message says what it is")]
pub enum Flaw {
    #[error("this is not a receipt, or is a damaged one (line {line}, column {column})")]
    Unreadable { line: usize, column: usize },
    #[error("the receipt or its file has version {0}, which this release does not read")]
    Version(u32),
    #[error("the reply is not UTF-8 text of at most 256 MiB")]
    NotText,
    #[error("the reply is not framed as a cell frames one, so it was cut or changed")]
    Framing,
    #[error("the reply carries no receipt")]
    Missing,
    #[error("the evidence holds no claims for the receipt to be checked against")]
    NoClaims,
    #[error("the attested boot's CA did not issue the receipt's certificate to this tenant")]
    Certificate,
    #[error("the receipt's signature does not hold")]
    Signature,
    #[error("the receipt names another tenant than the evidence")]
    Tenant,
    #[error("the receipt names another boot than the evidence")]
    Boot,
    #[error("the receipt names another model than the evidence")]
    Model,
    #[error("the receipt's salts are not those that were signed")]
    Salts,
    #[error("the receipt's salts were removed, so no text can be checked against it")]
    NoSalts,
    #[error("the request is not the one that was signed")]
    Request,
    #[error("the reply is not the one that was signed")]
    Reply,
    #[error("the receipt's attestation is of version {0}, which takes a newer release to read")]
    AttestationVersion(u32),
    #[error("the receipt is for another route than a completion, which this program does not read")]
    NotACompletion,
}

/// The outcome of [`check`](super::check).
#[derive(Debug, Clone)]
pub struct Verdict {
    pub(super) appraisal: Appraisal,
    pub(super) flaws: Vec<Flaw>,
    pub(super) statement: Statement<AnyRoute>,
    pub(super) request_given: bool,
    pub(super) reply_given: bool,
}

impl Verdict {
    /// Whether the policy accepts the evidence, and the receipt has no flaw.
    pub fn accepted(&self) -> bool {
        self.appraisal.accepted() && self.flaws.is_empty()
    }

    /// The verdict on the evidence.
    pub fn appraisal(&self) -> &Appraisal {
        &self.appraisal
    }

    /// What is wrong with the receipt itself.
    pub fn flaws(&self) -> &[Flaw] {
        &self.flaws
    }

    /// What `receipt check --json` prints: the appraisal's fields, and the receipt's.
    pub fn to_json(&self) -> Value {
        let mut json = self.appraisal.to_json();
        let refusals = self.appraisal.refusals().into_iter().map(ToString::to_string);
        json["accepted"] = self.accepted().into();
        json["reasons"] = refusals.chain(self.flaws.iter().map(Flaw::to_string)).collect();
        json["receipt"] = json!(self.statement);
        json["texts_checked"] = json!({"request": self.request_given, "reply": self.reply_given});
        json
    }

    fn write_statement(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (id, usage) = (self.statement.reply_id(), self.statement.usage);
        writeln!(f, "  ok         a cell of tenant {} signed {id}", self.statement.tenant)?;
        let models = self.appraisal.all_claims().map_or(&[][..], |claims| &claims.models);
        if let Some(model) = models.iter().find(|it| it.digest == self.statement.model_digest) {
            writeln!(f, "  ok         model: {} ({})", model.name.escape_debug(), model.digest)?;
        }
        writeln!(
            f,
            "  ok         usage: {} prompt tokens ({} cached), {} completion tokens",
            usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        )?;
        for (name, given) in [("request", self.request_given), ("reply", self.reply_given)] {
            match given {
                true => writeln!(f, "  ok         the {name} is the one that was signed")?,
                false => writeln!(f, "  unchecked  the {name}: its text was not given")?,
            }
        }
        let time = anchorite_verify::Time(self.statement.time.try_into().unwrap_or(i64::MAX));
        writeln!(f, "  unchecked  the time: {time}, by a clock that the host can set")
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Evidence:\n{}Receipt:", self.appraisal.checklist())?;
        match self.flaws.as_slice() {
            [] => self.write_statement(f)?,
            flaws => flaws.iter().try_for_each(|flaw| writeln!(f, "  FAILED     {flaw}"))?,
        }
        match (self.appraisal.refusals().first(), self.flaws.first()) {
            (Some(refusal), _) => write!(f, "Verdict: refused ({})", refusal.title()),
            (None, Some(flaw)) => write!(f, "Verdict: refused ({flaw})"),
            (None, None) => write!(f, "Verdict: accepted"),
        }
    }
}
