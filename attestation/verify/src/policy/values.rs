//! The values that a policy is made of.

use std::fmt;

use anchorite_text::{Hex, Span};
use serde::{Deserialize, Deserializer, de};

use crate::{TdxMeasurement, Time, snp::Tcb};

/// What was booted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Measurement {
    Snp(Hex<48>),
    Tdx(TdxMeasurement),
}

impl Measurement {
    /// The SNP measurement, or MRTD.
    pub fn launch_digest(&self) -> Hex<48> {
        match self {
            Self::Snp(digest) => *digest,
            Self::Tdx(tdx) => tdx.mrtd,
        }
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Snp(digest) => digest.fmt(f),
            Self::Tdx(TdxMeasurement { mrtd, rtmr0, rtmr1, rtmr2, rtmr3 }) => {
                write!(f, "mrtd {mrtd} rtmr0 {rtmr0} rtmr1 {rtmr1} rtmr2 {rtmr2} rtmr3 {rtmr3}")
            }
        }
    }
}

/// Someone whose signed releases stand in for a list of measurements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Publisher {
    /// An Ed25519 public key.
    pub key: Hex<32>,
    pub min_release: u32,
}

/// The kind of CPU evidence. A simulator writes one of these too.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Format {
    Snp,
    Tdx,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Snp { "snp" } else { "tdx" })
    }
}

/// What to do without AMD's CRL or a current OCSP reply. One that is present always counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Revocation {
    Required,
    IfPresent,
}

/// Intel's verdict on a combination of firmware versions, from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub enum TcbStatus {
    UpToDate,
    SWHardeningNeeded,
    ConfigurationNeeded,
    ConfigurationAndSWHardeningNeeded,
    TDRelaunchAdvised,
    TDRelaunchAdvisedConfigurationNeeded,
    OutOfDate,
    OutOfDateConfigurationNeeded,
    Revoked,
}

impl fmt::Display for TcbStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum ModelDigests {
    Any,
    Listed(Vec<Hex<32>>),
}

impl<'de> Deserialize<'de> for ModelDigests {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let shape = || de::Error::custom("expected a list of model digests, or \"any\"");
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(word) if word.trim() == "any" => Ok(Self::Any),
            toml::Value::Array(items) => {
                let digest = |item: &toml::Value| {
                    item.as_str().ok_or_else(shape)?.parse().map_err(de::Error::custom)
                };
                items.iter().map(digest).collect::<Result<_, _>>().map(Self::Listed)
            }
            _ => Err(shape()),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum WipeLimit {
    Any,
    AtMost(Span),
}

impl<'de> Deserialize<'de> for WipeLimit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let limit = match toml::Value::deserialize(deserializer)? {
            toml::Value::String(word) if word.trim() == "any" => return Ok(Self::Any),
            other => Span::deserialize(other),
        };
        let hint = |error: toml::de::Error| format!("{}, or \"any\"", error.message());
        limit.map(Self::AtMost).map_err(|error| de::Error::custom(hint(error)))
    }
}

/// The components of a minimum SNP TCB that a policy spells out.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct MinimumTcb {
    pub fmc: Option<u8>,
    bootloader: Option<u8>,
    tee: Option<u8>,
    snp: Option<u8>,
    pub microcode: Option<u8>,
}

impl MinimumTcb {
    pub fn or(self, default: Tcb) -> Tcb {
        Tcb {
            fmc: self.fmc.unwrap_or(default.fmc),
            bootloader: self.bootloader.unwrap_or(default.bootloader),
            tee: self.tee.unwrap_or(default.tee),
            snp: self.snp.unwrap_or(default.snp),
            microcode: self.microcode.unwrap_or(default.microcode),
        }
    }
}

/// Takes a date with or without quotes.
pub(crate) fn date<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Time, D::Error> {
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        toml::Value::Datetime(date) => date.to_string(),
        _ => String::new(),
    };
    text.parse().map_err(de::Error::custom)
}
