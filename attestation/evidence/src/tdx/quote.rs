//! The layout of a TDX quote, and of the PCK certificate inside it.

use anchorite_text::Hex;
use serde::Deserialize;

use crate::{
    IntelRequest, PckIssuer,
    pki::{
        Certificate, Chain,
        der::{OCTET_STRING, OID, SEQUENCE},
    },
    reader::{Reader, field},
    refusal::{Refusal, found, malformed},
};

/// Intel's id as the vendor of a quoting enclave.
pub const QE_VENDOR: [u8; 16] = 0x939a7233_f79c_4ca9_940a_0db3957f0607_u128.to_be_bytes();
/// The extension that describes the platform in a PCK certificate.
pub const SGX_EXTENSION: &str = "1.2.840.113741.1.13.1";

const WHAT: &str = "TDX quote";
const MAX_BYTES: usize = 64 << 10;
const SGX_EXTENSION_ARC: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf8, 0x4d, 1, 0x0d, 1];

/// MRTD covers only the firmware, so it is never trusted without the four runtime registers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TdxMeasurement {
    pub mrtd: Hex<48>,
    pub rtmr0: Hex<48>,
    pub rtmr1: Hex<48>,
    pub rtmr2: Hex<48>,
    #[serde(default = "never_extended")]
    pub rtmr3: Hex<48>,
}

fn never_extended() -> Hex<48> {
    Hex([0; 48])
}

/// A quote that has been parsed, and not yet verified.
pub struct Quote<'a> {
    pub version: u16,
    pub tee_tcb_svn: [u8; 16],
    /// The module's version now, if it was updated under the running guest.
    pub tee_tcb_svn2: Option<[u8; 16]>,
    pub module_signer: Hex<48>,
    pub module_attributes: [u8; 8],
    pub td_attributes: u64,
    pub measurement: TdxMeasurement,
    pub report_data: Hex<64>,
    pub service_td: Option<Hex<48>>,
    pub signed: &'a [u8],
    pub signature: [u8; 64],
    pub attestation_key: [u8; 64],
    pub qe_report: [u8; 384],
    pub qe_signature: [u8; 64],
    pub authentication_data: &'a [u8],
    pck_chain: &'a [u8],
}

impl<'a> Quote<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        if bytes.len() > MAX_BYTES {
            return Err(malformed(WHAT, format!("one of {} bytes", bytes.len())));
        }
        let mut reader = Reader::new(WHAT, bytes);
        let version = header(&mut reader)?;
        let body = if version == 4 { reader.take(584)? } else { typed_body(&mut reader)? };
        let signed = &bytes[..bytes.len() - reader.rest.len()];
        let mut proof = reader.prefixed(4)?;
        reader.end_in_zeros()?;

        let (signature, attestation_key) = (proof.array()?, proof.array()?);
        let mut enclave = certification(proof, 6)?;
        let register = |offset| Hex(field(body, offset));
        let extended = body.len() > 584;
        Ok(Self {
            version,
            tee_tcb_svn: field(body, 0),
            tee_tcb_svn2: extended.then(|| field(body, 584)),
            module_signer: register(64),
            module_attributes: field(body, 112),
            td_attributes: u64::from_le_bytes(field(body, 120)),
            measurement: TdxMeasurement {
                mrtd: register(136),
                rtmr0: register(328),
                rtmr1: register(376),
                rtmr2: register(424),
                rtmr3: register(472),
            },
            report_data: Hex(field(body, 520)),
            service_td: extended.then(|| register(600)),
            signed,
            signature,
            attestation_key,
            qe_report: enclave.array()?,
            qe_signature: enclave.array()?,
            authentication_data: enclave.prefixed(2)?.rest,
            pck_chain: certification(enclave, 5)?.rest,
        })
    }

    pub fn chain(&self) -> Result<Chain, Refusal> {
        Chain::parse(self.pck_chain)
    }

    /// What to ask of Intel so that this quote can be verified.
    pub fn wanted(&self) -> Result<IntelRequest, Refusal> {
        let chain = self.chain()?;
        let by_processor_ca = chain.get(1).is_some_and(|ca| ca.name().contains("Processor"));
        Ok(IntelRequest {
            fmspc: Pck::read(chain.leaf())?.fmspc,
            pck_issuer: if by_processor_ca { PckIssuer::Processor } else { PckIssuer::Platform },
        })
    }
}

