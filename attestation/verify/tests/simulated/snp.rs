use anchorite_simulator::{AMD, CrlPlan, Extension, SnpPlan};
use anchorite_verify::{
    AmdCollateral, Attestation,
    pki::write::{integer, sequence, tagged},
    snp::{Generation::*, Signer::*},
};

use crate::scene::{
    ACCEPTED, EXPIRED, FORGER, NOT_YET, Scene, flip_first_signature, flip_last, report,
};

fn amd(attestation: &mut Attestation) -> &mut AmdCollateral {
    attestation.evidence.collateral.amd.as_mut().unwrap()
}

impl Scene {
    pub fn byte(&mut self, offset: usize, value: u8) -> &mut Self {
        self.snp.report[offset] = value;
        self
    }

    pub fn machine(&mut self, plan: SnpPlan) -> &mut Self {
        self.snp = plan;
        self
    }

    fn vlek(&mut self) -> &mut Self {
        self.machine(SnpPlan::new(Milan, Vlek)).set("snp.signers = ['vlek']")
    }

    pub fn certify(&mut self, arc: &str, value: Vec<u8>) -> &mut Self {
        self.snp.leaf.set(&format!("{AMD}.{arc}"), value);
        self
    }

    fn omit(&mut self, arc: &str) {
        self.snp.leaf.remove(&format!("{AMD}.{arc}"));
    }

    fn crl(&mut self) -> &mut CrlPlan {
        self.set("revocation = 'if-present'").snp.crl.as_mut().unwrap()
    }
}

fn chip(byte: &str) -> String {
    format!("snp.chip_ids = ['{}']", byte.repeat(64))
}

#[test]
fn every_version_generation_and_signer_is_accepted() {
    for (generation, signer) in
        [Milan, Genoa, Turin].into_iter().flat_map(|it| [(it, Vcek), (it, Vlek)])
    {
        for version in 2..=5 {
            let mut scene = Scene::snp();
            scene.machine(SnpPlan::new(generation, signer)).byte(0, version);
            if version == 2 {
                scene.version_1();
            }
            scene
                .set("snp.signers = ['vcek', 'vlek']")
                .gives(&format!(": generation: {generation}"));
        }
    }
}

