//! TOML files. Line endings, a byte-order mark and stray spaces change nothing. An error is one line
//! that gives the line number and, for a misspelt word, the nearest valid one.

use serde::de::{self, DeserializeOwned};
use toml::de::{DeTable, DeValue};

use crate::{
    TextError,
    node::{Node, line_at},
    versions_up_to, without_bom,
};

/// No file that a person types is larger.
pub const MAX_FILE_BYTES: usize = 1 << 20;

/// Parses a TOML file.
pub fn from_toml<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, TextError> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(TextError::new("the file is larger than 1 MiB"));
    }
    let bytes = without_bom(bytes);
    let text = str::from_utf8(bytes).map_err(|error| TextError {
        line: Some(line_at(bytes, error.valid_up_to())),
        message: "this is not UTF-8 text; save the file as UTF-8".into(),
    })?;
    let table = DeTable::parse(text).map_err(|error| TextError {
        line: error.span().map(|span| line_at(bytes, span.start)),
        ..de::Error::custom(error.message())
    })?;
    T::deserialize(Node { file: bytes, offset: None, value: DeValue::Table(table.into_inner()) })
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Hex, Size, Span};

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
    fn a_key_that_looks_like_part_of_a_message_is_still_only_a_key() {
        let error = from_toml::<Sample>(b"\n'a`, `memroy' = 1").unwrap_err();
        assert!(error.to_string().starts_with("line 2: unknown key `a`, `memroy`; the nearest"));
        assert!(error.message.ends_with("(digest, memory, timeout)"));
        assert_eq!(from_toml::<Sample>(b"").unwrap_err().to_string(), "missing key `digest`");
    }

    #[test]
    fn each_kind_of_value_reads_as_the_toml_crate_reads_it() {
        #[derive(Debug, PartialEq, serde::Deserialize)]
        #[serde(rename_all = "lowercase")]
        enum Kind {
            Word,
            Text(String),
            Table { numbers: Vec<i64>, part: Option<f64>, on: bool },
        }
        let text = "a = 'word'\nb.text = \"\\u00e9\"\nc.table = { numbers = [], on = false }\n\
                    [d.table]\nnumbers = [-1_000, +7, 0xff, 0o7, 0b11]\npart = 1_0e-1\non = true";
        let ours: std::collections::BTreeMap<String, Kind> = from_toml(text.as_bytes()).unwrap();
        assert_eq!((ours.len(), ours), (4, toml::from_str(text).unwrap()));
        assert!(from_toml::<toml::Table>(b"a = 99999999999999999999").is_err());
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
