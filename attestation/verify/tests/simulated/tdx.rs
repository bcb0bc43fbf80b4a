use anchorite_simulator::TdxPlan;
use anchorite_verify::{Attestation, IntelCollateral, pki::to_pem, tdx::SGX_EXTENSION};
use serde_json::Value;

use crate::scene::{
    ACCEPTED, EXPIRED, FORGER, INTEL, NOT_YET, Scene, flip_first_signature, flip_last, report,
};

/// Offsets in a quote of version 5 with a body of type 3.
const BODY: usize = 48 + 6;
const ATTESTATION_KEY: usize = BODY + 648 + 4 + 64;
const QE_REPORT: usize = ATTESTATION_KEY + 64 + 6;
const AUTHENTICATION_DATA: usize = QE_REPORT + 384 + 64 + 2;

fn intel(attestation: &mut Attestation) -> &mut IntelCollateral {
    attestation.evidence.collateral.intel.as_mut().unwrap()
}

impl Scene {
    fn body(&mut self, kind: Option<u16>, size: usize) {
        self.tdx.header[0] = if kind.is_some() { 5 } else { 4 };
        self.tdx.body_type = kind;
        self.tdx.body.resize(size, 0);
    }

    /// Sets the start of TEE_TCB_SVN, at launch and now.
    fn svn(&mut self, launch: [u8; 3], now: [u8; 3]) -> &mut Self {
        self.tdx.body[..3].copy_from_slice(&launch);
        self.tdx.body[584..587].copy_from_slice(&now);
        self
    }

    fn both_svns(&mut self, svn: [u8; 3]) -> &mut Self {
        self.svn(svn, svn)
    }

    fn info(&mut self, pointer: &str, value: impl Into<Value>) -> &mut Self {
        *self.tdx.tcb_info.pointer_mut(pointer).unwrap() = value.into();
        self
    }

    fn identity(&mut self, pointer: &str, value: impl Into<Value>) -> &mut Self {
        *self.tdx.qe_identity.pointer_mut(pointer).unwrap() = value.into();
        self
    }

    fn outdated(&mut self) -> &mut Self {
        self.tdx.certify([2; 16], 13);
        self
    }

    fn except(&mut self, advisory: &str, expires: &str) -> &mut Self {
        self.set(&format!("tdx.exceptions = [{{ advisory = '{advisory}', expires = {expires} }}]"))
    }

    /// Changes one register, with no log to contradict it.
    fn register(&mut self, offset: usize) {
        self.tdx.event_log = None;
        self.tdx.body[offset] ^= 1;
    }

    fn log(&mut self) -> &mut Vec<u8> {
        self.tdx.event_log.as_mut().unwrap()
    }
}

#[test]
fn each_td_attribute_bit_is_judged() {
    for bit in 0..64 {
        let mut scene = Scene::tdx();
        scene.tdx.body[120 + bit / 8] ^= 1 << (bit % 8);
        scene.gives(match bit {
            0 => "Debug",
            29 => "Migration",
            1..=15 | 17 | 23..=26 | 28 | 32..=61 => "TdAttributes",
            _ => ACCEPTED,
        });
    }
}

#[test]
fn each_sgx_component_counts() {
    for index in 0..16 {
        let (mut scene, mut components) = (Scene::tdx(), [200; 16]);
        components[index] = 2;
        scene.tdx.certify(components, 13);
        scene.gives("TcbStatus: SIMULATED-PLATFORM");
    }
}

#[test]
fn a_status_is_accepted_only_if_listed() {
    for status in [
        "SWHardeningNeeded",
        "ConfigurationNeeded",
        "ConfigurationAndSWHardeningNeeded",
        "OutOfDate",
        "OutOfDateConfigurationNeeded",
    ] {
        let mut scene = Scene::tdx();
        scene.info("/tcbLevels/0/tcbStatus", status).gives(&format!("TcbStatus: {status};"));
        scene.set(&format!("tdx.tcb_statuses = ['{status}']")).gives(ACCEPTED);
    }
}

