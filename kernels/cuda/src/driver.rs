//! Calls into NVIDIA's libraries. cudarc gives the functions' types, but is not left to load them:
//! it tries `libcublasLt.so` in every folder first, and so would take an older toolkit's, or a stub.

use std::{ffi::CStr, io, ptr, sync::OnceLock};

use cudarc::{cublaslt::sys as lt, driver::sys as cu};

/// As `cublasLtGetVersion` counts.
const OLDEST_BLAS: usize = 130_000;

pub static DRIVER: Library = Library::new("NVIDIA's driver", "libcuda.so.1");
pub static BLAS: Library = Library::new("cuBLASLt", "libcublasLt.so.13");

/// `call!(cu::name(arguments))` or `call!(lt::name(arguments))`, in an `unsafe` block. An error
/// names the function and its status.
macro_rules! call {
    (@library cu) => { $crate::driver::DRIVER };
    (@library lt) => { $crate::driver::BLAS };
    (@infer $argument:expr) => { _ };
    ($library:ident :: $name:ident($($argument:expr),* $(,)?)) => {{
        let declared: unsafe fn($(call!(@infer $argument)),*) -> _ = $library::$name;
        match call!(@library $library).function(declared, stringify!($name)) {
            Ok(function) => $crate::driver::Status::check(function($($argument),*), stringify!($name)),
            Err(error) => Err(error),
        }
    }};
}
pub(crate) use call;

pub struct Library {
    title: &'static str,
    file: &'static str,
    loaded: OnceLock<Result<libloading::Library, libloading::Error>>,
}

impl Library {
    const fn new(title: &'static str, file: &'static str) -> Self {
        Self { title, file, loaded: OnceLock::new() }
    }

    /// # Safety
    /// The first argument must be cudarc's declaration of the function called `name`.
    pub unsafe fn function<F: Declaration>(&self, _: F, name: &str) -> io::Result<F::InC> {
        // SAFETY: this runs only the library's own initialisers.
        let loaded = self.loaded.get_or_init(|| unsafe { libloading::Library::new(self.file) });
        let library = loaded.as_ref().map_err(|_| {
            let cause = format!("CUDA needs {}, {}, which cannot be loaded", self.title, self.file);
            io::Error::new(io::ErrorKind::NotFound, cause)
        })?;
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        let function = unsafe { library.get::<F::InC>(name) }.map(|symbol| *symbol);
        function
            .map_err(|_| io::Error::other(format!("NVIDIA's libraries lack {name}: use CUDA 13")))
    }
}

/// A Rust function, and the C function with the same arguments.
pub trait Declaration {
    type InC: Copy;
}

macro_rules! declarations {
    ($($first:ident $($rest:ident)*)?) => {
        impl<R, $($first, $($rest),*)?> Declaration for unsafe fn($($first, $($rest),*)?) -> R {
            type InC = unsafe extern "C" fn($($first, $($rest),*)?) -> R;
        }
        $(declarations!($($rest)*);)?
    };
}
declarations!(A B C D E F G H I J K L M N O P);

pub trait Status {
    fn check(self, function: &str) -> io::Result<()>;
}

impl Status for cu::CUresult {
    fn check(self, function: &str) -> io::Result<()> {
        let (code, mut name) = (self as u32, ptr::null());
        if code == 0 {
            return Ok(());
        }
        let declared: unsafe fn(_, _) -> _ = cu::cuGetErrorName;
        // SAFETY: the driver gives a static C string or null.
        let name = unsafe {
            if let Ok(describe) = DRIVER.function(declared, "cuGetErrorName") {
                describe(self, &mut name);
            }
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let name = name.to_string_lossy();
        Err(io::Error::other(format!("CUDA's {function} failed with {name} ({code})")))
    }
}

impl Status for lt::cublasStatus_t {
    fn check(self, function: &str) -> io::Result<()> {
        match self as u32 {
            0 => Ok(()),
            code => Err(io::Error::other(format!("{function} failed with status {code}"))),
        }
    }
}

pub fn check_blas() -> io::Result<()> {
    let declared: unsafe fn() -> _ = lt::cublasLtGetVersion;
    // SAFETY: the function takes nothing.
    let version = unsafe { BLAS.function(declared, "cublasLtGetVersion")?() };
    if version < OLDEST_BLAS {
        let cause =
            format!("the cuBLASLt that was found is version {version}, and CUDA 13's is needed");
        return Err(io::Error::other(cause));
    }
    Ok(())
}
