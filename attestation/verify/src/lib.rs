//! Judges attestation evidence. `docs/attestation.md` lists every check.
//!
//! A verdict is a function of the evidence, a [`Policy`] and a supplied time: nothing here does
//! I/O or reads a clock.

mod appraisal;
mod collateral;
mod connection;
mod evidence;
mod files;
pub mod nvidia;
pub mod pki;
mod policy;
mod reader;
mod refusal;
mod release;
pub mod snp;
pub mod tdx;
mod time;
mod warning;

pub use appraisal::{Appraisal, Check, Verified};
pub use collateral::{
    AmdCollateral, AmdRequest, Collateral, CollateralRequest, IntelCollateral, IntelRequest,
    MAX_COLLATERAL_BYTES, NvidiaCollateral, NvidiaRequest, PckIssuer, SignedJson,
};
pub use connection::Expected;
pub use evidence::{
    ATTESTATION_VERSION, Attestation, Blob, CpuEvidence, Evidence, GpuEvidence,
    MAX_ATTESTATION_BYTES,
};
pub use files::{Files, MAX_EVIDENCE_FILE_BYTES, check_evidence, save_evidence};
pub use policy::{
    Measurement, Policy, PolicySeed, Publisher, TcbStatus, TdxMeasurement, policy_template,
    simulator_policy,
};
pub use refusal::{Finding, Refusal};
pub use release::{MAX_RELEASE_BYTES, Release, SignedRelease, TdxImage};
pub use time::{Period, Time};
pub use warning::Warning;
