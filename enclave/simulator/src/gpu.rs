//! A simulated H100, which also stands in for its driver.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use anchorite_attester::{Error, GpuDriver, GpuState};
use anchorite_protocol::{Hex, random};
use anchorite_verify::{
    NvidiaCollateral, Period,
    nvidia::{FWID_EXTENSION, REQUEST, RESPONSE, opaque, uri},
    pki::{
        Certificate,
        ocsp::certificate_id,
        to_pem,
        write::{name, octets, oid, sequence, tagged, time},
    },
};
use data_encoding::BASE64;

use super::{
    ALWAYS, Authority, CertificatePlan, Extension,
    pki::{Algorithm, Holder, Key, chain, extensions},
    prefixed, sha384,
};

/// What a simulated GPU will sign and present.
#[derive(Clone)]
pub struct GpuPlan {
    pub state: GpuState,
    /// Leaf first, without the root.
    pub device_chain: Vec<CertificatePlan>,
    /// Block numbers and digests.
    pub blocks: Vec<(u8, [u8; 48])>,
    pub opaque: Vec<(u16, Vec<u8>)>,
    /// The signer first, without the root.
    pub rim_chain: Vec<CertificatePlan>,
    pub driver_rim: RimPlan,
    pub vbios_rim: RimPlan,
    /// For the three device CAs and then the three certificates of the manifests.
    pub ocsp: [OcspPlan; 6],
}

#[derive(Clone)]
pub struct RimPlan {
    pub version: String,
    pub product: String,
    /// Each index with its acceptable digests. One without any is inactive.
    pub entries: Vec<(u8, Vec<[u8; 48]>)>,
}

#[derive(Clone)]
pub struct OcspPlan {
    pub status: OcspStatus,
    pub validity: Period,
    /// Without one, the issuer signs the reply itself.
    pub responder: Option<CertificatePlan>,
    pub answer_extensions: Vec<Extension>,
    pub reply_extensions: Vec<Extension>,
}

#[derive(Clone, Copy)]
pub enum OcspStatus {
    Good,
    Revoked,
    OnHold,
    Unknown,
}

/// A GPU with nothing wrong.
impl Default for GpuPlan {
    fn default() -> Self {
        let digest = |index: u8| sha384(&[index]);
        let rim = |version: &str, active: fn(u8) -> bool| {
            let entry = |index| (index, Vec::from_iter(active(index).then(|| digest(index))));
            RimPlan {
                version: version.into(),
                product: "GH100".into(),
                entries: (0..64).map(entry).collect(),
            }
        };
        let fwid = sha384(b"anchorite simulated GPU firmware");
        let mut leaf = CertificatePlan::leaf("Simulated GPU", 10);
        leaf.set(FWID_EXTENSION, sequence(&[octets(&fwid)]));
        let mut responder = CertificatePlan::leaf("Simulated OCSP responder", 30);
        responder.set("2.5.29.37", sequence(&[oid("1.3.6.1.5.5.7.3.9")]));
        let ocsp = OcspPlan {
            status: OcspStatus::Good,
            validity: ALWAYS,
            responder: Some(responder),
            answer_extensions: Vec::new(),
            reply_extensions: Vec::new(),
        };
        Self {
            state: GpuState { confidential: true, devtools: false, production: true },
            device_chain: vec![
                leaf,
                CertificatePlan::authority("Simulated GPU boot ROM", 11),
                CertificatePlan::authority("Simulated GPU provisioner", 12),
                CertificatePlan::authority("Simulated GPU identity", 13),
            ],
            blocks: (0..64).map(|index| (index + 1, digest(index))).collect(),
            opaque: vec![
                (opaque::DRIVER_VERSION, b"0.0.1\0\0".into()),
                (opaque::VBIOS_VERSION, vec![0, 0x0a, 0, 0, 1, 0, 0, 0]),
                (opaque::NVDEC0_STATUS, vec![0xaa]),
                (opaque::CHIP_SKU, b"000\0".into()),
                (opaque::PROJECT, b"SIM\0".into()),
                (opaque::PROJECT_SKU, b"0000\0".into()),
                (opaque::FWID, fwid.into()),
            ],
            rim_chain: vec![
                CertificatePlan::leaf("Simulated RIM signer", 20),
                CertificatePlan::authority("Simulated RIM issuer", 21),
                CertificatePlan::authority("Simulated RIM CA", 22),
            ],
            driver_rim: rim("0.0.1", |index| matches!(index, 7 | 21..=40)),
            vbios_rim: rim("00.00.0a.00.01", |index| matches!(index, 0..=6 | 8..=12)),
            ocsp: std::array::from_fn(|_| ocsp.clone()),
        }
    }
}

