//! Times as certificates and vendor documents state them: whole seconds.

use std::{
    fmt,
    str::FromStr,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use serde::{Deserialize, Deserializer};

/// Seconds since 1970.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub i64);

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let seconds = time.duration_since(UNIX_EPOCH).map(|since| since.as_secs());
        Self(seconds.map_or(-1, |seconds| seconds.try_into().unwrap_or(i64::MAX)))
    }
}

impl FromStr for Time {
    type Err = &'static str;

    /// Reads RFC 3339 in UTC. A bare date means its midnight.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let midnight = if text.len() == "2030-01-31".len() { "T00:00:00Z" } else { "" };
        let time = humantime::parse_rfc3339(&format!("{text}{midnight}"));
        time.map(Self::from).or(Err("expected a date such as 2030-01-31 or 2030-01-31T12:00:00Z"))
    }
}

impl<'de> Deserialize<'de> for Time {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        anchorite_text::from_str(deserializer)
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const END_OF_9999: u64 = 253_402_300_799;
        match u64::try_from(self.0) {
            Ok(seconds @ ..=END_OF_9999) => {
                humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(seconds)).fmt(f)
            }
            Ok(_) => f.write_str("a time after 9999"),
            Err(_) => f.write_str("a time before 1970"),
        }
    }
}

/// When a certificate or document is valid, both ends included.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Period {
    pub from: Time,
    pub until: Time,
}

impl Period {
    pub fn covers(&self, time: Time) -> bool {
        (self.from..=self.until).contains(&time)
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "from {} until {}", self.from, self.until)
    }
}
