//! Why a call failed, for each package to raise as one of its own types.

use anchorite_client::Error;
use anchorite_files::one_line;
use serde_json::{Value, json};

/// JSON with a `kind` and a `message`, and for a refusal its `reasons`.
pub struct Failure(Value);

impl Failure {
    pub fn to_json(&self) -> String {
        self.0.to_string()
    }

    pub(crate) fn cancelled() -> Self {
        Self(json!({"kind": "failed", "message": "the request was cancelled"}))
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self(json!({"kind": "failed", "message": one_line(&error)}))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let reason = |code, title, expected: &str, seen: &str, advice| json!({"code": code, "title": title, "expected": expected, "seen": seen, "advice": advice});
        let (kind, reasons) = match &error {
            Error::Refused(appraisal) => {
                let each = appraisal.refusals().into_iter().map(|it| {
                    reason(
                        it.code(),
                        it.title(),
                        &it.finding().expected,
                        &it.finding().seen,
                        it.advice(),
                    )
                });
                ("refused", each.collect())
            }
            Error::Certificate => {
                let (expected, advice) =
                    ("a certificate for this tenant under the boot's CA", "Send nothing.");
                (
                    "refused",
                    vec![reason("Certificate", "wrong certificate", expected, "another", advice)],
                )
            }
            // Waiting would not mend these.
            Error::UnknownTenant(_)
            | Error::Path
            | Error::AdapterNotAllowed
            | Error::AdapterBase(_)
            | Error::Status { status: ..429, .. } => ("failed", Vec::new()),
            _ => ("unreachable", Vec::new()),
        };
        Self(json!({"kind": kind, "message": error.to_string(), "reasons": reasons}))
    }
}
