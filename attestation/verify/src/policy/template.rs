//! The commented policy that `policy init` writes.

use std::collections::BTreeMap;

use anchorite_protocol::Isolation;
use anchorite_text::Hex;

use super::{
    Measurement, POLICY_VERSION, Policy, Publisher, SHORT_WIPE_DELAY, TdxMeasurement, TdxPolicy,
};
use crate::{
    refusal::printable,
    snp::{Generation, Tcb},
};

/// What a new policy trusts from the start.
#[derive(Debug, Clone, Default)]
pub struct PolicySeed {
    /// The fingerprint of a simulator's root.
    pub simulated_root: Option<Hex<32>>,
    pub measurements: Vec<Measurement>,
    /// What to write beside an SNP measurement, such as its VM shape.
    pub labels: BTreeMap<Hex<48>, String>,
    pub publisher: Option<Publisher>,
    /// The TDX machine shapes for the publisher's images.
    pub rtmr0: Vec<Hex<48>>,
    pub model_digests: Vec<Hex<32>>,
    /// Accept any model, whatever `model_digests` lists.
    pub any_model: bool,
    /// Each of these accepts something that the default policy refuses.
    pub allow_pooled: bool,
    pub allow_unattested_gpu: bool,
    pub allow_shared_weights: bool,
}

/// A strict policy that explains every setting. Floors are comments, so that they rise with the client.
pub fn policy_template(seed: &PolicySeed) -> String {
    let defaults = Policy::default();
    let (mut snp, mut tdx) = (Vec::new(), String::new());
    for measurement in &seed.measurements {
        match measurement {
            Measurement::Snp(digest) => snp.push(*digest),
            Measurement::Tdx(TdxMeasurement { mrtd, rtmr0, rtmr1, rtmr2, rtmr3 }) => {
                tdx += &format!(
                    "[[tdx.measurements]]\nmrtd = \"{mrtd}\"\nrtmr0 = \"{rtmr0}\"\n\
                     rtmr1 = \"{rtmr1}\"\nrtmr2 = \"{rtmr2}\"\nrtmr3 = \"{rtmr3}\"\n"
                );
            }
        }
    }
    if tdx.is_empty() {
        tdx = "# [[tdx.measurements]]\n".into();
        tdx.extend(["mrtd", "rtmr0", "rtmr1", "rtmr2"].map(|key| format!("# {key} = \"HEX\"\n")));
    }
    let pooled = seed.allow_pooled.then_some(Isolation::Pooled);
    let isolation: Vec<_> = pooled.into_iter().chain(defaults.isolation).collect();
    format!(
        include_str!("template.toml"),
        version = POLICY_VERSION,
        simulated_root = match seed.simulated_root {
            Some(root) => format!("simulated_root = \"{root}\""),
            None => "# simulated_root = \"HEX\"".into(),
        },
        model_digests = if seed.any_model { "\"any\"".into() } else { list(&seed.model_digests) },
        isolation = list(&isolation),
        allow_unattested = seed.allow_unattested_gpu,
        allow_shared_weights = seed.allow_shared_weights,
        sandbox = list(&defaults.sandbox),
        max_wipe_delay = SHORT_WIPE_DELAY,
        max_age = defaults.max_age,
        publishers = match seed.publisher {
            Some(Publisher { key, min_release }) => {
                format!("[[publishers]]\nkey = \"{key}\"\nmin_release = {min_release}\n")
            }
            None => "# [[publishers]]\n# key = \"HEX\"\n# min_release = 1\n".into(),
        },
        snp_measurements =
            if seed.labels.is_empty() { list(&snp) } else { labelled(&snp, &seed.labels) },
        rtmr0 = list(&seed.rtmr0),
        milan = floor(Generation::Milan),
        genoa = floor(Generation::Genoa),
        turin = floor(Generation::Turin),
        min_tcb_evaluation = TdxPolicy::DEFAULT_MIN_EVALUATION,
        tdx_measurements = tdx,
    )
}

fn floor(generation: Generation) -> String {
    let Tcb { snp, microcode, .. } = generation.usual_cpu().floor().expect("a known CPU");
    format!("snp = {snp}, microcode = {microcode}")
}

fn labelled(digests: &[Hex<48>], labels: &BTreeMap<Hex<48>, String>) -> String {
    let line = |digest| match labels.get(digest) {
        Some(label) => format!("    \"{digest}\", # {}\n", printable(label)),
        None => format!("    \"{digest}\",\n"),
    };
    format!("[\n{}]", digests.iter().map(line).collect::<String>())
}

fn list(items: &[impl ToString]) -> String {
    let quoted: Vec<String> =
        items.iter().map(|item| format!("\"{}\"", item.to_string())).collect();
    format!("[{}]", quoted.join(", "))
}
