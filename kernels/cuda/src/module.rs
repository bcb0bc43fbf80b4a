//! The compiled kernels, which `compile.py` makes from `device/`.

use std::{ffi::CString, io, ptr, sync::Arc};

use cudarc::driver::sys as cu;

use crate::abi::{EngineParams, OpParams};
use crate::driver::call;
use crate::stream::Stream;

/// The driver reads it as an ELF file, in place.
#[repr(C, align(16))]
struct Aligned<T: ?Sized>(T);

static CUBIN: &Aligned<[u8]> = &Aligned(*include_bytes!("../sm_90.cubin"));

pub struct Module {
    stream: Arc<Stream>,
    handle: cu::CUmodule,
}

// SAFETY: a module belongs to no thread.
unsafe impl Send for Module {}

impl Module {
    pub fn load(stream: Arc<Stream>) -> io::Result<Self> {
        stream.gpu.bind()?;
        let mut handle = ptr::null_mut();
        // SAFETY: the image is a whole cubin, and is static.
        unsafe { call!(cu::cuModuleLoadData(&mut handle, CUBIN.0.as_ptr().cast())) }?;
        Ok(Self { stream, handle })
    }

    pub fn launch(
        &self,
        name: &str,
        blocks: [usize; 2],
        threads: usize,
        mut engine: EngineParams,
        mut op: OpParams,
    ) -> io::Result<()> {
        let ([x, y], threads) = (blocks.map(|count| count as u32), threads as u32);
        let (name, stream) = (CString::new(name)?, self.stream.handle()?);
        let (mut function, extra) = (ptr::null_mut(), ptr::null_mut());
        let mut arguments = [(&raw mut engine).cast(), (&raw mut op).cast()];
        let arguments = arguments.as_mut_ptr();
        // SAFETY: every kernel takes an `EngineParams` and a `OpParams`, which the launch copies.
        unsafe {
            call!(cu::cuModuleGetFunction(&mut function, self.handle, name.as_ptr()))?;
            call!(cu::cuLaunchKernel(function, x, y, 1, threads, 1, 1, 0, stream, arguments, extra))
        }
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: the module is ours, and is unloaded once.
        self.stream.gpu.release(|| unsafe { call!(cu::cuModuleUnload(self.handle)) });
    }
}

#[cfg(feature = "testing")]
impl crate::Gpu {
    /// Has a kernel read a null pointer, which ruins the context. The error is that fault.
    pub fn provoke_fault(&self) -> io::Result<()> {
        let module = Module::load(Arc::new(Stream::new(self)?))?;
        module.launch("embed", [1, 1], 32, EngineParams::default(), OpParams::default())?;
        module.stream.wait()
    }
}
