//! NVIDIA's management library, loaded at run time.

use std::{ffi::OsStr, path::PathBuf};

use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::{
    NVML_CC_SYSTEM_DEVTOOLS_MODE_OFF, NVML_CC_SYSTEM_ENVIRONMENT_PROD,
    NVML_CC_SYSTEM_FEATURE_ENABLED, nvmlConfComputeSystemState_t,
};

use crate::{Error, GpuDriver, GpuState};

/// The driver of this guest's one GPU.
pub struct Nvml(nvml_wrapper::Nvml);

impl Nvml {
    /// Looks in these folders before the system's.
    pub fn open(folders: &[PathBuf]) -> Result<Self, Error> {
        Self::load(Self::library(folders).as_os_str())
    }

    pub(crate) fn library(folders: &[PathBuf]) -> PathBuf {
        const NAME: &str = "libnvidia-ml.so.1";
        let mut paths = folders.iter().map(|folder| folder.join(NAME));
        paths.find(|path| path.exists()).unwrap_or(NAME.into())
    }

    /// [`Self::open`], with the library at this path.
    pub fn load(library: &OsStr) -> Result<Self, Error> {
        let nvml = load(library)?;
        // The ready state is one switch for all GPUs, so a second one would run unattested.
        match nvml.device_count().map_err(failed("count the GPUs"))? {
            1 => Ok(Self(nvml)),
            count => Err(Error::GpuCount(count)),
        }
    }

    fn device(&self) -> Result<Device<'_>, Error> {
        self.0.device_by_index(0).map_err(failed("find the GPU"))
    }
}

pub(crate) fn load(library: &OsStr) -> Result<nvml_wrapper::Nvml, Error> {
    nvml_wrapper::Nvml::builder().lib_path(library).init().map_err(|cause| match cause {
        NvmlError::LibloadingError(_) => Error::NoDriver,
        cause => failed("start")(cause),
    })
}

pub(crate) fn failed(step: &'static str) -> impl Fn(NvmlError) -> Error {
    move |cause| Error::Nvml { step, cause }
}

impl GpuDriver for Nvml {
    fn uuid(&self) -> Result<String, Error> {
        self.device()?.uuid().map_err(failed("read the GPU's UUID"))
    }

    // The wrapper reveals the environment only once the GPU is ready, which is too late.
    #[expect(unsafe_code)]
    fn state(&self) -> Result<GpuState, Error> {
        let failed = failed("read the confidential-computing state");
        let call =
            nvml_sym(self.0.lib().nvmlSystemGetConfComputeState.as_ref()).map_err(&failed)?;
        let mut state =
            nvmlConfComputeSystemState_t { environment: 0, ccFeature: 0, devToolsMode: 0 };
        // SAFETY: `self` keeps the library loaded and initialised. The call writes only to `state`,
        // which has the layout that nvml.h declares, and keeps no pointer to it.
        nvml_try(unsafe { call(&mut state) }).map_err(&failed)?;
        Ok(GpuState {
            confidential: state.ccFeature == NVML_CC_SYSTEM_FEATURE_ENABLED,
            devtools: state.devToolsMode != NVML_CC_SYSTEM_DEVTOOLS_MODE_OFF,
            production: state.environment == NVML_CC_SYSTEM_ENVIRONMENT_PROD,
        })
    }

    fn chain(&self) -> Result<Vec<u8>, Error> {
        let chains = self.device()?.confidential_compute_gpu_certificate();
        Ok(chains.map_err(failed("read the certificates"))?.attestation_cert_chain)
    }

    fn report(&self, nonce: &[u8; 32]) -> Result<Vec<u8>, Error> {
        let reports = self.device()?.confidential_compute_gpu_attestation_report(*nonce);
        Ok(reports.map_err(failed("get a report"))?.attestation_report)
    }

    fn set_ready(&self, ready: bool) -> Result<(), Error> {
        self.device()?.set_confidential_compute_state(ready).map_err(failed("set the ready state"))
    }
}
