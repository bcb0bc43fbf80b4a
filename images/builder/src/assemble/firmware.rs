//! Takes from Debian's AmdSev firmware its ways of starting code that SEV-SNP has not measured.
//!
//! It checks the kernel, initrd and command line. But it prefers a file named `shim` from the host,
//! which it does not check, and if it gets no kernel it offers the host a menu and reads its disks.

use std::{
    io::{Read, Write},
    ops::Range,
};

use anyhow::{Context, Result, ensure};
use lzma_rust2::{LzmaOptions, LzmaReader, LzmaWriter};

/// File systems, and boot options from a flash device of the host's. Every application goes too.
const REMOVED_DRIVERS: [&str; 3] = ["Fat", "UdfDxe", "FvbServicesRuntimeDxe"];
const BOOT_MANAGER: &str = "BdsDxe";
/// What the boot manager would load from the host's files, besides the kernel.
const UNCHECKED_NAMES: [&str; 2] = ["shim", "BOOTX64.EFI"];
/// The host's names are bytes, each widened to one character, so none can hold this.
const UNSPELLABLE: &str = "\u{2717}";

// From the UEFI Platform Initialization specification, volume 3.
const LZMA_GUID: [u8; 16] = *b"\x98\x58\x4e\xee\x14\x39\x59\x42\x9d\x6e\xdc\x7b\xd7\x94\x03\xcf";
const FILE_HEADER: usize = 24;
const GUIDED_HEADER: usize = 24;
const VOLUME_SECTION: u8 = 0x17;
const NAME_SECTION: u8 = 0x15;
const APPLICATION: u8 = 0x09;
const PADDING: u8 = 0xf0;
const ERASED: u8 = 0xff;

const MAX_UNPACKED_BYTES: u64 = 64 << 20;

/// Changes only the compressed volume, so the addresses that a measurement depends on stay.
pub fn restrict(mut firmware: Vec<u8>) -> Result<Vec<u8>> {
    let (place, mut volumes) = unpack(&firmware)?;
    let (old_size, start) = (place.len(), FILE_HEADER + GUIDED_HEADER);
    let file = &mut firmware[place];
    // The volume of the early phase comes first, and that of the drivers last.
    let drivers = sections(&volumes).filter(|(kind, _)| *kind == VOLUME_SECTION).last();
    let drivers = drivers.context("it has no volume of drivers")?.1;
    restrict_drivers(&mut volumes[drivers])?;

    let packed = pack(&volumes)?;
    let size = start + packed.len();
    ensure!(size <= old_size, "it no longer fits");
    file[start..old_size].fill(ERASED);
    file[start..size].copy_from_slice(&packed);
    set_size(file, FILE_HEADER, size - FILE_HEADER);
    set_size(file, 20, size);
    set_checksum(file);
    Ok(firmware)
}

/// The name of each driver and application, in every phase.
pub fn module_names(firmware: &[u8]) -> Result<Vec<String>> {
    let (volumes, mut names) = (unpack(firmware)?.1, Vec::new());
    for (_, volume) in sections(&volumes).filter(|(kind, _)| *kind == VOLUME_SECTION) {
        names.extend(files(&volumes[volume])?.into_iter().filter_map(|(name, _)| name));
    }
    Ok(names)
}

/// Where the file with the compressed volumes lies, and its contents.
fn unpack(firmware: &[u8]) -> Result<(Range<usize>, Vec<u8>)> {
    let at = find(firmware, &LZMA_GUID).and_then(|at| at.checked_sub(4 + FILE_HEADER));
    let at = at.context("it has no compressed volume")?;
    let file = &firmware[at..];
    let size = size_at(file, 20).context("it is cut short")?;
    let packed = file.get(FILE_HEADER + GUIDED_HEADER..size).context("it is cut short")?;
    ensure!(
        file[19] == 0 && size_at(file, FILE_HEADER) == Some(size - FILE_HEADER),
        "its layout is new"
    );
    let mut volumes = Vec::new();
    LzmaReader::new_mem_limit(packed, (MAX_UNPACKED_BYTES >> 10) as u32, None)?
        .take(MAX_UNPACKED_BYTES)
        .read_to_end(&mut volumes)?;
    Ok((at..at + size, volumes))
}

/// The name of each file in a volume, and where it lies.
fn files(volume: &[u8]) -> Result<Vec<(Option<String>, Range<usize>)>> {
    let header = volume.get(48..50).context("its volume is cut short")?;
    let (mut at, mut found) = (usize::from(u16::from_le_bytes([header[0], header[1]])), Vec::new());
    while volume.get(at..at + FILE_HEADER).is_some_and(|header| header != [ERASED; FILE_HEADER]) {
        let end = size_at(volume, at + 20).map_or(at, |size| at + size);
        let body = volume.get(at + FILE_HEADER..end).context("a driver is damaged")?;
        let name = sections(body).find(|(kind, _)| *kind == NAME_SECTION).map(|(_, name)| {
            let units = body[name].as_chunks().0.iter().map(|unit| u16::from_le_bytes(*unit));
            String::from_utf16_lossy(&units.take_while(|unit| *unit != 0).collect::<Vec<_>>())
        });
        found.push((name, at..end));
        at = end.next_multiple_of(8);
    }
    Ok(found)
}

fn restrict_drivers(volume: &mut [u8]) -> Result<()> {
    let mut patched = false;
    for (name, place) in files(volume)? {
        let (header, body) = volume[place].split_at_mut(FILE_HEADER);
        let is = |wanted: &str| name.as_deref() == Some(wanted);
        if header[18] == APPLICATION || REMOVED_DRIVERS.into_iter().any(is) {
            body.fill(ERASED);
            header[..16].fill(ERASED);
            header[18] = PADDING;
            set_checksum(header);
        } else if is(BOOT_MANAGER) {
            UNCHECKED_NAMES.into_iter().try_for_each(|name| make_unspellable(body, name))?;
            patched = true;
        }
    }
    ensure!(patched, "it has no {BOOT_MANAGER}");
    Ok(())
}

