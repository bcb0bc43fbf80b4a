//! Adds the command line and the initrd to the kernel as sections, which its patch 7 looks for.

use anyhow::{Context, Result, ensure};

use crate::measure::firmware::{PAGE, number, slice};

const OPTIONS: &[u8; 8] = b".options";
const INITRD: &[u8; 8] = b".initrd\0";
const ENTRY_BYTES: usize = 40;
/// Linux's own boot header starts here, and so ends the room for entries.
const SETUP_HEADER: usize = 0x1f1;
const READ_ONLY_DATA: u32 = 0x4000_0040;

/// Where the PE header is, and its table of sections.
fn table(file: &[u8]) -> Result<(usize, std::ops::Range<usize>)> {
    let header = number(file, 0x3c, 4)?;
    let start = header + 24 + number(file, header + 20, 2)?;
    Ok((header, start..start + ENTRY_BYTES * number(file, header + 6, 2)?))
}

pub fn unify(mut file: Vec<u8>, cmdline: &str, initrd: &[u8]) -> Result<Vec<u8>> {
    let options = Vec::from_iter(cmdline.encode_utf16().chain([0]).flat_map(u16::to_le_bytes));
    for (name, contents) in [(OPTIONS, &*options), (INITRD, initrd)] {
        let (header, entries) = table(&file)?;
        ensure!(entries.end + ENTRY_BYTES <= SETUP_HEADER, "its header has no room");
        let (image_size, alignment) = (header + 80, number(&file, header + 60, 4)?.max(1));
        let (address, start) = (number(&file, image_size, 4)?.next_multiple_of(PAGE), file.len());
        let stored = contents.len().next_multiple_of(alignment);
        file.extend(contents);
        file.resize(start + stored, 0);

        let mut put = |at: usize, value: usize| {
            u32::try_from(value).map(|value| file[at..at + 4].copy_from_slice(&value.to_le_bytes()))
        };
        put(image_size, (address + contents.len()).next_multiple_of(PAGE))?;
        let fields = [contents.len(), address, stored, start, 0, 0, 0, READ_ONLY_DATA as usize];
        (entries.end + 8..).step_by(4).zip(fields).try_for_each(|(at, value)| put(at, value))?;
        file[entries.end..][..8].copy_from_slice(name);
        file[header + 6] += 1;
    }
    Ok(file)
}

/// The command line in UTF-16, and the initrd.
pub fn parts(file: &[u8]) -> Result<(&[u8], &[u8])> {
    let (_, entries) = table(file)?;
    let entries = slice(file, entries.start, entries.len())?;
    let section = |name: &[u8]| {
        let entry = entries.chunks(ENTRY_BYTES).find(|entry| entry.starts_with(name));
        let entry = entry.context("it lacks its command line or its initrd")?;
        slice(file, number(entry, 20, 4)?, number(entry, 8, 4)?)
    };
    Ok((section(OPTIONS)?, section(INITRD)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CloudImage;

    fn sample() -> Vec<u8> {
        let mut kernel = vec![0; PAGE];
        let fields: [(usize, &[u8]); 9] = [
            (0, b"MZ"),
            (0x3c, &[0x40]),
            (0x40, b"PE"),
            (0x54, &[160]),
            (0x58, &[0x0b, 2]),
            (0x7c, &[0, 2]),
            (0x90, &[0, 16]),
            (0x94, &[0, 16]),
            (0xc4, &[6]),
        ];
        fields
            .into_iter()
            .for_each(|(at, bytes)| kernel[at..][..bytes.len()].copy_from_slice(bytes));
        unify(kernel, "quiet", b"an initrd").unwrap()
    }

    #[test]
    fn each_changed_byte_changes_rtmr1_or_is_refused_and_none_panics() {
        assert_eq!(parts(&sample()).unwrap(), (&b"q\0u\0i\0e\0t\0\0\0"[..], &b"an initrd"[..]));
        let (whole, mut rng) =
            (CloudImage::of(&sample()).unwrap().rtmr1, fastrand::Rng::with_seed(2));
        // Authenticode leaves out the checksum, and where the signatures lie.
        for at in (0..sample().len()).filter(|at| !matches!(at, 0x98..0x9c | 0xe8..0xec)) {
            let mut changed = sample();
            changed[at] ^= rng.u8(1..);
            let unsigned = (0xec..0xf0).contains(&at);
            assert!(
                unsigned || CloudImage::of(&changed).ok().is_none_or(|it| it.rtmr1 != whole),
                "{at}"
            );
            assert!(CloudImage::of(&changed[..at]).is_err());
        }
    }
}
