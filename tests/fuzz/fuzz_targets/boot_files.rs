//! The firmware's tables and volumes, and the kernel's PE headers and command line.
#![no_main]

use anchorite_image::{
    VcpuType,
    measure::{authenticode, snp::SnpFirmware, tdx},
};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = authenticode(bytes);
    let _ = anchorite_image::CloudImage::of(bytes);
    let _ = anchorite_image::restrict_firmware(bytes.into());
    let _ = anchorite_init::CommandLine::parse(&String::from_utf8_lossy(bytes));
    // A firmware file is whole pages, and is read from its end.
    let firmware = [&vec![0; bytes.len().next_multiple_of(4096) - bytes.len()], bytes].concat();
    let _ = tdx::mrtd(&firmware);
    if let Ok(firmware) = SnpFirmware::parse(&firmware) {
        let _ = firmware.launch_digest(&[0; 176], 2, VcpuType::Genoa);
    }
});