fn make_unspellable(code: &mut [u8], name: &str) -> Result<()> {
    let text = wide(&format!("{name}\0"));
    ensure!(find(code, &text).is_some(), "its {BOOT_MANAGER} no longer names `{name}`");
    while let Some(at) = find(code, &text) {
        code[at..at + 2].copy_from_slice(&wide(UNSPELLABLE));
    }
    Ok(())
}

/// The kind of each section, and where its contents lie.
fn sections(bytes: &[u8]) -> impl Iterator<Item = (u8, Range<usize>)> {
    let mut at = 0;
    std::iter::from_fn(move || {
        let end = at + size_at(bytes, at).filter(|size| *size >= 4 && at + size <= bytes.len())?;
        let section = (bytes[at + 3], at + 4..end);
        at = end.next_multiple_of(4);
        Some(section)
    })
}

fn pack(bytes: &[u8]) -> Result<Vec<u8>> {
    let size = Some(bytes.len() as u64);
    let mut writer = LzmaWriter::new_use_header(Vec::new(), &LzmaOptions::with_preset(6), size)?;
    writer.write_all(bytes)?;
    Ok(writer.finish()?)
}

fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes.windows(wanted.len()).position(|window| window == wanted)
}

fn wide(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn size_at(bytes: &[u8], at: usize) -> Option<usize> {
    let [a, b, c] = *bytes.get(at..)?.first_chunk()?;
    Some(u32::from_le_bytes([a, b, c, 0]) as usize)
}

fn set_size(bytes: &mut [u8], at: usize, size: usize) {
    bytes[at..at + 3].copy_from_slice(&size.to_le_bytes()[..3]);
}

/// A file's header sums to zero, without its state and the checksum of its contents.
fn set_checksum(file: &mut [u8]) {
    let counted = file[..16].iter().chain(&file[18..23]);
    file[16] = counted.fold(0u8, |sum, byte| sum.wrapping_sub(*byte));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn section(kind: u8, contents: &[u8]) -> Vec<u8> {
        let mut section = [&[0, 0, 0, kind], contents].concat();
        set_size(&mut section, 0, 4 + contents.len());
        section
    }

    fn file(kind: u8, body: &[u8]) -> Vec<u8> {
        let mut file = [&[0; FILE_HEADER], body].concat();
        file[18] = kind;
        set_size(&mut file, 20, FILE_HEADER + body.len());
        file.resize(file.len().next_multiple_of(8), ERASED);
        file
    }

    fn volume(boot_manager_code: &str) -> Vec<u8> {
        let mut rng = fastrand::Rng::with_seed(1);
        let noise: String = (0..400).map(|_| rng.alphanumeric()).collect();
        let mut volume = vec![0; 72];
        volume[48] = 72;
        for (kind, name, code) in [
            (7, "Fat", &*noise),
            (7, BOOT_MANAGER, boot_manager_code),
            (9, "UiApp", "menu"),
            (7, "Fatter", "kept"),
        ] {
            let name = section(NAME_SECTION, &wide(&format!("{name}\0")));
            volume.extend(file(kind, &[section(0x10, &wide(code)), name].concat()));
        }
        volume
    }

    fn firmware(volume: &[u8]) -> Vec<u8> {
        let packed = pack(&section(VOLUME_SECTION, volume)).unwrap();
        let guided = section(2, &[&LZMA_GUID[..], &[24, 0, 1, 0], &packed].concat());
        [b"before".into(), file(0x0b, &guided), b"after".into()].concat()
    }

    const CODE: &str = "kernel\0shim\0\\EFI\\BOOT\\BOOTX64.EFI\0";

    #[test]
    fn menus_file_systems_and_unchecked_names_go_and_the_rest_stays() {
        let stock = firmware(&volume(CODE));
        let restricted = restrict(stock.clone()).unwrap();
        assert!(restricted.len() == stock.len() && restricted.ends_with(b"after"));
        let mut unpacked = Vec::new();
        let packed = &restricted[6 + FILE_HEADER + GUIDED_HEADER..];
        LzmaReader::new_mem_limit(packed, u32::MAX, None)
            .unwrap()
            .read_to_end(&mut unpacked)
            .unwrap();
        let has = |text: &str| find(&unpacked, &wide(text)).is_some();
        assert!(["kernel", "kept", "Fatter"].into_iter().all(has));
        assert!(!["shim", "BOOTX64", "menu", "Fat\0"].into_iter().any(has));

        let error = restrict(firmware(&volume("kernel"))).unwrap_err();
        assert_eq!(error.to_string(), "its BdsDxe no longer names `shim`");
    }

    #[test]
    fn every_module_is_named() {
        let names = module_names(&firmware(&volume(CODE))).unwrap();
        assert_eq!(names, ["Fat", BOOT_MANAGER, "UiApp", "Fatter"]);
    }

    #[test]
    fn damage_never_panics() {
        let (mut rng, volume) = (fastrand::Rng::with_seed(2), volume(CODE));
        let stock = firmware(&volume);
        let mut damaged = |bytes: &[u8]| {
            let mut bytes =
                bytes[..bytes.len() - rng.usize(..2) * rng.usize(..bytes.len())].to_vec();
            let at = rng.usize(..bytes.len());
            bytes[at] = rng.u8(..);
            bytes
        };
        (0..2000).for_each(|_| drop(restrict_drivers(&mut damaged(&volume))));
        (0..50).for_each(|_| drop(restrict(damaged(&stock))));
    }
}
