//! A simulated TDX machine.

use anchorite_protocol::{Hex, sha256};
use anchorite_verify::{
    Blob, CpuEvidence, IntelCollateral, SignedJson, TdxMeasurement,
    pki::{
        to_pem,
        write::{integer, octets, oid, sequence, tagged},
    },
    tdx::{QE_VENDOR, SGX_EXTENSION, TCB_SIGNER_NAME},
};
use serde_json::{Value, json};

use super::{
    ALWAYS, Authority, CertificatePlan, CrlPlan,
    pki::{Algorithm, Key, chain},
    prefixed, put, sha384,
};

/// What a simulated machine will sign and present.
#[derive(Clone)]
pub struct TdxPlan {
    pub header: [u8; 48],
    /// Absent in a quote of version 4.
    pub body_type: Option<u16>,
    /// All but the report data.
    pub body: Vec<u8>,
    /// All but the hash of the attestation key.
    pub qe_report: [u8; 384],
    pub event_log: Option<Vec<u8>>,
    pub pck_ca: CertificatePlan,
    pub pck: CertificatePlan,
    pub tcb_signer: CertificatePlan,
    pub root_crl: CrlPlan,
    pub pck_crl: CrlPlan,
    pub tcb_info: Value,
    pub qe_identity: Value,
}

/// What stands where the firmware would log the events of RTMR0, RTMR1 and RTMR2.
const EVENTS: [&str; 3] = ["simulated machine", "simulated kernel", "simulated command line"];
const FMSPC: [u8; 6] = [0x51; 6];
const QE_SIGNER: [u8; 32] = [0x51; 32];

/// A simulator measures nothing. These only stand where measurements would.
pub(super) fn measurement() -> TdxMeasurement {
    let [rtmr0, rtmr1, rtmr2] =
        EVENTS.map(|event| Hex(sha384(&[[0; 48], sha384(event.as_bytes())].concat())));
    let mrtd = Hex(sha384(b"anchorite simulated firmware"));
    TdxMeasurement { mrtd, rtmr0, rtmr1, rtmr2, rtmr3: Hex([0; 48]) }
}

/// A machine with nothing wrong, which makes quotes of version 5.
impl Default for TdxPlan {
    fn default() -> Self {
        let mut header = [0; 48];
        put(&mut header, 0, &[5, 0, 2, 0, 0x81]);
        put(&mut header, 12, &QE_VENDOR);

        let mut body = vec![0; 648];
        let TdxMeasurement { mrtd, rtmr0, rtmr1, rtmr2, .. } = measurement();
        for offset in [0, 584] {
            put(&mut body, offset, &[6, 1, 3]);
        }
        put(&mut body, 120, &(1u64 << 28).to_le_bytes());
        put(&mut body, 136, &mrtd.0);
        put(&mut body, 328, &[rtmr0.0, rtmr1.0, rtmr2.0].concat());

        let mut qe_report = [0; 384];
        qe_report[48] = 0x15;
        put(&mut qe_report, 128, &QE_SIGNER);
        put(&mut qe_report, 256, &[2, 0, 4, 0]);

        let mut plan = Self {
            header,
            body_type: Some(3),
            body,
            qe_report,
            event_log: Some(event_log()),
            pck_ca: CertificatePlan::authority("Simulated PCK Platform CA", 2),
            pck: CertificatePlan::leaf("Simulated PCK Certificate", 3),
            tcb_signer: CertificatePlan::leaf(TCB_SIGNER_NAME, 4),
            root_crl: CrlPlan::default(),
            pck_crl: CrlPlan::default(),
            tcb_info: tcb_info(),
            qe_identity: qe_identity(),
        };
        plan.certify([3; 16], 13);
        plan
    }
}

impl TdxPlan {
    /// Puts these SGX components and this PCE SVN into the PCK certificate.
    pub fn certify(&mut self, components: [u8; 16], pce_svn: u16) {
        let entry = |arc: &str, value| sequence(&[oid(&format!("{SGX_EXTENSION}.{arc}")), value]);
        let versions = components.map(u32::from).into_iter().chain([pce_svn.into()]);
        let mut tcb: Vec<_> =
            versions.zip(1..).map(|(svn, arc)| entry(&format!("2.{arc}"), integer(svn))).collect();
        tcb.push(entry("2.18", octets(&components)));
        let platform = [
            entry("1", octets(&[0x51; 16])),
            entry("2", sequence(&tcb)),
            entry("3", octets(&[0; 2])),
            entry("4", octets(&FMSPC)),
            // The SGX type, which is "scalable".
            entry("5", tagged(0x0a, &[1])),
        ];
        self.pck.set(SGX_EXTENSION, sequence(&platform));
    }
}

fn event_log() -> Vec<u8> {
    let mut log =
        [&[0, 0, 0, 0, 3, 0, 0, 0][..], &[0; 20], &prefixed(4, b"Spec ID Event03\0")].concat();
    for (event, index) in EVENTS.iter().zip(1u32..) {
        // The register, the type of a code event, and one digest, which is SHA-384.
        log.extend([index, 1, 1].map(u32::to_le_bytes).as_flattened());
        log.extend([0x0c, 0]);
        log.extend(sha384(event.as_bytes()));
        log.extend(prefixed(4, event.as_bytes()));
    }
    log
}

