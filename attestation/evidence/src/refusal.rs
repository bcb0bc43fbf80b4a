//! Every reason to refuse evidence, with what to do about it.

use std::fmt::{self, Display};

/// What a check expected and what it saw, fit to print on one line of a terminal.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Finding {
    pub expected: String,
    pub seen: String,
}

pub fn found(expected: impl Display, seen: impl Display) -> Finding {
    Finding { expected: printable(expected), seen: printable(seen) }
}

pub fn malformed(what: &str, seen: impl Display) -> Refusal {
    Refusal::Malformed(found(format_args!("a well-formed {what}"), seen))
}

/// Evidence is hostile text: it must not move the cursor or fill the screen.
pub fn printable(text: impl Display) -> String {
    const LONGEST: usize = 600;
    let text = text.to_string();
    let plain = |c: char| if c == ' ' || c.is_ascii_graphic() { c } else { '?' };
    let cut = if text.chars().nth(LONGEST).is_some() { "..." } else { "" };
    text.chars().take(LONGEST).map(plain).chain(cut.chars()).collect()
}

/// Joins values for a message, or says `none`.
pub fn listed(items: impl IntoIterator<Item: Display>, between: &str) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".into() } else { items.join(between) }
}

macro_rules! refusals {
    ($($variant:ident: $title:literal, $advice:expr;)+) => {
        /// Why evidence was refused.
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub enum Refusal {
            $(#[doc = $title] $variant(Finding),)+
        }

        impl Refusal {
            /// The variant's name, which is stable enough for scripts.
            pub fn code(&self) -> &'static str {
                match self { $(Self::$variant(_) => stringify!($variant),)+ }
            }

            pub fn title(&self) -> &'static str {
                match self { $(Self::$variant(_) => $title,)+ }
            }

            pub fn finding(&self) -> &Finding {
                match self { $(Self::$variant(finding) => finding,)+ }
            }

            pub fn advice(&self) -> &'static str {
                match self { $(Self::$variant(_) => $advice,)+ }
            }
        }
    };
}

const FORGED: &str = "Send nothing: the evidence is damaged or forged.";
const INTERCEPTED: &str = "Send nothing: something stands between you and the appliance.";
const REFRESH: &str = "Ask the operator to refresh the appliance's collateral.";
const RELAUNCH: &str = "Ask the operator to launch the guest with safe settings.";
const UPDATE: &str = "Ask the operator to update the machine's firmware and microcode.";

