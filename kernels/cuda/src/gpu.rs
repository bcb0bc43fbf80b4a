//! The device, and this process's context on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{ffi::CStr, io, ptr};

use cudarc::driver::sys::{self as cu, CUdevice_attribute as Attribute};

use crate::driver::call;

/// As `cuDriverGetVersion` counts. An older driver cannot load the kernels.
const OLDEST_DRIVER: i32 = 13_000;

/// In bytes.
#[derive(Debug, Clone, Copy)]
pub struct Memory {
    pub free: u64,
    pub total: u64,
}

#[derive(Clone)]
pub struct Gpu(Arc<Context>);

struct Context {
    device: cu::CUdevice,
    handle: cu::CUcontext,
    uuid: String,
    name: String,
    multiprocessors: usize,
    abandoned: AtomicBool,
}

// SAFETY: the driver lets any thread use a context.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Gpu {
    /// Opens the first device that `CUDA_VISIBLE_DEVICES` leaves visible.
    pub fn open() -> io::Result<Self> {
        let (mut version, mut device, mut name) = (0, 0, [0u8; 256]);
        // SAFETY: each call writes only to the local that it is given, and within its size.
        unsafe {
            call!(cu::cuInit(0))?;
            call!(cu::cuDriverGetVersion(&mut version))?;
            call!(cu::cuDeviceGet(&mut device, 0))?;
            call!(cu::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        }
        if version < OLDEST_DRIVER {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            let cause = format!("NVIDIA's driver offers CUDA {major}.{minor}, and 13.0 is needed");
            return Err(io::Error::other(cause));
        }
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into();
        let major = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        if (major, minor) != (9, 0) {
            return Err(io::Error::other(format!(
                "the GPU ({name}) is sm_{major}{minor}, and the kernels need sm_90: an H100 or H200"
            )));
        }
        let multiprocessors =
            attribute(device, Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?.max(1);
        let (mut uuid, mut handle) = (cu::CUuuid { bytes: [0; 16] }, ptr::null_mut());
        // A waiting engine sleeps, rather than taking a core from the cells.
        let flags = cu::CUctx_flags::CU_CTX_SCHED_BLOCKING_SYNC as u32;
        // SAFETY: as above. The primary context is the one that cuBLASLt expects.
        unsafe {
            call!(cu::cuDeviceGetUuid_v2(&mut uuid, device))?;
            call!(cu::cuDevicePrimaryCtxSetFlags_v2(device, flags))?;
            call!(cu::cuDevicePrimaryCtxRetain(&mut handle, device))?;
        }
        let hex = uuid.bytes.map(|byte| format!("{byte:02x}"));
        let uuid = [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex[part].concat()).join("-");
        let abandoned = AtomicBool::new(false);
        Ok(Self(Arc::new(Context { device, handle, uuid, name, multiprocessors, abandoned })))
    }

    /// Without NVML's `GPU-` or `MIG-`. A MIG instance has one of its own.
    pub fn uuid(&self) -> &str {
        &self.0.uuid
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn memory(&self) -> io::Result<Memory> {
        self.bind()?;
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes only to these locals.
        unsafe { call!(cu::cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok(Memory { free: free as u64, total: total as u64 })
    }

    /// Lets a profiler that was told to wait begin.
    #[cfg(feature = "testing")]
    pub fn start_profiler(&self) -> io::Result<()> {
        self.bind()?;
        // SAFETY: it takes nothing.
        unsafe { call!(cu::cuProfilerStart()) }
    }

    pub(crate) fn device(&self) -> cu::CUdevice {
        self.0.device
    }

    pub(crate) fn multiprocessors(&self) -> usize {
        self.0.multiprocessors
    }

    /// Directs this thread's calls to the context.
    pub(crate) fn bind(&self) -> io::Result<()> {
        if self.0.abandoned.load(Relaxed) {
            return Err(io::Error::other("the GPU has failed"));
        }
        // SAFETY: the context is retained.
        unsafe { call!(cu::cuCtxSetCurrent(self.0.handle)) }
    }

    /// Makes every later call fail, and leaves all freeing to the end of the process: with the
    /// device hung, it would never return.
    pub(crate) fn abandon(&self) {
        self.0.abandoned.store(true, Relaxed);
    }

    /// For `drop`, which can do nothing about a failure.
    pub(crate) fn release(&self, free: impl FnOnce() -> io::Result<()>) {
        let _ = self.bind().and_then(|()| free());
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.abandoned.load(Relaxed) {
            // SAFETY: all that lives in the context holds a `Gpu`, and so is gone.
            let _ = unsafe { call!(cu::cuDevicePrimaryCtxRelease_v2(self.device)) };
        }
    }
}

fn attribute(device: cu::CUdevice, attribute: Attribute) -> io::Result<usize> {
    let mut value = 0;
    // SAFETY: it writes only to this local.
    unsafe { call!(cu::cuDeviceGetAttribute(&mut value, attribute, device)) }?;
    Ok(value as usize)
}