/// Clones are the same device.
#[derive(Clone)]
pub struct SimulatedGpu {
    plan: GpuPlan,
    key: Arc<Key>,
    chain: String,
    ready: Arc<AtomicBool>,
    pub collateral: NvidiaCollateral,
}

impl Authority {
    pub fn gpu(&self, plan: &GpuPlan) -> SimulatedGpu {
        let (device, signers) = (self.descend(&plan.device_chain), self.descend(&plan.rim_chain));
        let links = device.windows(2).skip(1).chain(signers.windows(2));
        let ocsp = links.zip(&plan.ocsp).map(|(link, plan)| plan.sign(&link[0], &link[1]).into());
        SimulatedGpu {
            plan: plan.clone(),
            key: device[0].key.clone(),
            chain: to_pem(&chain(&Vec::from_iter(&device))),
            ready: Arc::default(),
            collateral: NvidiaCollateral {
                driver_rim: Some(plan.driver_rim.sign(&signers).into()),
                vbios_rim: Some(plan.vbios_rim.sign(&signers).into()),
                ocsp: ocsp.collect(),
            },
        }
    }

    /// Issues a chain from the root down, and returns it leaf first.
    fn descend(&self, plans: &[CertificatePlan]) -> Vec<Holder> {
        let mut holders = vec![self.root.clone()];
        for plan in plans.iter().rev() {
            holders.insert(0, holders[0].issue(plan, Key::generate(Algorithm::P384)));
        }
        holders
    }
}

impl SimulatedGpu {
    /// Whether it has been told to accept work.
    pub fn is_ready(&self) -> bool {
        self.ready.load(Ordering::SeqCst)
    }
}

impl GpuDriver for SimulatedGpu {
    /// That of the emulated device, so that simulated evidence never vouches for a real one.
    fn uuid(&self) -> Result<String, Error> {
        Ok("GPU-00000000-0000-0000-0000-000000000001".into())
    }

    fn state(&self) -> Result<GpuState, Error> {
        Ok(self.plan.state)
    }

    fn chain(&self) -> Result<Vec<u8>, Error> {
        Ok(self.chain.clone().into())
    }

    fn report(&self, nonce: &[u8; 32]) -> Result<Vec<u8>, Error> {
        let GpuPlan { blocks, opaque, .. } = &self.plan;
        let block = |(number, digest): &(u8, [u8; 48])| {
            [vec![*number, 1], prefixed(2, &[vec![1], prefixed(2, digest)].concat())].concat()
        };
        let field = |(kind, value): &(u16, Vec<u8>)| {
            [kind.to_le_bytes().into(), prefixed(2, value)].concat()
        };
        let parts = [
            &REQUEST[..],
            nonce,
            &[0],
            &RESPONSE,
            &[0, 0, blocks.len() as u8],
            &prefixed(3, &Vec::from_iter(blocks.iter().flat_map(block))),
            &random::<32>(),
            &prefixed(2, &Vec::from_iter(opaque.iter().flat_map(field))),
        ];
        let mut report = parts.concat();
        report.extend(self.key.sign_raw(&report));
        Ok(report)
    }

    fn set_ready(&self, ready: bool) -> Result<(), Error> {
        self.ready.store(ready, Ordering::SeqCst);
        Ok(())
    }
}

