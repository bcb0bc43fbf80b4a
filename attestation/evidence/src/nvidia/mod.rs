//! The evidence of NVIDIA's GPUs, and the checks on it that need no collateral and no policy.
//! The guest makes these before it uses a GPU, and a tenant's verifier makes them again.

mod fwid;
mod report;

use std::time::SystemTime;

use anchorite_protocol::{framed, sha256};
use anchorite_text::Hex;
pub use fwid::{FWID_EXTENSION, TCB_INFO_EXTENSION};
pub use report::{REQUEST, RESPONSE, Report, VbiosVersion, opaque};

use crate::{
    GpuEvidence, NvidiaRequest, Time,
    pki::{Chain, Curve, Root},
    reader::hex,
    refusal::{Refusal, found},
};

/// SHA-256 of the NVIDIA Device Identity CA.
pub const DEVICE_ROOT: &str = "102bf659d5419614c9d8e6aecebc80454eb26b1df6a769ac720b9a690b167b48";

/// The nonce for the GPU's report that goes with a CPU report over `report_data`.
pub fn nonce_for(report_data: &[u8; 64]) -> Hex<32> {
    sha256(&framed("anchorite gpu nonce v1", &[report_data]))
}

/// The nonce for the one report that serves a whole boot. Each boot has a new CA.
pub fn boot_nonce(boot_ca: Hex<32>) -> Hex<32> {
    sha256(&framed("anchorite gpu boot nonce v1", &[&boot_ca.0]))
}

impl GpuEvidence {
    /// The hash in the claims. It covers what stays the same in all of one boot's reports: the
    /// key of this device and firmware, and the versions that select the manifests.
    pub fn identity(&self) -> Result<Hex<32>, Refusal> {
        let Device { report, chain } = Device::parse(self)?;
        let (driver, vbios) = (report.driver_version()?, report.vbios_version()?);
        let parts = [chain.leaf().der(), driver.as_bytes(), vbios.as_bytes()];
        Ok(sha256(&framed("anchorite gpu identity v1", &parts)))
    }

    /// What to ask of NVIDIA so that this evidence can be verified.
    pub fn wanted(&self) -> Result<NvidiaRequest, Refusal> {
        let device = Device::parse(self)?;
        let (driver_rim_id, vbios_rim_id) = device.report.rim_ids_of(&device.chip())?;
        Ok(NvidiaRequest { driver_rim_id, vbios_rim_id, chain: self.chain.clone() })
    }

    /// The checks that need no collateral: a genuine device signed this report over `nonce`.
    pub fn authenticate(
        &self,
        nonce: Hex<32>,
        simulated_root: Option<Hex<32>>,
        now: SystemTime,
    ) -> Result<(), Refusal> {
        let device = Device::parse(self)?;
        let root = device.chain.root().as_root(&[DEVICE_ROOT], simulated_root)?;
        device.verify_signatures(now.into())?;
        if let Root::UnnamedSimulator(refusal) = root {
            return Err(refusal);
        }
        if device.report.nonce != nonce {
            return Err(Refusal::GpuNonce(found(nonce, device.report.nonce)));
        }
        device.mode()?;
        device.firmware_id().map(drop)
    }
}

/// A GPU's report and certificates, parsed and not yet verified.
pub struct Device<'a> {
    pub report: Report<'a>,
    pub chain: Chain,
}

impl<'a> Device<'a> {
    pub fn parse(evidence: &'a GpuEvidence) -> Result<Self, Refusal> {
        Ok(Self { report: Report::parse(&evidence.report)?, chain: Chain::parse(&evidence.chain)? })
    }

    /// From the chain's root to the report. Whether to trust that root is the caller's job.
    pub fn verify_signatures(&self, now: Time) -> Result<(), Refusal> {
        let Self { report, chain } = self;
        chain.verify(5, now)?;
        chain.leaf().signed_data("the GPU report", Curve::P384, report.signed, &report.signature)
    }

    /// Such as `GH100`.
    pub fn chip(&self) -> String {
        self.report.chip(self.chain.leaf().extension(TCB_INFO_EXTENSION).is_some())
    }

    /// The mode that the GPU signed, if it is a safe one. Drivers before 580 give none.
    ///
    /// Protected PCIe leaves the links between GPUs unencrypted. A lone H100 has been seen to report
    /// multi-GPU passthrough, so that passes.
    pub fn mode(&self) -> Result<Option<&'static str>, Refusal> {
        let seen = match self.report.field(opaque::MODE) {
            None => return Ok(None),
            Some([0, 0]) => return Ok(Some("multi-GPU passthrough")),
            Some([1, 0]) => return Ok(Some("single-GPU passthrough")),
            Some([2, 0]) => "Protected PCIe".into(),
            Some(other) => format!("the unknown mode {}", hex(other)),
        };
        Err(Refusal::GpuMode(found("single-GPU or multi-GPU passthrough", seen)))
    }

    /// The firmware's id, if the report and the device's certificate give the same.
    pub fn firmware_id(&self) -> Result<String, Refusal> {
        let certified = fwid::certified(self.chain.leaf())?.map(hex);
        match (certified, self.report.field(opaque::FWID).map(hex)) {
            (Some(certified), Some(reported)) if certified == reported => Ok(reported),
            (certified, reported) => Err(Refusal::Fwid(found(
                certified.as_deref().unwrap_or("an id in the device's certificate"),
                reported.as_deref().unwrap_or("a report without one"),
            ))),
        }
    }
}
