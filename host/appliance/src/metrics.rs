//! The appliance's status in Prometheus's text format.

use std::fmt::Write;

use anchorite_wire::status::EngineState;

use crate::{
    log::Code,
    status::{Pool, Status, TenantStatus},
};

type Labels<'a> = Vec<(&'static str, &'a str)>;

struct Page(String);

impl Page {
    /// By convention, the name of a counter ends in `_total`.
    fn family<'a>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels<'a>, u64)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP anchorite_{name} {help}\n# TYPE anchorite_{name} {kind}");
        for (labels, value) in samples {
            let escape = |text: &str| text.replace('\\', r"\\").replace('"', "\\\"");
            let labels = labels.iter().map(|(key, text)| format!("{key}=\"{}\"", escape(text)));
            let _ = match labels.collect::<Vec<_>>().join(",") {
                labels if labels.is_empty() => writeln!(self.0, "anchorite_{name} {value}"),
                labels => writeln!(self.0, "anchorite_{name}{{{labels}}} {value}"),
            };
        }
    }
}

pub fn render(status: &Status) -> String {
    let mut page = Page(String::new());
    let about = vec![("release", &*status.release), ("model", &*status.model)];
    page.family("info", "The release and the model.", [(about, 1)]);
    let ready = u64::from(status.is_ready());
    page.family("ready", "Whether it takes connections.", [(vec![], ready)]);
    page.family(
        "uptime_seconds",
        "Time since the guest booted.",
        [(vec![], status.uptime_seconds)],
    );
    let events = Code::ALL.iter().map(|code| (vec![("code", code.name())], code.count()));
    page.family("events_total", "Log lines, by their code.", events);

    let pools = |value: fn(&Pool) -> u64| {
        [("own", &status.engines), ("pooled", &status.pooled_lanes)]
            .map(|(name, pool)| (vec![("pool", name)], value(pool)))
    };
    page.family(
        "engines_limit",
        "Engines, or lanes of the pooled engine.",
        pools(|it| it.size.into()),
    );
    page.family("engines_leased", "Those that a tenant holds.", pools(|it| it.leased as u64));
    page.family("engines_awaited", "Tenants that wait for one.", pools(|it| it.waiting as u64));

    let mut each = |name, help, value: fn(&TenantStatus) -> u64| {
        let samples = status.tenants.iter().map(|it| (vec![("tenant", &*it.name)], value(it)));
        page.family(name, help, samples);
    };
    each("tenant_suspended", "Whether it is suspended.", |it| it.suspended.into());
    each("tenant_cell", "Whether its cell runs.", |it| it.cell.into());
    each("tenant_engine", "Whether it holds an engine.", |it| {
        (it.engine == EngineState::Leased).into()
    });
    each("tenant_connections", "Open connections.", |it| it.connections.into());
    each("tenant_requests_running", "Requests that run.", |it| it.running.into());
    each("tenant_requests_queued", "Requests behind its concurrency quota.", |it| it.queued.into());
    each("tenant_requests_total", "Requests that reached the model.", |it| it.usage.requests);

    let mut split = |name, help, key, values: fn(&TenantStatus) -> Vec<(&'static str, u64)>| {
        let samples = status.tenants.iter().flat_map(|tenant| {
            let sample = move |(kind, value)| (vec![("tenant", &*tenant.name), (key, kind)], value);
            values(tenant).into_iter().map(sample)
        });
        page.family(name, help, samples);
    };
    split(
        "tenant_tokens_total",
        "Signed usage. Cached tokens are also prompt tokens.",
        "kind",
        |it| {
            let usage = it.usage.coarse();
            vec![
                ("prompt", usage.prompt_tokens),
                ("cached", usage.cached_tokens),
                ("completion", usage.completion_tokens),
            ]
        },
    );
    split("tenant_refusals_total", "Requests that were refused or failed.", "cause", |it| {
        vec![
            ("unauthorized", it.refusals.unauthorized.into()),
            ("over_quota", it.refusals.over_quota.into()),
            ("invalid", it.refusals.invalid.into()),
            ("failed", it.refusals.failed.into()),
        ]
    });
    split("tenant_cache_bytes", "Sealed blocks, rounded up to 16 or to the quota.", "tier", |it| {
        vec![("memory", it.cache.sealed_memory.bytes), ("store", it.cache.host_storage.bytes)]
    });
    split("tenant_cache_quota_bytes", "The most that each tier may hold.", "tier", |it| {
        let cache = it.cache;
        vec![("memory", cache.sealed_memory.quota_bytes), ("store", cache.host_storage.quota_bytes)]
    });
    page.0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{config::Config, status::LiveStatus};

    fn page() -> String {
        let key = "ab".repeat(32);
        let config = format!(
            "platform = 'simulated'\nmodel = 'm'\n[[tenant]]\nname = 'a\"b\\c'\npublic_key = '{key}'"
        );
        let live_status = LiveStatus::default();
        live_status.set_tenants(&Config::from_file(config.as_bytes()).unwrap());
        render(&live_status.status())
    }

    fn names(text: &str) -> impl Iterator<Item = &str> {
        let words = text.split(|c: char| !(c.is_ascii_alphanumeric() || c == '_'));
        words.filter(|word| word.starts_with("anchorite_"))
    }

    #[test]
    fn a_name_cannot_break_out_of_its_label() {
        assert!(page().contains(r#"anchorite_tenant_cell{tenant="a\"b\\c"} 0"#));
    }

    #[test]
    fn the_manual_lists_every_metric_and_alerts_and_panels_use_no_other() {
        let (page, manual) = (page(), include_str!("../../../docs/monitoring.md"));
        for name in names(&page) {
            assert!(names(manual).any(|listed| listed == name), "{name} is not in the manual");
        }
        let alerts = include_str!("../../../images/monitoring/alerts.yml");
        let dashboard = include_str!("../../../images/monitoring/dashboard.json");
        for name in [manual, alerts, dashboard].into_iter().flat_map(names) {
            assert!(names(&page).any(|served| served == name), "{name} is not served");
        }
    }
}
