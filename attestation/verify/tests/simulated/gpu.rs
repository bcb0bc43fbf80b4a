use anchorite_attester::GpuDriver;
use anchorite_protocol::{Device, GpuClaim, GpuMode, Hex};
use anchorite_simulator::{CertificatePlan, GpuPlan, OcspStatus};
use anchorite_verify::{
    Attestation, GpuEvidence, NvidiaCollateral,
    nvidia::{FWID_EXTENSION, nonce_for, opaque},
    pki::write::{integer, sequence, tagged},
};

use crate::scene::{ACCEPTED, EXPIRED, FORGER, INTEL, NOT_YET, Scene, flip_last, now};

fn gpu(attestation: &mut Attestation) -> &mut GpuEvidence {
    attestation.evidence.gpu.as_mut().unwrap()
}

fn nvidia(attestation: &mut Attestation) -> &mut NvidiaCollateral {
    attestation.evidence.collateral.nvidia.as_mut().unwrap()
}

impl Scene {
    fn field(&mut self, kind: u16, value: Option<&[u8]>) -> &mut Self {
        self.gpu.opaque.retain(|(other, _)| *other != kind);
        self.gpu.opaque.extend(value.map(|value| (kind, value.to_vec())));
        self
    }

    /// Edits the driver's manifest after it was signed.
    fn edit_rim(&mut self, from: &'static str, to: &'static str) -> &mut Self {
        self.tamper(move |attestation| {
            let rim = nvidia(attestation).driver_rim.as_mut().unwrap();
            let text = str::from_utf8(rim).unwrap();
            assert!(text.contains(from));
            *rim = text.replacen(from, to, 1).into();
        })
    }

    fn lenient(&mut self) -> &mut Self {
        self.set("revocation = 'if-present'")
    }

    fn responder(&mut self) -> &mut CertificatePlan {
        self.lenient().gpu.ocsp[0].responder.as_mut().unwrap()
    }

    fn stale(&mut self, status: OcspStatus) {
        (self.lenient().gpu.ocsp[0].validity, self.gpu.ocsp[0].status) = (EXPIRED, status);
    }

    fn without_gpu(&mut self) -> &mut Self {
        self.has_gpu = false;
        self
    }
}

#[test]
fn each_of_the_six_certificates_needs_a_good_ocsp_reply() {
    for index in 0..6 {
        let mut scene = Scene::gpu();
        scene.tamper(move |a| drop(nvidia(a).ocsp.remove(index))).gives("RevocationUnknown");
        scene.lenient().gives(": unchecked  revocation");
        let mut scene = Scene::gpu();
        scene.lenient().gpu.ocsp[index].status = OcspStatus::Revoked;
        scene.gives("Revoked");
    }
}

#[test]
fn the_same_gpus_report_from_another_exchange_is_refused() {
    let (mut scene, device) = (Scene::gpu(), INTEL.authority().gpu(&GpuPlan::default()));
    let answer = |nonce: Hex<32>| GpuEvidence {
        report: device.report(&nonce.0).unwrap().into(),
        chain: device.chain().unwrap().into(),
    };
    let evidence = answer(Hex([0; 32])).identity().unwrap();
    scene.without_gpu().claims.gpu = Some(GpuClaim { evidence, mode: GpuMode::Confidential });
    let mut attestation = scene.attestation();
    attestation.evidence.collateral.nvidia = Some(device.collateral.clone());

    let earlier = anchorite_protocol::Binding { nonce: Hex([9; 32]), ..scene.binding };
    for (binding, outcome) in [(scene.binding, ACCEPTED), (earlier, "GpuNonce")] {
        attestation.evidence.gpu =
            Some(answer(nonce_for(&binding.report_data(&attestation.claims))));
        let appraisal = scene.policy().appraise(&attestation, &scene.expected, now());
        assert_eq!(crate::scene::codes(&appraisal), outcome);
    }
}

