//! The partition table. It is the same for every image, since the firmware measures it.

use std::{fs::File, io, ops::Range, os::unix::fs::FileExt};

use super::pack::GIB;
use crate::measure::firmware::{Guid, guid};

pub const PARTITION: Range<u64> = 1 << 20..257 << 20;

const SECTOR: u64 = 512;
const LAST_SECTOR: u64 = GIB / SECTOR - 1;
const ENTRY_BYTES: usize = 128;
const ENTRIES: u32 = 128;
const TABLE_SECTORS: u64 = 32;
const EFI_SYSTEM: Guid = guid(0xc12a7328_f81f_11d2_ba4b_00a0c93ec93b);
const OUR_DISK: Guid = guid(0x6d1f0c52_7a3e_4b19_9c64_2f8e5a71d0b3);
const OUR_PARTITION: Guid = guid(0x3b9a47e8_15c2_4d7f_a806_e94c1b5f2a7d);

fn table() -> Vec<u8> {
    let (first, last) = (PARTITION.start / SECTOR, PARTITION.end / SECTOR - 1);
    let mut table =
        [&EFI_SYSTEM[..], &OUR_PARTITION, &first.to_le_bytes(), &last.to_le_bytes()].concat();
    table.resize(ENTRIES as usize * ENTRY_BYTES, 0);
    table
}

fn header(own: u64, other: u64, table_at: u64) -> Vec<u8> {
    let sectors = [own, other, 2 + TABLE_SECTORS, LAST_SECTOR - TABLE_SECTORS - 1];
    let about_table = [ENTRIES, ENTRY_BYTES as u32, crc32fast::hash(&table())];
    let mut header = [
        b"EFI PART",
        [0x1_0000, 92, 0, 0].map(u32::to_le_bytes).as_flattened(),
        sectors.map(u64::to_le_bytes).as_flattened(),
        &OUR_DISK,
        &table_at.to_le_bytes(),
        about_table.map(u32::to_le_bytes).as_flattened(),
    ]
    .concat();
    let checksum = crc32fast::hash(&header);
    header[16..20].copy_from_slice(&checksum.to_le_bytes());
    header
}

pub fn write(disk: &File) -> io::Result<()> {
    // One partition in the old table covers the disk, so that old tools leave it alone.
    let protective = [
        [0, 0, 2, 0],
        [0xee, 0xff, 0xff, 0xff],
        1_u32.to_le_bytes(),
        (LAST_SECTOR as u32).to_le_bytes(),
    ];
    disk.write_all_at(protective.as_flattened(), 446)?;
    disk.write_all_at(&[0x55, 0xaa], 510)?;
    for (own, other, table_at) in
        [(1, LAST_SECTOR, 2), (LAST_SECTOR, 1, LAST_SECTOR - TABLE_SECTORS)]
    {
        disk.write_all_at(&header(own, other, table_at), own * SECTOR)?;
        disk.write_all_at(&table(), table_at * SECTOR)?;
    }
    Ok(())
}

/// What the firmware hashes: the header, the number of partitions, and each one's entry.
pub fn event() -> Vec<u8> {
    [&header(1, LAST_SECTOR, 2)[..], &1_u64.to_le_bytes(), &table()[..ENTRY_BYTES]].concat()
}