fn header(reader: &mut Reader) -> Result<u16, Refusal> {
    let (version, key_type, tee_type) = (reader.u16()?, reader.u16()?, reader.u32()?);
    if !(4..=5).contains(&version) {
        return Err(Refusal::Version(found("a TDX quote of version 4 or 5", version)));
    }
    let (_reserved, vendor, _user_data) = (reader.take(4)?, reader.array()?, reader.take(20)?);
    match (key_type, tee_type, vendor) {
        (2, 0x81, QE_VENDOR) => Ok(version),
        (2, 0x81, _) => Err(malformed(WHAT, format!("the enclave vendor {}", Hex(vendor)))),
        (2, ..) => Err(malformed(WHAT, format!("TEE type {tee_type:#x}"))),
        _ => Err(malformed(WHAT, format!("key type {key_type}"))),
    }
}

fn typed_body<'a>(reader: &mut Reader<'a>) -> Result<&'a [u8], Refusal> {
    let (kind, body) = (reader.u16()?, reader.prefixed(4)?.rest);
    match (kind, body.len()) {
        (2, 584) | (3, 648) | (4, 885) => Ok(body),
        (2..=4, size) => Err(malformed(WHAT, format!("a body of type {kind} with {size} bytes"))),
        _ => Err(Refusal::Version(found("a quote body of type 2, 3 or 4", kind))),
    }
}

/// Certification data of the given type, which must fill the rest of `reader`.
fn certification(mut reader: Reader, wanted: u16) -> Result<Reader, Refusal> {
    let kind = reader.u16()?;
    if kind != wanted {
        return Err(malformed(WHAT, format!("certification data of type {kind} for {wanted}")));
    }
    let data = reader.prefixed(4)?;
    reader.end().map(|()| data)
}

/// What Intel certified about one machine.
pub struct Pck {
    pub ppid: Hex<16>,
    pub components: [u8; 16],
    pub pce_svn: u16,
    pub pce_id: Hex<2>,
    pub fmspc: Hex<6>,
}

impl Pck {
    pub fn read(certificate: &Certificate) -> Result<Self, Refusal> {
        let extension = certificate.extension(SGX_EXTENSION).unwrap_or_default();
        let platform = Reader::new("SGX extension in the PCK", extension).only(SEQUENCE)?;
        let tcb = entry(platform, &[2])?.only(SEQUENCE)?;
        let mut components = [0; 16];
        for (component, arc) in components.iter_mut().zip(1..) {
            *component = entry(tcb, &[2, arc])?.unsigned()?;
        }
        Ok(Self {
            ppid: bytes(entry(platform, &[1])?)?,
            components,
            pce_svn: entry(tcb, &[2, 17])?.unsigned()?,
            pce_id: bytes(entry(platform, &[3])?)?,
            fmspc: bytes(entry(platform, &[4])?)?,
        })
    }
}

/// The value beside the identifier that continues Intel's with `arcs`.
fn entry<'a>(mut list: Reader<'a>, arcs: &[u8]) -> Result<Reader<'a>, Refusal> {
    loop {
        let mut pair = list.tagged(SEQUENCE)?;
        if pair.tagged(OID)?.rest.strip_prefix(SGX_EXTENSION_ARC) == Some(arcs) {
            return Ok(pair);
        }
    }
}

fn bytes<const N: usize>(value: Reader) -> Result<Hex<N>, Refusal> {
    let mut content = value.only(OCTET_STRING)?;
    let bytes = content.array()?;
    content.end().map(|()| Hex(bytes))
}
