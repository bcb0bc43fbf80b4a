use std::io;

use anchorite_protocol::TenantId;
use anchorite_verify::Appraisal;
use http_body_util::{BodyExt, Limited};
use hyper::{Response, body::Incoming};

use crate::Endpoint;

/// Why a connection or a request failed. None holds a prompt or a key.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot reach {endpoint}: {cause}")]
    Connect { endpoint: Endpoint, cause: io::Error },
    #[error("the appliance has no tenant {0}; give its operator the public key in your key file")]
    UnknownTenant(TenantId),
    #[error("the connection to the appliance failed: {0}")]
    Http(#[from] hyper::Error),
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
        let body = Limited::new(response.into_body(), 64 << 10)
            .collect()
            .await
            .map(|body| body.to_bytes());
        Err(Self::from_json(
            status.as_u16(),
            &serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default(),
        ))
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
