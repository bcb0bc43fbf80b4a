//! Sizes, durations and addresses, written as people write them.

use std::{fmt, net::SocketAddr, str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, de};

/// A number of bytes, such as `512MiB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size(pub u64);

impl FromStr for Size {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let size = text.trim().parse::<bytesize::ByteSize>();
        size.map(|size| Self(size.0)).or(Err("expected a size such as \"512MiB\" or \"2GB\""))
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        number_or_text(deserializer)
    }
}

/// A duration, such as `10m`. Only zero may leave out its unit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span(pub Duration);

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // The bound keeps every sum of a time and a span from overflowing.
        const CENTURY: Duration = Duration::from_secs(100 * 366 * 86_400);
        match humantime::parse_duration(text.trim()) {
            Ok(span) if span <= CENTURY => Ok(Self(span)),
            Ok(_) => Err("expected a duration of at most 100 years"),
            Err(_) => Err("expected a duration with its unit, such as \"2s\", \"10m\" or \"30d\""),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        number_or_text(deserializer)
    }
}

/// An IP address and a port. `localhost` stands for 127.0.0.1.
pub fn parse_address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = text.trim().to_ascii_lowercase().replace("localhost:", "127.0.0.1:");
    text.parse().or(Err("expected an address and a port, such as \"127.0.0.1:8443\""))
}

/// Lets `0` stand for `"0"`.
fn number_or_text<'de, D, T>(deserializer: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: FromStr<Err: fmt::Display>,
{
    let text = match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    text.parse().map_err(de::Error::custom)
}
