//! Turns a model's files into packed weights, in one pass over an untrusted archive.

mod balance;
mod config;
mod error;
mod family;
mod safetensors;
mod tensors;
#[cfg(feature = "testing")]
pub mod testing;

use std::{
    io::{self, Read},
    ops::DerefMut,
};

use anchorite_cpu::Isa;
use anchorite_model::{Description, Format, NumberFormat, layout::Layout};
use anchorite_protocol::{
    Device, Precision,
    model::{DESCRIPTION_FILES, Entry},
};
use anchorite_wire::{
    engine::MAX_BLOCK_BYTES,
    model::{ModelMetadata, read_entry},
};

use self::tensors::Packer;

pub use error::LoadError;

/// The most bytes of each of [`DESCRIPTION_FILES`]. Together they fit in a `ModelMetadata` frame.
const DESCRIPTION_LIMITS: [u64; 5] = [1 << 20, 1 << 20, 16 << 20, 1 << 20, 64 << 20];

/// Reads `archive` to its end, and packs it for `device`. `allocate` is asked once for zeroed,
/// aligned memory.
pub fn load<M: DerefMut<Target = [u8]>>(
    archive: &mut impl Read,
    precision: Precision,
    device: Device,
    allocate: impl FnOnce(usize) -> io::Result<M>,
) -> Result<(M, ModelMetadata), LoadError> {
    let format = format_for(precision, device)?;
    let (files, mut next) = read_description(archive)?;
    let [config, generation, tokenizer_config, template, tokenizer] = files;
    let config = config.ok_or(LoadError::MissingFile("config.json"))?;
    let layout = Layout::new(family::describe(&config)?, format).map_err(LoadError::Unsupported)?;
    let model = &layout.description;
    let stop_tokens = config::stop_tokens(&config, generation.as_deref(), model.vocab)?;
    if model.block_bytes() > MAX_BLOCK_BYTES {
        return Err(LoadError::Unsupported("it needs over 1 MiB of KV for each token".into()));
    }
    let template = template.map(String::from_utf8).transpose();
    let metadata = ModelMetadata {
        tokenizer_json: tokenizer.ok_or(LoadError::MissingFile("tokenizer.json"))?,
        tokenizer_config_json: tokenizer_config.unwrap_or_default(),
        chat_template: template
            .map_err(|_| LoadError::corrupt("chat_template.jinja", "not UTF-8"))?,
        stop_tokens,
        context_tokens: model.context as u32,
        vocab_size: model.vocab as u32,
        block_bytes: model.block_bytes() as u32,
        kv_layout: kv_layout(model, precision, device),
    };
    if next.is_none() {
        return Err(LoadError::MissingFile(".safetensors file"));
    }

    let bytes = layout.bytes;
    let mut weights = allocate(bytes).map_err(|cause| LoadError::Memory { bytes, cause })?;
    let target = weights.get_mut(..bytes);
    let target =
        target.ok_or(LoadError::Memory { bytes, cause: io::ErrorKind::OutOfMemory.into() })?;
    let mut packer = Packer::new(&layout, target);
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
    Ok((weights, metadata))
}

fn format_for(precision: Precision, device: Device) -> Result<Format, LoadError> {
    match (device, precision) {
        (Device::Cpu, Precision::Bf16) => Ok(Format::interleaved(NumberFormat::Bf16)),
        (Device::Cpu, Precision::Q8) => Ok(Format::interleaved(NumberFormat::Q8)),
        (Device::Cpu, Precision::Q4) => Ok(Format::interleaved(NumberFormat::Q4)),
        (Device::Cuda, Precision::Bf16) => Ok(Format::BF16_ROW_MAJOR),
        (Device::Cuda, Precision::Q8 | Precision::Q4) => Err(LoadError::CpuPrecision(precision)),
    }
}

/// Names all that decides a KV block's bytes, other than the model's files and the tokens. Sealed
/// blocks are bound to it. Raise a version with any change to packing, to the order of a sum, or to
/// a block's layout.
fn kv_layout(model: &Description, precision: Precision, device: Device) -> String {
    let kernels = match device {
        Device::Cpu => format!("cpu-1/{}/{precision}", Isa::detect().name()),
        Device::Cuda => format!("cuda-1/sm_90/{precision}rows"),
    };
    format!("{kernels}/f16-{}x{}x{}", model.layers.len(), model.kv_heads, model.head_dim)
}

type Files = [Option<Vec<u8>>; DESCRIPTION_FILES.len()];

/// The files that come before the weights, and the entry after them.
fn read_description(archive: &mut impl Read) -> Result<(Files, Option<Entry>), LoadError> {
    let mut files = Files::default();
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
