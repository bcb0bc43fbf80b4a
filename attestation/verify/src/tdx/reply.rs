//! The envelope in which Intel's service sends a signed document.

use data_encoding::HEXLOWER_PERMISSIVE;
use serde::{Deserialize, de::IgnoredAny};

/// The exact text of the object under `key`, which is what Intel signs, and the signature.
pub fn split_reply<'a>(reply: &'a [u8], key: &str) -> Option<(&'a [u8], Vec<u8>)> {
    #[derive(Deserialize)]
    struct Envelope {
        signature: String,
    }
    let Envelope { signature } = serde_json::from_slice(reply).ok()?;
    let (_, rest) = str::from_utf8(reply).ok()?.split_once(&format!("\"{key}\""))?;
    let rest = rest.trim_start().strip_prefix(':')?.trim_start().as_bytes();
    let mut values = serde_json::Deserializer::from_slice(rest).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some((&rest[..values.byte_offset()], HEXLOWER_PERMISSIVE.decode(signature.as_bytes()).ok()?))
}
