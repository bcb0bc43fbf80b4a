//! What is wrong with a file, in one line.

use std::fmt::Display;

use serde::de;

/// Why a file could not be read. It never quotes a whole line, which might hold a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub struct TextError {
    pub line: Option<usize>,
    pub message: String,
}

impl TextError {
    /// An error about the file as a whole.
    pub fn new(message: impl Into<String>) -> Self {
        Self { line: None, message: message.into() }
    }
}

impl std::fmt::Display for TextError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.line {
            Some(line) => write!(f, "line {line}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl de::Error for TextError {
    fn custom<T: Display>(message: T) -> Self {
        Self::new(message.to_string().replace(['\n', '\r'], " "))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::new(format!("missing key `{key}`"))
    }

    fn unknown_field(typed: &str, valid: &'static [&'static str]) -> Self {
        unknown("key", typed, valid)
    }

    fn unknown_variant(typed: &str, valid: &'static [&'static str]) -> Self {
        unknown("value", typed, valid)
    }
}

fn unknown(kind: &str, typed: &str, valid: &[&str]) -> TextError {
    let typed: String = typed.chars().take(40).collect();
    let likeness = |word: &str| strsim::jaro_winkler(&typed.to_lowercase(), &word.to_lowercase());
    de::Error::custom(match valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => {
            format!("unknown {kind} `{typed}`; the nearest is `{nearest}` ({})", valid.join(", "))
        }
        None => format!("unknown {kind} `{typed}`"),
    })
}
