//! The TDX registers that follow from the image alone, under QEMU 10.1 or later.
//!
//! RTMR0 holds the host's ACPI tables and memory map, so it cannot be among them.

use anchorite_text::Hex;
use anyhow::Result;
use aws_lc_rs::digest::{Context, SHA384};

use super::{
    firmware::{Firmware, Guid, PAGE, guid, number, pages, slice},
    sha384,
};
use crate::system::finish;

const METADATA: Guid = guid(0xe47a6535_984a_4798_865e_4685a7bf8ec2);
const CONTENTS_MEASURED: usize = 1;
const ADDED_LATER: usize = 2;
const CHUNK: usize = 256;

/// Unverified: it has never been compared with a quote from hardware.
pub fn mrtd(firmware: &[u8]) -> Result<Hex<48>> {
    let firmware = Firmware::parse(firmware)?;
    let mut context = Context::new(&SHA384);
    for section in firmware.sections(METADATA, "TDVF", 32)? {
        let (in_file, attributes) = (number(section, 0, 4)?, number(section, 28, 4)?);
        for (index, page) in pages(number(section, 8, 8)?, number(section, 16, 8)?)?.enumerate() {
            if attributes & ADDED_LATER == 0 {
                context.update(&operation("MEM.PAGE.ADD", page));
            }
            if attributes & CONTENTS_MEASURED != 0 {
                let contents = slice(firmware.bytes, in_file + index * PAGE, PAGE)?;
                for (address, chunk) in (page..).step_by(CHUNK).zip(contents.chunks(CHUNK)) {
                    context.update(&operation("MR.EXTEND", address));
                    context.update(chunk);
                }
            }
        }
    }
    Ok(finish(context.finish()))
}

fn operation(name: &str, address: usize) -> [u8; 128] {
    let mut block = [0; 128];
    block[..name.len()].copy_from_slice(name.as_bytes());
    block[16..24].copy_from_slice(&(address as u64).to_le_bytes());
    block
}

/// A register's value after these events.
pub fn replay(events: impl IntoIterator<Item = Hex<48>>) -> Hex<48> {
    events.into_iter().fold(Hex([0; 48]), |value, event| sha384(&[value.0, event.0].concat()))
}

fn starting() -> [Hex<48>; 2] {
    ["Calling EFI Application from Boot Option", "\0\0\0\0"].map(|event| sha384(event.as_bytes()))
}

fn leaving() -> [Hex<48>; 2] {
    ["Exit Boot Services Invocation", "Exit Boot Services Returned with Success"]
        .map(|event| sha384(event.as_bytes()))
}

/// What the firmware logs as it starts a kernel that QEMU gave it.
pub fn rtmr1(kernel_authenticode: Hex<48>) -> Hex<48> {
    replay([&[kernel_authenticode][..], &starting(), &leaving()].concat())
}

/// What it logs as it boots a disk: the partition table, then the Authenticode hash of each program
/// that it loads. Our image is one program. A stub that has it load the kernel makes two.
pub fn rtmr1_from_disk(partition_table: Hex<48>, programs: &[Hex<48>]) -> Hex<48> {
    replay([&starting()[..], &[partition_table], programs, &leaving()].concat())
}

/// What the kernel's EFI stub logs.
pub fn rtmr2(load_options: Hex<48>, initrd: Hex<48>) -> Hex<48> {
    replay([load_options, initrd])
}

/// The digest of the command line as the firmware passes it on. Older OVMF put its word last.
pub fn load_options(cmdline: &str) -> Hex<48> {
    let options = format!("initrd=initrd {cmdline}\0");
    sha384(&options.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<u8>>())
}
