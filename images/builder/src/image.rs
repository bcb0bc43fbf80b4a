//! A built image. Everything comes from the files that boot, and nothing from the manifest.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anchorite_text::Hex;
use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::SHA384;

use crate::{
    CMDLINE, GPU_WORD, INITRD, KERNEL, SIMULATED_WORD, SNP_FIRMWARE, TDX_FIRMWARE, UKI, VcpuType,
    measure::{
        authenticode,
        snp::{SnpFirmware, hashes_table},
        tdx,
    },
    system::{hash_file, sha256_file},
};

/// The kernel cuts the command line at 2048 bytes, and the firmware adds to it.
const MAX_CMDLINE_BYTES: usize = 2000;
const MAX_PARSED_BYTES: u64 = 256 << 20;

pub struct Image {
    folder: PathBuf,
    cmdline: String,
    /// With the hashes table. They are the same for every shape, and slow to make.
    snp: OnceLock<(SnpFirmware, Vec<u8>)>,
}

/// The TDX registers that do not depend on the host.
pub struct TdxRegisters {
    pub mrtd: Hex<48>,
    pub rtmr1: Hex<48>,
    pub rtmr2: Hex<48>,
    pub kernel_authenticode: Hex<48>,
}

impl Image {
    pub fn open(folder: &Path) -> Result<Self> {
        ensure!(
            !folder.join(UKI).exists(),
            "{} is a cloud's image, which only the cloud starts",
            folder.display()
        );
        for name in [SNP_FIRMWARE, TDX_FIRMWARE, KERNEL, INITRD, CMDLINE] {
            let is_there = folder.join(name).is_file();
            ensure!(is_there, "{} is not an image: it has no file {name}", folder.display());
        }
        let cmdline = parse(&folder.join(CMDLINE), |bytes| {
            // Launchers and measuring tools differ on what they do with a final newline.
            let is_plain = bytes.iter().all(|byte| (b' '..=b'~').contains(byte));
            ensure!(is_plain, "it must be printable ASCII, without a newline at its end");
            let fits = (1..=MAX_CMDLINE_BYTES).contains(&bytes.len());
            ensure!(fits, "it must hold from 1 to {MAX_CMDLINE_BYTES} bytes");
            Ok(String::from_utf8_lossy(bytes).into_owned())
        })?;
        Ok(Self { folder: folder.into(), cmdline, snp: OnceLock::new() })
    }

    /// `name` is one such as [`KERNEL`].
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    pub fn cmdline(&self) -> &str {
        &self.cmdline
    }

    pub fn is_simulated(&self) -> bool {
        self.cmdline.split(' ').any(|word| word == SIMULATED_WORD)
    }

    /// Whether it was built as commit 408b9cb built images, with Debian's kernel and generic firmware.
    pub fn is_open_to_its_host(&self) -> bool {
        self.cmdline.contains("initcall_blacklist=acpi_init")
    }

    pub fn has_gpu(&self) -> bool {
        self.cmdline.split(' ').any(|word| word.starts_with(GPU_WORD))
    }

    pub fn snp_measurement(&self, vcpus: u32, vcpu_type: VcpuType) -> Result<Hex<48>> {
        let (firmware, table) = self.snp()?;
        firmware.launch_digest(table, vcpus, vcpu_type)
    }

    /// The guest address and bytes of the table that QEMU writes under SEV-SNP.
    /// An emulator that puts them there can boot the same firmware.
    pub fn snp_hashes_table(&self) -> Result<(u64, Vec<u8>)> {
        let (firmware, table) = self.snp()?;
        Ok((firmware.hashes_address as u64, table.clone()))
    }

    fn snp(&self) -> Result<&(SnpFirmware, Vec<u8>)> {
        if let Some(made) = self.snp.get() {
            return Ok(made);
        }
        let firmware = parse(&self.path(SNP_FIRMWARE), SnpFirmware::parse)?;
        let (kernel, initrd) = (sha256_file(&self.path(KERNEL))?, sha256_file(&self.path(INITRD))?);
        Ok(self.snp.get_or_init(|| (firmware, hashes_table(kernel, initrd, &self.cmdline))))
    }

    pub fn tdx_registers(&self) -> Result<TdxRegisters> {
        let kernel_authenticode = parse(&self.path(KERNEL), authenticode)?;
        let initrd = hash_file(&SHA384, &self.path(INITRD))?;
        Ok(TdxRegisters {
            mrtd: parse(&self.path(TDX_FIRMWARE), tdx::mrtd)?,
            rtmr1: tdx::rtmr1(kernel_authenticode),
            rtmr2: tdx::rtmr2(tdx::load_options(&self.cmdline), initrd),
            kernel_authenticode,
        })
    }
}

pub(crate) fn parse<T>(path: &Path, parser: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let parse = || {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_PARSED_BYTES + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_PARSED_BYTES, "it is larger than 256 MiB");
        parser(&bytes)
    };
    parse().with_context(|| format!("cannot use {}", path.display()))
}
