//! Matrix products by cuBLASLt: BF16 in, and f32 for the sums and the result.
//!
//! cuBLASLt counts in columns, so it sees each of our matrices transposed. Our
//! `operand * weights^T` is therefore its `weights^T * operand`.

use std::{collections::BTreeMap, ffi::c_void, io, mem, ptr, sync::Arc};

use anchorite_model::{format::PANEL, layout::Matrix};
use cudarc::cublaslt::sys::{self as lt, cudaDataType_t as Type};

use crate::{
    Gpu,
    driver::{self, call},
    stream::{Span, Stream},
};

/// What NVIDIA recommends for Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;
/// `CUBLAS_OP_T`.
const TRANSPOSED: i32 = 1;

pub struct Blas {
    stream: Arc<Stream>,
    workspace: Span,
    algorithms: BTreeMap<[usize; 3], lt::cublasLtMatmulAlgo_t>,
    preference: Owned<lt::cublasLtMatmulPreferenceOpaque_t>,
    operation: Owned<lt::cublasLtMatmulDescOpaque_t>,
    handle: Owned<lt::cublasLtContext>,
}

/// Device addresses, each aligned to 256 bytes.
pub struct Operands {
    pub weights: u64,
    pub operand: u64,
    pub product: u64,
}

impl Blas {
    pub fn new(stream: Arc<Stream>, workspace: Span) -> io::Result<Self> {
        driver::check_blas()?;
        let (gpu, compute) = (&stream.gpu, lt::cublasComputeType_t::CUBLAS_COMPUTE_32F);
        let (transposed, workspace_bytes) = (TRANSPOSED, workspace.bytes as u64);
        // SAFETY: each object has its own destructor, and each attribute its documented type.
        unsafe {
            let handle = Owned::new(
                gpu,
                |out| call!(lt::cublasLtCreate(out)),
                |handle| call!(lt::cublasLtDestroy(handle)),
            )?;
            let operation = Owned::new(
                gpu,
                |out| call!(lt::cublasLtMatmulDescCreate(out, compute, Type::CUDA_R_32F)),
                |operation| call!(lt::cublasLtMatmulDescDestroy(operation)),
            )?;
            call!(lt::cublasLtMatmulDescSetAttribute(
                operation.raw,
                lt::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA,
                (&raw const transposed).cast(),
                size_of_val(&transposed),
            ))?;
            let preference = Owned::new(
                gpu,
                |out| call!(lt::cublasLtMatmulPreferenceCreate(out)),
                |preference| call!(lt::cublasLtMatmulPreferenceDestroy(preference)),
            )?;
            call!(lt::cublasLtMatmulPreferenceSetAttribute(
                preference.raw,
                lt::cublasLtMatmulPreferenceAttributes_t::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                (&raw const workspace_bytes).cast(),
                size_of_val(&workspace_bytes),
            ))?;
            let algorithms = BTreeMap::new();
            Ok(Self { stream, workspace, algorithms, preference, operation, handle })
        }
    }

    /// Multiplies `rows` rows. The product's rows are padded to whole panels, as the weights are.
    /// The first product of a shape chooses its algorithm, which a stream in capture does not allow.
    pub fn multiply(&mut self, matrix: &Matrix, rows: usize, at: Operands) -> io::Result<()> {
        let shape @ [m, n, k] = [matrix.panels() * PANEL, rows, matrix.columns];
        let weights = self.layout(Type::CUDA_R_16BF, k, m)?;
        let operand = self.layout(Type::CUDA_R_16BF, k, n)?;
        let product = self.layout(Type::CUDA_R_32F, m, n)?;
        if !self.algorithms.contains_key(&shape) {
            // SAFETY: the result is plain data, for which zeros are valid, and one is asked for.
            let (best, found) = unsafe {
                let (mut best, mut found) = (mem::zeroed(), 0);
                call!(lt::cublasLtMatmulAlgoGetHeuristic(
                    self.handle.raw,
                    self.operation.raw,
                    weights.raw,
                    operand.raw,
                    product.raw,
                    product.raw,
                    self.preference.raw,
                    1,
                    &mut best,
                    &mut found,
                ))?;
                (best, found)
            };
            if found == 0 {
                return Err(io::Error::other(format!(
                    "cuBLASLt cannot multiply {m}x{k} by {k}x{n}"
                )));
            }
            self.algorithms.insert(shape, best.algo);
        }
        let (one, zero) = (1f32, 0f32);
        let on_device = |address: u64| ptr::without_provenance_mut::<c_void>(address as usize);
        // SAFETY: the host memory that it is given is only read, and only during the call.
        unsafe {
            call!(lt::cublasLtMatmul(
                self.handle.raw,
                self.operation.raw,
                (&raw const one).cast(),
                on_device(at.weights),
                weights.raw,
                on_device(at.operand),
                operand.raw,
                (&raw const zero).cast(),
                on_device(at.product),
                product.raw,
                on_device(at.product),
                product.raw,
                &self.algorithms[&shape],
                on_device(self.workspace.address),
                self.workspace.bytes,
                self.stream.handle()?.cast(),
            ))
        }
    }

    fn layout(
        &self,
        kind: Type,
        rows: usize,
        columns: usize,
    ) -> io::Result<Owned<lt::cublasLtMatrixLayoutOpaque_t>> {
        let (rows, columns) = (rows as u64, columns as u64);
        // SAFETY: the destructor is the layout's own.
        unsafe {
            Owned::new(
                &self.stream.gpu,
                |out| call!(lt::cublasLtMatrixLayoutCreate(out, kind, rows, columns, rows as i64)),
                |layout| call!(lt::cublasLtMatrixLayoutDestroy(layout)),
            )
        }
    }
}

struct Owned<T> {
    gpu: Gpu,
    raw: *mut T,
    destroy: fn(*mut T) -> io::Result<()>,
}

// SAFETY: cuBLASLt's objects belong to no thread.
unsafe impl<T> Send for Owned<T> {}

impl<T> Owned<T> {
    fn new(
        gpu: &Gpu,
        create: impl FnOnce(&mut *mut T) -> io::Result<()>,
        destroy: fn(*mut T) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut raw = ptr::null_mut();
        gpu.bind()?;
        create(&mut raw)?;
        Ok(Self { gpu: gpu.clone(), raw, destroy })
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        self.gpu.release(|| (self.destroy)(self.raw));
    }
}
