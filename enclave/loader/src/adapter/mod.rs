//! Packs a LoRA adapter as PEFT saves it, in one pass over its untrusted archive.

mod config;
mod error;

use std::io::Read;

use anchorite_cpu::{panel::Source, vector};
use anchorite_model::{
    adapter::{self, Module, PROJECTIONS, Shape, UNIT_BYTES},
    format::PANEL,
};
use anchorite_protocol::{
    adapter::{ARCHIVE_LABEL, MAX_ARCHIVE_BYTES, MAX_CONFIG_BYTES},
    framed,
    model::Entry,
};
use half::{f16, slice::HalfFloatSliceExt};

pub use self::error::AdapterError;
use self::{config::Config, error::quoted};
use crate::{
    decoder::bare_name,
    read_exact,
    safetensors::{self, Tensor},
    tensors::skip,
};

const WEIGHTS_FILE: &str = "adapter_model.safetensors";
const ENDINGS: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];

/// All that is known of an adapter before its weights are read.
pub struct Plan {
    /// Of the packed adapter.
    pub bytes: usize,
    modules: Vec<Module>,
    /// In the file's order. One without a target is for a multimodal model's other parts.
    tensors: Vec<(Tensor, Option<Target>)>,
}

#[derive(Clone, Copy)]
struct Target {
    projection: usize,
    /// 0 for `A`, and 1 for `B`.
    matrix: usize,
    source: Source,
}

impl Plan {
    /// Reads up to the first tensor. `shapes` are those of the base model's projections.
    pub fn read(archive: &mut impl Read, shapes: &[Shape]) -> Result<Self, AdapterError> {
        let label = framed(ARCHIVE_LABEL, &[]);
        if take(archive, label.len())? != label {
            return Err(AdapterError::Unsupported("its archive is of an unknown version".into()));
        }
        let length = length_of(archive, "adapter_config.json", MAX_CONFIG_BYTES)?;
        let config = Config::read(&take(archive, length)?)?;
        let bytes = length_of(archive, WEIGHTS_FILE, MAX_ARCHIVE_BYTES)? as u64;
        let tensors =
            safetensors::read_header(archive, &Entry { name: WEIGHTS_FILE.into(), bytes })?;
        let targets = tensors.iter().map(|it| target(it, shapes)).collect::<Result<Vec<_>, _>>()?;

        let mut pairs = vec![[None; 2]; shapes.len()];
        for (tensor, target) in
            tensors.iter().zip(&targets).filter_map(|(it, to)| Some((it, (*to)?)))
        {
            if pairs[target.projection][target.matrix].replace(tensor).is_some() {
                return Err(AdapterError::Damaged(format!(
                    "{} appears twice",
                    quoted(&tensor.name)
                )));
            }
        }
        let mut adapted = Vec::new();
        for (projection, pair) in pairs.into_iter().enumerate() {
            adapted
                .extend(whole_pair(&config, projection, shapes, pair)?.map(|it| (projection, it)));
        }
        if adapted.is_empty() {
            return Err(AdapterError::Damaged("it has no tensor for the language model".into()));
        }
        let names = Vec::from_iter(adapted.iter().map(|(_, [a, _])| module_name(a)));
        let mut settings = vec![(0, 0.0); shapes.len()];
        for (&(projection, pair), (rank, scale)) in
            adapted.iter().zip(config.ranks_and_scales(&names)?)
        {
            check_shapes(pair, shapes[projection], rank)?;
            settings[projection] = (rank, scale);
        }
        let (mut modules, bytes) = adapter::place(shapes, settings.iter().map(|it| it.0));
        modules.iter_mut().zip(settings).for_each(|(module, (_, scale))| module.scale = scale);
        Ok(Self { bytes, modules, tensors: tensors.into_iter().zip(targets).collect() })
    }

    /// Reads the rest of the archive.
    pub fn pack(mut self, archive: &mut impl Read) -> Result<Vec<u8>, AdapterError> {
        let mut packed = vec![0; self.bytes];
        for (tensor, target) in &self.tensors {
            let Some(Target { projection, matrix, source }) = *target else {
                skip(archive, WEIGHTS_FILE, tensor.bytes)?;
                continue;
            };
            let Module { a, b, scale, .. } = &mut self.modules[projection];
            let (bytes, place) = (take(archive, tensor.bytes as usize)?, [a, b][matrix].clone());
            let unit = pack_matrix(source, &bytes, tensor.shape[1] as usize, &mut packed[place]);
            *scale *= unit.ok_or_else(|| {
                let name = quoted(&tensor.name);
                AdapterError::Damaged(format!("{name} holds NaN, infinity or a value beyond 65504"))
            })?;
        }
        adapter::write_entries(&self.modules, &mut packed);
        Ok(packed)
    }
}

fn take(archive: &mut impl Read, count: usize) -> Result<Vec<u8>, AdapterError> {
    let mut bytes = vec![0; count];
    Ok(read_exact(archive, "its archive", &mut bytes).map(|()| bytes)?)
}

fn length_of(archive: &mut impl Read, file: &str, limit: usize) -> Result<usize, AdapterError> {
    let mut bytes = [0; 8];
    read_exact(archive, "its archive", &mut bytes)?;
    let too_large = || AdapterError::TooLarge(format!("{file} has over {} MiB", limit >> 20));
    usize::try_from(u64::from_be_bytes(bytes)).ok().filter(|&it| it <= limit).ok_or_else(too_large)
}

