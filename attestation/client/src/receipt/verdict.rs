//! What the check of a receipt found.

use std::fmt;

use anchorite_protocol::{
    Hex,
    receipt::{AnyRoute, Statement},
    receipt_start::StartStatement,
    usage::Totals,
};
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
    #[error("the user and the number are those of another reply")]
    Start,
}

#[derive(Debug, Clone)]
#[expect(clippy::large_enum_variant, reason = "a verdict holds one")]
pub(super) enum Checked {
    Receipt(Statement<AnyRoute>, Option<StartStatement>),
    /// Of a stream that did not end.
    Start(StartStatement),
}

/// The outcome of [`check`](super::check).
#[derive(Debug, Clone)]
pub struct Verdict {
    pub(super) appraisal: Appraisal,
    pub(super) flaws: Vec<Flaw>,
    pub(super) checked: Checked,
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

    /// The bytes that end the reply's `id`.
    pub fn id(&self) -> Hex<16> {
        match &self.checked {
            Checked::Receipt(receipt, _) => receipt.id,
            Checked::Start(start) => start.id,
        }
    }

    /// Who asked and the reply's number, if those were signed.
    pub fn start(&self) -> Option<&StartStatement> {
        match &self.checked {
            Checked::Receipt(_, start) => start.as_ref(),
            Checked::Start(start) => Some(start),
        }
    }

    /// `None` for a stream that did not end.
    pub fn usage(&self) -> Option<Totals> {
        self.receipt().map(|receipt| receipt.usage)
    }

    /// The digest of the adapter that answered, if one did.
    pub fn adapter(&self) -> Option<Hex<32>> {
        match &self.checked {
            Checked::Receipt(receipt, _) => receipt.route.adapter(),
            Checked::Start(start) => start.route.adapter(),
        }
    }

    fn receipt(&self) -> Option<&Statement<AnyRoute>> {
        if let Checked::Receipt(receipt, _) = &self.checked { Some(receipt) } else { None }
    }

    /// What `receipt check --json` prints: the appraisal's fields, and the receipt's.
    pub fn to_json(&self) -> Value {
        let mut json = self.appraisal.to_json();
        let refusals = self.appraisal.refusals().into_iter().map(ToString::to_string);
        json["accepted"] = self.accepted().into();
        json["reasons"] = refusals.chain(self.flaws.iter().map(Flaw::to_string)).collect();
        json["receipt"] = json!(self.receipt());
        json["adapter"] = json!(self.adapter());
        json["start"] = json!(self.start());
        json["texts_checked"] = json!({"request": self.request_given, "reply": self.reply_given});
        json
    }

    fn write_statement(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (id, tenant, model_digest, time) = match &self.checked {
            Checked::Receipt(it, _) => (it.reply_id(), it.tenant, it.model_digest, it.time),
            Checked::Start(it) => (it.route.reply_id(it.id), it.tenant, it.model_digest, it.time),
        };
        writeln!(f, "  ok         a cell of tenant {tenant} signed {id}")?;
        if let Some(StartStatement { user, series, number, .. }) = self.start() {
            writeln!(f, "  ok         user: {}", user.escape_debug())?;
            writeln!(f, "  ok         number {number} of series {series}")?;
        }
        let models = self.appraisal.all_claims().map_or(&[][..], |claims| &claims.models);
        if let Some(model) = models.iter().find(|it| it.digest == model_digest) {
            writeln!(f, "  ok         model: {} ({})", model.name.escape_debug(), model.digest)?;
        }
        if let Some(digest) = self.adapter() {
            writeln!(f, "  ok         adapter: {digest}")?;
        }
        match self.usage() {
            Some(usage) => writeln!(
                f,
                "  ok         usage: {} prompt tokens ({} cached), {} completion tokens",
                usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
            )?,
            None => {
                writeln!(f, "  unchecked  the stream was cut short, so only its start is signed")?
            }
        }
        for (name, given) in [("request", self.request_given), ("reply", self.reply_given)] {
            match given {
                true => writeln!(f, "  ok         the {name} is the one that was signed")?,
                false => writeln!(f, "  unchecked  the {name}: its text was not given")?,
            }
        }
        let time = anchorite_verify::Time(time.try_into().unwrap_or(i64::MAX));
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
