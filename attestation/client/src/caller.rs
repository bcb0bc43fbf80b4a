//! On whose behalf a call is sent.

use anchorite_protocol::{Bearer, Claims, Grant, TenantKeys, Token};

use crate::{DEFAULT_USER, wire::unix_now};

const TOKEN_SECONDS: u64 = 600;

/// On whose behalf a call is sent. It has no `Debug`.
#[derive(Clone)]
#[non_exhaustive]
pub enum Caller {
    /// A user for whom the client's keys sign. With a member's keys, [`DEFAULT_USER`] is that member.
    User(String),
    /// The same, for a user who signed in elsewhere. Revoking the user ends the earlier sign-ins.
    SignedIn {
        /// The user's name.
        user: String,
        /// When, in Unix seconds.
        at: u64,
    },
    /// The holder of this token, which the cell checks.
    Token(String),
}

impl Caller {
    /// `None` for a token that the tenant has not signed.
    pub(crate) fn user(&self, keys: &TenantKeys) -> Option<String> {
        match (self, keys.credential().filter(|_| !keys.lends_key())) {
            (Self::Token(token), _) => {
                Some(Bearer::open(token, &keys.public_key()).ok()?.grant.user)
            }
            (Self::User(user), Some(member)) if user == DEFAULT_USER => Some(member.user.clone()),
            (Self::User(user) | Self::SignedIn { user, .. }, _) => Some(user.clone()),
        }
    }

    /// The value for `Authorization`. A token that is signed here is short-lived, and good for the
    /// claims' boot alone.
    pub(crate) fn authorization(&self, keys: &TenantKeys, claims: &Claims) -> String {
        let now = unix_now();
        let member = keys.credential().filter(|_| !keys.lends_key());
        let (user, issued) = match (self, member) {
            (Self::Token(token), _) => return format!("Bearer {token}"),
            (Self::User(user), Some(member)) if user == DEFAULT_USER => (&member.user, now),
            // A revocation reaches to the end of its second, and a credential may start there.
            (Self::User(user), _) => (user, now.max(keys.credential().map_or(0, |it| it.issued))),
            (Self::SignedIn { user, at }, _) => (user, now.min(*at)),
        };
        let grant = Grant {
            user: user.clone(),
            issued,
            expires: now + TOKEN_SECONDS,
            isolation: vec![claims.isolation],
            boot: Some(claims.boot_ca),
        };
        format!("Bearer {}", Token::sign(keys, &grant).expose())
    }
}
