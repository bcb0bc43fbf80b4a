//! Google's signed endorsement of its firmware, which a policy can accept in place of a listed MRTD.
//!
//! The host staples it in a comment after the release, which the guest passes on unread and older
//! clients skip. Like a release, it only vouches for what the hardware signs.

use anchorite_evidence::{
    pki::base64,
    refusal::{found, listed, malformed},
};
use anchorite_text::Hex;
use aws_lc_rs::signature::{RSA_PSS_2048_8192_SHA256, UnparsedPublicKey};
use data_encoding::BASE64;
use prost::Message;
use serde::Deserialize;

use crate::{
    Measurement, Refusal, TdxMeasurement, Time, Warning,
    judge::Judge,
    pki::{Certificate, Chain},
};

/// SHA-256 of `GCE-cc-tcb-root`, from <https://pki.goog/cloud_integrity/GCE-cc-tcb-root_1.crt>.
const ROOT: &str = "e876bc6978bf4f3da445f98a0a82363c8c0bae5a1fc033c6df65846a6cb0f18c";
const COMMENT: &str = "# google-endorsement-1: ";
const WHAT: &str = "endorsement of Google's";

/// In a release, the MRTD of an image that has no firmware of its own.
pub const ENDORSED_MRTD: Hex<48> = Hex([0; 48]);

/// A policy's `[google]`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct GooglePolicy {
    #[serde(default)]
    images: Vec<DiskImage>,
    #[serde(default)]
    min_firmware_svn: u32,
    roots: Option<Vec<Hex<32>>>,
}

/// The registers that follow from a cloud's disk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DiskImage {
    pub rtmr1: Hex<48>,
    pub rtmr2: Hex<48>,
}

/// The section that makes a policy accept Google's firmware, with these images on it.
pub fn policy_section(images: &[DiskImage]) -> String {
    let line =
        |it: &DiskImage| format!("    {{ rtmr1 = \"{}\", rtmr2 = \"{}\" }},\n", it.rtmr1, it.rtmr2);
    format!(
        "\n# Trusts any firmware that Google has signed for its TDX machines, on the shapes in `tdx.rtmr0`.\n\
         [google]\n# min_firmware_svn = 1\nimages = [\n{}]\n",
        images.iter().map(line).collect::<String>()
    )
}

// The parts of `VMLaunchEndorsement`, in google/gce-tcb-verifier, that are read here.
#[derive(Message)]
struct Envelope {
    #[prost(bytes, tag = 1)]
    golden: Vec<u8>,
    #[prost(bytes, tag = 2)]
    signature: Vec<u8>,
}

#[derive(Message)]
struct Golden {
    #[prost(bytes, tag = 4)]
    certificate: Vec<u8>,
    #[prost(bytes, tag = 6)]
    root: Vec<u8>,
    #[prost(message, required, tag = 8)]
    tdx: Tdx,
}

#[derive(Message)]
struct Tdx {
    #[prost(uint32, tag = 1)]
    svn: u32,
    #[prost(message, repeated, tag = 2)]
    shapes: Vec<Shape>,
}

#[derive(Message)]
struct Shape {
    #[prost(bytes, tag = 3)]
    mrtd: Vec<u8>,
}

/// One that has been read, and not yet verified.
pub struct Endorsement {
    envelope: Envelope,
    chain: Chain,
    tdx: Tdx,
}

impl Endorsement {
    pub fn parse(bytes: &[u8]) -> Result<Self, Refusal> {
        let envelope = Envelope::decode(bytes).map_err(|error| malformed(WHAT, error))?;
        let golden = Golden::decode(&*envelope.golden).map_err(|error| malformed(WHAT, error))?;
        let chain =
            Chain::parse(&golden.root)?.with_leaf(Certificate::from_der(&golden.certificate)?);
        Ok(Self { envelope, chain, tdx: golden.tdx })
    }

    pub fn expires(&self) -> Time {
        self.chain.expires()
    }

    /// Returns the firmware's security version.
    fn verify(&self, roots: &[String], mrtd: Hex<48>, now: Time) -> Result<u32, Refusal> {
        let (signer, root) = (self.chain.leaf(), self.chain.root());
        if !roots.contains(&root.fingerprint().to_string()) {
            return Err(Refusal::Root(found(listed(roots, " or "), root.fingerprint())));
        }
        self.chain.verify(2, now)?;
        let key = UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA256, signer.key());
        if !signer.usage.data
            || key.verify(&self.envelope.golden, &self.envelope.signature).is_err()
        {
            let expected = format!("an endorsement signed by {}", signer.name());
            return Err(Refusal::Signature(found(expected, "a signature that does not verify")));
        }
        if self.tdx.shapes.iter().all(|shape| shape.mrtd != mrtd.0) {
            return Err(Refusal::Collateral(found(
                format!("an endorsement of MRTD {mrtd}"),
                "one of other firmware",
            )));
        }
        Ok(self.tdx.svn)
    }
}

/// The text to staple as the release.
pub fn staple(release: Option<&str>, endorsement: &[u8]) -> String {
    format!("{}\n{COMMENT}{}\n", release.unwrap_or_default(), BASE64.encode(endorsement))
}

/// The release and the endorsement.
pub(crate) fn unstaple(stapled: Option<&str>) -> (Option<&str>, Option<&str>) {
    match stapled.and_then(|text| text.rsplit_once(COMMENT)) {
        Some((release, endorsement)) => {
            (Some(release).filter(|it| !it.trim().is_empty()), Some(endorsement))
        }
        None => (stapled, None),
    }
}

impl Judge<'_> {
    pub(crate) fn on_googles_firmware(
        &mut self,
        policy: &GooglePolicy,
        seen: TdxMeasurement,
        (release, endorsement): (Option<&str>, Option<&str>),
    ) -> Result<(), Refusal> {
        let missing = || {
            Refusal::Missing(found(format!("Google's endorsement of MRTD {}", seen.mrtd), "none"))
        };
        let bytes = base64(endorsement.ok_or_else(missing)?)
            .ok_or_else(|| malformed(WHAT, "bad base64"))?;
        let roots = policy
            .roots
            .as_ref()
            .map_or(vec![ROOT.into()], |it| it.iter().map(Hex::to_string).collect());
        let svn = Endorsement::parse(&bytes)?.verify(&roots, seen.mrtd, self.now)?;
        self.pass(format_args!("firmware that Google endorses: MRTD {}", seen.mrtd));
        self.warn(Warning::GooglesFirmware);
        let least = policy.min_firmware_svn;
        self.require(
            svn >= least,
            "firmware's security version",
            Refusal::MinimumTcb,
            format!("{least} or later"),
            svn,
        );

        let image = DiskImage { rtmr1: seen.rtmr1, rtmr2: seen.rtmr2 };
        // No image of ours extends RTMR3.
        let is_listed = policy.images.contains(&image) && seen.rtmr3 == Hex([0; 48]);
        if !is_listed && !self.policy.publishers.is_empty() {
            return self.released(
                release,
                Measurement::Tdx(TdxMeasurement { mrtd: ENDORSED_MRTD, ..seen }),
            );
        }
        self.require_one_of("RTMR0", Refusal::Rtmr0, &self.policy.tdx.rtmr0, seen.rtmr0);
        let registers = format!("rtmr1 {} rtmr2 {} rtmr3 {}", seen.rtmr1, seen.rtmr2, seen.rtmr3);
        self.require(
            is_listed,
            "image",
            Refusal::Measurement,
            "one of the policy's `google.images`",
            registers,
        );
        Ok(())
    }
}
