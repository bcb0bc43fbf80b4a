//! Why a connection or a request failed.

use std::{io, time::Duration};

use anchorite_protocol::TenantId;
use anchorite_verify::Appraisal;
use http_body_util::{BodyExt, Limited};
use hyper::{Response, body::Incoming};
use tokio::time::timeout;

use crate::Endpoint;

const ERROR_BODY_WAIT: Duration = Duration::from_secs(30);

/// Why a connection or a request failed. None holds a prompt or a key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's message says what it is")]
pub enum Error {
    #[error("cannot reach {endpoint}: {cause}")]
    Connect { endpoint: Endpoint, cause: io::Error },
    #[error(
        "the appliance has no tenant {0}, or has suspended it; ask its operator, who needs the public key in your key file to add it"
    )]
    UnknownTenant(TenantId),
    #[error("the connection to the appliance failed: {0}")]
    Http(#[from] hyper::Error),
    /// The only failure after which a call may have run. It is never retried.
    #[error("the connection to the appliance failed after the request was sent: {0}")]
    Interrupted(hyper::Error),
    #[error("the call's path is not one that HTTP allows")]
    Path,
    #[error("the appliance is not to be trusted: {}", reasons(.0))]
    Refused(Box<Appraisal>),
    #[error(
        "the appliance is not to be trusted: its certificate does not name this tenant under its boot CA"
    )]
    Certificate,
    #[error("the appliance's reply is not {0}")]
    Malformed(&'static str),
    #[error("the appliance answered {status}: {message}")]
    Status { status: u16, message: String },
    #[error("the appliance did not answer in time")]
    Timeout,
    #[error("the appliance's reply was cut short")]
    Truncated,
    #[error("this user may not use that adapter")]
    AdapterNotAllowed,
    #[error("the adapter's base model must be named as one of the tenant's chat models: {0}")]
    AdapterBase(String),
}

fn reasons(appraisal: &Appraisal) -> String {
    appraisal.refusals().iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
}

impl Error {
    /// Passes a successful response on, and turns any other into an error.
    pub async fn unless_success(response: Response<Incoming>) -> Result<Response<Incoming>, Self> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let body = timeout(ERROR_BODY_WAIT, Limited::new(response.into_body(), 64 << 10).collect());
        let body = body.await.ok().and_then(Result::ok).map(|body| body.to_bytes());
        Err(Self::from_json(
            status.as_u16(),
            &serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default(),
        ))
    }

    /// Whether another attempt might fare better, and would repeat nothing.
    pub(crate) fn is_transient(&self) -> bool {
        use Error::{Connect, Http, Malformed, Status, Timeout, Truncated};
        matches!(
            self,
            Connect { .. }
                | Http(_)
                | Malformed(_)
                | Timeout
                | Truncated
                | Status { status: 500.., .. }
        )
    }

    pub(crate) fn is_connect_timeout(&self) -> bool {
        matches!(self, Self::Connect { cause, .. } if cause.kind() == io::ErrorKind::TimedOut)
    }

    /// Whether the appliance failed the policy, and so was sent nothing.
    pub fn is_distrust(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::Certificate)
    }

    /// A stable name for each reason for distrust.
    pub(crate) fn refusal_codes(&self) -> Vec<&'static str> {
        match self {
            Self::Refused(appraisal) => appraisal.refusals().iter().map(|it| it.code()).collect(),
            Self::Certificate => vec!["Certificate"],
            _ => Vec::new(),
        }
    }

    /// A copy, if this is distrust.
    pub(crate) fn as_distrust(&self) -> Option<Self> {
        match self {
            Self::Refused(appraisal) => Some(Self::Refused(appraisal.clone())),
            _ => self.is_distrust().then_some(Self::Certificate),
        }
    }

    pub(crate) fn from_json(status: u16, json: &serde_json::Value) -> Self {
        let message = json["error"]["message"].as_str().unwrap_or("no reason given");
        // The sender may be unverified, and this text reaches a terminal.
        Self::Status {
            status,
            message: message.chars().filter(|c| !c.is_control()).take(300).collect(),
        }
    }
}
