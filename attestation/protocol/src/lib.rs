//! What a tenant's client and its cell must agree on. `docs/protocol.md` gives the formats.
//!
//! Nothing here does I/O or reads a clock.

mod access;
pub mod adapter;
mod binding;
mod claims;
mod claims_v2;
mod credential;
pub mod http;
mod identity;
#[cfg(feature = "key-files")]
mod key_file;
mod keys;
mod messages;
pub mod model;
mod proof;
pub mod receipt;
pub mod receipt_start;
#[cfg(feature = "key-files")]
mod root;
mod signed;
mod token;
pub mod usage;

pub use access::{
    ACCESS_HEADER, ACCESS_PATH, AccessExchange, AccessList, PADDED_LIST_BYTES, UserQuota, user_id,
};
pub use anchorite_text::Hex;
pub use binding::{Binding, EXPORTER_LABEL, framed, sha256};
pub use claims::{
    CLAIMS_VERSION, Claims, Device, GpuClaim, GpuMode, Isolation, ModelClaim, ModelKind, Platform,
    Precision, SandboxLayer, TrafficShaping, WeightPlacement,
};
pub use claims_v2::{ClaimsV2, ListedModel, NEWEST_CLAIMS_VERSION};
pub use credential::{CREDENTIAL_HEADER, Credential, PASS_HEADER, Pass, Role};
pub use identity::{PublicKey, TenantId};
#[cfg(feature = "key-files")]
pub use key_file::{Identity, KeyFile, KvKeySource, Pkcs11Key};
pub use keys::{KvKey, TenantKeys, random};
pub use messages::{
    AttestOffer, AttestRequest, BlockCounts, KeyLease, KeyStatus, MAX_LEASE_SECONDS,
};
pub use proof::{PROOF_HEADER, Proof, Purpose};
#[cfg(feature = "key-files")]
pub use root::{Root, RootError};
pub use signed::{RootSigned, Signable};
pub use token::{Bearer, Grant, MAX_USER_BYTES, Token, TokenError, bearer};

/// The largest request body that a cell reads, padding included.
pub const MAX_BODY_BYTES: usize = 4 << 20;
/// The route that answers a nonce with evidence.
pub const ATTEST_PATH: &str = "/.well-known/anchorite/attest";
/// The request header that asks for one streamed frame every so many milliseconds.
pub const CLOCK_HEADER: &str = "anchorite-clock-ms";
/// Marks a 503 from a cell that is ending. The request has not started, so it is safe to repeat.
pub const DRAINING_HEADER: &str = "anchorite-draining";
/// The route that sets, shows and drops the tenant's KV key.
pub const KEY_PATH: &str = "/v1/tenant/key";