refusals! {
    Malformed: "malformed evidence", "Fetch the evidence again, and check where it comes from.";
    Version: "unknown format version", "Use a release of Anchorite that knows this version.";
    Missing: "evidence is incomplete", "Ask the operator for the missing part.";

    Simulated: "the platform is simulated",
        "It protects nothing from its host. For a trial, set `simulated_root` in the policy.";
    Root: "unknown root certificate", FORGED;
    Chain: "broken certificate chain", FORGED;
    Validity: "outside the period of validity",
        "Check the clock, or ask the operator for fresh collateral. For saved evidence, give its time with --at.";
    Signature: "bad signature", FORGED;
    Revoked: "revoked certificate", "Send nothing: the vendor has withdrawn this key.";
    RevocationUnknown: "revocation is unchecked",
        "Ask the operator to refresh the collateral, or set `revocation = \"if-present\"` in the policy.";
    Collateral: "the collateral is for something else", REFRESH;

    Platform: "platform not allowed", "Use another appliance, or review `platforms` in the policy.";
    Measurement: "untrusted measurement",
        "Add it to the policy's `measurements` only if you have reproduced it from an image you trust.";
    Chip: "chip not allowed", "Use another machine, or review `chip_ids` in the policy.";
    Generation: "CPU generation not allowed",
        "Use another machine, or review `snp.generations` and `tdx.fmspcs` in the policy.";
    Debug: "the host can debug the guest", RELAUNCH;
    Migration: "the guest can be migrated", RELAUNCH;
    MinimumTcb: "TCB below the minimum", UPDATE;

    ReleaseMissing: "no signed release came with the evidence",
        "Ask the operator to set `release` in the appliance's config.";
    Publisher: "the release is from another publisher",
        "Add its key to the policy's `publishers` only if you trust it with your data.";
    Rollback: "the release is older than the policy allows", "Ask the operator to run a current release.";
    ReleaseExpired: "the release has expired",
        "Check the clock, or ask the operator for a current release. For saved evidence, give its time with --at.";
    NotReleased: "the release does not list this measurement",
        "Ask the operator to run the released image, on a VM shape that the release lists.";
    Rtmr0: "unknown TDX machine shape",
        "Add it to the policy's `tdx.rtmr0` only if a machine that you trust gives the same value.";

    Signer: "signing key not allowed",
        "If you trust this cloud provider's VLEK, add \"vlek\" to `snp.signers` in the policy.";
    Endorsement: "the certificate does not match the report", FORGED;
    Vmpl: "wrong VMPL", "If the guest runs under an SVSM that you trust, set `snp.vmpl` in the policy.";
    Mitigations: "required mitigations are missing",
        "Ask the operator to update the machine's firmware and its settings, or review `[snp]` in the policy.";

    KeyBinding: "the quoting enclave does not vouch for the attestation key", FORGED;
    QuotingEnclave: "unknown quoting enclave", "Ask the operator to run Intel's current quoting enclave.";
    Module: "unknown TDX module", "Ask the operator to load Intel's current TDX module.";
    TcbLevel: "no TCB level matches", UPDATE;
    TcbStatus: "TCB status not allowed",
        "Ask the operator to update the machine, or name each advisory under `tdx.exceptions` in the policy.";
    TcbEvaluation: "Intel's TCB evaluation is too old", REFRESH;
    TdAttributes: "unsafe TD attributes", RELAUNCH;
    ServiceTd: "a service TD is bound to the guest", RELAUNCH;
    UnmeasuredBoot: "the command line and initrd are unmeasured", "Use an image with Linux 6.9 or later.";
    EventLog: "the event log does not replay", FORGED;

    GpuMissing: "no confidential GPU", "Use an appliance with one, or review `[gpu]` in the policy.";
    GpuMode: "the GPU is not in confidential mode",
        "Ask the operator to turn confidential mode on, and developer tools and Protected PCIe off.";
    GpuBinding: "the GPU is not the one that the guest attested", FORGED;
    GpuNonce: "the GPU evidence is from another exchange", FORGED;
    Fwid: "the GPU firmware id does not match", "Ask the operator to install driver 550 or later.";
    Rim: "the reference manifest does not fit", REFRESH;
    GpuMeasurement: "GPU measurements differ from NVIDIA's",
        "Ask the operator to turn developer tools off, and to update the driver and VBIOS.";

    Replayed: "replayed evidence", INTERCEPTED;
    Relayed: "evidence relayed from another TLS connection", INTERCEPTED;
    ReportData: "the report does not cover these claims", FORGED;
    CellKey: "the TLS key is not the attested one", INTERCEPTED;
    BootCa: "the boot CA is not the attested one", INTERCEPTED;
    Tenant: "wrong tenant", "Check the key file, and that the operator registered its public key.";
    ModelDigest: "untrusted model digest",
        "Add it to the policy's `model_digests` only if it is the model that you mean to use.";
    Isolation: "isolation level not accepted",
        "Ask the operator for another level, or review `isolation` in the policy.";
    Sandbox: "sandbox layers are missing",
        "Ask the operator to enable them, or review `sandbox` in the policy.";
    WipeDelay: "plaintext is kept too long",
        "Ask the operator for a shorter delay, or review `max_wipe_delay` in the policy.";
    TrafficShaping: "traffic is not shaped",
        "Ask the operator to enable it, or review `traffic_shaping` in the policy.";
    SharedWeights: "weights are shared on the GPU",
        "Ask the operator for private weights, or set `gpu.allow_shared_weights` in the policy.";
}

impl Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Finding { expected, seen } = self.finding();
        write!(f, "{}: expected {expected}, saw {seen}. {}", self.title(), self.advice())
    }
}

impl std::error::Error for Refusal {}
