//! The ACPI tables of a TDX guest. They are measured in RTMR0, and QEMU's own change from release
//! to release. These depend on the number of vCPUs alone, and hold no code.

/// What the firmware calls the two files.
pub const TABLES_FILE: &str = "etc/acpi/tables";
pub const LOADER_FILE: &str = "etc/table-loader";

const HEADER_BYTES: usize = 36;
const LOCAL_APIC: u32 = 0xfee0_0000;
const IO_APIC: u32 = 0xfec0_0000;
/// Where OVMF puts the power-management ports and PCI Express's configuration space.
const PM_PORTS: u32 = 0x600;
const PCI_CONFIG: u64 = 0xe000_0000;
const SCI: u8 = 9;

pub struct Table {
    pub signature: &'static str,
    revision: u8,
    /// All that follows the header.
    pub body: Vec<u8>,
}

pub fn tables(vcpus: u8) -> Vec<Table> {
    let table = |signature, revision, body| Table { signature, revision, body };
    let buses = [&[0; 8][..], &PCI_CONFIG.to_le_bytes(), &[0, 0, 0, 0xff, 0, 0, 0, 0]].concat();
    vec![
        table("FACP", 3, fadt()),
        table("DSDT", 2, Vec::new()),
        table("APIC", 3, madt(vcpus)),
        table("MCFG", 1, buses),
    ]
}

/// The firmware fills in the DSDT's address.
fn fadt() -> Vec<u8> {
    const NO_VGA: u8 = 4;
    let mut fadt = vec![0; 244];
    for (offset, field) in [
        (46, &[SCI][..]),
        // The event block, the control block and the timer, and then their lengths.
        (56, &PM_PORTS.to_le_bytes()),
        (64, &(PM_PORTS + 4).to_le_bytes()),
        (76, &(PM_PORTS + 8).to_le_bytes()),
        (88, &[4, 2, 0, 4]),
        (109, &[NO_VGA]),
    ] {
        fadt[offset..][..field.len()].copy_from_slice(field);
    }
    fadt.split_off(HEADER_BYTES)
}

/// Under TDX the firmware adds the entry through which the kernel wakes the other vCPUs.
fn madt(vcpus: u8) -> Vec<u8> {
    // No flag: TDX's board has no 8259 controller.
    let mut madt = [LOCAL_APIC.to_le_bytes(), [0; 4]].concat();
    for id in 0..vcpus {
        madt.extend([0, 8, id, id, 1, 0, 0, 0]);
    }
    madt.extend([[1, 12, 0, 0], IO_APIC.to_le_bytes(), [0; 4]].concat());
    // The timer is on pin 2. TDX cannot have level-triggered interrupts, so each is an edge.
    const RISING_EDGE: u8 = 5;
    for (interrupt, pin) in [(0, 2), (SCI, SCI)] {
        madt.extend([2, 10, 0, interrupt, pin, 0, 0, 0, RISING_EDGE, 0]);
    }
    madt
}

impl Table {
    fn to_bytes(&self) -> Vec<u8> {
        let length = (HEADER_BYTES + self.body.len()) as u32;
        let maker = b"ANCHORANCHORIT\x01\0\0\0ANCH\x01\0\0\0";
        let head = [self.signature.as_bytes(), &length.to_le_bytes(), &[self.revision, 0]].concat();
        let mut bytes = [&head[..], maker, &self.body].concat();
        bytes[9] = bytes.iter().fold(0, |sum: u8, byte| sum.wrapping_sub(*byte));
        bytes
    }
}

/// The contents of [`TABLES_FILE`] and [`LOADER_FILE`]. The firmware installs each table that the
/// loader makes a pointer to, so the first file starts with a pointer for each.
pub fn pack(tables: &[Table]) -> [Vec<u8>; 2] {
    const ALLOCATE: u32 = 1;
    const ADD_POINTER: u32 = 2;
    let mut name = TABLES_FILE.as_bytes().to_vec();
    name.resize(56, 0);
    let command = |kind: u32, fields: &[&[u8]]| {
        let mut command = [&kind.to_le_bytes()[..], &fields.concat()].concat();
        command.resize(128, 0);
        command
    };
    let (alignment, high_memory) = (64u32.to_le_bytes(), [1]);
    let mut loader = command(ALLOCATE, &[&name, &alignment, &high_memory]);
    let mut file = vec![0; 8 * tables.len()];
    for (table, pointer) in tables.iter().zip((0usize..).step_by(8)) {
        let offset = file.len() as u64;
        file[pointer..][..8].copy_from_slice(&offset.to_le_bytes());
        file.extend(table.to_bytes());
        loader.extend(command(ADD_POINTER, &[&name, &name, &(pointer as u32).to_le_bytes(), &[8]]));
    }
    [file, loader]
}

#[cfg(test)]
mod tests {
    use anchorite_protocol::sha256;

    /// A change here changes RTMR0, and so every TDX tenant's policy.
    #[test]
    fn the_tables_stay_as_they_were_released() {
        assert_eq!(
            sha256(&super::pack(&super::tables(8)).concat()).to_string(),
            "6c01998a32208e0b7a7ae33a17d12aaefdecb4c79ecf1322a8151a8091e122cd"
        );
    }
}