fn document(id: &str, version: u32, mut fields: Value) -> Value {
    fields["id"] = id.into();
    fields["version"] = version.into();
    fields["issueDate"] = ALWAYS.from.to_string().into();
    fields["nextUpdate"] = ALWAYS.until.to_string().into();
    fields["tcbEvaluationDataNumber"] = 20.into();
    fields
}

/// One current level, and an older one that has an advisory.
fn levels(current: Value, older: Value, advisory: &str) -> Value {
    let date = ALWAYS.from.to_string();
    json!([
        {"tcb": current, "tcbDate": date, "tcbStatus": "UpToDate"},
        {"tcb": older, "tcbDate": date, "tcbStatus": "OutOfDate", "advisoryIDs": [advisory]},
    ])
}

fn tcb_info() -> Value {
    let components = |svns: [u8; 16]| svns.map(|svn| json!({"svn": svn}));
    let platform = |sgx, pce: u16, microcode| {
        let mut tdx = [0; 16];
        put(&mut tdx, 0, &[5, 0, microcode]);
        json!({"sgxtcbcomponents": components([sgx; 16]), "pcesvn": pce, "tdxtcbcomponents": components(tdx)})
    };
    let module = json!({"mrsigner": Hex([0; 48]), "attributes": Hex([0; 8]), "attributesMask": Hex([0xff; 8])});
    let mut identity = module.clone();
    identity["id"] = "TDX_01".into();
    identity["tcbLevels"] = levels(json!({"isvsvn": 6}), json!({"isvsvn": 4}), "SIMULATED-MODULE");
    let fields = json!({
        "fmspc": Hex(FMSPC),
        "pceId": "0000",
        "tcbType": 0,
        "tdxModule": module,
        "tdxModuleIdentities": [identity],
        "tcbLevels": levels(platform(3, 13, 3), platform(2, 11, 2), "SIMULATED-PLATFORM"),
    });
    document("TDX", 3, fields)
}

fn qe_identity() -> Value {
    let fields = json!({
        "miscselect": "00000000",
        "miscselectMask": "FFFFFFFF",
        "attributes": "11000000000000000000000000000000",
        "attributesMask": "FBFFFFFFFFFFFFFF0000000000000000",
        "mrsigner": Hex(QE_SIGNER),
        "isvprodid": 2,
        "tcbLevels": levels(json!({"isvsvn": 4}), json!({"isvsvn": 2}), "SIMULATED-ENCLAVE"),
    });
    document("TD_QE", 2, fields)
}

pub struct TdxMachine {
    /// The header and body, and where in them the body starts.
    unsigned: (Vec<u8>, usize),
    attestation_key: Key,
    certification: Vec<u8>,
    event_log: Option<Blob>,
    pub collateral: IntelCollateral,
}

impl Authority {
    pub fn tdx(&self, plan: &TdxPlan) -> TdxMachine {
        let key = || Key::generate(Algorithm::P256);
        let (root, attestation_key) = (&self.root, key());
        let pck_ca = root.issue(&plan.pck_ca, self.intermediate_key.clone());
        let pck = pck_ca.issue(&plan.pck, key());
        let tcb_signer = root.issue(&plan.tcb_signer, key());

        let authentication_data = [0x51; 32];
        let mut qe_report = plan.qe_report;
        let key_hash = sha256(&[&attestation_key.public()[1..], &authentication_data].concat());
        put(&mut qe_report, 320, &key_hash.0);
        let enclave = [
            &qe_report[..],
            &pck.key.sign_raw(&qe_report),
            &prefixed(2, &authentication_data),
            &5u16.to_le_bytes(),
            &prefixed(4, to_pem(&chain(&[&pck, &pck_ca, root])).as_bytes()),
        ];
        let body = match plan.body_type {
            Some(kind) => [&kind.to_le_bytes()[..], &prefixed(4, &plan.body)].concat(),
            None => plan.body.clone(),
        };
        let unsigned = [&plan.header[..], &body].concat();
        let signed = |document: &Value| SignedJson {
            text: document.to_string().into(),
            signature: tcb_signer.key.sign_raw(document.to_string().as_bytes()).into(),
            chain: chain(&[&tcb_signer, root]).into(),
        };
        TdxMachine {
            unsigned: (unsigned, plan.header.len() + body.len() - plan.body.len()),
            attestation_key,
            certification: [&6u16.to_le_bytes()[..], &prefixed(4, &enclave.concat())].concat(),
            event_log: plan.event_log.clone().map(Blob),
            collateral: IntelCollateral {
                root_crl: root.crl(&plan.root_crl).into(),
                pck_crl: pck_ca.crl(&plan.pck_crl).into(),
                pck_crl_chain: chain(&[&pck_ca, root]).into(),
                tcb_info: signed(&plan.tcb_info),
                qe_identity: signed(&plan.qe_identity),
            },
        }
    }
}

impl TdxMachine {
    pub fn report(&self, report_data: &[u8; 64]) -> CpuEvidence {
        let ((mut quote, body), key) = (self.unsigned.clone(), &self.attestation_key);
        put(&mut quote, body + 520, report_data);
        let proof = [&key.sign_raw(&quote), &key.public()[1..], &self.certification].concat();
        quote.extend(prefixed(4, &proof));
        CpuEvidence::Tdx { quote: quote.into(), event_log: self.event_log.clone() }
    }
}
