//! Device memory, and the queue of work on it.

use std::{io, ptr};

use cudarc::driver::sys as cu;

use crate::{Gpu, driver::call};

/// A range of device memory. The host never follows its address, so a stale one can only fault
/// the context.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: u64,
    pub bytes: usize,
}

impl Span {
    pub fn part(self, offset: usize, bytes: usize) -> io::Result<Self> {
        if offset > self.bytes || bytes > self.bytes - offset {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "outside a GPU buffer"));
        }
        Ok(Self { address: self.address + offset as u64, bytes })
    }
}

pub struct Buffer {
    gpu: Gpu,
    pub span: Span,
}

impl Buffer {
    /// Aligned to 256 bytes, and not zeroed.
    pub fn new(gpu: &Gpu, what: &str, bytes: usize) -> io::Result<Self> {
        gpu.bind()?;
        let mut address = 0;
        // SAFETY: it writes only to this local.
        unsafe { call!(cu::cuMemAlloc_v2(&mut address, bytes.max(1))) }.map_err(|cause| {
            let size = bytes.div_ceil(1 << 20);
            io::Error::other(format!("cannot allocate {size} MiB on the GPU for {what}: {cause}"))
        })?;
        Ok(Self { gpu: gpu.clone(), span: Span { address, bytes } })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the allocation is ours, and is freed once.
        self.gpu.release(|| unsafe { call!(cu::cuMemFree_v2(self.span.address)) });
    }
}

pub struct Stream {
    pub gpu: Gpu,
    handle: cu::CUstream,
}

// SAFETY: the driver lets any thread use a stream.
unsafe impl Send for Stream {}
// SAFETY: as above.
unsafe impl Sync for Stream {}

impl Stream {
    pub fn new(gpu: &Gpu) -> io::Result<Self> {
        gpu.bind()?;
        let (mut handle, flags) = (ptr::null_mut(), cu::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: it writes only to this local.
        unsafe { call!(cu::cuStreamCreate(&mut handle, flags as u32)) }?;
        Ok(Self { gpu: gpu.clone(), handle })
    }

    /// Binds the context to this thread, and returns the stream for a call into the driver.
    pub fn handle(&self) -> io::Result<cu::CUstream> {
        self.gpu.bind().map(|()| self.handle)
    }

    pub fn wait(&self) -> io::Result<()> {
        // SAFETY: the stream is live.
        unsafe { call!(cu::cuStreamSynchronize(self.handle()?)) }
    }

    /// # Safety
    /// `bytes` stay as they are until the stream has been waited for, or has failed.
    pub unsafe fn start_upload(&self, to: Span, bytes: &[u8]) -> io::Result<()> {
        let (to, from) = (to.part(0, bytes.len())?, bytes.as_ptr().cast());
        // SAFETY: it reads only `bytes`, which the caller keeps.
        unsafe { call!(cu::cuMemcpyHtoDAsync_v2(to.address, from, to.bytes, self.handle()?)) }
    }

    pub fn upload(&self, to: Span, bytes: &[u8]) -> io::Result<()> {
        // SAFETY: the wait follows.
        unsafe { self.start_upload(to, bytes) }?;
        self.wait()
    }

    /// Waits for all earlier work, and then fills `bytes`.
    pub fn download(&self, from: Span, bytes: &mut [u8]) -> io::Result<()> {
        // A copy to ordinary memory would wait too, but inside the driver and perhaps spinning.
        self.wait()?;
        if bytes.is_empty() {
            return Ok(());
        }
        let (from, to) = (from.part(0, bytes.len())?, bytes.as_mut_ptr().cast());
        // SAFETY: it writes only to `bytes`, which stay borrowed until the wait is over.
        unsafe { call!(cu::cuMemcpyDtoHAsync_v2(to, from.address, from.bytes, self.handle()?)) }?;
        self.wait()
    }

    /// As `download`.
    pub fn words(&self, from: Span) -> io::Result<Vec<u32>> {
        let mut words = vec![0; from.bytes / 4];
        self.download(from, bytemuck::cast_slice_mut(&mut words)).map(|()| words)
    }

    pub fn copy(&self, to: Span, from: Span) -> io::Result<()> {
        let to = to.part(0, from.bytes)?.address;
        // SAFETY: it touches no host memory.
        unsafe { call!(cu::cuMemcpyDtoDAsync_v2(to, from.address, from.bytes, self.handle()?)) }
    }

    pub fn zero(&self, span: Span) -> io::Result<()> {
        if span.bytes == 0 {
            return Ok(());
        }
        // SAFETY: it touches no host memory.
        unsafe { call!(cu::cuMemsetD8Async(span.address, 0, span.bytes, self.handle()?)) }
    }

    /// Records what `work` puts on the stream, without running it.
    pub fn capture(&self, work: impl FnOnce() -> io::Result<()>) -> io::Result<Graph> {
        let (stream, mut recorded, mut handle) = (self.handle()?, ptr::null_mut(), ptr::null_mut());
        // Relaxed, so that no bookkeeping call inside cuBLASLt can void the capture.
        let mode = cu::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the stream is live.
        unsafe { call!(cu::cuStreamBeginCapture_v2(stream, mode)) }?;
        let worked = work();
        // SAFETY: these write only to the locals. An instance does not need its recording.
        unsafe {
            worked.and(call!(cu::cuStreamEndCapture(stream, &mut recorded)))?;
            let made = call!(cu::cuGraphInstantiateWithFlags(&mut handle, recorded, 0));
            made.and(call!(cu::cuGraphDestroy(recorded)))?;
        }
        let graph = Graph { gpu: self.gpu.clone(), handle };
        // SAFETY: both are live. Otherwise the first launch would allocate.
        unsafe { call!(cu::cuGraphUpload(handle, stream)) }?;
        Ok(graph)
    }

    pub fn launch(&self, graph: &Graph) -> io::Result<()> {
        // SAFETY: both are live, and our graphs touch no host memory.
        unsafe { call!(cu::cuGraphLaunch(graph.handle, self.handle()?)) }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: the stream is ours, and is destroyed once.
        self.gpu.release(|| unsafe { call!(cu::cuStreamDestroy_v2(self.handle)) });
    }
}

pub struct Graph {
    gpu: Gpu,
    handle: cu::CUgraphExec,
}

// SAFETY: a graph may move between threads, as long as one uses it at a time.
unsafe impl Send for Graph {}
// SAFETY: a shared graph can only be launched, and one thread at a time launches on an engine's stream.
unsafe impl Sync for Graph {}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and is destroyed once.
        self.gpu.release(|| unsafe { call!(cu::cuGraphExecDestroy(self.handle)) });
    }
}
