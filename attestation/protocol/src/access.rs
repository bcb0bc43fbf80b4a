//! The access list: what a tenant has revoked, and the quotas of its users.

use std::collections::BTreeMap;

use anchorite_text::Hex;
use serde::{Deserialize, Serialize};

use crate::{Bearer, Credential, Role, Signable, credential::short_hash};

/// The route on which a client and a cell bring each other's list up to date.
pub const ACCESS_PATH: &str = "/v1/tenant/access";
/// The response header that gives the number of the cell's list, if it has one.
pub const ACCESS_HEADER: &str = "anchorite-access-list";
/// Whatever lists users is padded to at least this size, which hides how many there are.
pub const PADDED_LIST_BYTES: usize = 256 << 10;

/// A list with a higher number replaces one with a lower. Times are Unix seconds.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct AccessList {
    pub number: u64,
    pub issued: u64,
    /// All that was issued before this time is revoked.
    pub not_before: u64,
    /// The same for single users, by [`user_id`].
    pub users: BTreeMap<Hex<16>, u64>,
    /// By [`Credential::id`], with the time of the revocation.
    pub credentials: BTreeMap<Hex<16>, u64>,
    pub default_quota: UserQuota,
    /// By [`user_id`]. Each replaces the whole default.
    pub quotas: BTreeMap<Hex<16>, UserQuota>,
}

/// What one user may take of each replica. `None` is no limit but the tenant's own.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct UserQuota {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub requests_per_minute: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tokens_per_minute: Option<u64>,
    /// Running and queued together.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub concurrent_requests: Option<u64>,
}

/// What a client and a cell each send on [`ACCESS_PATH`]. It has no `Debug`.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AccessExchange {
    /// Of the sender's list, or 0.
    pub number: u64,
    /// That list, if the other side's is older.
    pub list: Option<String>,
    /// From the root, which shows no [`Credential`] to hold it.
    pub list_key: Option<Hex<32>>,
    /// From the cell: whether its host says that it has stored the list.
    #[serde(default)]
    pub stored: bool,
}

impl Signable for AccessList {
    const LABEL: &str = "anchorite access list v1";
    const MAX_BYTES: usize = PADDED_LIST_BYTES - 1024;
}

/// Stands for a user in a list, which all of a tenant's clients carry.
pub fn user_id(user: &str) -> Hex<16> {
    short_hash("anchorite user id v1", &[user.as_bytes()])
}

impl AccessList {
    /// What was issued to this user before this time is revoked.
    pub fn not_before_for(&self, user: &str) -> u64 {
        self.users.get(&user_id(user)).map_or(self.not_before, |&time| time.max(self.not_before))
    }

    pub fn revokes_credential(&self, credential: &Credential) -> bool {
        self.credentials.contains_key(&credential.id())
            || credential.issued < self.not_before_for(&credential.user)
    }

    pub fn revokes(&self, Bearer { grant, credential }: &Bearer) -> bool {
        // A member dates its own tokens, so only its credential's date counts.
        let is_member = credential.as_ref().is_some_and(|it| it.role == Role::Member);
        credential.as_ref().is_some_and(|it| self.revokes_credential(it))
            || (!is_member && grant.issued < self.not_before_for(&grant.user))
    }

    pub fn quota_of(&self, user: &Hex<16>) -> UserQuota {
        self.quotas.get(user).copied().unwrap_or(self.default_quota)
    }
}
