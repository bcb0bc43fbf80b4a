//! Admits a GPU at boot, and gets reports from it.

use std::{sync::OnceLock, time::SystemTime};

use anchorite_evidence::{Blob, GpuEvidence, NvidiaRequest, nvidia::boot_nonce};
use anchorite_protocol::{GpuClaim, GpuMode, Hex, random};

use crate::Error;

/// The calls that attesting a GPU takes. [`crate::Nvml`] makes them on real hardware.
pub trait GpuDriver: Send + Sync {
    /// What CUDA calls the same device.
    fn uuid(&self) -> Result<String, Error>;
    fn state(&self) -> Result<GpuState, Error>;
    /// The attestation certificates, leaf first.
    fn chain(&self) -> Result<Vec<u8>, Error>;
    fn report(&self, nonce: &[u8; 32]) -> Result<Vec<u8>, Error>;
    /// In confidential mode, the GPU refuses work until it is set ready.
    fn set_ready(&self, ready: bool) -> Result<(), Error>;
}

/// What the driver says about confidential computing. The GPU's signed report does not say it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuState {
    pub confidential: bool,
    pub devtools: bool,
    pub production: bool,
}

impl GpuState {
    fn require_safe(self) -> Result<(), Error> {
        match self {
            Self { confidential: false, .. } => Err(Error::GpuMode("confidential mode is off")),
            Self { devtools: true, .. } => Err(Error::GpuMode("developer tools are on")),
            Self { production: false, .. } => {
                Err(Error::GpuMode("it is not in a production environment"))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) struct Gpu {
    driver: Box<dyn GpuDriver>,
    chain: Blob,
    boot_report: OnceLock<GpuEvidence>,
    pub uuid: String,
    pub claim: GpuClaim,
    pub wanted: NvidiaRequest,
}

impl Gpu {
    /// Sets the GPU ready only if its mode is safe and a genuine device answers a fresh nonce.
    pub fn admit(
        driver: Box<dyn GpuDriver>,
        simulated_root: Option<Hex<32>>,
    ) -> Result<Self, Error> {
        driver.state()?.require_safe()?;
        let nonce = Hex(random());
        let evidence =
            GpuEvidence { report: driver.report(&nonce.0)?.into(), chain: driver.chain()?.into() };
        evidence.authenticate(nonce, simulated_root, SystemTime::now())?;
        let claim = GpuClaim { evidence: evidence.identity()?, mode: GpuMode::Confidential };
        let (wanted, uuid) = (evidence.wanted()?, driver.uuid()?);
        driver.set_ready(true)?;
        Ok(Self {
            driver,
            chain: evidence.chain,
            boot_report: OnceLock::new(),
            uuid,
            claim,
            wanted,
        })
    }

    /// Made once. Firmware and mode change only with a reset, which ends the appliance.
    pub fn boot_evidence(&self, boot_ca: Hex<32>) -> Result<GpuEvidence, Error> {
        if let Some(evidence) = self.boot_report.get() {
            return Ok(evidence.clone());
        }
        let evidence = self.evidence(boot_nonce(boot_ca))?;
        Ok(self.boot_report.get_or_init(|| evidence).clone())
    }

    pub fn evidence(&self, nonce: Hex<32>) -> Result<GpuEvidence, Error> {
        // The claims say that the mode is safe, so they are not signed again once it is not.
        if let Err(error) = self.driver.state()?.require_safe() {
            self.driver.set_ready(false)?;
            return Err(error);
        }
        let report = self.driver.report(&nonce.0)?;
        Ok(GpuEvidence { report: report.into(), chain: self.chain.clone() })
    }
}
