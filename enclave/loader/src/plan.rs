//! All that can be decided about a model before its weights are read.

use anchorite_cpu::Isa;
use anchorite_model::{
    Description, Format, NumberFormat, Packing, adapter, encoder::EncoderLayout, layout::Layout,
};
use anchorite_protocol::{
    Device, Precision,
    model::{BF16_INPUTS_FILE, SAMPLING_DEFAULTS_FILE},
};
use anchorite_wire::{chat::Conventions, engine::MAX_BLOCK_BYTES, model::ModelMetadata};

use crate::{
    LoadError,
    config::Config,
    encoder,
    family::{self, Decoder},
    files::Files,
    generation,
    sentence::Pipeline,
    token_files,
};

pub enum Architecture {
    Generator(Decoder, Layout),
    /// A decoder whose states are pooled. It has no use for an output matrix.
    Embedder(Decoder, Layout),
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
    let on_cpu = format_for(precision, Device::Cpu);
    let bf16_inputs = files.take(BF16_INPUTS_FILE).is_some();
    if bf16_inputs
        && (precision != Precision::Bf16 || encoder::is_encoder(&model_type) || pipeline.pools())
    {
        return Err(LoadError::Unsupported(
            "bf16_inputs is only for a chat model in the precision bf16".into(),
        ));
    }
    let architecture = if encoder::is_encoder(&model_type) {
        let model = encoder::describe(&config, pipeline.pools())?;
        let layout = EncoderLayout::new(model, on_cpu.number).map_err(LoadError::Unsupported)?;
        metadata.vocab_size = model.vocab as u32;
        metadata.context_tokens = pipeline.length(model.context());
        metadata.task = if model.scores { pipeline.score()? } else { pipeline.embed(model.hidden) };
        Architecture::Encoder(layout)
    } else if pipeline.pools() {
        let mut decoder = family::describe(&config)?;
        let model = &mut decoder.model;
        model.head.tied = true;
        metadata.vocab_size = model.vocab as u32;
        metadata.context_tokens = pipeline.length(model.context);
        metadata.task = pipeline.embed(model.hidden);
        let layout = decoder.layout(on_cpu)?;
        Architecture::Embedder(decoder, layout)
    } else {
        let mut decoder = family::describe(&config)?;
        decoder.bf16_inputs = bf16_inputs;
        let Decoder { model, family, .. } = &decoder;
        if model.block_bytes() > MAX_BLOCK_BYTES {
            return Err(LoadError::Unsupported("it needs over 1 MiB of KV for each token".into()));
        }
        let generation = files.take("generation_config.json");
        let template = files.text("chat_template.jinja")?;
        let sampling = files
            .take(SAMPLING_DEFAULTS_FILE)
            .map(|_| generation::sampling_defaults(generation.as_deref()));
        metadata = ModelMetadata {
            conventions: Conventions {
                calls: family.calls.into(),
                thinking: family.thinking,
                sampling: sampling.transpose()?.unwrap_or_default(),
            },
            chat_template: files.text("additional_chat_templates/default.jinja")?.or(template),
            tool_template: files.text("additional_chat_templates/tool_use.jinja")?,
            stop_tokens: generation::stop_tokens(&config, generation.as_deref(), model.vocab)?,
            context_tokens: model.context as u32,
            vocab_size: model.vocab as u32,
            block_bytes: model.block_bytes() as u32,
            kv_layout: kv_layout(model, precision, device),
            projections: adapter::shapes(model),
            ..metadata
        };
        let layout = decoder.layout(format_for(precision, device))?;
        Architecture::Generator(decoder, layout)
    };
    metadata.tokenizer_json = files.require("tokenizer.json")?;
    metadata.tokenizer_config_json = token_files::tokenizer_config(&mut files)?;
    Ok((architecture, metadata))
}

pub fn format_for(precision: Precision, device: Device) -> Format {
    let number = match precision {
        Precision::Bf16 => NumberFormat::Bf16,
        Precision::Q8 => NumberFormat::Q8,
        Precision::Q4 => NumberFormat::Q4,
    };
    Format {
        number,
        packing: if device == Device::Cpu { Packing::Interleaved } else { Packing::RowMajor },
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
    let heads = model.layers[0].attention.heads;
    format!("{kernels}/f16-{}x{}x{}", model.layers.len(), heads.kv, heads.dim)
}
