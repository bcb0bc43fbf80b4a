//! The GPU flavour's volume: NVIDIA's open modules, firmware and libraries, under dm-verity.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anchorite_text::Hex;
use anyhow::{Context, Result, ensure};

use super::{
    kernel::Kernel,
    modules::Modules,
    pinned,
    verity::{self, Verity},
};
use crate::{
    inputs::{Input, Inputs, LIBRARIES},
    system::{file_name, files_under, read, run, sha256_file, write},
};

const CUBLAS: &str = "libcublasLt.so.13";
const OPENSSL: [&str; 3] = ["libcrypto.so.3", "libz.so.1", "libzstd.so.1"];

/// NVIDIA's files, which the user fetches because their licences are for the user to accept.
pub struct GpuFiles {
    /// A `.run` installer, or a tar archive.
    pub driver: PathBuf,
    pub driver_sha256: Hex<32>,
    /// The wheel that holds cuBLASLt.
    pub cublas: Option<PathBuf>,
    /// In place of the recipe's pin.
    pub cublas_sha256: Option<Hex<32>>,
}

pub struct Volume {
    pub driver_version: String,
    pub driver_sha256: Hex<32>,
    pub cublas_sha256: Hex<32>,
    pub verity: Verity,
}

impl GpuFiles {
    /// Returns the wheel and its hash. Nothing is unpacked or run before this has passed.
    pub(super) fn check(&self, inputs: &Inputs) -> Result<(&Path, Hex<32>)> {
        let pin = &inputs.recipe.gpu.cublas;
        let wheel = self.cublas.as_deref().with_context(|| {
            format!("give --cublas the wheel from `pip download --no-deps {}`", pin.requirement)
        })?;
        let wheel_sha256 = self.cublas_sha256.unwrap_or(pin.sha256);
        for (path, expected) in [(&*self.driver, self.driver_sha256), (wheel, wheel_sha256)] {
            let found = sha256_file(path)?;
            ensure!(
                found == expected,
                "{} has SHA-256 {found}, and not {expected}",
                path.display()
            );
        }
        Ok((wheel, wheel_sha256))
    }

    /// `work` is an empty folder.
    pub(super) fn assemble(
        &self,
        inputs: &Inputs,
        kernel: &Kernel,
        modules: &mut Modules,
        work: &Path,
        out: &Path,
    ) -> Result<Volume> {
        let ((wheel, cublas_sha256), recipe) = (self.check(inputs)?, &inputs.recipe.gpu);
        let driver = Driver::unpack(&self.driver, &work.join("driver"), recipe.oldest_driver)?;
        let (version, root) = (&driver.version, work.join("volume"));
        let put = |name: &str, bytes: Vec<u8>| write(&root.join(name), bytes, 0o644);

        for library in &recipe.libraries {
            let name = format!("{library}.so.{version}");
            put(&format!("lib/{name}"), read(driver.file(&name)?)?)?;
            // Each library's soname, under which the others ask for it.
            for link in ["so", if library == "libnvidia-nvvm" { "so.4" } else { "so.1" }] {
                symlink(&name, root.join(format!("lib/{library}.{link}")))?;
            }
        }
        // This is the firmware for Hopper and Blackwell too.
        let firmware = read(driver.file("gsp_ga10x.bin")?)?;
        put(&format!("firmware/nvidia/{version}/gsp_ga10x.bin"), firmware)?;
        let mut unzip = Command::new("unzip");
        unzip.arg("-p").arg(std::path::absolute(wheel)?).arg(format!("*/{CUBLAS}"));
        put(
            &format!("lib/{CUBLAS}"),
            run(&mut unzip)
                .with_context(|| format!("cannot take {CUBLAS} from {}", wheel.display()))?,
        )?;
        let runtime = work.join("runtime");
        inputs.unpack(&[Input::GpuRuntime], &runtime)?;
        for name in OPENSSL {
            put(&format!("lib/{name}"), read(&runtime.join(LIBRARIES).join(name))?)?;
        }

        let tools = inputs.tools(&[Input::Compiler, Input::GpuTools])?;
        (inputs.places.progress)(&format!("Compiling NVIDIA's modules {version}"));
        for module in driver.compile(kernel)? {
            modules.offer(module);
        }
        let names = recipe.modules.iter().map(String::as_str).chain(["nvidia", "nvidia_uvm"]);
        for (name, bytes) in modules.take(&names.collect::<Vec<_>>())? {
            put(&format!("modules/{name}"), bytes)?;
        }

        for file in files_under(&root)? {
            for folder in file.ancestors().skip(1).take_while(|folder| folder.starts_with(&root)) {
                fs::set_permissions(folder, fs::Permissions::from_mode(0o755))?;
            }
        }
        run(pinned(&tools, "mkfs.erofs")
            .args(["--quiet", "-b4096", "-T0", "-x-1", "--all-root", "-Uclear"])
            .args([out, &root]))?;
        let verity = verity::append_tree(out)?;
        fs::set_permissions(out, fs::Permissions::from_mode(0o644))?;
        Ok(Volume {
            driver_version: driver.version,
            driver_sha256: self.driver_sha256,
            cublas_sha256,
            verity,
        })
    }
}

