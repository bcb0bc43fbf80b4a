//! The layout of a GPU's evidence: an SPDM 1.1 request, then its signed response.

use std::{collections::BTreeMap, fmt, str::FromStr};

use anchorite_text::Hex;
use serde::{Deserialize, Deserializer};

use crate::{
    reader::{Reader, hex},
    refusal::{Refusal, found, malformed},
};

const WHAT: &str = "GPU report";
/// The chip of the H100 and the H200, as manifests name it.
pub const HOPPER: &str = "GH100";
/// Early Blackwell drivers do not name their chip.
const FIRST_BLACKWELL: &str = "GB100";
const MAX_BYTES: usize = 16 << 10;

/// SPDM 1.1, GET_MEASUREMENTS, signed, all blocks.
pub const REQUEST: [u8; 4] = [0x11, 0xe0, 0x01, 0xff];
/// SPDM 1.1, MEASUREMENTS.
pub const RESPONSE: [u8; 2] = [0x11, 0x60];

/// The types of the opaque fields that are read.
pub mod opaque {
    pub const DRIVER_VERSION: u16 = 3;
    pub const VBIOS_VERSION: u16 = 6;
    pub const NVDEC0_STATUS: u16 = 11;
    pub const CHIP_SKU: u16 = 15;
    pub const PROJECT: u16 = 17;
    pub const PROJECT_SKU: u16 = 18;
    pub const FWID: u16 = 20;
    pub const CHIP: u16 = 35;
    pub const MODE: u16 = 36;
}

/// Five bytes, the most significant first, as `nvidia-smi` prints them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct VbiosVersion([u8; 5]);

impl FromStr for VbiosVersion {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let byte = |part: &str| part.parse().ok().map(|Hex([byte])| byte);
        let parts: Option<Vec<u8>> = text.split('.').map(byte).collect();
        let version = parts.and_then(|parts| parts.try_into().ok());
        version.map(Self).ok_or("expected a VBIOS version such as \"96.00.9F.00.01\"")
    }
}

impl<'de> Deserialize<'de> for VbiosVersion {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        anchorite_text::from_str(deserializer)
    }
}

impl fmt::Display for VbiosVersion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|part| hex(&[part])).join(".").to_uppercase())
    }
}

/// A report that has been parsed, and not yet verified.
pub struct Report<'a> {
    pub nonce: Hex<32>,
    /// Digests by block number, which starts at 1.
    pub blocks: BTreeMap<u8, &'a [u8]>,
    fields: BTreeMap<u16, &'a [u8]>,
    pub signed: &'a [u8],
    pub signature: [u8; 96],
}

impl<'a> Report<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        if bytes.len() > MAX_BYTES {
            return Err(malformed(WHAT, format!("one of {} bytes", bytes.len())));
        }
        let mut reader = Reader::new(WHAT, bytes);
        let (request, nonce, slot) = (reader.array()?, Hex(reader.array()?), reader.u8()?);
        let (response, _parameters) = (reader.array()?, reader.take(2)?);
        if (request, slot, response) != (REQUEST, 0, RESPONSE) {
            return Err(malformed(WHAT, "no SPDM 1.1 exchange of all measurements, from slot 0"));
        }
        let blocks = blocks(&mut reader)?;
        let _gpu_nonce = reader.take(32)?;
        let (mut list, mut fields) = (reader.prefixed(2)?, BTreeMap::new());
        while !list.is_empty() {
            let kind = list.u16()?;
            if fields.insert(kind, list.prefixed(2)?.rest).is_some() {
                return Err(malformed(WHAT, format!("opaque field {kind} twice")));
            }
        }
        let signed = &bytes[..bytes.len() - reader.rest.len()];
        let signature = reader.array()?;
        reader.end_in_zeros()?;
        Ok(Self { nonce, blocks, fields, signed, signature })
    }

    pub fn field(&self, kind: u16) -> Option<&'a [u8]> {
        self.fields.get(&kind).copied()
    }

    fn required(&self, kind: u16) -> Result<&'a [u8], Refusal> {
        let missing = || Refusal::Missing(found(format!("the GPU's opaque field {kind}"), "none"));
        self.field(kind).ok_or_else(missing)
    }

    fn text(&self, kind: u16) -> Result<String, Refusal> {
        let text = String::from_utf8_lossy(self.required(kind)?);
        Ok(text.trim_end_matches('\0').trim().to_owned())
    }

    pub fn driver_version(&self) -> Result<String, Refusal> {
        self.text(opaque::DRIVER_VERSION)
    }

    pub fn vbios_version(&self) -> Result<String, Refusal> {
        Ok(self.vbios()?.to_string())
    }

    pub fn vbios(&self) -> Result<VbiosVersion, Refusal> {
        let &[a, b, c, d, e, ..] = self.required(opaque::VBIOS_VERSION)? else {
            return Err(malformed(WHAT, "a short VBIOS version"));
        };
        Ok(VbiosVersion([d, c, b, a, e]))
    }

    /// Such as `GH100`. `blackwell` is what the device's certificate shows.
    pub fn chip(&self, blackwell: bool) -> String {
        match blackwell {
            true => self.text(opaque::CHIP).unwrap_or(FIRST_BLACKWELL.into()),
            false => HOPPER.into(),
        }
    }

    /// The names of the driver's and the VBIOS's manifests at NVIDIA's service.
    pub fn rim_ids(&self) -> Result<(String, String), Refusal> {
        self.rim_ids_of(&self.text(opaque::CHIP).unwrap_or(HOPPER.into()))
    }

    pub fn rim_ids_of(&self, chip: &str) -> Result<(String, String), Refusal> {
        let kind = if chip == HOPPER { "DRIVER" } else { "CC_DRIVER" };
        let vbios = [
            self.text(opaque::PROJECT)?,
            self.text(opaque::PROJECT_SKU)?,
            self.text(opaque::CHIP_SKU)?,
            self.vbios_version()?.replace('.', ""),
        ];
        Ok((
            format!("NV_GPU_{kind}_{chip}_{}", self.driver_version()?),
            format!("NV_GPU_VBIOS_{}", vbios.join("_").to_uppercase()),
        ))
    }
}

fn blocks<'a>(reader: &mut Reader<'a>) -> Result<BTreeMap<u8, &'a [u8]>, Refusal> {
    const DMTF_FORMAT: u8 = 1;
    let (count, mut record) = (reader.u8()?, reader.prefixed(3)?);
    let mut blocks = BTreeMap::new();
    for _ in 0..count {
        let (number, format, mut block) = (record.u8()?, record.u8()?, record.prefixed(2)?);
        let (_value_type, digest) = (block.u8()?, block.prefixed(2)?.rest);
        block.end()?;
        if format != DMTF_FORMAT || blocks.insert(number, digest).is_some() {
            return Err(malformed(WHAT, format!("block {number} twice, or in an unknown format")));
        }
    }
    record.end().map(|()| blocks)
}