/// As the config's patterns see it.
fn module_name(tensor: &Tensor) -> &str {
    let name = tensor.name.strip_prefix("base_model.model.").unwrap_or(&tensor.name);
    ENDINGS.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

fn target(tensor: &Tensor, shapes: &[Shape]) -> Result<Option<Target>, AdapterError> {
    let (Some(module), name) = (bare_name(module_name(tensor)), quoted(&tensor.name)) else {
        return Ok(None);
    };
    let place = || {
        let (layer, projection) = module.strip_prefix("layers.")?.split_once('.')?;
        let matrix = ENDINGS.iter().position(|ending| tensor.name.ends_with(ending))?;
        let within = PROJECTIONS.iter().position(|&known| known == projection)?;
        Some((usize::from(layer.parse::<u16>().ok()?) * PROJECTIONS.len() + within, matrix))
    };
    let (projection, matrix) = place().ok_or_else(|| {
        AdapterError::Unsupported(format!(
            "among its tensors is {name}, and only `lora_A` and `lora_B` of attention and dense MLP projections can be used"
        ))
    })?;
    if shapes.get(projection).is_none_or(|&(rows, _)| rows == 0) {
        return Err(AdapterError::Shape(format!("the base model has no place for {name}")));
    }
    let source = match &*tensor.dtype {
        "BF16" => Source::Bf16,
        "F16" => Source::F16,
        "F32" => Source::F32,
        _ => return Err(AdapterError::Unsupported(format!("{name} is not in BF16, F16 or F32"))),
    };
    let bytes = tensor.shape.iter().try_fold(source.bytes() as u64, |all, &it| all.checked_mul(it));
    if tensor.shape.len() != 2 || bytes != Some(tensor.bytes) {
        return Err(AdapterError::Damaged(format!("the size of {name} does not match its shape")));
    }
    Ok(Some(Target { projection, matrix, source }))
}

/// A projection's `A` and `B`, which must be there if and only if the config says so.
fn whole_pair<'t>(
    config: &Config,
    projection: usize,
    shapes: &[Shape],
    pair: [Option<&'t Tensor>; 2],
) -> Result<Option<[&'t Tensor; 2]>, AdapterError> {
    let damaged =
        |tensor: &Tensor, fault| AdapterError::Damaged(format!("{} {fault}", quoted(&tensor.name)));
    match pair {
        [Some(a), Some(_)] if config.targets(module_name(a)) == Some(false) => {
            Err(damaged(a, "is not among `target_modules`"))
        }
        [Some(a), Some(b)] => Ok(Some([a, b])),
        [Some(one), None] | [None, Some(one)] => {
            Err(damaged(one, "lacks the other half of its pair"))
        }
        [None, None] => {
            let (layer, within) = (projection / PROJECTIONS.len(), projection % PROJECTIONS.len());
            let name = format!("model.layers.{layer}.{}", PROJECTIONS[within]);
            match shapes[projection].0 > 0 && config.targets(&name) == Some(true) {
                true => Err(AdapterError::Shape(format!(
                    "it targets `{name}`, and has no tensors for that"
                ))),
                false => Ok(None),
            }
        }
    }
}

fn check_shapes(
    [a, b]: [&Tensor; 2],
    (rows, columns): Shape,
    rank: usize,
) -> Result<(), AdapterError> {
    let name = quoted(module_name(a));
    if [b.shape[0], a.shape[1]] != [rows, columns].map(u64::from) {
        let (own_rows, own_columns) = (b.shape[0], a.shape[1]);
        Err(AdapterError::Shape(format!(
            "{name} is {own_rows} by {own_columns} in the adapter, and {rows} by {columns} in the base model"
        )))
    } else if [a.shape[0], b.shape[1]] != [rank as u64; 2] {
        Err(AdapterError::Damaged(format!(
            "{name} lacks the rank of {rank} that adapter_config.json gives it"
        )))
    } else {
        Ok(())
    }
}

/// Returns the power of two that the matrix was divided by, so that f16 holds even tiny weights to
/// 11 bits. `None` if a weight is out of bounds.
fn pack_matrix(source: Source, bytes: &[u8], columns: usize, packed: &mut [u8]) -> Option<f32> {
    let (mut values, mut halves) = (vec![0.0; columns], vec![f16::ZERO; columns]);
    let (rows, mut largest) = (bytes.chunks_exact(columns * source.bytes()), 1e-8f32);
    for row in rows.clone() {
        source.widen(row, &mut values).then_some(())?;
        largest = values.iter().fold(largest, |most, value| most.max(value.abs()));
    }
    let unit = f32::from_bits(largest.to_bits() & f32::INFINITY.to_bits()) / 8192.0;
    for (index, row) in rows.enumerate() {
        source.widen(row, &mut values);
        vector::scale(&mut values, 1.0 / unit);
        halves.convert_from_f32_slice(&values);
        let panel = packed[index / PANEL * columns * UNIT_BYTES..].chunks_exact_mut(UNIT_BYTES);
        for (column, half) in panel.zip(&halves) {
            column[2 * (index % PANEL)..][..2].copy_from_slice(&half.to_le_bytes());
        }
    }
    Some(unit)
}
