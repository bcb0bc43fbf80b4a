//! The image of a rented VM: one unified kernel image, on a disk that the cloud's firmware boots.

mod gpt;
mod pack;
mod uki;

use std::{
    fs::File,
    io::{Cursor, Write},
    os::unix::fs::FileExt,
    path::Path,
};

use anchorite_text::Hex;
use anyhow::{Context, Result};
use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};
pub use pack::pack_secret_disk;

use crate::{
    DISK, GPU_DISK, GPU_WORD, SIMULATED_WORD, UKI,
    measure::{authenticode, sha384, tdx},
    system::write,
};

/// Writes the files of a cloud's image into `out`.
pub(crate) fn assemble(
    out: &Path,
    kernel: Vec<u8>,
    initrd: &[u8],
    cmdline: &str,
    gpu_volume: Option<&Path>,
) -> Result<()> {
    let uki = uki::unify(kernel, cmdline, initrd).context("cannot add to the kernel's sections")?;
    write(&out.join(UKI), &uki, 0o644)?;
    let partition = system_partition(&uki).context("cannot make the system partition")?;
    pack::pack(&out.join(DISK), 0o644, |disk| {
        disk.write_all_at(&partition, gpt::PARTITION.start)?;
        gpt::write(disk)
    })?;
    gpu_volume.map_or(Ok(()), |volume| {
        pack::pack(&out.join(GPU_DISK), 0o644, |mut disk| {
            std::io::copy(&mut File::open(volume)?, &mut disk).map(drop)
        })
    })
}

/// Firmware starts this one path without a boot entry. No date or serial number varies.
fn system_partition(uki: &[u8]) -> Result<Vec<u8>> {
    let mut bytes = Cursor::new(vec![0; (gpt::PARTITION.end - gpt::PARTITION.start) as usize]);
    fatfs::format_volume(
        &mut bytes,
        FormatVolumeOptions::new().fat_type(FatType::Fat32).bytes_per_cluster(1024),
    )?;
    bytes.set_position(0);
    let volume = FileSystem::new(&mut bytes, FsOptions::new())?;
    volume
        .root_dir()
        .create_dir("EFI")?
        .create_dir("BOOT")?
        .create_file("BOOTX64.EFI")?
        .write_all(uki)?;
    volume.unmount()?;
    Ok(bytes.into_inner())
}

/// What a cloud's image will measure. It all follows from the unified kernel image, since the
/// partition table never changes.
pub struct CloudImage {
    pub rtmr1: Hex<48>,
    pub rtmr2: Hex<48>,
    pub authenticode: Hex<48>,
    pub simulated: bool,
    pub gpu: bool,
}

impl CloudImage {
    /// `None` if the folder holds no such image.
    pub fn open(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(UKI);
        path.is_file().then(|| crate::image::parse(&path, Self::of)).transpose()
    }

    pub fn of(uki: &[u8]) -> Result<Self> {
        let (authenticode, (options, initrd)) = (authenticode(uki)?, uki::parts(uki)?);
        let cmdline = String::from_iter(options.iter().step_by(2).map(|&byte| char::from(byte)));
        Ok(Self {
            rtmr1: tdx::rtmr1_from_disk(sha384(&gpt::event()), &[authenticode]),
            rtmr2: tdx::rtmr2(sha384(options), sha384(initrd)),
            authenticode,
            simulated: cmdline.contains(SIMULATED_WORD),
            gpu: cmdline.contains(GPU_WORD),
        })
    }
}
