//! The header of a safetensors file: a length, then JSON that says where each tensor lies.

use std::{collections::BTreeMap, io::Read};

use anchorite_protocol::model::Entry;
use serde::Deserialize;

use crate::{LoadError, read_exact};

const MAX_HEADER_BYTES: u64 = 8 << 20;

pub struct Tensor {
    pub name: String,
    pub dtype: String,
    pub shape: Vec<u64>,
    pub bytes: u64,
}

/// All optional, because `__metadata__` stands among the tensors.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    dtype: String,
    shape: Vec<u64>,
    data_offsets: [u64; 2],
}

/// The tensors in the order of their bytes, which fill the rest of the file exactly.
pub fn read_header(archive: &mut impl Read, file: &Entry) -> Result<Vec<Tensor>, LoadError> {
    let corrupt = |cause: &str| LoadError::corrupt(&file.name, cause);
    let rest = file.bytes.checked_sub(8).ok_or_else(|| corrupt("it ends early"))?;
    let mut length = [0; 8];
    read_exact(archive, &file.name, &mut length)?;
    let length = u64::from_le_bytes(length);
    if &length.to_le_bytes() == b"version " {
        return Err(corrupt("it is a Git LFS pointer, not the weights"));
    }
    if length > rest.min(MAX_HEADER_BYTES) {
        return Err(corrupt("its header has an impossible length"));
    }
    let mut json = vec![0; length as usize];
    read_exact(archive, &file.name, &mut json)?;
    // Serde's own messages quote values, and an adapter's file is a tenant's.
    let mut header: BTreeMap<String, Option<Fields>> =
        serde_json::from_slice(&json).map_err(|error| {
            corrupt(&format!("its header is malformed at column {}", error.column()))
        })?;
    header.remove("__metadata__");

    let mut header: Vec<_> =
        header.into_iter().map(|(name, fields)| (name, fields.unwrap_or_default())).collect();
    header.sort_by_key(|(_, fields)| fields.data_offsets);
    let (mut tensors, mut reached) = (Vec::new(), 0);
    for (name, Fields { dtype, shape, data_offsets: [start, end] }) in header {
        if start != reached || end < start {
            return Err(corrupt("its tensors overlap or leave gaps"));
        }
        tensors.push(Tensor { name, dtype, shape, bytes: end - start });
        reached = end;
    }
    if reached != rest - length {
        let held = rest - length;
        return Err(corrupt(&format!(
            "it holds {held} bytes of tensors, and its header says {reached}"
        )));
    }
    Ok(tensors)
}
