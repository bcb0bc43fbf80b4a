//! All that can be decided about a model before its weights are read.

use anchorite_cpu::Isa;
use anchorite_model::{Description, Format, NumberFormat, encoder::EncoderLayout, layout::Layout};
use anchorite_protocol::{Device, Precision};
use anchorite_wire::{engine::MAX_BLOCK_BYTES, model::ModelMetadata};

use crate::{
    LoadError,
    config::{self, Config},
    encoder, family,
    files::Files,
    sentence::Pipeline,
    token_files,
};

pub enum Architecture {
    Generator(Layout),
    /// A decoder whose states are pooled. It has no use for an output matrix.
    Embedder(Layout),
    Encoder(EncoderLayout),
}

/// Only a model that generates goes to `device`. Any other runs on the CPU.
pub fn plan(
    mut files: Files,
    precision: Precision,
    device: Device,
) -> Result<(Architecture, ModelMetadata), LoadError> {
    let (config, mut metadata) = (files.require("config.json")?, ModelMetadata::default());
    let (model_type, pipeline) = (Config::model_type(&config)?, Pipeline::read(&files)?);
    let on_cpu = format_for(precision, Device::Cpu)?;
    let architecture = if encoder::is_encoder(&model_type) {
        let model = encoder::describe(&config, pipeline.pools())?;
        let layout = EncoderLayout::new(model, on_cpu.number).map_err(LoadError::Unsupported)?;
        metadata.vocab_size = model.vocab as u32;
        metadata.context_tokens = pipeline.length(model.context());
        metadata.task = if model.scores { pipeline.score()? } else { pipeline.embed(model.hidden) };
        Architecture::Encoder(layout)
    } else if pipeline.pools() {
        let mut model = family::describe(&config)?;
        model.head.tied = true;
        metadata.vocab_size = model.vocab as u32;
        metadata.context_tokens = pipeline.length(model.context);
        metadata.task = pipeline.embed(model.hidden);
        Architecture::Embedder(Layout::new(model, on_cpu).map_err(LoadError::Unsupported)?)
    } else {
        let model = family::describe(&config)?;
        if model.block_bytes() > MAX_BLOCK_BYTES {
            return Err(LoadError::Unsupported("it needs over 1 MiB of KV for each token".into()));
        }
        let generation = files.take("generation_config.json");
        let template = files.text("chat_template.jinja")?;
        metadata = ModelMetadata {
            chat_template: files.text("additional_chat_templates/default.jinja")?.or(template),
            tool_template: files.text("additional_chat_templates/tool_use.jinja")?,
            stop_tokens: config::stop_tokens(&config, generation.as_deref(), model.vocab)?,
            context_tokens: model.context as u32,
            vocab_size: model.vocab as u32,
            block_bytes: model.block_bytes() as u32,
            kv_layout: kv_layout(&model, precision, device),
            ..metadata
        };
        let layout = Layout::new(model, format_for(precision, device)?);
        Architecture::Generator(layout.map_err(LoadError::Unsupported)?)
    };
    metadata.tokenizer_json = files.require("tokenizer.json")?;
    metadata.tokenizer_config_json = token_files::tokenizer_config(&mut files)?;
    Ok((architecture, metadata))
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
