//! The supervisor's one source of evidence.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anchorite_evidence::{
    Collateral, CollateralRequest, CpuEvidence, Evidence, GpuEvidence, MAX_COLLATERAL_BYTES,
    NvidiaCollateral, nvidia::nonce_for, snp::Report, tdx::Quote,
};
use anchorite_protocol::{GpuClaim, Hex, Platform};

use crate::{
    Error, GpuDriver,
    gpu::Gpu,
    tsm::{Kernel, Linux, Tsm, certificate_in_table},
};

/// Stands in for the hardware. The production guest links nothing that implements it.
pub trait Simulation: Send + Sync {
    /// The fingerprint of the root that its certificates lead to.
    fn root(&self) -> Hex<32>;
    fn report(&self, report_data: &[u8; 64]) -> CpuEvidence;
    fn collateral(&self) -> Collateral;
    /// A GPU under the same root, and its collateral.
    fn gpu(&self) -> (Box<dyn GpuDriver>, NvidiaCollateral);
}

/// Signs report data with the platform's key, and attaches what a client needs to check that.
pub struct Attester {
    cpu: Cpu,
    gpu: Option<Gpu>,
    state: Mutex<State>,
}

enum Cpu {
    Simulated(Box<dyn Simulation>),
    Hardware(Tsm),
}

#[derive(Default)]
struct State {
    wanted: CollateralRequest,
    stapled: Collateral,
}

impl Attester {
    pub fn simulated(simulator: impl Simulation + 'static) -> Self {
        let state = State { stapled: simulator.collateral(), ..State::default() };
        Self { cpu: Cpu::Simulated(Box::new(simulator)), gpu: None, state: Mutex::new(state) }
    }

    /// A simulated machine with a simulated GPU. It says nothing about any real GPU.
    pub fn simulated_with_gpu(simulator: impl Simulation + 'static) -> Result<Self, Error> {
        let (gpu, collateral) = simulator.gpu();
        let attester = Self::simulated(simulator).admit_gpu(gpu)?;
        attester.state().stapled.nvidia = Some(collateral);
        attester.state().wanted.nvidia = None;
        Ok(attester)
    }

    /// Fails, and never falls back, outside a confidential VM.
    pub fn hardware() -> Result<Self, Error> {
        Self::on_kernel(Linux)
    }

    /// [`Self::hardware`], through the given kernel interface.
    pub fn on_kernel(kernel: impl Kernel + 'static) -> Result<Self, Error> {
        let cpu = Cpu::Hardware(Tsm::open(Box::new(kernel))?);
        let attester = Self { cpu, gpu: None, state: Mutex::default() };
        attester.try_cpu()?;
        Ok(attester)
    }

    /// Checks the GPU, sets it ready, and adds its report to all later evidence.
    pub fn with_gpu(self, driver: impl GpuDriver + 'static) -> Result<Self, Error> {
        self.admit_gpu(Box::new(driver))
    }

    fn admit_gpu(mut self, driver: Box<dyn GpuDriver>) -> Result<Self, Error> {
        let simulated_root = match &self.cpu {
            Cpu::Simulated(simulator) => Some(simulator.root()),
            Cpu::Hardware(_) => None,
        };
        let gpu = Gpu::admit(driver, simulated_root)?;
        self.state().wanted.nvidia = Some(gpu.wanted.clone());
        self.gpu = Some(gpu);
        Ok(self)
    }

    /// What every tenant's claims must say about the GPU. It stays the same for the boot.
    pub fn gpu_claim(&self) -> Option<GpuClaim> {
        self.gpu.as_ref().map(|gpu| gpu.claim.clone())
    }

    /// The one GPU on which engines may run, if the claims name one.
    pub fn gpu_uuid(&self) -> Option<&str> {
        self.gpu.as_ref().map(|gpu| gpu.uuid.as_str())
    }

    pub fn platform(&self) -> Platform {
        match &self.cpu {
            Cpu::Simulated(_) => Platform::Simulated,
            Cpu::Hardware(tsm) => tsm.platform,
        }
    }

    /// Blocks while the hardware works. Any GPU signs a new report too.
    pub fn evidence(&self, report_data: &[u8; 64]) -> Result<Evidence, Error> {
        self.collect(report_data, |gpu| gpu.evidence(nonce_for(report_data)))
    }

    /// [`Self::evidence`], with the GPU's one report for the boot.
    pub fn evidence_with_boot_report(
        &self,
        report_data: &[u8; 64],
        boot_ca: Hex<32>,
    ) -> Result<Evidence, Error> {
        self.collect(report_data, |gpu| gpu.boot_evidence(boot_ca))
    }

    /// Shows that the CPU still gives reports, and which collateral they need.
    pub fn try_cpu(&self) -> Result<(), Error> {
        self.cpu_evidence(&[0; 64]).map(drop)
    }

    fn collect(
        &self,
        report_data: &[u8; 64],
        of_gpu: impl FnOnce(&Gpu) -> Result<GpuEvidence, Error>,
    ) -> Result<Evidence, Error> {
        let cpu = self.cpu_evidence(report_data)?;
        let gpu = self.gpu.as_ref().map(of_gpu).transpose()?;
        Ok(Evidence { cpu, gpu, collateral: self.state().stapled.clone() })
    }

    fn cpu_evidence(&self, report_data: &[u8; 64]) -> Result<CpuEvidence, Error> {
        match &self.cpu {
            Cpu::Simulated(simulator) => Ok(simulator.report(report_data)),
            Cpu::Hardware(tsm) => {
                let (cpu, table) = tsm.report(report_data)?;
                self.note_wanted(&cpu, &table).map(|()| cpu)
            }
        }
    }

    /// A firmware update under a running guest changes the certificate that its reports need.
    fn note_wanted(&self, cpu: &CpuEvidence, table: &[u8]) -> Result<(), Error> {
        match cpu {
            CpuEvidence::Snp { report } => {
                let report = Report::parse(report)?;
                let leaf = certificate_in_table(table, report.signer).map(Into::into);
                self.state().wanted.amd = Some(report.wanted(leaf));
            }
            // A TDX machine's model cannot change, so the host's later quotes are not parsed here.
            CpuEvidence::Tdx { .. } if self.state().wanted.intel.is_some() => {}
            CpuEvidence::Tdx { quote, .. } => {
                self.state().wanted.intel = Some(Quote::parse(quote)?.wanted()?);
            }
        }
        Ok(())
    }

    /// What the host should fetch and keep fresh. It can change, so ask again now and then.
    pub fn wanted(&self) -> Option<CollateralRequest> {
        Some(self.state().wanted.clone()).filter(|wanted| *wanted != CollateralRequest::default())
    }

    /// Attaches the wanted parts of the host's collateral to all later evidence.
    ///
    /// The guest neither parses it nor decides anything by it. Each client verifies it, so bad
    /// collateral can only deny service.
    pub fn staple(&self, collateral: Collateral) -> Result<(), Error> {
        let State { wanted, stapled } = &mut *self.state();
        let Collateral { amd, intel, nvidia } = collateral;
        let merged = Collateral {
            amd: wanted.amd.as_ref().and(amd).or_else(|| stapled.amd.clone()),
            intel: wanted.intel.as_ref().and(intel).or_else(|| stapled.intel.clone()),
            nvidia: wanted.nvidia.as_ref().and(nvidia).or_else(|| stapled.nvidia.clone()),
        };
        if merged.size() > MAX_COLLATERAL_BYTES {
            return Err(Error::CollateralSize(merged.size()));
        }
        *stapled = merged;
        Ok(())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