struct Driver {
    version: String,
    /// Without the 32-bit libraries, which have the same names.
    files: Vec<PathBuf>,
}

impl Driver {
    fn unpack(archive: &Path, into: &Path, oldest: u32) -> Result<Self> {
        let archive = std::path::absolute(archive)?;
        if archive.extension().is_some_and(|end| end == "run") {
            run(Command::new("sh").arg(&archive).args(["--extract-only", "--target"]).arg(into))?;
        } else {
            fs::create_dir(into)?;
            run(Command::new("tar")
                .arg("-xf")
                .arg(&archive)
                .args(["--no-same-owner", "-C"])
                .arg(into))?;
        }
        let mut files = files_under(into)?;
        files.retain(|path| {
            let inside = path.strip_prefix(into).unwrap_or(path);
            !inside.iter().any(|part| part == "32" || part == "lib32")
        });
        let version = files.iter().find_map(|path| file_name(path).strip_prefix("libcuda.so."));
        let version = version.context("the driver archive holds no libcuda.so.VERSION")?.to_owned();
        let major = version.split('.').next().and_then(|major| major.parse::<u32>().ok());
        ensure!(
            major.is_some_and(|major| major >= oldest),
            "the archive holds driver {version}, and the image needs {oldest} or later"
        );
        Ok(Self { version, files })
    }

    fn file(&self, end: &str) -> Result<&Path> {
        let found = self.files.iter().find(|path| path.ends_with(end));
        found.map(PathBuf::as_path).with_context(|| format!("the driver archive holds no {end}"))
    }

    /// Only the open modules support confidential mode.
    fn compile(&self, kernel: &Kernel) -> Result<[PathBuf; 2]> {
        let source = self.file("kernel-open/Makefile")?.with_file_name("");
        let (source, headers) = (source.components().as_path(), kernel.headers());
        let renamed = [(source, "/nvidia"), (&headers, "/linux")]
            .map(|(from, to)| format!("-ffile-prefix-map={}={to}", from.display()));
        let release = kernel.release()?;
        run(kernel
            .make(source)?
            .args(["modules".into(), format!("KERNEL_UNAME={release}")])
            .args(["SYSSRC", "SYSOUT"].map(|key| format!("{key}={}", headers.display())))
            .args(["LD=x86_64-linux-gnu-ld", "OBJDUMP=x86_64-linux-gnu-objdump"])
            .arg(format!("KCPPFLAGS={}", renamed.join(" ")))
            .arg("NV_KERNEL_MODULES=nvidia nvidia-uvm")
            // A build id would be a hash of debugging data, which names this machine's folders.
            .arg("LDFLAGS_MODULE=--build-id=none --strip-debug")
            .envs([("NV_BUILD_USER", "anchorite"), ("NV_BUILD_HOST", "anchorite")]))
        .with_context(|| format!("driver {} does not compile for Linux {release}", self.version))?;
        Ok(["nvidia.ko", "nvidia-uvm.ko"].map(|name| source.join(name)))
    }
}
