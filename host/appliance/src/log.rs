//! The operator's log, on standard error. Each line has a code, and a code keeps its meaning in
//! every release. `docs/monitoring.md` lists them.

use std::{
    fmt::Display,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    time::SystemTime,
};

use anchorite_files::note;
use serde::Deserialize;
use serde_json::json;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    #[default]
    Text,
    Json,
}

macro_rules! codes {
    ($($variant:ident = $level:literal $name:literal,)+) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Code {
            $($variant,)+
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            pub fn level(self) -> &'static str {
                match self { $(Self::$variant => $level,)+ }
            }
        }
    };
}

codes! {
    Ready = "info" "ready",
    Stopping = "info" "stopping",
    RosterChanged = "info" "roster_changed",
    AttestationRecovered = "info" "attestation_recovered",
    GuestRecovered = "info" "guest_recovered",
    ChannelRestored = "info" "channel_restored",
    UsageLogRecovered = "info" "usage_log_recovered",
    Simulated = "warning" "simulated",
    ConfigInvalid = "warning" "config_invalid",
    FilesShared = "warning" "files_shared",
    QuotaTooSmall = "warning" "quota_too_small",
    DescriptorLimitLow = "warning" "descriptor_limit_low",
    TenantRefused = "warning" "tenant_refused",
    ProcessCrashed = "warning" "process_crashed",
    ProcessHung = "warning" "process_hung",
    ProcessStrayed = "warning" "process_strayed",
    StartFailed = "warning" "start_failed",
    GpuStartFailed = "warning" "gpu_start_failed",
    LeaseOverstayed = "warning" "lease_overstayed",
    StoreFailed = "warning" "store_failed",
    CollateralFailed = "warning" "collateral_failed",
    GuestSilent = "warning" "guest_silent",
    ChannelLost = "warning" "channel_lost",
    UsageLogReplaced = "warning" "usage_log_replaced",
    AttestationFailed = "error" "attestation_failed",
    UsageLogFailed = "error" "usage_log_failed",
    UsagePrinted = "error" "usage_printed",
    UsageUnsigned = "error" "usage_unsigned",
    OutOfDescriptors = "error" "out_of_descriptors",
    ChannelBroken = "error" "channel_broken",
    Fatal = "error" "fatal",
}

static AS_JSON: AtomicBool = AtomicBool::new(false);
static COUNTS: [AtomicU64; Code::ALL.len()] = [const { AtomicU64::new(0) }; Code::ALL.len()];

impl Format {
    pub fn apply(self) {
        AS_JSON.store(self == Self::Json, Relaxed);
    }

    pub fn current() -> Self {
        if AS_JSON.load(Relaxed) { Self::Json } else { Self::Text }
    }
}

impl Code {
    pub fn log(self, message: impl Display) {
        self.log_for(None, message);
    }

    /// `tenant` is the operator's name for it.
    pub fn log_for(self, tenant: Option<&str>, message: impl Display) {
        COUNTS[self as usize].fetch_add(1, Relaxed);
        let (level, code) = (self.level(), self.name());
        let message = message.to_string().replace(char::is_control, " ");
        match Format::current() {
            Format::Text => note!("{level}: {message} [{code}]"),
            Format::Json => {
                let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
                let mut line =
                    json!({"time": time, "level": level, "code": code, "message": message});
                if let Some(tenant) = tenant {
                    line["tenant"] = tenant.into();
                }
                note!("{line}");
            }
        }
    }

    /// How often this process has logged it.
    pub fn count(self) -> u64 {
        COUNTS[self as usize].load(Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_explains_every_code() {
        let manual = include_str!("../../../docs/monitoring.md");
        for code in Code::ALL {
            assert!(manual.contains(&format!("`{}`", code.name())), "{code:?}");
        }
    }
}
