//! Evidence as a folder of files, for auditors.

use std::{collections::BTreeMap, time::SystemTime};

use anchorite_evidence::{
    attestation::from_versioned_json,
    reader::hex,
    refusal::{found, malformed},
};
use anchorite_protocol::Binding;
use data_encoding::HEXLOWER_PERMISSIVE;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    ATTESTATION_VERSION, AmdCollateral, Appraisal, Attestation, Blob, Collateral, CpuEvidence,
    Evidence, GpuEvidence, IntelCollateral, NvidiaCollateral, Policy, Refusal, SignedJson,
    appraisal::Stage,
    judge::{Judge, Scope},
    pki,
    snp::{Report, Signer},
    tdx::split_reply,
};

/// A folder's contents by relative path, with `/` between the parts.
pub type Files = BTreeMap<String, Vec<u8>>;

/// No file of evidence is larger.
pub const MAX_EVIDENCE_FILE_BYTES: usize = 1 << 20;

const CONNECTION: &str = "connection.json";
const RELEASE: &str = "release.toml";
/// Where a GPU's files lie when the top of the folder holds a CPU's.
const GPU_FOLDER: &str = "gpu/";

#[derive(Serialize, Deserialize)]
struct Connection {
    version: u32,
    binding: Binding,
    claims: String,
}

/// Lays out one exchange so that [`check_evidence`] can judge it again without a network.
pub fn save_evidence(attestation: &Attestation) -> Files {
    let Attestation { version, binding, claims, evidence, release } = attestation;
    let Evidence { cpu, gpu, collateral } = evidence;
    let mut files = Files::new();
    let mut put = |name: &str, bytes: Option<&[u8]>| {
        files.extend(bytes.map(|bytes| (name.to_owned(), bytes.to_vec())));
    };
    let connection = Connection { version: *version, binding: *binding, claims: claims.clone() };
    put(CONNECTION, Some(format!("{:#}\n", json!(connection)).as_bytes()));
    put(RELEASE, release.as_deref().map(str::as_bytes));
    match cpu {
        CpuEvidence::Snp { report } => {
            put("report.bin", Some(report));
            if let Some(amd) = &collateral.amd {
                let vlek = Report::parse(report).is_ok_and(|report| report.signer == Signer::Vlek);
                put(if vlek { "vlek.der" } else { "vcek.der" }, Some(&amd.leaf));
                put("chain.pem", Some(pki::to_pem(&amd.chain).as_bytes()));
                put("crl.der", amd.crl.as_deref());
            }
        }
        CpuEvidence::Tdx { quote, event_log } => {
            put("quote.bin", Some(quote));
            put("ccel.bin", event_log.as_deref());
            let intel =
                collateral.intel.as_ref().map(|intel| format!("{:#}\n", write_intel(intel)));
            put("collateral.json", intel.as_ref().map(String::as_bytes));
        }
    }
    if let Some(gpu) = gpu {
        let mut put = |name: &str, bytes| put(&format!("{GPU_FOLDER}{name}"), bytes);
        let chain = pki::to_pem(&gpu.chain);
        put("report.bin", Some(&gpu.report));
        put("chain.pem", Some(chain.as_bytes()));
        if let Some(nvidia) = &collateral.nvidia {
            put("driver-rim.xml", nvidia.driver_rim.as_deref());
            put("vbios-rim.xml", nvidia.vbios_rim.as_deref());
            for (index, reply) in nvidia.ocsp.iter().enumerate() {
                put(&format!("ocsp/{index:02}.der"), Some(reply));
            }
        }
    }
    files
}

/// Judges a saved connection, or a bare SNP report, TDX quote or GPU report, as of `at`.
pub fn check_evidence(files: &Files, policy: Option<&Policy>, at: SystemTime) -> Appraisal {
    let scope = match policy {
        None => Scope::Genuineness,
        Some(_) if files.contains_key(CONNECTION) => Scope::Connection,
        Some(_) => Scope::Report,
    };
    let defaults = Policy::default();
    let mut judge = Judge::new(policy.unwrap_or(&defaults), scope, at.into());
    if let Err(refusal) = check(&mut judge, files) {
        judge.refuse(refusal);
    }
    judge.finish()
}

