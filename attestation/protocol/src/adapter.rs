//! How a client names a LoRA adapter to its cell, and sends it. `docs/protocol.md` gives the format.

use anchorite_text::Hex;
use serde::{Deserialize, Serialize};

use crate::{framed, http::bare_path, sha256};

/// An archive is this label, `adapter_config.json` and `adapter_model.safetensors`, [`framed`].
pub const ARCHIVE_LABEL: &str = "anchorite adapter archive v1";
/// The largest archive, padding included.
pub const MAX_ARCHIVE_BYTES: usize = 2 << 30;
pub const MAX_CONFIG_BYTES: usize = 1 << 20;
/// An adapter is sealed in pieces of this size, and is padded to at least one.
pub const PIECE_BYTES: usize = 1 << 20;
/// Holds a [`Use`], in each request under an adapter's [`path`].
pub const USE_HEADER: &str = "anchorite-adapter";
/// Holds the [`Listed`] adapters that `/v1/models` is to show.
pub const LIST_HEADER: &str = "anchorite-adapters";
/// The status of a request whose adapter the cell lacks. It has not started.
pub const MISSING_STATUS: u16 = 409;

const PATH_START: &str = "/v1/adapters/";

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Use {
    /// What the request and its reply call the adapter.
    pub name: String,
    /// The digest of the model that it runs on.
    pub base: Hex<32>,
    /// The SHA-256 of the archive. Receipts show the digest, so that alone must not be enough.
    pub secret: Hex<32>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Listed {
    pub name: String,
    pub base: Hex<32>,
    pub digest: Hex<32>,
}

/// Of the adapter with this [`Use::secret`].
pub fn digest(secret: &Hex<32>) -> Hex<32> {
    sha256(&framed("anchorite adapter v1", &[&secret.0]))
}

/// What the host sees of an adapter's size.
pub fn padded_bytes(bytes: usize) -> usize {
    bytes.next_power_of_two().max(PIECE_BYTES)
}

/// Where `route` runs with this adapter. A release without adapters has no such path, and so can
/// never answer with the base model in its place. With no route, it is where the adapter is sent.
pub fn path(digest: &Hex<32>, route: &str) -> String {
    format!("{PATH_START}{digest}{}", bare_path(route))
}

/// The reverse of [`path`].
pub fn split_path(path: &str) -> Option<(Hex<32>, &str)> {
    let (digest, route) = path.strip_prefix(PATH_START)?.split_at_checked(64)?;
    Some((digest.parse().ok()?, route))
}
