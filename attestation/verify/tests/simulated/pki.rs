//! What a certificate, CRL or OCSP reply may say that limits its own use.

use anchorite_simulator::{CertificatePlan, Extension};
use anchorite_verify::pki::write::{oid, sequence};

use crate::scene::{ACCEPTED, Scene};

const OCSP_SIGNING: &str = "1.3.6.1.5.5.7.3.9";
const ANY_PURPOSE: &str = "2.5.29.37.0";
const EC_KEY: &str = "1.2.840.10045.2.1";
const ECDH_KEY: &str = "1.3.132.1.12";
const P256: &str = "1.2.840.10045.3.1.7";
const SECP256K1: &str = "1.3.132.0.10";

fn keep_to(certificate: &mut CertificatePlan, purpose: &str) {
    certificate.set("2.5.29.37", sequence(&[oid(purpose)]));
}

fn label(certificate: &mut CertificatePlan, algorithm: &str, curve: &str) {
    certificate.key_algorithm = Some(sequence(&[oid(algorithm), oid(curve)]));
}

fn unknown(critical: bool) -> Vec<Extension> {
    vec![Extension { oid: "1.2.3".into(), critical, value: sequence(&[]) }]
}

impl Scene {
    fn crl_entry(&mut self, critical: bool) {
        self.tdx.pck_crl.revoked_serials = vec![9];
        self.tdx.pck_crl.entry_extensions = unknown(critical);
    }
}

cases! {
    s = Scene::gpu();

    an_ocsp_responder_that_signs_rims: "Chain: may sign the driver RIM",
        keep_to(&mut s.gpu.rim_chain[0], OCSP_SIGNING);
    a_pck_for_another_purpose: "Chain: may sign the enclave's report",
        keep_to(&mut s.tdx.pck, OCSP_SIGNING);
    a_ca_for_another_purpose: "Chain: may not sign certificates",
        keep_to(&mut s.tdx.pck_ca, OCSP_SIGNING);
    a_signer_for_any_purpose: ACCEPTED, keep_to(&mut s.gpu.rim_chain[0], ANY_PURPOSE);
    a_responder_for_any_purpose: "Chain: OCSP signing",
        keep_to(s.gpu.ocsp[0].responder.as_mut().unwrap(), ANY_PURPOSE);
    a_responder_that_may_not_sign: "Chain: OCSP signing",
        s.gpu.ocsp[0].responder.as_mut().unwrap().set("2.5.29.15", vec![3, 2, 2, 0x04]);

    a_key_with_its_true_label: ACCEPTED, label(&mut s.tdx.pck, EC_KEY, P256);
    a_leaf_key_on_another_curve: "Chain: a P256 key", label(&mut s.tdx.pck, EC_KEY, SECP256K1);
    a_leaf_key_for_key_agreement: "Chain: a P256 key", label(&mut s.tdx.pck, ECDH_KEY, P256);
    a_ca_key_on_another_curve: "Chain: does not verify", label(&mut s.tdx.pck_ca, EC_KEY, SECP256K1);
    a_responder_key_on_another_curve: "Signature: OCSP",
        label(s.gpu.ocsp[0].responder.as_mut().unwrap(), EC_KEY, P256);

    an_extension_on_a_crl_entry: ACCEPTED, s.crl_entry(false);
    a_critical_extension_on_a_crl_entry: "Malformed: critical", s.crl_entry(true);
    an_extension_on_an_answer: ACCEPTED, s.gpu.ocsp[0].answer_extensions = unknown(false);
    a_critical_extension_on_an_answer: "Malformed: critical",
        s.gpu.ocsp[0].answer_extensions = unknown(true);
    an_extension_on_a_reply: ACCEPTED, s.gpu.ocsp[0].reply_extensions = unknown(false);
    a_critical_extension_on_a_reply: "Malformed: critical",
        s.gpu.ocsp[0].reply_extensions = unknown(true);
}
