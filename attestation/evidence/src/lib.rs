//! The formats of attestation evidence, and their parsers. The guest and the verifier share them.
//!
//! Nothing here knows a policy, does I/O or reads a clock. `anchorite-verify` decides what to trust,
//! and offers these types under its own paths.

pub mod attestation;
mod collateral;
pub mod nvidia;
pub mod pki;
pub mod reader;
pub mod refusal;
pub mod snp;
pub mod tdx;
mod time;

pub use attestation::{
    ATTESTATION_VERSION, Attestation, Blob, CpuEvidence, Evidence, GpuEvidence,
    MAX_ATTESTATION_BYTES, MAX_RELEASE_BYTES,
};
pub use collateral::{
    AmdCollateral, AmdRequest, Collateral, CollateralRequest, IntelCollateral, IntelRequest,
    MAX_COLLATERAL_BYTES, NvidiaCollateral, NvidiaRequest, PckIssuer, SignedJson,
};
pub use refusal::{Finding, Refusal};
pub use time::{Period, Time};
