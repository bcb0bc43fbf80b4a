//! API keys: statements that the tenant signs and its cell checks.

use anchorite_text::Hex;
use data_encoding::BASE64URL_NOPAD;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::{Credential, Isolation, PublicKey, RootSigned, TenantKeys, framed};

const PREFIX: &str = "anc1";
/// Starts a token that a credential signed. The credential follows.
const DELEGATED_PREFIX: &str = "anc2";
const MAX_TOKEN_BYTES: usize = 4096;
/// The longest user name that a token may carry.
pub const MAX_USER_BYTES: usize = 256;

/// What a token allows. Times are Unix seconds.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// Each user has a cache scope of its own.
    pub user: String,
    pub issued: u64,
    pub expires: u64,
    pub isolation: Vec<Isolation>,
    /// The only boot at which the token is good, named by its CA.
    pub boot: Option<Hex<32>>,
}

/// What a token shows, once its signatures hold.
#[derive(Clone)]
#[non_exhaustive]
pub struct Bearer {
    /// It expires no later than the credential.
    pub grant: Grant,
    /// `None` if the root itself signed.
    pub credential: Option<RootSigned<Credential>>,
}

/// An API key.
pub struct Token(Zeroizing<String>);

/// Why a cell refuses a token.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the API key is not an Anchorite token; make one with `anchorite token`")]
    Malformed,
    #[error("the token was not signed by this tenant")]
    WrongSigner,
    #[error("the token has expired")]
    Expired,
    #[error("the token is not good for this cell's isolation level")]
    WrongIsolation,
    #[error("the token was made for another boot of the appliance")]
    WrongBoot,
}

impl Token {
    pub fn sign(keys: &TenantKeys, grant: &Grant) -> Self {
        let payload = serde_json::to_vec(grant).expect("a grant is plain data");
        let signature = BASE64URL_NOPAD.encode(&keys.key.sign(&message(&payload)));
        let start = keys.credential().map(|it| format!("{DELEGATED_PREFIX}.{}", it.text()));
        let (start, payload) =
            (start.as_deref().unwrap_or(PREFIX), BASE64URL_NOPAD.encode(&payload));
        Self(Zeroizing::new(format!("{start}.{payload}.{signature}")))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl Bearer {
    /// Reads a token of any version. Nothing in it is parsed before the signature over it holds.
    pub fn open(token: &str, tenant: &PublicKey) -> Result<Self, TokenError> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(TokenError::Malformed);
        }
        let (credential, payload, signature) = match token.split('.').collect::<Vec<_>>()[..] {
            [PREFIX, payload, signature] => (None, payload, signature),
            [DELEGATED_PREFIX, issued, by_root, payload, signature] => {
                let credential = RootSigned::open(&format!("{issued}.{by_root}"), tenant);
                (Some(credential.ok_or(TokenError::WrongSigner)?), payload, signature)
            }
            _ => return Err(TokenError::Malformed),
        };
        let signer = credential.as_deref().map_or(tenant, |it: &Credential| &it.key);
        let decode = |s: &str| BASE64URL_NOPAD.decode(s.as_bytes()).or(Err(TokenError::Malformed));
        let payload = decode(payload)?;
        if !signer.signed(&message(&payload), &decode(signature)?) {
            return Err(TokenError::WrongSigner);
        }
        let grant = serde_json::from_slice::<Grant>(&payload).ok();
        let mut grant = grant
            .filter(|grant| grant.user.len() <= MAX_USER_BYTES)
            .ok_or(TokenError::Malformed)?;
        grant.expires =
            credential.as_ref().map_or(grant.expires, |it| it.expires.min(grant.expires));
        Ok(Self { grant, credential })
    }

    /// False if a member has signed for another user.
    pub fn is_within_its_role(&self) -> bool {
        self.credential.as_ref().is_none_or(|it| it.speaks_for(&self.grant.user))
    }
}

impl Grant {
    /// Reads a token that the root signed. [`Bearer::open`] also reads a credential's.
    pub fn open(token: &str, tenant: &PublicKey) -> Result<Self, TokenError> {
        let Bearer { grant, credential } = Bearer::open(token, tenant)?;
        credential.is_none().then_some(grant).ok_or(TokenError::WrongSigner)
    }

    /// Whether the grant holds at this time, in this cell, at this boot.
    pub fn check(&self, now: u64, isolation: Isolation, boot: &Hex<32>) -> Result<(), TokenError> {
        if now >= self.expires {
            Err(TokenError::Expired)
        } else if !self.isolation.contains(&isolation) {
            Err(TokenError::WrongIsolation)
        } else if self.boot.is_some_and(|only| only != *boot) {
            Err(TokenError::WrongBoot)
        } else {
            Ok(())
        }
    }
}

/// The credential in the value of an `Authorization` header.
pub fn bearer(header: &(impl AsRef<[u8]> + ?Sized)) -> Option<&str> {
    let (scheme, credential) = std::str::from_utf8(header.as_ref()).ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| credential.trim())
}

fn message(payload: &[u8]) -> Vec<u8> {
    framed("anchorite token v1", &[payload])
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOOT: Hex<32> = Hex([1; 32]);

    fn grant() -> Grant {
        let isolation = vec![Isolation::Process];
        Grant { user: "ada".into(), issued: 10, expires: 20, isolation, boot: Some(BOOT) }
    }

    #[test]
    fn only_the_signer_s_key_opens_a_token() {
        let keys = TenantKeys::generate();
        let token = Token::sign(&keys, &grant());
        assert_eq!(Grant::open(token.expose(), &keys.public_key()), Ok(grant()));
        let other = TenantKeys::generate().public_key();
        assert_eq!(Grant::open(token.expose(), &other), Err(TokenError::WrongSigner));
    }

    #[test]
    fn only_the_bearer_scheme_gives_a_credential() {
        assert_eq!([bearer("Bearer a"), bearer("bEARER  a ")], [Some("a"); 2]);
        assert_eq!([bearer("Basic a"), bearer("Bearer"), bearer(b"Bearer \xff")], [None; 3]);
    }

    #[test]
    fn each_limit_of_a_grant_has_its_own_refusal() {
        assert_eq!(grant().check(19, Isolation::Process, &BOOT), Ok(()));
        assert_eq!(grant().check(20, Isolation::Process, &BOOT), Err(TokenError::Expired));
        assert_eq!(grant().check(19, Isolation::Pooled, &BOOT), Err(TokenError::WrongIsolation));
        let other = Hex([2; 32]);
        assert_eq!(grant().check(19, Isolation::Process, &other), Err(TokenError::WrongBoot));
    }

    #[test]
    fn every_changed_or_truncated_token_is_refused() {
        let keys = TenantKeys::generate();
        let (token, key) = (Token::sign(&keys, &grant()), keys.public_key());
        let mut rng = fastrand::Rng::with_seed(4);
        for at in 0..token.expose().len() {
            let mut bytes = token.expose().as_bytes().to_vec();
            bytes[at] ^= rng.u8(1..128);
            assert!(Grant::open(&String::from_utf8_lossy(&bytes), &key).is_err());
            assert!(Grant::open(&token.expose()[..at], &key).is_err());
        }
    }
}
