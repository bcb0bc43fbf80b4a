//! A publisher's signed list of the measurements of one release.
//!
//! The host staples it to the evidence. It needs no binding to the exchange, because it only
//! vouches for a measurement, which the hardware signs.

use anchorite_evidence::refusal::{found, listed, malformed};
use anchorite_protocol::framed;
use anchorite_text::{Hex, TextError, check_version, from_toml};
use aws_lc_rs::signature::{ED25519, UnparsedPublicKey};
use serde::Deserialize;

use crate::{MAX_RELEASE_BYTES, Measurement, Refusal, Time, judge::Judge, policy::date};

const RELEASE_VERSION: u32 = 1;

/// What a publisher says.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Release {
    pub number: u32,
    pub expires: Time,
    /// One for each image and VM shape.
    pub snp: Vec<Hex<48>>,
    pub tdx: Vec<TdxImage>,
    /// TDX machine shapes that the publisher vouches for, besides those in a tenant's policy.
    pub rtmr0: Vec<Hex<48>>,
}

/// The TDX registers that follow from the image alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TdxImage {
    pub mrtd: Hex<48>,
    pub rtmr1: Hex<48>,
    pub rtmr2: Hex<48>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ReleaseFile {
    #[serde(rename = "version")]
    _version: u32,
    number: u32,
    #[serde(deserialize_with = "date")]
    expires: Time,
    publisher: Hex<32>,
    signature: Hex<64>,
    snp: Vec<Hex<48>>,
    tdx: Vec<TdxImage>,
    rtmr0: Vec<Hex<48>>,
}

impl Release {
    /// The values are signed and not their text, so a file survives a change of line endings.
    pub fn signed_bytes(&self) -> Vec<u8> {
        let joined = |digests: &[Hex<48>]| digests.iter().flat_map(|digest| digest.0).collect();
        let tdx: Vec<_> =
            self.tdx.iter().flat_map(|tdx| [tdx.mrtd, tdx.rtmr1, tdx.rtmr2]).collect();
        let [snp, tdx, rtmr0]: [Vec<u8>; 3] =
            [joined(&self.snp), joined(&tdx), joined(&self.rtmr0)];
        let (number, expires) = (self.number.to_be_bytes(), self.expires.0.to_be_bytes());
        framed("anchorite release v1", &[&number, &expires, &snp, &tdx, &rtmr0])
    }

    pub fn to_file(&self, publisher: Hex<32>, signature: Hex<64>) -> String {
        let quoted = |digest: &Hex<48>| format!("    \"{digest}\",\n");
        let tdx = |TdxImage { mrtd, rtmr1, rtmr2 }: &TdxImage| {
            format!("    {{ mrtd = \"{mrtd}\", rtmr1 = \"{rtmr1}\", rtmr2 = \"{rtmr2}\" }},\n")
        };
        format!(
            "# A signed Anchorite release. It holds no secret.\n\
             version = {RELEASE_VERSION}\nnumber = {}\nexpires = {}\n\
             publisher = \"{publisher}\"\nsignature = \"{signature}\"\n\
             snp = [\n{}]\ntdx = [\n{}]\nrtmr0 = [\n{}]\n",
            self.number,
            self.expires,
            self.snp.iter().map(quoted).collect::<String>(),
            self.tdx.iter().map(tdx).collect::<String>(),
            self.rtmr0.iter().map(quoted).collect::<String>(),
        )
    }
}

/// A release as it was read. Only a policy can say whether its publisher counts.
#[derive(Debug, Clone)]
pub struct SignedRelease {
    pub release: Release,
    pub publisher: Hex<32>,
    signature: Hex<64>,
}

impl SignedRelease {
    pub fn from_file(bytes: &[u8]) -> Result<Self, TextError> {
        if bytes.len() > MAX_RELEASE_BYTES {
            return Err(TextError::new("a release is at most 64 KiB"));
        }
        // The version comes first, so that a newer format is not reported as a damaged one.
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        check_version("releases", from_toml::<Versioned>(bytes)?.version, RELEASE_VERSION)?;
        let ReleaseFile { number, expires, publisher, signature, snp, tdx, rtmr0, .. } =
            from_toml(bytes)?;
        Ok(Self { release: Release { number, expires, snp, tdx, rtmr0 }, publisher, signature })
    }

    /// Whether the key that it names signed it.
    pub fn is_intact(&self) -> bool {
        let key = UnparsedPublicKey::new(&ED25519, self.publisher.0);
        key.verify(&self.release.signed_bytes(), &self.signature.0).is_ok()
    }
}

impl Judge<'_> {
    /// Judges a measurement that the policy does not list by the release that came with it.
    pub fn released(&mut self, stapled: Option<&str>, seen: Measurement) -> Result<(), Refusal> {
        let publishers = &self.policy.publishers;
        let keys = listed(publishers.iter().map(|publisher| publisher.key), " or ");
        let wanted = format!("a release signed by {keys}");
        let text = stapled.ok_or_else(|| Refusal::ReleaseMissing(found(&wanted, "none")))?;
        let signed = SignedRelease::from_file(text.as_bytes())
            .map_err(|error| malformed("release", error))?;
        let publisher = publishers.iter().find(|publisher| publisher.key == signed.publisher);
        let foreign = || Refusal::Publisher(found(&wanted, format!("one by {}", signed.publisher)));
        let minimum = publisher.ok_or_else(foreign)?.min_release;
        if !signed.is_intact() {
            return Err(Refusal::Signature(found(&wanted, "a release that its key did not sign")));
        }
        self.pass(format_args!("release's publisher: {}", signed.publisher));

        let Release { number, expires, snp, tdx, rtmr0 } = signed.release;
        self.facts.release = Some(number);
        let at_least = format!("release {minimum} or later");
        self.require(number >= minimum, "release", Refusal::Rollback, at_least, number);
        let current = format!("a release that is current at {}", self.now);
        let (holds, until) = (self.now < expires, format!("valid until {expires}"));
        self.require(holds, "release", Refusal::ReleaseExpired, current, until);

        let is_listed = match seen {
            Measurement::Snp(digest) => snp.contains(&digest),
            Measurement::Tdx(seen) => {
                let shapes = [&self.policy.tdx.rtmr0[..], &rtmr0].concat();
                let known = "an RTMR0 that the policy or the release lists";
                self.require(
                    shapes.contains(&seen.rtmr0),
                    "RTMR0",
                    Refusal::Rtmr0,
                    known,
                    seen.rtmr0,
                );
                let image = TdxImage { mrtd: seen.mrtd, rtmr1: seen.rtmr1, rtmr2: seen.rtmr2 };
                // No image of ours extends RTMR3.
                tdx.contains(&image) && seen.rtmr3 == Hex([0; 48])
            }
        };
        let expected = format!("a measurement that release {number} lists");
        self.require(is_listed, "measurement", Refusal::NotReleased, expected, seen);
        Ok(())
    }
}
