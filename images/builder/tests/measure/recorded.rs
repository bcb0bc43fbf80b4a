//! Measurements that real hardware signed, from the folder in `EVIDENCE_DIR`.

use std::{fs, path::PathBuf};

use anchorite_image::measure::{
    snp::{Section, SnpFirmware, hashes_table},
    tdx,
};
use anchorite_text::Hex;
use serde_json::Value;

fn read(name: &str) -> Vec<u8> {
    let folder = PathBuf::from(std::env::var_os("EVIDENCE_DIR").expect("set EVIDENCE_DIR"));
    fs::read(folder.join(name)).unwrap()
}

fn hex<const N: usize>(value: &Value) -> Hex<N> {
    value.as_str().unwrap().parse().unwrap()
}

fn number(value: &Value) -> usize {
    value.as_u64().unwrap() as usize
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn the_launch_digest_in_a_real_report_is_reproduced() {
    let launch: Value =
        serde_json::from_slice(&read("snp-milan-v3-direct-boot/launch.json")).unwrap();
    let section = |section: &Value| Section {
        address: number(&section["gpa"]),
        size: number(&section["size"]),
        kind: number(&section["section_type"]),
    };
    let firmware = SnpFirmware {
        digest: hex(&launch["digest_after_firmware"]),
        sections: launch["sections"].as_array().unwrap().iter().map(section).collect(),
        hashes_address: number(&launch["hashes_table_gpa"]),
        other_vcpus_start: number(&launch["ap_reset_eip"]),
    };
    let (kernel, initrd) = (hex(&launch["kernel_sha256"]), hex(&launch["initrd_sha256"]));
    let table = hashes_table(kernel, initrd, launch["cmdline"].as_str().unwrap());
    let digest = |shape: &Value| {
        let kind = shape["vcpu_type"].as_str().unwrap().parse().unwrap();
        firmware.launch_digest(&table, number(&shape["vcpus"]) as u32, kind).unwrap()
    };
    assert_eq!(digest(&launch).0, read("snp-milan-v3-direct-boot/report.bin")[0x90..0xc0]);
    for shape in launch["variants"].as_array().unwrap() {
        // The launcher never turns on a further SEV feature.
        let predicted = digest(shape) == hex(&shape["measurement"]);
        assert_eq!(predicted, shape["guest_features"] == "0x1", "{shape}");
    }
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn the_registers_in_a_real_quote_are_reproduced() {
    let log: Value = serde_json::from_slice(&read("tdx-v4-direct-boot/boot-events.json")).unwrap();
    let events = |name: &str| -> Vec<Hex<48>> {
        log[name].as_array().unwrap().iter().map(|event| hex(&event["sha384"])).collect()
    };
    let predicted = [
        tdx::replay(events("rtmr0")),
        tdx::rtmr1(events("rtmr1")[0]),
        tdx::rtmr2(events("rtmr2")[0], events("rtmr2")[1]),
    ];
    let signed = &read("tdx-v4-direct-boot/quote.bin")[48 + 328..][..3 * 48];
    assert_eq!(predicted.map(|register| register.0).concat(), signed);
}

#[test]
#[ignore = "needs EVIDENCE_DIR"]
fn the_registers_of_a_disk_that_google_booted_are_reproduced() {
    let case: Value = serde_json::from_slice(&read("more/gcp-tdx-uki/expected.json")).unwrap();
    let hash = |name: &str| hex(&case["image_hashes"][name]);
    let programs = [hash("uki_authenticode"), hash("kernel_authenticode")];
    let predicted = [
        tdx::rtmr1_from_disk(hash("gpt_disk_guid_hash"), &programs),
        tdx::rtmr2(hash("cmdline_hash"), hash("initrd_hash")),
    ];
    let signed = &read("more/gcp-tdx-uki/quote.bin")[48 + 376..][..2 * 48];
    assert_eq!(predicted.map(|register| register.0).concat(), signed);
}
