//! What a tenant has used, as the supervisor signs it for billing.

use anchorite_text::Hex;
use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
use serde::{Deserialize, Serialize};

use crate::{Binding, PublicKey, TenantId, framed, random, sha256};

pub const USAGE_VERSION: u32 = 1;

/// The meter's attestation belongs to no connection.
pub const METER_BINDING: Binding = Binding { nonce: Hex([0; 32]), exporter: Hex([0; 32]) };

/// Counts of the requests that an engine has taken. `cached_tokens` is a part of `prompt_tokens`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Totals {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub completion_tokens: u64,
}

impl Totals {
    /// Exact counts would tell the host what padding hides.
    pub const TOKEN_STEP: u64 = 256;

    pub fn add(&mut self, more: Self) {
        self.requests = self.requests.saturating_add(more.requests);
        self.prompt_tokens = self.prompt_tokens.saturating_add(more.prompt_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(more.cached_tokens);
        self.completion_tokens = self.completion_tokens.saturating_add(more.completion_tokens);
    }

    /// What was used after `before`.
    pub fn since(self, before: Self) -> Self {
        Self {
            requests: self.requests.saturating_sub(before.requests),
            prompt_tokens: self.prompt_tokens.saturating_sub(before.prompt_tokens),
            cached_tokens: self.cached_tokens.saturating_sub(before.cached_tokens),
            completion_tokens: self.completion_tokens.saturating_sub(before.completion_tokens),
        }
    }

    /// Rounds each count of tokens down.
    pub fn coarse(self) -> Self {
        let round = |tokens| tokens - tokens % Self::TOKEN_STEP;
        Self {
            requests: self.requests,
            prompt_tokens: round(self.prompt_tokens),
            cached_tokens: round(self.cached_tokens),
            completion_tokens: round(self.completion_tokens),
        }
    }
}

/// The route on which a tenant reads what each of its users has used. It answers [`ByUser`].
pub const USERS_PATH: &str = "/v1/tenant/usage";

/// Exact counts since the boot, which only the tenant can read.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ByUser {
    pub users: Vec<UserTotals>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserTotals {
    /// `None` for all those whom a cell had no room to count apart.
    pub user: Option<String>,
    pub model: String,
    pub totals: Totals,
}

/// One tenant's totals since the boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Statement {
    /// The key that signs. Each boot has its own.
    pub meter: PublicKey,
    pub tenant: TenantId,
    /// Counts this tenant's statements in this boot, from 1.
    pub sequence: u64,
    /// Unix seconds on the guest's clock, which the host sets.
    pub time: u64,
    /// The boot has ended, so no statement follows.
    pub last: bool,
    pub totals: Totals,
}

impl Statement {
    fn message(&self) -> Vec<u8> {
        let Self { meter, tenant, sequence, time, last, totals } = *self;
        let Totals { requests, prompt_tokens, cached_tokens, completion_tokens } = totals;
        let numbers = [
            sequence,
            time,
            last.into(),
            requests,
            prompt_tokens,
            cached_tokens,
            completion_tokens,
        ];
        let numbers = numbers.map(u64::to_be_bytes).concat();
        framed("anchorite usage v1", &[&meter.0.0, tenant.to_string().as_bytes(), &numbers])
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Signed {
    pub statement: Statement,
    pub signature: Hex<64>,
}

impl Signed {
    /// Says nothing of whose key the meter is. Its attestation does.
    pub fn is_intact(&self) -> bool {
        self.statement.meter.signed(&self.statement.message(), &self.signature.0)
    }
}

/// What a meter's claims hold in place of a cell's key. No TLS key has this hash, so no cell can
/// get such claims signed.
pub fn meter_fingerprint(meter: PublicKey) -> Hex<32> {
    sha256(&framed("anchorite meter key v1", &[&meter.0.0]))
}

pub struct MeterKey(Ed25519KeyPair);

impl MeterKey {
    pub fn generate() -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(&random::<32>()).expect("a seed is 32 bytes"))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(Hex(self.0.public_key().as_ref().try_into().expect("a key is 32 bytes")))
    }

    pub fn sign(&self, statement: Statement) -> Signed {
        let signature = self.0.sign(&statement.message());
        let signature = Hex(signature.as_ref().try_into().expect("a signature is 64 bytes"));
        Signed { statement, signature }
    }
}
