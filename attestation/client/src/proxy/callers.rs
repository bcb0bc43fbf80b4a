//! Tells who an application is, by the key that it sends.

use std::{pin::Pin, sync::Arc};

use anchorite_protocol::{
    Bearer, Hex, MAX_USER_BYTES, TokenError, bearer, http::API_KEY_HEADER, sha256,
};
use hyper::{HeaderMap, StatusCode, header::AUTHORIZATION};
use subtle::ConstantTimeEq;

use super::reply::{Reply, refusal};
use crate::{Caller, Client, wire::unix_now};

/// Why a sign-in is refused. The text is logged, so it quotes no part of the token.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum SignInError {
    /// The application gets 401.
    Invalid(&'static str),
    /// The token is good, and its user may not use the gateway. The application gets 403.
    NotAllowed(&'static str),
}

type Checking = Pin<Box<dyn Future<Output = Result<Caller, SignInError>> + Send>>;
pub type SignIn = dyn Fn(String) -> Checking + Send + Sync;

pub struct Callers {
    pub client: Arc<Client>,
    /// Of the proxy's own API key, if it has one.
    pub key_hash: Option<Hex<32>>,
    pub sign_in: Option<Box<SignIn>>,
    /// It has TLS or sign-on. Any other proxy serves only who has its own key.
    pub is_gateway: bool,
}

impl Callers {
    pub async fn identify(&self, headers: &HeaderMap) -> Result<Caller, Reply> {
        let plain = headers.get(API_KEY_HEADER).and_then(|key| str::from_utf8(key.as_bytes()).ok());
        let given = [headers.get(AUTHORIZATION).and_then(bearer), plain];
        let is_own = |key: &&str| {
            self.key_hash.is_some_and(|own| sha256(key.as_bytes()).0.ct_eq(&own.0).into())
        };
        if given.iter().flatten().any(is_own) {
            return Ok(self.client.own_caller());
        }
        let invalid = |message: &str| refusal(StatusCode::UNAUTHORIZED, "invalid_api_key", message);
        let not_own = || invalid("this is not the proxy's API key");
        if !self.is_gateway {
            return Err(not_own());
        }
        let key = given.into_iter().flatten().next().unwrap_or_default();
        // The cell checks a token in full. This keeps a stranger from reaching it.
        match (Bearer::open(key, &self.client.public_key), &self.sign_in) {
            (Ok(bearer), _) if unix_now() < bearer.grant.expires => Ok(Caller::Token(key.into())),
            (Ok(_), _) => Err(invalid(&TokenError::Expired.to_string())),
            (Err(TokenError::Malformed), Some(sign_in)) => match sign_in(key.into()).await {
                Ok(Caller::SignedIn { user, .. })
                    if !(1..=MAX_USER_BYTES).contains(&user.len()) =>
                {
                    Err(invalid(&format!("a user's name has 1 to {MAX_USER_BYTES} bytes")))
                }
                Ok(caller) => Ok(caller),
                Err(SignInError::Invalid(why)) => Err(invalid(why)),
                Err(SignInError::NotAllowed(why)) => {
                    Err(refusal(StatusCode::FORBIDDEN, "permission_denied", why))
                }
            },
            (Err(TokenError::Malformed), None) if self.key_hash.is_some() => Err(not_own()),
            (Err(error), _) => Err(invalid(&error.to_string())),
        }
    }
}