fn check(judge: &mut Judge, files: &Files) -> Result<(), Refusal> {
    let top = Folder { files, prefix: "" };
    let mut collateral = Collateral::default();
    let (mut cpu, mut gpu_folder) = (None, Folder { files, prefix: GPU_FOLDER });
    if let Some(quote) = top.optional(&["quote.bin"])? {
        cpu = Some(CpuEvidence::Tdx { quote, event_log: top.optional(&["ccel.bin"])? });
        let intel = top.optional(&["collateral.json"])?;
        collateral.intel = intel.map(|json| read_intel(&json)).transpose()?;
    } else {
        let report = top.required(&["report.bin", "quote.bin"])?;
        // An SNP report starts with its version, and a GPU's with an SPDM request.
        if report.starts_with(&[0x11, 0xe0]) {
            gpu_folder = top;
        } else {
            cpu = Some(CpuEvidence::Snp { report });
            collateral.amd = Some(AmdCollateral {
                leaf: top.required(&["vcek.der", "vcek.pem", "vlek.der", "vlek.pem"])?,
                chain: top.required(&["chain.pem", "chain.der"])?,
                crl: top.optional(&["crl.der", "crl.pem"])?,
            });
        }
    }
    let (gpu, nvidia) = gpu_folder.gpu()?.unzip();
    collateral.nvidia = nvidia;
    let release = top.optional(&[RELEASE])?.map(|text| String::from_utf8_lossy(&text).into_owned());

    match (top.optional(&[CONNECTION])?, cpu) {
        (Some(json), Some(cpu)) => {
            let Connection { version, binding, claims } =
                from_versioned_json(CONNECTION, ATTESTATION_VERSION, &json)?;
            let evidence = Evidence { cpu, gpu, collateral };
            judge.attestation(&Attestation { version, binding, claims, evidence, release }, None);
        }
        (Some(_), None) => return Err(Refusal::Missing(found("a CPU's report", "only a GPU's"))),
        (None, cpu) => {
            match &cpu {
                Some(cpu) => judge.cpu(cpu, &collateral, release.as_deref()),
                None => judge.unchecked("the guest: this folder holds no CPU evidence"),
            }
            judge.stage = Stage::Gpu;
            if let Some(gpu) = &gpu {
                judge.gpu(gpu, &collateral, &[]);
                judge.unchecked("the GPU's developer tools: only a connection's claims show them");
            } else if judge.policy.gpu.required {
                judge.refuse(Refusal::GpuMissing(found("GPU evidence", "none")));
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Folder<'a> {
    files: &'a Files,
    prefix: &'a str,
}

impl Folder<'_> {
    /// The first of `names` that exists.
    fn optional(&self, names: &[&str]) -> Result<Option<Blob>, Refusal> {
        let mut paths = names.iter().map(|name| format!("{}{name}", self.prefix));
        paths.find_map(|path| self.files.get_key_value(&path)).map(bounded).transpose()
    }

    fn required(&self, names: &[&str]) -> Result<Blob, Refusal> {
        let expected = format!("a file named {}{}", self.prefix, names.join(" or "));
        self.optional(names)?.ok_or_else(|| Refusal::Missing(found(expected, "none")))
    }

    fn gpu(&self) -> Result<Option<(GpuEvidence, NvidiaCollateral)>, Refusal> {
        let Some(report) = self.optional(&["report.bin"])? else { return Ok(None) };
        let chain = self.required(&["chain.pem", "chain.der"])?;
        let ocsp = format!("{}ocsp/", self.prefix);
        let is_reply = |path: &String| path.starts_with(&ocsp) && path.ends_with(".der");
        let replies = self.files.iter().filter(|(path, _)| is_reply(path));
        let collateral = NvidiaCollateral {
            driver_rim: self.optional(&["driver-rim.xml"])?,
            vbios_rim: self.optional(&["vbios-rim.xml"])?,
            ocsp: replies.map(bounded).collect::<Result<_, _>>()?,
        };
        Ok(Some((GpuEvidence { report, chain }, collateral)))
    }
}

fn bounded((path, bytes): (&String, &Vec<u8>)) -> Result<Blob, Refusal> {
    match bytes.len() {
        ..=MAX_EVIDENCE_FILE_BYTES => Ok(Blob(bytes.clone())),
        _ => Err(malformed(path, "a file larger than 1 MiB")),
    }
}

/// `collateral.json` has the layout that other DCAP verifiers read and write.
fn write_intel(intel: &IntelCollateral) -> Value {
    let mut json = json!({
        "root_ca_crl": hex(&intel.root_crl),
        "pck_crl": hex(&intel.pck_crl),
        "pck_crl_issuer_chain": pki::to_pem(&intel.pck_crl_chain),
    });
    for (key, document) in [("tcb_info", &intel.tcb_info), ("qe_identity", &intel.qe_identity)] {
        json[key] = String::from_utf8_lossy(&document.text).into();
        json[format!("{key}_signature")] = hex(&document.signature).into();
        json[format!("{key}_issuer_chain")] = pki::to_pem(&document.chain).into();
    }
    json
}

fn read_intel(bytes: &[u8]) -> Result<IntelCollateral, Refusal> {
    const WHAT: &str = "collateral.json";
    let json: Value = serde_json::from_slice(bytes).map_err(|error| malformed(WHAT, error))?;
    // Binary values are hexadecimal. PEM and JSON text never are.
    let entry = |key: &str| match json.get(key).and_then(Value::as_str).map(str::as_bytes) {
        Some(text) => Ok(Blob(HEXLOWER_PERMISSIVE.decode(text).unwrap_or_else(|_| text.to_vec()))),
        None => Err(malformed(WHAT, format!("one without the text `{key}`"))),
    };
    let document = |key: &str, name: &str| {
        let text = entry(key)?;
        Ok::<_, Refusal>(SignedJson {
            // Some tools keep Intel's whole reply.
            text: split_reply(&text, name).map_or_else(|| text.clone(), |(inner, _)| inner.into()),
            signature: entry(&format!("{key}_signature"))?,
            chain: entry(&format!("{key}_issuer_chain"))?,
        })
    };
    Ok(IntelCollateral {
        root_crl: entry("root_ca_crl")?,
        pck_crl: entry("pck_crl")?,
        pck_crl_chain: entry("pck_crl_issuer_chain")?,
        tcb_info: document("tcb_info", "tcbInfo")?,
        qe_identity: document("qe_identity", "enclaveIdentity")?,
    })
}
