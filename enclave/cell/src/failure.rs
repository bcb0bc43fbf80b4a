//! Why a request gets no answer.

use std::time::Duration;

use anchorite_api::ApiError;

/// An error, and what its response's headers say about trying again.
pub struct Failure {
    pub error: ApiError,
    pub draining: bool,
    pub retry_after: Option<Duration>,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self { error, draining: false, retry_after: None }
    }
}

impl Failure {
    pub fn new(status: u16, code: &'static str, message: impl Into<String>) -> Self {
        ApiError::new(status, code, message).into()
    }

    pub fn over_quota(quota: &str, wait: Duration) -> Self {
        Self::rate_limited("the tenant", quota, wait)
    }

    pub fn over_user_quota(quota: &str, wait: Duration) -> Self {
        Self::rate_limited("this user", quota, wait)
    }

    fn rate_limited(who: &str, quota: &str, wait: Duration) -> Self {
        let seconds = whole_seconds(wait);
        let message = format!("{who} is over its quota of {quota}; try again in {seconds} s");
        Self { retry_after: Some(wait), ..Self::new(429, "rate_limit_exceeded", message) }
    }

    pub fn revoked() -> Self {
        Self::new(401, "revoked", "the tenant has revoked this credential or token")
    }

    pub fn forbidden(message: &str) -> Self {
        Self::new(403, "permission_denied", message)
    }

    pub fn unavailable(code: &'static str, message: &str) -> Self {
        Self { retry_after: Some(Duration::ZERO), ..Self::new(503, code, message) }
    }

    pub fn internal() -> Self {
        Self::new(500, "internal_error", "the request could not be prepared")
    }

    /// Only for a request that has not started.
    pub fn draining() -> Self {
        let message = "this cell is ending, and has not started the request; send it again";
        Self { draining: true, ..Self::unavailable("draining", message) }
    }
}

pub fn whole_seconds(wait: Duration) -> u64 {
    wait.as_secs() + 1
}
