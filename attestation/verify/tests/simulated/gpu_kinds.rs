//! Blackwell's evidence, a GPU's signed mode, and the one report for a boot.

use anchorite_protocol::Hex;
use anchorite_verify::{
    nvidia::{FWID_EXTENSION, TCB_INFO_EXTENSION, opaque},
    pki::write::{octets, oid, sequence, tagged},
};

use crate::scene::{ACCEPTED, Scene};

impl Scene {
    fn reports(&mut self, kind: u16, value: &[u8]) -> &mut Self {
        self.gpu.opaque.push((kind, value.into()));
        self
    }

    /// `place` is that of the firmware's hash among the two in the certificate.
    fn blackwell(&mut self, chip: &str, place: usize) -> &mut Self {
        let fwid = &self.gpu.opaque.iter().find(|(kind, _)| *kind == opaque::FWID).unwrap().1;
        let mut hashes = [vec![0; 48], vec![0; 48]];
        hashes[place] = fwid.clone();
        let hashes = hashes.map(|hash| sequence(&[oid("2.16.840.1.101.3.4.2.2"), octets(&hash)]));
        let tcb_info = sequence(&[tagged(0x80, b"NVIDIA"), tagged(0xa6, &hashes.concat())]);
        self.gpu.device_chain[0].set(FWID_EXTENSION, sequence(&[]));
        self.gpu.device_chain[0].set(TCB_INFO_EXTENSION, tcb_info);
        (self.gpu.driver_rim.product, self.gpu.vbios_rim.product) = (chip.into(), chip.into());
        self
    }

    fn of_boot(&mut self, boot_ca: Hex<32>) -> &mut Self {
        self.gpu_boot = Some(boot_ca);
        self
    }
}

cases! {
    s = Scene::gpu();

    a_blackwell: ": GPU chip: GB202", s.blackwell("GB202", 0).reports(opaque::CHIP, b"GB202\0");
    a_blackwell_that_names_no_chip: ": GPU chip: GB100", s.blackwell("GB100", 0);
    a_blackwell_with_hoppers_manifests: "Rim: GB100", s.blackwell("GH100", 0);
    a_blackwell_with_other_firmware: "Fwid", s.blackwell("GB100", 1);
    a_damaged_tcb_info: "Malformed", s.gpu.device_chain[0].set(TCB_INFO_EXTENSION, octets(b"x"));

    multi_gpu_passthrough: ": multi-GPU passthrough", s.reports(opaque::MODE, &[0, 0]);
    single_gpu_passthrough: ": single-GPU passthrough", s.reports(opaque::MODE, &[1, 0]);
    protected_pcie: "GpuMode: Protected PCIe", s.reports(opaque::MODE, &[2, 0]);
    an_unknown_mode: "GpuMode: unknown mode", s.reports(opaque::MODE, &[1, 1]);

    this_boots_report: ACCEPTED, s.of_boot(Hex([5; 32]));
    another_boots_report: "GpuNonce", s.of_boot(Hex([6; 32]));
    the_boots_report_where_a_fresh_one_is_required: "GpuNonce",
        s.set("gpu.fresh_report = true").of_boot(Hex([5; 32]));
    the_boots_report_under_version_1: "GpuNonce",
        s.version_1().unset("gpu.fresh_report").of_boot(Hex([5; 32]));
}

#[test]
fn a_blackwells_driver_manifest_has_a_name_of_its_own() {
    let wanted = |scene: &Scene| scene.attestation().evidence.gpu.unwrap().wanted().unwrap();
    assert_eq!(wanted(&Scene::gpu()).driver_rim_id, "NV_GPU_DRIVER_GH100_0.0.1");
    let blackwell = wanted(Scene::gpu().blackwell("GB100", 0));
    assert_eq!(blackwell.driver_rim_id, "NV_GPU_CC_DRIVER_GB100_0.0.1");
}
