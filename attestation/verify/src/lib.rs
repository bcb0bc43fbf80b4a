//! Judges attestation evidence. `docs/attestation.md` lists every check.
//!
//! A verdict is a function of the evidence, a [`Policy`] and a supplied time: nothing here does
//! I/O or reads a clock.

mod appraisal;
mod connection;
mod files;
pub mod google;
mod judge;
pub mod nvidia;
pub mod pki;
mod policy;
mod release;
pub mod snp;
pub mod tdx;
mod warning;

pub use anchorite_evidence::{
    ATTESTATION_VERSION, AmdCollateral, AmdRequest, Attestation, Blob, Collateral,
    CollateralRequest, CpuEvidence, Evidence, Finding, GpuEvidence, IntelCollateral, IntelRequest,
    MAX_ATTESTATION_BYTES, MAX_COLLATERAL_BYTES, MAX_RELEASE_BYTES, NvidiaCollateral,
    NvidiaRequest, PckIssuer, Period, Refusal, SignedJson, Time, tdx::TdxMeasurement,
};
pub use appraisal::{Appraisal, Check, Verified};
pub use connection::Expected;
pub use files::{Files, MAX_EVIDENCE_FILE_BYTES, check_evidence, save_evidence};
pub use policy::{
    Measurement, Policy, PolicySeed, Publisher, TcbStatus, policy_template, simulator_policy,
};
pub use release::{Release, SignedRelease, TdxImage};
pub use warning::Warning;