cases! {
    s = Scene::gpu();

    no_gpu_evidence: "GpuMissing", s.tamper(|a| a.evidence.gpu = None);
    no_gpu_at_all: "GpuMissing", s.without_gpu().claims.device = Device::Cpu;
    a_gpu_that_is_not_used: "GpuMissing: on the CPU", s.claims.device = Device::Cpu;
    cuda_without_evidence_by_default: "GpuMissing", s.without_gpu().unset("gpu");
    cuda_without_evidence_if_the_policy_allows: ": the GPU is not attested",
        s.without_gpu().unset("gpu").set("gpu.allow_unattested = true");
    evidence_that_was_claimed_and_withheld: "GpuMissing",
        s.unset("gpu").set("gpu.allow_unattested = true").tamper(|a| a.evidence.gpu = None);
    developer_tools: "GpuMode: devtools",
        s.gpu_claim = |claim| Some(GpuClaim { mode: GpuMode::Devtools, ..claim });
    confidential_mode_off: "GpuMode: off",
        s.gpu_claim = |claim| Some(GpuClaim { mode: GpuMode::Off, ..claim });
    another_gpu_than_the_guests: "GpuBinding",
        s.gpu_claim = |claim| Some(GpuClaim { evidence: Hex([0; 32]), ..claim });
    a_gpu_that_the_guest_never_saw: "GpuBinding", s.gpu_claim = |_| None;

    another_request: "Malformed", s.tamper(|a| gpu(a).report.0[2] = 0);
    another_slot: "Malformed", s.tamper(|a| gpu(a).report.0[36] = 1);
    another_response: "Malformed", s.tamper(|a| gpu(a).report.0[38] = 0x7f);
    a_trailing_zero: ACCEPTED, s.tamper(|a| gpu(a).report.0.push(0));
    trailing_data: "Malformed", s.tamper(|a| gpu(a).report.0.push(1));
    a_block_twice: "Malformed: block 1 twice", s.gpu.blocks.extend_from_within(..1);
    an_opaque_field_twice: "Malformed: field 3 twice", s.gpu.opaque.extend_from_within(..1);
    an_unknown_opaque_field: ACCEPTED, s.field(999, Some(b"new"));
    no_driver_version: "Missing", s.field(opaque::DRIVER_VERSION, None);
    a_forged_report: "Signature: GPU report", s.tamper(|a| flip_last(&mut gpu(a).report));

    a_device_under_another_root: "Root GpuBinding",
        s.tamper(|a| gpu(a).chain = FORGER.gpu(&GpuPlan::default()).chain().unwrap().into());
    a_short_chain: "Chain: 5 certificates", s.gpu.device_chain.pop();
    a_broken_chain: "Chain: not a CA", s.gpu.device_chain[2].extensions.clear();
    a_chain_longer_than_a_ca_allows: "Chain: longer",
        s.gpu.device_chain[3].set("2.5.29.19", sequence(&[tagged(1, &[0xff]), integer(1)]));
    an_expired_device: "Validity", s.gpu.device_chain[1].validity = EXPIRED;
    another_fwid: "Fwid", s.field(opaque::FWID, Some(&[0; 48]));
    no_fwid: "Fwid", s.field(opaque::FWID, None);
    no_fwid_on_either_side: "Fwid",
        s.field(opaque::FWID, None).gpu.device_chain[0].remove(FWID_EXTENSION);

    no_driver_rim: "Missing: driver RIM", s.tamper(|a| nvidia(a).driver_rim = None);
    no_vbios_rim: "Missing: VBIOS RIM", s.tamper(|a| nvidia(a).vbios_rim = None);
    a_rim_under_another_root: "Root",
        s.tamper(|a| nvidia(a).vbios_rim = FORGER.gpu(&GpuPlan::default()).collateral.vbios_rim);
    an_expired_rim_signer: "Validity: RIM signer", s.gpu.rim_chain[0].validity = EXPIRED;
    a_broken_rim_chain: "Chain", s.gpu.rim_chain[1].extensions.clear();
    another_driver_version: "Rim: 0.0.2", s.gpu.driver_rim.version = "0.0.2".into();
    another_vbios_version: "Rim: VBIOS", s.gpu.vbios_rim.version = "00.00.0A.00.02".into();
    a_rim_for_another_chip: "Rim: GB100", s.gpu.vbios_rim.product = "GB100".into();
    a_vbios_at_the_minimum: ": VBIOS: 00.00.0A.00.01", s.set("gpu.min_vbios = ' 00.00.0a.00.01'");
    a_vbios_above_the_minimum: ACCEPTED, s.set("gpu.min_vbios = '00.00.09.FF.FF'");
    a_vbios_below_the_minimum: "MinimumTcb: VBIOS", s.set("gpu.min_vbios = '00.00.0A.00.02'");
    a_vbios_of_an_older_series: "MinimumTcb: VBIOS", s.set("gpu.min_vbios = '01.00.00.00.00'");
    an_empty_rim: "Rim: requires nothing", s.gpu.vbios_rim.entries.clear();
    an_index_in_both_rims: "Rim: index 7 in both",
        s.gpu.vbios_rim.entries[7] = s.gpu.driver_rim.entries[7].clone();
    an_index_twice: "Malformed: index 0 twice", s.gpu.vbios_rim.entries.extend_from_within(..1);

    an_edited_rim: "Signature: edited since", s.edit_rim("active=\"True\"", "active=\"False\"");
    edited_signed_info: "Signature: does not verify",
        s.edit_rim("<ds:Transforms>", "<ds:Transforms> ");
    a_rim_that_is_only_spelt_differently: ACCEPTED,
        s.edit_rim("active=\"True\" alternatives=\"1\"", "alternatives = '1'\nactive='&#84;rue'")
            .edit_rim("<Payload>", "<Payload><!-- note -->");
    a_dtd: "Malformed: DTD", s.edit_rim("<SoftwareIdentity", "<!DOCTYPE a []><SoftwareIdentity");
    a_processing_instruction: "Malformed: processing", s.edit_rim("<Payload>", "<Payload><?a?>");
    a_second_signature: "Malformed: one Signature",
        s.edit_rim("<ds:KeyInfo>", "<ds:KeyInfo><ds:Signature/>");
    a_second_reference: "Malformed: other parts",
        s.edit_rim("</ds:Reference>", "</ds:Reference><ds:Reference/>");
    a_payload_inside_the_signature: "Malformed: one Payload",
        s.edit_rim("<ds:KeyInfo>", "<ds:KeyInfo><Payload/>");
    a_version_inside_the_signature: "Malformed: one Meta",
        s.edit_rim("<ds:KeyInfo>", "<ds:KeyInfo><Meta colloquialVersion='9'/>");
    a_reference_to_a_part: "Malformed: URI", s.edit_rim("URI=\"\"", "URI=\"#part\"");
    another_canonicalisation: "Malformed: Algorithm", s.edit_rim("xml-c14n11", "xml-exc-c14n#");
    another_transform: "Malformed: Algorithm", s.edit_rim("#enveloped-signature", "#base64");
    another_digest: "Malformed: Algorithm", s.edit_rim("more#sha384", "more#md5");
    another_signature_method: "Malformed: Algorithm", s.edit_rim("#ecdsa-sha384", "#hmac-sha384");
    hashes_in_another_namespace: "Malformed: without Hash0",
        s.edit_rim("xmlenc#sha384", "xmlenc#sha256");

    another_vbios_measurement: "GpuMeasurement: at index 9\n", s.gpu.blocks[9].1[0] ^= 1;
    another_driver_measurement: "GpuMeasurement: at index 40\n", s.gpu.blocks[40].1[47] ^= 1;
    a_missing_block: "GpuMeasurement: at index 0\n", s.gpu.blocks.remove(0);
    an_inactive_measurement: ACCEPTED, s.gpu.blocks[13].1[0] ^= 1;
    a_second_alternative: ACCEPTED, s.gpu.driver_rim.entries[7].1.insert(0, [0; 48]);
    the_decoder_while_it_is_on: "GpuMeasurement: at index 35", s.gpu.blocks[35].1[0] ^= 1;
    the_decoder_while_it_is_off: ACCEPTED,
        s.field(opaque::NVDEC0_STATUS, Some(&[0x55])).gpu.blocks[35].1[0] ^= 1;

    a_certificate_on_hold: "Revoked: on hold", s.lenient().gpu.ocsp[3].status = OcspStatus::OnHold;
    a_certificate_unknown_to_nvidia: "Revoked: unknown",
        s.lenient().gpu.ocsp[3].status = OcspStatus::Unknown;
    a_stale_reply: "RevocationUnknown", s.gpu.ocsp[0].validity = EXPIRED;
    a_reply_from_the_future: "RevocationUnknown", s.gpu.ocsp[0].validity = NOT_YET;
    a_stale_reply_if_the_policy_allows: ": unchecked  revocation", s.stale(OcspStatus::Good);
    a_stale_hold: ": unchecked  revocation", s.stale(OcspStatus::OnHold);
    a_revocation_never_goes_stale: "Revoked", s.stale(OcspStatus::Revoked);
    a_reply_from_the_issuer_itself: ACCEPTED, s.gpu.ocsp[0].responder = None;
    a_forged_reply: "Signature: OCSP", {
        s.lenient().gpu.ocsp[0].responder = None;
        s.tamper(|a| flip_last(&mut nvidia(a).ocsp[0]))
    };
    a_forged_responder: "Chain: does not verify",
        s.lenient().tamper(|a| flip_last(&mut nvidia(a).ocsp[0]));
    a_responder_for_something_else: "Chain: OCSP signing", s.responder().extensions.clear();
    an_expired_responder: "Validity: responder", s.responder().validity = EXPIRED;
    replies_about_another_gpu: "RevocationUnknown",
        s.tamper(|a| nvidia(a).ocsp = INTEL.authority().gpu(&GpuPlan::default()).collateral.ocsp);
    an_error_from_the_responder: "Malformed: responder",
        s.tamper(|a| nvidia(a).ocsp.push([0x30, 3, 0x0a, 1, 3].into()));
    too_many_replies: "Malformed",
        s.tamper(|a| nvidia(a).ocsp = vec![nvidia(a).ocsp[0].clone(); 33]);
}
