//! Reads the files and values that people type: config, policy and key files.
//!
//! The guest reads no such file, and so is built without the `files` feature.

#[cfg(feature = "files")]
mod error;
#[cfg(feature = "files")]
mod file;
mod hex;
#[cfg(feature = "files")]
mod node;
#[cfg(feature = "files")]
mod values;

#[cfg(feature = "files")]
pub use error::TextError;
#[cfg(feature = "files")]
pub use file::{MAX_FILE_BYTES, check_version, from_toml};
pub use hex::{Hex, from_str};
#[cfg(feature = "files")]
pub use values::{Size, Span, parse_address};

/// Drops the byte-order mark that some editors and tools put before UTF-8 text.
pub fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

/// Such as "version 1" or "version 1 to 3".
pub fn versions_up_to(newest: u32) -> String {
    if newest == 1 { "version 1".into() } else { format!("version 1 to {newest}") }
}
