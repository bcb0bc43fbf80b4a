//! The config's `device` and `[gpu]`. `docs/gpu.md` explains each key.

use std::{
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use anchorite_attester::Card;
use anchorite_protocol::Device;
use anchorite_text::Span;
use anchorite_wire::gpu::{Compute, Driver};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::{Config, Platform};

/// Where NVIDIA's toolkit and container runtime put their libraries.
const USUAL_FOLDERS: [&str; 2] = ["/usr/local/cuda/lib64", "/usr/local/nvidia/lib64"];

#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuConfig {
    pub weights: Option<Weights>,
    pub check_interval: Option<Span>,
    pub uuid: Option<String>,
    pub libraries: Option<Vec<PathBuf>>,
    /// For stand-ins of the driver's files in `/dev` and `/proc`.
    pub root: Option<PathBuf>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Weights {
    Private,
    Shared,
}

impl Config {
    pub fn on_gpu(&self) -> bool {
        self.device == Some(Device::Cuda)
    }

    /// Computing on a GPU that is not attested takes an explicit `false`.
    pub fn attest_gpu(&self) -> bool {
        self.attest_gpu.unwrap_or(self.on_gpu())
    }

    pub(super) fn compute(&self) -> Compute {
        let interval = self.gpu.check_interval.map_or(Duration::from_secs(60), |span| span.0);
        match (self.on_gpu(), self.gpu.weights) {
            (false, _) => Compute::Cpu,
            (true, Some(Weights::Shared)) => Compute::CudaShared(interval),
            (true, _) => Compute::CudaPrivate,
        }
    }

    /// Outside a VM.
    pub(crate) fn driver(&self) -> Result<Driver> {
        let folder = |path: &PathBuf| {
            let path = self.folder.join(path);
            let found =
                path.canonicalize().with_context(|| format!("cannot find {}", path.display()))?;
            let plain = found.to_str().is_some_and(|text| !text.contains([':', ';', '$']));
            ensure!(found.is_dir(), "{} is not a folder", path.display());
            ensure!(plain, "the loader cannot search {}, because of its name", found.display());
            Ok(found)
        };
        let libraries = match &self.gpu.libraries {
            Some(listed) => listed.iter().map(folder).collect::<Result<_>>()?,
            None if self.on_gpu() || self.attest_gpu() => {
                let searched = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
                let usual = env::split_paths(&searched).chain(USUAL_FOLDERS.map(Into::into));
                let usual = usual.filter(|path| path.is_absolute() && path != Path::new("/"));
                usual.filter_map(|path| folder(&path).ok()).collect()
            }
            None => Vec::new(),
        };
        let root = self.gpu.root.as_ref().map_or(Ok("/".into()), folder)?;
        Ok(Driver { libraries, root, uuid: self.gpu.uuid.as_ref().map(|uuid| uuid.trim().into()) })
    }

    /// Fails before any download if the settings, or this machine, rule the GPU out.
    pub(crate) fn check_gpu(&self, in_vm: bool) -> Result<()> {
        let GpuConfig { uuid, libraries, root, .. } = &self.gpu;
        if !self.on_gpu() {
            ensure!(self.gpu == GpuConfig::default(), "`[gpu]` needs `device = \"cuda\"`");
            return Ok(());
        }
        if in_vm {
            ensure!(
                uuid.is_none() && libraries.is_none() && root.is_none(),
                "in a VM the image brings the driver; remove `gpu.uuid`, `gpu.libraries` and `gpu.root`"
            );
            return Ok(());
        }
        ensure!(
            root.is_none() || self.platform != Platform::Hardware,
            "`gpu.root` is for stand-ins, and so for the simulated platform alone"
        );
        let Driver { libraries, root, uuid } = self.driver()?;
        Card::find(&libraries, &root, uuid.as_deref()).context("cannot compute with CUDA")?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(lines: &str) -> Config {
        Config::from_file(format!("platform = 'hardware'\nmodel = 'm'\n{lines}").as_bytes())
            .unwrap()
    }

    #[test]
    fn cuda_is_attested_and_private_unless_the_operator_says_otherwise() {
        let chosen = |lines| (config(lines).attest_gpu(), config(lines).compute());
        assert_eq!(chosen(""), (false, Compute::Cpu));
        assert_eq!(chosen("device = 'cuda'"), (true, Compute::CudaPrivate));
        let weaker = "device = 'cuda'\nattest_gpu = false\ngpu.weights = 'shared'";
        assert_eq!(chosen(weaker), (false, Compute::CudaShared(Duration::from_secs(60))));
    }

    #[test]
    fn settings_that_would_be_ignored_or_unsafe_are_refused() {
        for (lines, in_vm, cause) in [
            ("gpu.weights = 'shared'", false, "needs `device"),
            ("device = 'cuda'\ngpu.libraries = ['/tmp']", true, "the image brings the driver"),
            ("device = 'cuda'\ngpu.root = '/tmp'", true, "the image brings the driver"),
            ("device = 'cuda'\ngpu.root = '/tmp'", false, "simulated platform alone"),
            ("device = 'cuda'\ngpu.libraries = ['absent']", false, "cannot find absent"),
        ] {
            let error = config(lines).check_gpu(in_vm).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert!(config("device = 'cuda'").check_gpu(true).is_ok());
    }
}
