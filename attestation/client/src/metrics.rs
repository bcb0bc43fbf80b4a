//! Counts what a client and its proxy do. Labels are `'static`, so none can hold a tenant's text.

use std::{collections::BTreeMap, fmt::Write, sync::Mutex};

use crate::lock;

pub struct Metric {
    name: &'static str,
    help: &'static str,
    /// Empty for a metric with one sample.
    label: &'static str,
    /// Shown as zero from the start, so that their first increase is seen as one.
    values: &'static [&'static str],
}

pub const REQUESTS: Metric = Metric {
    name: "requests_total",
    help: "Requests from applications, by how their reply began.",
    label: "outcome",
    values: &["ok", "attestation_refused", "appliance_unreachable", "tenant_not_served"],
};
pub const BROKEN_REPLIES: Metric = Metric {
    name: "broken_replies_total",
    help: "Replies that began well and did not end so.",
    label: "cause",
    values: &["request_interrupted", "receipt_failed"],
};
pub const ATTESTATIONS: Metric = Metric {
    name: "attestations_total",
    help: "Requests for evidence.",
    label: "outcome",
    values: &["accepted", "refused", "failed"],
};
pub const REFUSALS: Metric = Metric {
    name: "attestation_refusals_total",
    help: "Reasons for which evidence was refused.",
    label: "code",
    values: &[],
};
pub const POLICY_RELOADS: Metric = Metric {
    name: "policy_reloads_total",
    help: "Attempts to replace the policy.",
    label: "outcome",
    values: &["ok", "failed"],
};
pub const POLICY_STALE: Metric = Metric::single("policy_stale", "Whether the last reload failed.");
pub const DETOURS: Metric =
    Metric::single("detours_total", "Times that another replica replaced a refused one.");
pub const CONNECTIONS: Metric =
    Metric::single("connections_total", "Connections opened to verified cells.");
pub const IDLE_CONNECTIONS: Metric = Metric::single("idle_connections", "Those kept for reuse.");

const ALL: [Metric; 9] = [
    REQUESTS,
    BROKEN_REPLIES,
    ATTESTATIONS,
    REFUSALS,
    POLICY_RELOADS,
    POLICY_STALE,
    DETOURS,
    CONNECTIONS,
    IDLE_CONNECTIONS,
];

impl Metric {
    const fn single(name: &'static str, help: &'static str) -> Self {
        Self { name, help, label: "", values: &[""] }
    }
}

/// By the metric's name, and its label's value.
pub struct Metrics(Mutex<BTreeMap<(&'static str, &'static str), u64>>);

impl Metrics {
    pub fn new() -> Self {
        let zeros = ALL.iter().flat_map(|it| it.values.iter().map(|value| ((it.name, *value), 0)));
        Self(Mutex::new(zeros.collect()))
    }

    pub fn count(&self, metric: Metric, value: &'static str) {
        *lock(&self.0).entry((metric.name, value)).or_default() += 1;
    }

    pub fn set(&self, gauge: Metric, level: u64) {
        lock(&self.0).insert((gauge.name, ""), level);
    }

    /// Prometheus's text format.
    pub fn render(&self) -> String {
        let (samples, mut page) = (lock(&self.0), String::new());
        for Metric { name: short, help, label, .. } in ALL {
            let name = format!("anchorite_proxy_{short}");
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(page, "# HELP {name} {help}\n# TYPE {name} {kind}");
            for ((_, value), count) in samples.iter().filter(|((of, _), _)| *of == short) {
                let _ = match label {
                    "" => writeln!(page, "{name} {count}"),
                    _ => writeln!(page, "{name}{{{label}=\"{value}\"}} {count}"),
                };
            }
        }
        page
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_metric_and_no_other() {
        let manual = include_str!("../../../docs/proxy.md");
        for metric in ALL {
            assert!(manual.contains(&format!("| `anchorite_proxy_{}` |", metric.name)));
        }
        assert_eq!(manual.matches("| `anchorite_proxy_").count(), ALL.len());
    }
}
