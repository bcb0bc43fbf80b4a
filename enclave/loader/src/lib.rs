//! Turns a model's files into packed weights, in one pass over an untrusted archive.

mod balance;
mod config;
mod error;
mod safetensors;
mod tensors;
#[cfg(feature = "testing")]
pub mod testing;

use std::{
    io::{self, Read},
    ops::DerefMut,
};

use anchorite_kernels::{Format, layout::Layout};
use anchorite_protocol::{
    Precision,
    model::{DESCRIPTION_FILES, Entry},
};
use anchorite_wire::{
    engine::MAX_BLOCK_BYTES,
    model::{ModelText, read_entry},
};
use tensors::Packer;

pub use error::LoadError;

/// The most bytes of each of [`DESCRIPTION_FILES`]. Together they fit in a `ModelText` frame.
const DESCRIPTION_LIMITS: [u64; 5] = [1 << 20, 1 << 20, 16 << 20, 1 << 20, 64 << 20];

/// Reads `archive` to its end. `allocate` is asked once for zeroed, aligned memory.
pub fn load<M: DerefMut<Target = [u8]>>(
    archive: &mut impl Read,
    precision: Precision,
    allocate: impl FnOnce(usize) -> io::Result<M>,
) -> Result<(M, ModelText), LoadError> {
    let format = match precision {
        Precision::Bf16 => Format::Bf16,
        Precision::Q8 => Format::Q8,
        Precision::Q4 => Format::Q4,
    };
    pack(archive, format, allocate)
}

/// As [`load`], but packed for the CUDA backend.
pub fn load_for_cuda<M: DerefMut<Target = [u8]>>(
    archive: &mut impl Read,
    precision: Precision,
    allocate: impl FnOnce(usize) -> io::Result<M>,
) -> Result<(M, ModelText), LoadError> {
    match precision {
        Precision::Bf16 => pack(archive, Format::Bf16Rows, allocate),
        Precision::Q8 | Precision::Q4 => Err(LoadError::CpuPrecision(precision)),
    }
}

fn pack<M: DerefMut<Target = [u8]>>(
    archive: &mut impl Read,
    format: Format,
    allocate: impl FnOnce(usize) -> io::Result<M>,
) -> Result<(M, ModelText), LoadError> {
    let (files, mut next) = read_description(archive)?;
    let [config, generation, tokenizer_config, template, tokenizer] = files;
    let config = config.ok_or(LoadError::MissingFile("config.json"))?;
    let model = config::parse(&config, generation.as_deref(), format)?;
    let layout = Layout::new(model.config).map_err(LoadError::Unsupported)?;
    let config = &layout.config;
    if config.block_bytes() > MAX_BLOCK_BYTES {
        return Err(LoadError::Unsupported("it needs over 1 MiB of KV for each token".into()));
    }
    let template = template.map(String::from_utf8).transpose();
    let text = ModelText {
        tokenizer_json: tokenizer.ok_or(LoadError::MissingFile("tokenizer.json"))?,
        tokenizer_config_json: tokenizer_config.unwrap_or_default(),
        chat_template: template
            .map_err(|_| LoadError::corrupt("chat_template.jinja", "not UTF-8"))?,
        stop_tokens: model.stop_tokens,
        context_tokens: config.context as u32,
        vocab_size: config.vocab as u32,
        block_bytes: config.block_bytes() as u32,
        kv_layout: anchorite_kernels::kv_layout(config),
    };
    if next.is_none() {
        return Err(LoadError::MissingFile(".safetensors file"));
    }

    let bytes = layout.bytes;
    let mut weights = allocate(bytes).map_err(|cause| LoadError::Memory { bytes, cause })?;
    let target = weights.get_mut(..bytes);
    let target =
        target.ok_or(LoadError::Memory { bytes, cause: io::ErrorKind::OutOfMemory.into() })?;
    let mut packer = Packer::new(&layout, &model.frequencies, target);
    while let Some(entry) = next {
        if !entry.name.ends_with(".safetensors") {
            return Err(LoadError::corrupt(&entry.name, "out of place in the model's archive"));
        }
        for tensor in safetensors::read_header(archive, &entry)? {
            packer.read(archive, &entry.name, &tensor)?;
        }
        next = read_entry(archive).map_err(LoadError::Archive)?;
    }
    packer.finish()?;
    Ok((weights, text))
}

type Description = [Option<Vec<u8>>; DESCRIPTION_FILES.len()];

/// The files that come before the weights, and the entry after them.
fn read_description(archive: &mut impl Read) -> Result<(Description, Option<Entry>), LoadError> {
    let mut files = Description::default();
    let mut next = read_entry(archive).map_err(LoadError::Archive)?;
    for ((file, name), limit) in files.iter_mut().zip(DESCRIPTION_FILES).zip(DESCRIPTION_LIMITS) {
        if let Some(entry) = next.take_if(|entry| entry.name == name) {
            if entry.bytes > limit {
                return Err(LoadError::Unsupported(format!("{name} is over {} MiB", limit >> 20)));
            }
            read_exact(archive, name, file.insert(vec![0; entry.bytes as usize]))?;
            next = read_entry(archive).map_err(LoadError::Archive)?;
        }
    }
    Ok((files, next))
}

fn read_exact(archive: &mut impl Read, file: &str, bytes: &mut [u8]) -> Result<(), LoadError> {
    archive.read_exact(bytes).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => LoadError::corrupt(file, "it ends early"),
        _ => LoadError::Archive(error),
    })
}