cases! {
    s = Scene::snp();

    a_short_report: "Malformed: 1183 bytes", s.tamper(|a| report(a).truncate(1183));
    a_long_report: "Malformed: 1185 bytes", s.tamper(|a| report(a).push(0));
    version_1: "Version", s.byte(0, 1);
    version_6: "Version", s.byte(0, 6);
    another_algorithm: "Malformed: algorithm 2", s.byte(0x34, 2);
    data_above_r: "Malformed: padding", s.tamper(|a| report(a)[0x2a0 + 48] = 1);
    data_above_s: "Malformed: padding", s.tamper(|a| report(a)[0x2a0 + 120] = 1);
    data_in_the_tail: "Malformed: padding", s.tamper(|a| report(a)[1183] = 1);
    an_unsigned_report: "Malformed: neither", s.byte(0x48, 7 << 2);
    an_unknown_cpu: "Version: family 0x1b", s.byte(0x188, 0x1b);
    bergamo_uses_genoas_keys: ACCEPTED, s.byte(0x189, 0xa0).byte(0x18a, 2).certify("2", tagged(0x16, b"Bergamo"));
    unknown_platform_bits_are_fine: ACCEPTED, s.byte(0x40, 0xff);
    a_changed_report: "Signature", s.tamper(|a| report(a)[0xc0] ^= 1);

    no_certificates: "Missing", s.tamper(|a| a.evidence.collateral.amd = None);
    an_unknown_root: "Root", s.authority = &FORGER;
    a_forged_leaf: "Chain: does not verify", s.tamper(|a| flip_last(&mut amd(a).leaf));
    a_forged_intermediate: "Chain: does not verify",
        s.tamper(|a| flip_first_signature(&mut amd(a).chain));
    a_longer_chain: "Chain: 3 certificates",
        s.tamper(|a| amd(a).chain = amd(a).chain.repeat(2).into());
    another_issuers_name: "Chain: issuer's name", s.snp.leaf.issuer_name = Some("SEV-Milan".into());
    an_intermediate_that_is_no_ca: "Chain: not a CA", s.snp.intermediate.extensions.clear();
    an_intermediate_that_may_not_certify: "Chain: may not sign",
        s.snp.intermediate.set("2.5.29.15", vec![3, 2, 7, 0x80]);
    a_leaf_that_may_not_sign: "Chain: may sign the report",
        s.snp.leaf.set("2.5.29.15", vec![3, 2, 2, 0x04]);
    a_leaf_that_is_a_ca: "Chain: a leaf",
        s.snp.leaf.set("2.5.29.19", sequence(&[tagged(1, &[0xff])]));
    an_unknown_critical_extension: "Malformed: 1.2.3",
        s.snp.leaf.extensions.push(Extension { oid: "1.2.3".into(), critical: true, value: vec![] });
    an_extension_twice: "Malformed: twice", s.snp.leaf.extensions.extend_from_within(..1);
    an_expired_leaf: "Validity: SEV-VCEK", s.snp.leaf.validity = EXPIRED;
    a_leaf_from_the_future: "Validity: SEV-VCEK", s.snp.leaf.validity = NOT_YET;
    an_expired_intermediate: "Validity: SEV-Genoa", s.snp.intermediate.validity = EXPIRED;

    no_crl: "RevocationUnknown", s.snp.crl = None;
    no_crl_under_the_default: "RevocationUnknown", s.unset("revocation").snp.crl = None;
    no_crl_if_the_policy_allows: ": unchecked  revocation",
        s.set("revocation = 'if-present'").snp.crl = None;
    an_expired_crl: "Validity: the CRL", s.crl().validity = EXPIRED;
    a_crl_from_the_future: "Validity: the CRL", s.crl().validity = NOT_YET;
    a_forged_crl: "Signature: the CRL", s.tamper(|a| flip_last(amd(a).crl.as_mut().unwrap()));
    another_roots_crl: "Collateral", s.crl().issuer_name = Some("ARK-Milan".into());
    a_revoked_intermediate: "Revoked", s.crl().revoked_serials = vec![9, 2];
    another_revoked_certificate: ACCEPTED, s.crl().revoked_serials = vec![9];

    a_vcek_where_the_report_says_vlek: "Endorsement: SEV-VLEK-Genoa", s.byte(0x48, 1 << 2);
    a_vlek_where_the_report_says_vcek: "Endorsement: SEV-Milan", s.vlek().byte(0x48, 0);
    a_cpu_of_another_generation: "Endorsement: SEV-Milan", s.byte(0x189, 1);
    a_leaf_for_another_product: "Endorsement: Milan-B0", s.certify("2", tagged(0x16, b"Milan-B0"));
    another_bootloader: "Endorsement: bootloader = 200", s.certify("3.1", integer(200));
    another_tee: "Endorsement: tee = 200", s.certify("3.2", integer(200));
    another_snp_firmware: "Endorsement: snp = 200", s.certify("3.3", integer(200));
    another_microcode: "Endorsement: microcode = 200", s.certify("3.8", integer(200));
    another_fmc: "Endorsement: fmc = 200",
        s.machine(SnpPlan::new(Turin, Vcek)).certify("3.9", integer(200));
    a_version_that_overflows: "Malformed: out of range", s.certify("3.1", integer(256 + 12));
    a_missing_version_of_zero: "Endorsement: 3.2", s.omit("3.2");
    another_chip: "Endorsement: of chip", s.byte(0x1a0 + 63, 0);
    a_vcek_for_no_chip: "Endorsement: 1.4", s.omit("4");
    data_after_turins_chip_id: "Endorsement: of chip",
        s.machine(SnpPlan::new(Turin, Vcek)).byte(0x1a8, 1);
    a_vlek_for_no_provider: "Endorsement: 1.5", s.vlek().omit("5");
    a_vlek_for_a_chip: "Endorsement: a VLEK", s.vlek().certify("4", vec![0; 64]);

    a_vlek_by_default: "Signer", s.vlek().unset("snp.signers");
    an_unlisted_generation: "Generation", s.set("snp.generations = ['turin']");
    an_unlisted_platform: "Platform", s.set("platforms = ['tdx']");
    an_unlisted_chip: "Chip", s.set(&chip("52"));
    a_listed_chip: ACCEPTED, s.set(&chip("51"));
    a_chip_id_that_no_vcek_backs: "Chip", s.vlek().set(&chip("00"));
    required_mitigations: ACCEPTED, s.set("snp.mitigations = 3").byte(0x1f8, 7).byte(0x200, 3);
    a_mitigation_since_launch: "Mitigations",
        s.set("snp.mitigations = 3").byte(0x1f8, 1).byte(0x200, 3);
    a_mitigation_only_at_launch: "Mitigations",
        s.set("snp.mitigations = 3").byte(0x1f8, 3).byte(0x200, 1);
    mitigations_before_version_5: "Mitigations",
        s.set("snp.mitigations = 3").byte(0x1f8, 3).byte(0x200, 3).byte(0, 3);

    debugging: "Debug", s.byte(0x0a, 0x0b);
    a_migration_agent: "Migration", s.byte(0x0a, 0x07);
    another_vmpl: "Vmpl", s.byte(0x30, 1);
    another_vmpl_if_the_policy_says: ACCEPTED, s.byte(0x30, 1).set("snp.vmpl = 1");
    a_report_that_the_host_asked_for: "Vmpl", s.snp.report[0x30..0x34].fill(0xff);
    another_measurement: "Measurement", s.snp.report[0x90 + 47] ^= 1;
    no_trusted_measurement: "Measurement: it lists none", s.set("snp.measurements = []");
    one_of_several_measurements: ACCEPTED, {
        s.snp.report[0x90..0xc0].fill(0xbb);
        s.set(&format!("snp.measurements = ['{}', '{}']", "aa".repeat(48), "BB".repeat(48)))
    };
}
