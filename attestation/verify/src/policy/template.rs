//! The policies that `policy init` and a simulated appliance write.

use std::{collections::BTreeMap, time::Duration};

use anchorite_evidence::refusal::printable;
use anchorite_protocol::{Isolation, TrafficShaping};
use anchorite_text::{Hex, Span};

use super::{
    Measurement, POLICY_VERSION, Policy, Publisher, SHORT_WIPE_DELAY, TdxMeasurement, TdxPolicy,
};
use crate::snp::{self, Generation, Tcb};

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

/// Fills in a template's own arguments, and those that say what `$seed` trusts.
macro_rules! fill {
    ($template:literal, $seed:ident, $($name:ident = $value:expr),+ $(,)?) => {{
        let defaults = Policy::default();
        let pooled = $seed.allow_pooled.then_some(Isolation::Pooled);
        let isolation: Vec<_> = pooled.into_iter().chain(defaults.isolation).collect();
        format!(
            include_str!($template),
            simulated_root = $seed.simulated_root(),
            model_digests =
                if $seed.any_model { "\"any\"".into() } else { list(&$seed.model_digests) },
            isolation = list(&isolation),
            allow_unattested = $seed.allow_unattested_gpu,
            allow_shared_weights = $seed.allow_shared_weights,
            sandbox = list(&defaults.sandbox),
            max_age = defaults.max_age,
            publishers = $seed.publishers(),
            snp_measurements = $seed.snp_measurements(),
            rtmr0 = list(&$seed.rtmr0),
            tdx_measurements = $seed.tdx_measurements(),
            $($name = $value),+
        )
    }};
}

/// A strict policy of the newest version, which explains every setting. Floors are comments, so
/// that they rise with the client.
pub fn policy_template(seed: &PolicySeed) -> String {
    fill!(
        "template.toml",
        seed,
        version = POLICY_VERSION,
        max_wipe_delay = SHORT_WIPE_DELAY,
        milan = floor(Generation::Milan),
        genoa = floor(Generation::Genoa),
        turin = floor(Generation::Turin),
        min_tcb_evaluation = TdxPolicy::DEFAULT_MIN_EVALUATION,
    )
}

/// The policy that a simulated appliance hands to its tenants, whose clients may be of any release.
/// It is of version 1, and as strict as it can be while it accepts each of these `terms`, which are
/// a wipe delay and a kind of shaping. It always accepts a delay of a minute.
pub fn simulator_policy(
    seed: &PolicySeed,
    terms: impl IntoIterator<Item = (Duration, TrafficShaping)>,
) -> String {
    let (mut longest, mut weakest) = (SHORT_WIPE_DELAY.0, TrafficShaping::FixedSize);
    for (delay, shaping) in terms {
        (longest, weakest) = (longest.max(delay), weakest.min(shaping));
    }
    fill!("simulator.toml", seed, max_wipe_delay = Span(longest), traffic_shaping = weakest)
}

impl PolicySeed {
    fn simulated_root(&self) -> String {
        match self.simulated_root {
            Some(root) => format!("simulated_root = \"{root}\""),
            None => "# simulated_root = \"HEX\"".into(),
        }
    }

    fn publishers(&self) -> String {
        match self.publisher {
            Some(Publisher { key, min_release }) => {
                format!("[[publishers]]\nkey = \"{key}\"\nmin_release = {min_release}\n")
            }
            None => "# [[publishers]]\n# key = \"HEX\"\n# min_release = 1\n".into(),
        }
    }

    fn snp_measurements(&self) -> String {
        let snp = self.measurements.iter().filter(|it| matches!(it, Measurement::Snp(_)));
        let digests: Vec<_> = snp.map(Measurement::launch_digest).collect();
        if self.labels.is_empty() { list(&digests) } else { labelled(&digests, &self.labels) }
    }

    fn tdx_measurements(&self) -> String {
        let mut tables = String::new();
        for measurement in &self.measurements {
            if let Measurement::Tdx(TdxMeasurement { mrtd, rtmr0, rtmr1, rtmr2, rtmr3 }) =
                measurement
            {
                tables += &format!(
                    "[[tdx.measurements]]\nmrtd = \"{mrtd}\"\nrtmr0 = \"{rtmr0}\"\n\
                     rtmr1 = \"{rtmr1}\"\nrtmr2 = \"{rtmr2}\"\nrtmr3 = \"{rtmr3}\"\n"
                );
            }
        }
        if tables.is_empty() {
            tables = "# [[tdx.measurements]]\n".into();
            let keys = ["mrtd", "rtmr0", "rtmr1", "rtmr2"];
            tables.extend(keys.map(|key| format!("# {key} = \"HEX\"\n")));
        }
        tables
    }
}

fn floor(generation: Generation) -> String {
    let Tcb { snp, microcode, .. } = snp::floor(snp::usual_cpu(generation)).expect("a known CPU");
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
