//! Finds the GPU that engines will use, its MIG instances, and the device nodes of each.

use std::{
    fs,
    path::{Path, PathBuf},
};

use nvml_wrapper::{
    Device,
    error::{NvmlError, nvml_sym, nvml_try},
};
use nvml_wrapper_sys::bindings::NVML_DEVICE_MIG_ENABLE;

use crate::{
    Error, Nvml,
    nvml::{failed, load},
};

/// One GPU. The driver stays awake while this lives, so engines start sooner.
pub struct Card {
    nvml: nvml_wrapper::Nvml,
    /// Where NVML was found. The rest of the driver lies beside it.
    pub folder: Option<PathBuf>,
    pub uuid: String,
    /// Whether the targets are MIG instances, each with memory and processors of its own.
    pub partitioned: bool,
    pub targets: Vec<Target>,
}

/// What CUDA can open: a whole GPU, or one instance.
pub struct Target {
    /// As `CUDA_VISIBLE_DEVICES` takes it.
    pub uuid: String,
    pub nodes: Vec<PathBuf>,
}

impl Card {
    /// Takes the first GPU unless one is named. `root` holds the driver's `dev` and `proc`.
    pub fn find(libraries: &[PathBuf], root: &Path, uuid: Option<&str>) -> Result<Self, Error> {
        let nvml = load(Nvml::library(libraries).as_os_str())?;
        let (device, uuid) = choose(&nvml, uuid)?;
        let minor = device.minor_number().map_err(failed("read the GPU's device number"))?;
        let nodes = ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", &format!("nvidia{minor}")];
        let nodes = nodes.map(|name| root.join("dev").join(name));
        if nodes[0].exists() && !nodes[1].exists() {
            return Err(Error::NoUnifiedMemory);
        }
        let partitioned = match device.mig_mode() {
            Err(NvmlError::NotSupported) => false,
            mode => mode.map_err(failed("read the MIG mode"))?.current == NVML_DEVICE_MIG_ENABLE,
        };
        let mut targets = Vec::new();
        if partitioned {
            for Instance { uuid, gi, ci } in instances(&nvml, &device)? {
                let own = [format!("gi{gi}"), format!("gi{gi}/ci{ci}")]
                    .map(|part| capability(root, &format!("gpu{minor}/{part}/access")));
                let nodes = nodes.iter().cloned().map(Ok).chain(own).collect::<Result<_, _>>()?;
                targets.push(Target { uuid, nodes });
            }
        } else {
            targets.push(Target { uuid: uuid.clone(), nodes: nodes.into() });
        }
        if targets.is_empty() {
            return Err(Error::NoInstances);
        }
        Ok(Self { nvml, folder: loaded_from(), uuid, partitioned, targets })
    }

    /// The ready state of confidential computing.
    pub fn is_ready(&self) -> Result<bool, Error> {
        let (device, _) = choose(&self.nvml, Some(&self.uuid))?;
        device.get_confidential_compute_state().map_err(failed("read the ready state"))
    }
}

fn loaded_from() -> Option<PathBuf> {
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    let line = maps.lines().find(|line| line.contains("/libnvidia-ml.so"))?;
    Some(Path::new(&line[line.find('/')?..]).parent()?.into())
}

fn choose<'a>(
    nvml: &'a nvml_wrapper::Nvml,
    wanted: Option<&str>,
) -> Result<(Device<'a>, String), Error> {
    for index in 0..nvml.device_count().map_err(failed("count the GPUs"))? {
        let device = match nvml.device_by_index(index) {
            // A container counts the GPUs that it was not given, too.
            Err(NvmlError::NoPermission) => continue,
            device => device.map_err(failed("find the GPU"))?,
        };
        let uuid = device.uuid().map_err(failed("read the GPU's UUID"))?;
        if wanted.is_none_or(|wanted| wanted.eq_ignore_ascii_case(&uuid)) {
            return Ok((device, uuid));
        }
    }
    Err(Error::NoGpu(wanted.unwrap_or("GPU").into()))
}

struct Instance {
    uuid: String,
    gi: u32,
    ci: u32,
}

/// One compute instance of each GPU instance. Two of the same would share their memory.
fn instances(nvml: &nvml_wrapper::Nvml, gpu: &Device) -> Result<Vec<Instance>, Error> {
    let (mut found, failed) = (Vec::<Instance>::new(), failed("list the MIG instances"));
    for index in 0..gpu.mig_device_count().map_err(&failed)? {
        let instance = match gpu.mig_device_by_index(index) {
            Err(NvmlError::NotFound) => continue,
            device => device.and_then(|device| describe(nvml, &device)).map_err(&failed)?,
        };
        if found.iter().all(|other| other.gi != instance.gi) {
            found.push(instance);
        }
    }
    Ok(found)
}

// The wrapper has neither call.
#[expect(unsafe_code)]
fn describe(nvml: &nvml_wrapper::Nvml, device: &Device) -> Result<Instance, NvmlError> {
    let gpu_instance = nvml_sym(nvml.lib().nvmlDeviceGetGpuInstanceId.as_ref())?;
    let compute_instance = nvml_sym(nvml.lib().nvmlDeviceGetComputeInstanceId.as_ref())?;
    let (mut gi, mut ci) = (0, 0);
    // SAFETY: `nvml` keeps the library loaded and the handle valid. Each call writes one number.
    unsafe {
        nvml_try(gpu_instance(device.handle(), &mut gi))?;
        nvml_try(compute_instance(device.handle(), &mut ci))?;
    }
    Ok(Instance { uuid: device.uuid()?, gi, ci })
}

/// The node whose holder may use an instance. The kernel's driver lists their numbers.
fn capability(root: &Path, name: &str) -> Result<PathBuf, Error> {
    let table = fs::read_to_string(root.join("proc/driver/nvidia-caps/mig-minors"));
    let minor = |line: &str| line.strip_prefix(name)?.trim().parse::<u32>().ok();
    let minor = table.ok().and_then(|table| table.lines().find_map(minor));
    let node = minor.map(|minor| root.join(format!("dev/nvidia-caps/nvidia-cap{minor}")));
    node.filter(|node| node.exists()).ok_or_else(|| Error::NoCapability(name.into()))
}
