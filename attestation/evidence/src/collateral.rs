//! The vendors' signed documents, which the guest asks of the host and staples to its evidence.

use anchorite_text::Hex;
use serde::{Deserialize, Serialize};

use crate::{
    Blob,
    snp::{Generation, Signer, Tcb},
};

/// The most that [`Collateral::size`] may be. Real collateral is under 80 KiB.
pub const MAX_COLLATERAL_BYTES: usize = 224 << 10;

/// Names the documents that one machine's evidence needs. It holds no URL and no secret.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CollateralRequest {
    pub amd: Option<AmdRequest>,
    pub intel: Option<IntelRequest>,
    pub nvidia: Option<NvidiaRequest>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AmdRequest {
    /// A version 2 report does not say, so the host asks for each generation in turn.
    pub generation: Option<Generation>,
    pub signer: Signer,
    pub chip_id: Hex<64>,
    /// The reported TCB as it lies in the report. [`Tcb::new`] reads it.
    pub tcb: [u8; 8],
    /// The VCEK or VLEK, if the host's certificate table gave it to the guest.
    pub leaf: Option<Blob>,
}

impl AmdRequest {
    pub fn tcb(&self, generation: Generation) -> Tcb {
        Tcb::new(generation, self.tcb)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IntelRequest {
    pub fmspc: Hex<6>,
    pub pck_issuer: PckIssuer,
}

/// Which of Intel's two CAs issued a PCK certificate.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PckIssuer {
    Platform,
    Processor,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvidiaRequest {
    pub driver_rim_id: String,
    pub vbios_rim_id: String,
    /// The device's certificates, whose OCSP replies are wanted.
    pub chain: Blob,
}

/// Everything in here comes from the host, and counts only once its signature has been checked.
/// Certificates and CRLs are PEM or DER, and chains run from the leaf's side to the root.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Collateral {
    pub amd: Option<AmdCollateral>,
    pub intel: Option<IntelCollateral>,
    pub nvidia: Option<NvidiaCollateral>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AmdCollateral {
    /// The VCEK or VLEK.
    pub leaf: Blob,
    /// The ASK or ASVK, then the ARK.
    pub chain: Blob,
    pub crl: Option<Blob>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct IntelCollateral {
    pub root_crl: Blob,
    pub pck_crl: Blob,
    pub pck_crl_chain: Blob,
    pub tcb_info: SignedJson,
    pub qe_identity: SignedJson,
}

/// One of Intel's documents, as the exact text that was signed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SignedJson {
    pub text: Blob,
    pub signature: Blob,
    pub chain: Blob,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NvidiaCollateral {
    pub driver_rim: Option<Blob>,
    pub vbios_rim: Option<Blob>,
    pub ocsp: Vec<Blob>,
}

impl Collateral {
    /// The bytes of all its documents, with an allowance for the framing of each.
    pub fn size(&self) -> usize {
        let mut blobs: Vec<&Blob> = Vec::new();
        if let Some(amd) = &self.amd {
            blobs.extend([&amd.leaf, &amd.chain].into_iter().chain(&amd.crl));
        }
        if let Some(intel) = &self.intel {
            blobs.extend([&intel.root_crl, &intel.pck_crl, &intel.pck_crl_chain]);
            for document in [&intel.tcb_info, &intel.qe_identity] {
                blobs.extend([&document.text, &document.signature, &document.chain]);
            }
        }
        if let Some(nvidia) = &self.nvidia {
            blobs.extend(nvidia.driver_rim.iter().chain(&nvidia.vbios_rim).chain(&nvidia.ocsp));
        }
        blobs.iter().map(|blob| blob.len() + 32).sum()
    }
}
