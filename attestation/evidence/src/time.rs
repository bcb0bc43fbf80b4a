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

    /// Reads RFC 3339. A bare date means its midnight in UTC.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let (utc, offset) = match split_offset(text) {
            Some((local, offset)) => (format!("{local}Z"), offset),
            None if text.len() == "2030-01-31".len() => (format!("{text}T00:00:00Z"), 0),
            None => (text.into(), 0),
        };
        let time = humantime::parse_rfc3339(&utc).map(|time| Self(Self::from(time).0 - offset));
        time.or(Err("expected a date such as 2030-01-31 or 2030-01-31T12:00:00Z"))
    }
}

/// Takes off an ending such as `+05:30`, and gives it in seconds.
fn split_offset(text: &str) -> Option<(&str, i64)> {
    let (local, zone) = text.split_at_checked(text.len().checked_sub("+05:30".len())?)?;
    let (hours, minutes) = zone.strip_prefix(['+', '-'])?.split_once(':')?;
    let part = |text: &str, end| text.parse::<u8>().ok().filter(|n| *n < end).map(i64::from);
    let seconds = 3600 * part(hours, 24)? + 60 * part(minutes, 60)?;
    Some((local, if zone.starts_with('-') { -seconds } else { seconds }))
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
