//! Reads the files and values that people type: config, policy and key files.
//!
//! Line endings, a byte-order mark and stray spaces change nothing. An error is one line that
//! gives the line number and, for a misspelt word, the nearest valid one.

mod values;

pub use values::{Hex, Size, Span, from_str};

use serde::de::DeserializeOwned;

/// No file that a person types is larger.
pub const MAX_FILE_BYTES: usize = 1 << 20;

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

/// Parses a TOML file.
pub fn from_toml<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, TextError> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(TextError::new("the file is larger than 1 MiB"));
    }
    let line_at = |offset| Some(1 + bytes.iter().take(offset).filter(|&&b| b == b'\n').count());
    let text = std::str::from_utf8(bytes).map_err(|error| TextError {
        line: line_at(error.valid_up_to()),
        message: "this is not UTF-8 text; save the file as UTF-8".into(),
    })?;
    let body = text.trim_start_matches('\u{feff}');
    toml::from_str(body).map_err(|error| TextError {
        line: error
            .span()
            .filter(|span| *span != (0..0))
            .and_then(|span| line_at(span.start + text.len() - body.len())),
        message: suggest(error.message()).replace(['\n', '\r'], " "),
    })
}

/// Accepts each version from 1 to `newest`, so that a release that writes a new version goes on
/// reading its old files. `kind` is a plural, such as "key files".
pub fn check_version(kind: &str, found: u32, newest: u32) -> Result<(), TextError> {
    if (1..=newest).contains(&found) {
        return Ok(());
    }
    let known = versions_up_to(newest);
    Err(TextError::new(format!("this release reads {kind} of {known}, not {found}")))
}

/// Such as "version 1" or "version 1 to 3".
pub fn versions_up_to(newest: u32) -> String {
    if newest == 1 { "version 1".into() } else { format!("version 1 to {newest}") }
}

/// Rewrites serde's "unknown field `a`, expected one of `b`, `c`" around the nearest valid word.
fn suggest(message: &str) -> String {
    let kind = match message {
        _ if message.starts_with("unknown field") => "key",
        _ if message.starts_with("unknown variant") => "value",
        _ => return message.replace("missing field", "missing key"),
    };
    let mut words = message.split('`').skip(1).step_by(2);
    let typed: String = words.next().unwrap_or_default().chars().take(40).collect();
    let valid: Vec<&str> = words.collect();
    let likeness = |word: &str| strsim::jaro_winkler(&typed.to_lowercase(), &word.to_lowercase());
    match valid.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(nearest) => {
            format!("unknown {kind} `{typed}`; the nearest is `{nearest}` ({})", valid.join(", "))
        }
        None => format!("unknown {kind} `{typed}`"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Sample {
        digest: Hex<2>,
        memory: Size,
        timeout: Span,
    }

    const SAMPLE: &str = "digest = \"ab01\"\nmemory = \"512MiB\"\ntimeout = \"10m\"\n";

    #[test]
    fn harmless_differences_read_the_same() {
        let expected = Sample {
            digest: Hex([0xab, 1]),
            memory: Size(512 << 20),
            timeout: Span(std::time::Duration::from_secs(600)),
        };
        for text in [
            SAMPLE.to_owned(),
            format!("\u{feff}{SAMPLE}"),
            SAMPLE.replace('\n', "  \r\n  "),
            SAMPLE.replace("ab01", " AB01 ").replace("512MiB", "512 mib").replace("10m", "600s "),
        ] {
            assert_eq!(from_toml::<Sample>(text.as_bytes()).unwrap(), expected, "{text:?}");
        }
    }

    #[test]
    fn a_misspelt_key_names_its_line_and_the_nearest_key() {
        let error = from_toml::<Sample>(SAMPLE.replace("memory", "memroy").as_bytes()).unwrap_err();
        assert_eq!(
            error.to_string(),
            "line 2: unknown key `memroy`; the nearest is `memory` (digest, memory, timeout)"
        );
    }

    #[test]
    fn every_version_up_to_the_newest_is_read() {
        assert!((0..6).filter(|&found| check_version("files", found, 3).is_ok()).eq([1, 2, 3]));
        let error = |newest| check_version("files", 9, newest).unwrap_err().to_string();
        assert_eq!(error(3), "this release reads files of version 1 to 3, not 9");
        assert_eq!(error(1), "this release reads files of version 1, not 9");
    }

    #[test]
    fn a_bad_hex_value_is_not_echoed() {
        let error = from_toml::<Sample>(SAMPLE.replace("ab01", "secret").as_bytes()).unwrap_err();
        assert_eq!(error.to_string(), "line 1: expected 4 hexadecimal digits, found 6 characters");
    }

    #[test]
    fn damaged_files_give_one_line_errors() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = SAMPLE.as_bytes().to_vec();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..bytes.len());
                bytes[at] = rng.u8(..);
            }
            if let Err(error) = from_toml::<Sample>(&bytes) {
                assert!(!error.to_string().contains('\n'), "{error}");
            }
        }
    }
}