impl RimPlan {
    /// Writes canonical XML directly, so that the verifier's canonicaliser has no part in signing.
    fn sign(&self, signers: &[Holder]) -> String {
        use uri::{C14N, DSIG, ECDSA_SHA384, ENVELOPED, HASH, SHA384, SWID};
        let mut tag = format!(
            "<SoftwareIdentity xmlns=\"{SWID}\" xmlns:h=\"{HASH}\">\n\
             <Meta colloquialVersion=\"{}\" product=\"{}\"></Meta>\n<Payload>\n",
            self.version, self.product
        );
        for (index, hashes) in &self.entries {
            let (active, count) = (if hashes.is_empty() { "False" } else { "True" }, hashes.len());
            tag += &format!(
                r#"<Resource active="{active}" alternatives="{count}" index="{index}" size="48""#
            );
            tag.extend(
                hashes.iter().zip(0..).map(|(hash, n)| format!(" h:Hash{n}=\"{}\"", Hex(*hash))),
            );
            tag += "></Resource>\n";
        }
        tag += "</Payload>\n";
        let digest = BASE64.encode(&sha384(format!("{tag}</SoftwareIdentity>").as_bytes()));
        let step = |name: &str, uri: &str| format!("<ds:{name} Algorithm=\"{uri}\"></ds:{name}>");
        let info = format!(
            "{}{}<ds:Reference URI=\"\"><ds:Transforms>{}{}</ds:Transforms>{}\
             <ds:DigestValue>{digest}</ds:DigestValue></ds:Reference></ds:SignedInfo>",
            step("CanonicalizationMethod", C14N),
            step("SignatureMethod", ECDSA_SHA384),
            step("Transform", ENVELOPED),
            step("Transform", C14N),
            step("DigestMethod", SHA384),
        );
        let signed =
            format!(r#"<ds:SignedInfo xmlns="{SWID}" xmlns:ds="{DSIG}" xmlns:h="{HASH}">{info}"#);
        let signature = BASE64.encode(&signers[0].key.sign_raw(signed.as_bytes()));
        let certificates = String::from_iter(signers.iter().map(|signer| {
            format!(
                "<ds:X509Certificate>{}</ds:X509Certificate>",
                BASE64.encode(&signer.certificate)
            )
        }));
        format!(
            "{}<ds:Signature xmlns:ds=\"{DSIG}\"><ds:SignedInfo>{info}\
             <ds:SignatureValue>{signature}</ds:SignatureValue><ds:KeyInfo><ds:X509Data>\
             {certificates}</ds:X509Data></ds:KeyInfo></ds:Signature></SoftwareIdentity>",
            tag.replace("></Resource>", "/>")
        )
    }
}

impl OcspPlan {
    fn sign(&self, subject: &Holder, issuer: &Holder) -> Vec<u8> {
        let parse = |holder: &Holder| Certificate::parse(&holder.certificate).expect("our own");
        let Period { from, until } = self.validity;
        let revoked =
            |reason| tagged(0xa1, &[time(from), tagged(0xa0, &tagged(0x0a, &[reason]))].concat());
        let status = match self.status {
            OcspStatus::Good => tagged(0x80, &[]),
            OcspStatus::Revoked => revoked(1),
            OcspStatus::OnHold => revoked(6),
            OcspStatus::Unknown => tagged(0x82, &[]),
        };
        let id = certificate_id(&parse(subject), &parse(issuer));
        let answer = sequence(&[
            id,
            status,
            time(from),
            tagged(0xa0, &time(until)),
            extensions(&self.answer_extensions, Some(0xa1)),
        ]);
        let responder =
            self.responder.as_ref().map(|it| issuer.issue(it, Key::generate(Algorithm::P384)));
        let signer = responder.as_ref().unwrap_or(issuer);
        let body = sequence(&[
            tagged(0xa1, &name(&signer.name)),
            time(from),
            sequence(&[answer]),
            extensions(&self.reply_extensions, Some(0xa1)),
        ]);
        let enclosed = responder.as_ref().map(|it| tagged(0xa0, &tagged(0x30, &it.certificate)));
        let basic = sequence(&[signer.key.sign_der(body), enclosed.unwrap_or_default()]);
        let typed = sequence(&[oid("1.3.6.1.5.5.7.48.1.1"), octets(&basic)]);
        sequence(&[tagged(0x0a, &[0]), tagged(0xa0, &typed)])
    }
}
