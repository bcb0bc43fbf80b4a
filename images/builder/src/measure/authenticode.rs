//! The hash by which firmware measures a PE program, such as the kernel. It leaves out signatures.

use anchorite_text::Hex;
use anyhow::{Result, ensure};
use aws_lc_rs::digest::{Context, SHA384};

use super::firmware::{number, slice};
use crate::system::finish;

pub fn authenticode(file: &[u8]) -> Result<Hex<48>> {
    ensure!(file.starts_with(b"MZ"), "it is not an EFI program");
    let header = number(file, 0x3c, 4)?;
    let optional = header + 24;
    let is_pe32_plus = slice(file, header, 4)? == b"PE\0\0" && number(file, optional, 2)? == 0x20b;
    ensure!(is_pe32_plus, "it is not a 64-bit EFI program");
    let (checksum, signatures_entry) = (optional + 64, optional + 144);
    let headers_end = number(file, optional + 60, 4)?;
    let has_entry = number(file, optional + 108, 4)? > 4 && signatures_entry + 8 <= headers_end;
    ensure!(has_entry, "its header has no place for a signature");

    let mut parts =
        vec![0..checksum, checksum + 4..signatures_entry, signatures_entry + 8..headers_end];
    let (table, count) = (optional + number(file, header + 20, 2)?, number(file, header + 6, 2)?);
    let mut sections = Vec::new();
    for section in slice(file, table, 40 * count)?.chunks(40) {
        let (size, start) = (number(section, 16, 4)?, number(section, 20, 4)?);
        sections.extend((size > 0).then_some(start..start + size));
    }
    sections.sort_by_key(|section| section.start);
    let hashed = headers_end + sections.iter().map(|section| section.len()).sum::<usize>();
    let signatures = number(file, signatures_entry + 4, 4)?;
    ensure!(hashed + signatures <= file.len(), "it is cut short or damaged");
    parts.extend(sections);
    parts.push(hashed..file.len() - signatures);

    let mut context = Context::new(&SHA384);
    for part in parts {
        context.update(slice(file, part.start, part.len())?);
    }
    Ok(finish(context.finish()))
}
