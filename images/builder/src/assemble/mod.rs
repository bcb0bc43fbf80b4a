//! Puts the image together.

mod cpio;
mod describe;
mod firmware;
mod gpu;
mod kernel;
mod modules;
mod program;
mod tdx_firmware;
mod verity;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

pub use firmware::restrict as restrict_firmware;
pub use gpu::GpuFiles;

use self::{
    cpio::{Archive, Node},
    describe::Description,
    kernel::Kernel,
    modules::Modules,
    program::Program,
};
use crate::{
    CMDLINE, GPU_VOLUME, GPU_WORD, INITRD, KERNEL, REMOTE_WORD, SIMULATED_WORD, SNP_FIRMWARE,
    TDX_FIRMWARE, cloud,
    inputs::{Input, Inputs, LIBRARIES, LOADER},
    system::{make_folder, read, write},
};

/// The program links the first three. NVIDIA's libraries name the others.
const RUNTIME: [&str; 6] =
    ["libc.so.6", "libm.so.6", "libgcc_s.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1"];

pub struct Flavour {
    /// The guest makes simulated evidence, and never asks the hardware.
    pub simulated: bool,
    /// For Google Cloud's TDX machines, whose firmware boots a disk.
    pub gcp: bool,
    pub gpu: Option<GpuFiles>,
    /// In place of one built from the source.
    pub program: Option<PathBuf>,
}

impl Inputs {
    /// `out` must be new or empty.
    pub fn build(&self, flavour: &Flavour, out: &Path) -> Result<()> {
        make_folder(out, |out| self.build_into(flavour, out))
    }

    fn build_into(&self, flavour: &Flavour, out: &Path) -> Result<()> {
        let (mut shipped, mut tools) =
            (vec![Input::Kernel, Input::Runtime], kernel::TOOLS.to_vec());
        shipped.extend((!flavour.gcp).then_some(Input::Firmware));
        let prebuilt = flavour.program.as_deref().map(Program::prebuilt).transpose()?;
        if let Some(gpu) = &flavour.gpu {
            gpu.check(self)?;
            shipped.push(Input::GpuRuntime);
            tools.push(Input::GpuTools);
        }
        self.fetch(&[&shipped[..], &tools].concat())?;
        let program = prebuilt.map_or_else(|| Program::build(self, flavour), Ok)?;
        let kernel = Kernel::build(self).context("cannot build the kernel")?;

        let work = tempfile::tempdir_in(&self.places.cache).context("cannot write in the cache")?;
        let root = work.path().join("debian");
        self.unpack(&[Input::Runtime], &root)?;
        write(&out.join("kernel.config"), read(&kernel.config())?, 0o644)?;

        let mut initrd = userland(&root, &program)?;
        let mut modules = Modules::in_folder(&kernel.modules())?;
        let (mut cmdline, mut wanted) = (self.recipe.cmdline.clone(), self.recipe.modules.clone());
        if flavour.gcp {
            cmdline += &format!(" {} {REMOTE_WORD}", self.recipe.gcp.cmdline);
            wanted.extend_from_slice(&self.recipe.gcp.modules);
        }
        if flavour.simulated {
            cmdline += &format!(" {SIMULATED_WORD}");
        }
        if flavour.gpu.is_some() {
            wanted.extend_from_slice(&self.recipe.gpu.volume_modules);
        }
        for (name, bytes) in modules.take(&wanted)? {
            initrd.add(&format!("modules/{name}"), Node::File(bytes));
        }
        let volume_file = if flavour.gcp { work.path() } else { out }.join(GPU_VOLUME);
        let assemble =
            |gpu: &GpuFiles| gpu.assemble(self, &kernel, &mut modules, work.path(), &volume_file);
        let volume = flavour.gpu.as_ref().map(assemble).transpose()?;
        if let Some(verity) = volume.as_ref().map(|volume| &volume.verity) {
            cmdline += &format!(" {GPU_WORD}{}:{}", verity.root_hash, verity.data_blocks);
            initrd.add("gpu", Node::Folder);
            // The kernel and the dynamic loader look in these places by themselves.
            initrd.add("lib/firmware", Node::Link("/gpu/firmware"));
            initrd.add("usr/lib", Node::Link("/gpu/lib"));
        }
        let (vmlinuz, initrd) = (read(&kernel.image())?, initrd.to_bytes()?);
        if flavour.gcp {
            cloud::assemble(
                out,
                vmlinuz,
                &initrd,
                &cmdline,
                volume.as_ref().map(|_| &*volume_file),
            )?;
        } else {
            self.add_firmware(&work.path().join("firmware"), out)?;
            write(&out.join(KERNEL), vmlinuz, 0o644)?;
            write(&out.join(INITRD), initrd, 0o644)?;
            write(&out.join(CMDLINE), cmdline, 0o644)?;
        }

        let description = Description {
            inputs: self,
            shipped: &shipped,
            tools: &tools,
            kernel: &kernel,
            program: &program,
            volume: volume.as_ref(),
            flavour,
        };
        description.write(out)
    }

    fn add_firmware(&self, root: &Path, out: &Path) -> Result<()> {
        self.unpack(&[Input::Firmware], root)?;
        // Of Debian's builds, only this one refuses a kernel that differs from the measured one.
        let amd_sev = firmware::restrict(read(&root.join("usr/share/ovmf/OVMF.amdsev.fd"))?);
        let amd_sev = amd_sev.context("cannot restrict the AmdSev firmware")?;
        write(&out.join(SNP_FIRMWARE), amd_sev, 0o644)?;
        let intel_tdx = tdx_firmware::prepare(
            read(&root.join("usr/share/ovmf/OVMF.inteltdx.ms.fd"))?,
            &read(&root.join("usr/share/OVMF/OVMF_VARS_4M.fd"))?,
        );
        let intel_tdx = intel_tdx.context("cannot use the IntelTdx firmware")?;
        write(&out.join(TDX_FIRMWARE), intel_tdx, 0o644)
    }
}

/// A program from a folder of tools, which finds the others there first.
fn pinned(tools: &Path, program: &str) -> Command {
    let mut command = Command::new(tools.join("usr/bin").join(program));
    command.env_clear().env("PATH", format!("{}/usr/bin:/usr/bin:/bin", tools.display()));
    command
}

/// One program and its C library. There is no shell.
fn userland(root: &Path, program: &Program) -> Result<Archive> {
    let mut initrd = Archive::default();
    let library = |name| read(&root.join(LIBRARIES).join(name)).map(Node::Program);
    initrd.add("init", Node::Program(program.bytes.clone()));
    initrd.add(&format!("lib64/{LOADER}"), library(LOADER)?);
    for name in RUNTIME {
        initrd.add(&format!("lib/x86_64-linux-gnu/{name}"), library(name)?);
    }
    initrd.add("dev/console", Node::Console);
    initrd.add("proc", Node::Folder);
    initrd.add("sys", Node::Folder);
    Ok(initrd)
}