cases! {
    s = Scene::tdx();

    version_4: ": version 4", s.body(None, 584);
    a_body_of_type_2: ACCEPTED, s.body(Some(2), 584);
    a_body_of_type_4: ACCEPTED, s.body(Some(4), 885);
    a_body_of_type_5: "Version", s.body(Some(5), 648);
    a_body_of_the_wrong_size: "Malformed: type 2 with 648", s.body(Some(2), 648);
    version_3: "Version", s.tdx.header[0] = 3;
    version_6: "Version", s.tdx.header[0] = 6;
    another_key_type: "Malformed: key type 3", s.tdx.header[2] = 3;
    an_sgx_quote: "Malformed: TEE type 0x0", s.tdx.header[4] = 0;
    another_vendor: "Malformed: vendor", s.tdx.header[12] ^= 1;
    zero_padding: ACCEPTED, s.tamper(|a| report(a).extend([0; 3065]));
    other_padding: "Malformed: after its end", s.tamper(|a| report(a).extend([0, 1]));
    other_certification_data: "Malformed: type 7", s.tamper(|a| report(a)[QE_REPORT - 6] = 7);

    a_changed_body: "Signature: the quote", s.tamper(|a| report(a)[BODY + 184] ^= 1);
    a_changed_qe_report: "Signature: enclave's report", s.tamper(|a| report(a)[QE_REPORT] ^= 1);
    another_attestation_key: "KeyBinding", s.tamper(|a| report(a)[ATTESTATION_KEY] ^= 1);
    other_authentication_data: "KeyBinding", s.tamper(|a| report(a)[AUTHENTICATION_DATA] ^= 1);
    an_unknown_root: "Root", s.authority = &FORGER;
    a_pck_from_another_ca: "Chain", s.tdx.pck.issuer_name = Some("Another CA".into());
    an_expired_pck: "Validity: PCK Certificate", s.tdx.pck.validity = EXPIRED;
    an_expired_pck_ca: "Validity: Platform CA", s.tdx.pck_ca.validity = EXPIRED;
    a_pck_for_no_platform: "Malformed: SGX extension", s.tdx.pck.remove(SGX_EXTENSION);

    no_collateral: "Missing", s.tamper(|a| a.evidence.collateral.intel = None);
    a_revoked_pck: "Revoked: PCK Certificate", s.tdx.pck_crl.revoked_serials = vec![3];
    a_revoked_pck_ca: "Revoked: Platform CA", s.tdx.root_crl.revoked_serials = vec![2];
    a_revoked_tcb_signer: "Revoked: TCB Signing", s.tdx.root_crl.revoked_serials = vec![4];
    an_expired_root_crl: "Validity: CRL of Anchorite", s.tdx.root_crl.validity = EXPIRED;
    an_expired_pck_crl: "Validity: CRL of Simulated PCK", s.tdx.pck_crl.validity = EXPIRED;
    a_forged_root_crl: "Signature: CRL of Anchorite",
        s.tamper(|a| flip_last(&mut intel(a).root_crl));
    a_forged_pck_crl: "Signature: CRL of Simulated PCK",
        s.tamper(|a| flip_last(&mut intel(a).pck_crl));
    the_other_cas_crl: "Collateral", s.tdx.pck_crl.issuer_name = Some("Processor CA".into());
    the_other_cas_crl_chain: "Collateral",
        s.tamper(|a| intel(a).pck_crl_chain = intel(a).tcb_info.chain.clone());
    chains_in_pem: ACCEPTED,
        s.tamper(|a| intel(a).tcb_info.chain = to_pem(&intel(a).tcb_info.chain).into());

    tcb_info_under_another_root: "Root",
        s.tamper(|a| intel(a).tcb_info = FORGER.tdx(&TdxPlan::default()).collateral.tcb_info);
    a_forged_tcb_signer: "Chain", s.tamper(|a| flip_first_signature(&mut intel(a).tcb_info.chain));
    a_forged_qe_signer: "Chain",
        s.tamper(|a| flip_first_signature(&mut intel(a).qe_identity.chain));
    an_expired_tcb_signer: "Validity: TCB Signing", s.tdx.tcb_signer.validity = EXPIRED;
    a_signer_with_another_job: "Chain: Report Signing",
        s.tdx.tcb_signer.name = "Report Signing".into();
    respaced_tcb_info: "Signature: TCB info",
        s.tamper(|a| intel(a).tcb_info.text.0.insert(1, b' '));
    respaced_qe_identity: "Signature: QE identity",
        s.tamper(|a| intel(a).qe_identity.text.0.insert(1, b' '));
    tcb_info_for_sgx: "Collateral", s.info("/id", "SGX");
    tcb_info_of_version_2: "Collateral", s.info("/version", 2);
    another_tcb_type: "Version", s.info("/tcbType", 1);
    the_identity_of_another_enclave: "Collateral", s.identity("/id", "QE");
    expired_tcb_info: "Validity: TCB info", s.info("/nextUpdate", EXPIRED.until.to_string());
    tcb_info_from_the_future: "Validity: TCB info", s.info("/issueDate", NOT_YET.from.to_string());
    an_expired_qe_identity: "Validity: QE identity",
        s.identity("/nextUpdate", EXPIRED.until.to_string());
    another_fmspc: "Collateral: 515151515152", s.info("/fmspc", "515151515152");
    another_pce: "Collateral: PCE 0001", s.info("/pceId", "0001");
    an_old_evaluation: "TcbEvaluation", s.info("/tcbEvaluationDataNumber", 17);
    an_old_qe_evaluation: "TcbEvaluation", s.identity("/tcbEvaluationDataNumber", 17);
    an_old_evaluation_under_version_1: "TcbEvaluation",
        s.version_1().info("/tcbEvaluationDataNumber", 17);
    an_old_evaluation_if_the_policy_allows: ACCEPTED,
        s.set("tdx.min_tcb_evaluation = 17").info("/tcbEvaluationDataNumber", 17);

    another_qe_signer: "QuotingEnclave: MRSIGNER", s.tdx.qe_report[128] ^= 1;
    another_qe_product: "QuotingEnclave: product", s.tdx.qe_report[256] = 1;
    another_miscselect: "QuotingEnclave: MISCSELECT", s.tdx.qe_report[16] = 1;
    a_miscselect_outside_the_mask: ACCEPTED,
        s.identity("/miscselectMask", "FEFFFFFF").tdx.qe_report[16] = 1;
    other_qe_attributes: "QuotingEnclave: attributes", s.tdx.qe_report[49] = 1;
    a_debug_qe_whatever_the_mask: "QuotingEnclave",
        s.identity("/attributesMask", "00".repeat(16)).tdx.qe_report[48] |= 2;
    an_outdated_qe: "TcbStatus: OutOfDate; open advisories: SIMULATED-ENCLAVE",
        s.tdx.qe_report[258] = 3;
    a_revoked_qe: "TcbStatus: Revoked", s.identity("/tcbLevels/0/tcbStatus", "Revoked");
    a_qe_below_every_level: "TcbLevel: quoting enclave", s.tdx.qe_report[258] = 1;

    an_outdated_pce: "TcbStatus: OutOfDate", s.tdx.certify([3; 16], 12);
    outdated_tdx_microcode: "TcbStatus: SIMULATED-PLATFORM", s.both_svns([6, 1, 2]);
    a_platform_below_every_level: "TcbLevel", s.tdx.certify([1; 16], 13);
    an_outdated_module: "TcbStatus: OutOfDate; open advisories: SIMULATED-MODULE",
        s.both_svns([4, 1, 3]);
    an_outdated_module_and_configuration: "TcbStatus: OutOfDateConfigurationNeeded",
        s.both_svns([4, 1, 3]).info("/tcbLevels/0/tcbStatus", "ConfigurationNeeded");
    a_revoked_module: "TcbStatus: Revoked",
        s.info("/tdxModuleIdentities/0/tcbLevels/0/tcbStatus", "Revoked");
    a_module_below_every_level: "TcbLevel: TDX module", s.both_svns([3, 1, 3]);
    an_unknown_module: "Module: TDX_0A", s.both_svns([6, 10, 3]);
    another_module_signer: "Module", s.tdx.body[64] = 1;
    other_module_attributes: "Module", s.tdx.body[112] = 1;
    a_first_generation_module: ACCEPTED, s.both_svns([5, 0, 3]);
    a_low_first_generation_module: "TcbLevel", s.both_svns([4, 0, 3]);
    another_first_generation_signer: "Module", s.both_svns([5, 0, 3]).tdx.body[64] = 1;
    a_module_updated_since_launch: "TcbStatus: TDRelaunchAdvised;", s.svn([4, 1, 3], [6, 1, 3]);
    a_module_that_is_worse_now: "TcbStatus: OutOfDate;", s.svn([6, 1, 3], [4, 1, 3]);

    an_excepted_advisory: ": with exceptions",
        s.outdated().except("simulated-platform", "2030-03-18");
    an_expired_exception: "TcbStatus: expired at 2030-03-17",
        s.outdated().except("SIMULATED-PLATFORM", "'2030-03-17'");
    an_exception_for_one_of_two: "TcbStatus: advisories: SIMULATED-MODULE",
        s.outdated().both_svns([4, 1, 3]).except("SIMULATED-PLATFORM", "2031-01-01");
    no_exception_for_a_revoked_level: "TcbStatus: Revoked",
        s.outdated()
            .info("/tcbLevels/1/tcbStatus", "Revoked")
            .except("SIMULATED-PLATFORM", "2031-01-01");

    an_unlisted_platform: "Platform", s.set("platforms = ['snp']");
    an_unlisted_fmspc: "Generation", s.set("tdx.fmspcs = ['00806f050000']");
    an_unlisted_chip: "Chip", s.set(&format!("tdx.chip_ids = ['{}']", "52".repeat(16)));
    a_listed_fmspc_and_chip: ACCEPTED,
        s.set(&format!("tdx = {{ fmspcs = ['515151515151'], chip_ids = ['{}'] }}", "51".repeat(16)));
    a_low_tee_tcb_svn: "MinimumTcb",
        s.set(&format!("tdx.min_tee_tcb_svn = '050004{}'", "00".repeat(13)));
    a_sufficient_tee_tcb_svn: ACCEPTED,
        s.set(&format!("tdx.min_tee_tcb_svn = '060103{}'", "00".repeat(13)));

    a_service_td: "ServiceTd", s.tdx.body[600] = 1;
    another_mrtd: "Measurement", s.register(136);
    another_rtmr0: "Measurement", s.register(328);
    another_rtmr1: "Measurement", s.register(376);
    another_rtmr2: "Measurement", s.register(424);
    another_rtmr3: "Measurement", s.register(472);
    a_snp_digest_does_not_trust_an_mrtd: "Measurement",
        s.unset("tdx.measurements")
            .set(&format!("snp.measurements = ['{}']", INTEL.measurement().launch_digest()));
    an_unmeasured_command_line: "UnmeasuredBoot", {
        s.tdx.event_log = None;
        s.tdx.body[424..472].fill(0);
        s.policy["tdx"]["measurements"][0]["rtmr2"] = "00".repeat(48).into()
    };

    no_event_log: ACCEPTED, s.tdx.event_log = None;
    a_padded_event_log: ": 3 events", s.log().extend([0xff; 4096]);
    a_changed_event: "EventLog: RTMR0", s.log()[48 + 14] ^= 1;
    an_event_that_is_not_extended: "EventLog: RTMR0", s.log()[48 + 4] = 3;
    an_event_for_no_register: "Malformed: event log", s.log()[48] = 5;
    a_truncated_event_log: "Malformed: event log", s.log().pop();
    an_rtmr3_that_the_guest_extended: ": replay to RTMR0 to RTMR2", {
        s.tdx.body[472..520].fill(0xaa);
        s.policy["tdx"]["measurements"][0]["rtmr3"] = "aa".repeat(48).into()
    };
}
