//! What a tenant's commands say on standard error while they run.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Mutex,
    time::{Duration, Instant},
};

use anchorite_client::{Notice, VerifiedBoot};
use anchorite_files::note;
use anchorite_verify::Warning;

use super::SIMULATED_WARNING;

/// The least time between two lines with one code.
const INTERVAL: Duration = Duration::from_secs(10);

/// For each code, when it was last logged, and how many lines have been left out since.
struct RateLimit(BTreeMap<&'static str, (Instant, u64)>);

impl RateLimit {
    /// `None` if this line is left out. Otherwise, how many were before it.
    fn admit(&mut self, code: &'static str, now: Instant) -> Option<u64> {
        if let Some((logged, left_out)) = self.0.get_mut(code)
            && now - *logged < INTERVAL
        {
            *left_out += 1;
            return None;
        }
        Some(self.0.insert(code, (now, 0)).map_or(0, |(_, left_out)| left_out))
    }
}

/// For what an application or an appliance can cause at any rate.
pub fn warn(code: &'static str, message: impl Display) {
    static LIMIT: Mutex<RateLimit> = Mutex::new(RateLimit(BTreeMap::new()));
    let message = message.to_string().replace(char::is_control, " ");
    match LIMIT.lock().ok().and_then(|mut limit| limit.admit(code, Instant::now())) {
        None => {}
        Some(0) => note!("warning: {message} [{code}]"),
        Some(left_out) => note!("warning: {message} (and {left_out} more not shown) [{code}]"),
    }
}

pub fn once(line: &str) {
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    if SAID.lock().is_ok_and(|mut said| said.insert(line.into())) {
        note!("{line}");
    }
}

/// Each is said once, however many cells have it.
pub fn warn_of_weaknesses(boot: &VerifiedBoot) {
    for warning in boot.appraisal().warnings() {
        match warning {
            Warning::Simulated => once(SIMULATED_WARNING),
            other => once(&format!("warning: {other}")),
        }
    }
}

pub fn notice(notice: Notice<'_>) {
    match notice {
        Notice::Verified(boot) => warn_of_weaknesses(boot),
        Notice::HostStorageChanged(on) => {
            let (now, before) = if on { ("on", "off") } else { ("off", "on") };
            let message = format!(
                "this turned host storage {now} for the whole tenant, and another client had it \
                 {before}; give --host-storage to every proxy or to none"
            );
            warn("host_storage_changed", message);
        }
        Notice::HostStorageKept => once(
            "warning: another client has host storage on, so this one's sealed blocks leave the VM too",
        ),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_code_is_counted_and_hides_no_other() {
        let (mut limit, start) = (RateLimit(BTreeMap::new()), Instant::now());
        assert_eq!(limit.admit("flood", start), Some(0));
        assert!((0..99).all(|n| limit.admit("flood", start + INTERVAL * n / 99).is_none()));
        assert_eq!(limit.admit("other", start), Some(0));
        assert_eq!(limit.admit("flood", start + INTERVAL), Some(99));
        assert_eq!(limit.admit("flood", start + 2 * INTERVAL), Some(0));
    }
}
