//! Puts each named tensor in its place among the packed weights, a row at a time.

use std::{collections::BTreeMap, io::Read};

use anchorite_cpu::panel::{self, Source};
use anchorite_model::{
    Description, NumberFormat,
    format::PANEL,
    layout::{AttentionWeights, DenseMlp, LayerWeights, Layout, Matrix, MlpWeights, Vector},
};

use crate::{
    LoadError,
    balance::{Balancer, Part, SharedNorm},
    read_exact,
    safetensors::Tensor,
};

pub enum Place {
    Vector(Vector),
    /// With the norm before it, if its columns are to be balanced.
    Matrix(Matrix, Option<SharedNorm>),
}

impl Place {
    pub fn shape(&self) -> Vec<u64> {
        match self {
            Self::Vector(vector) => vec![vector.len as u64],
            Self::Matrix(matrix, _) => vec![matrix.rows as u64, matrix.columns as u64],
        }
    }
}

/// Every tensor that the model must have, by its name in transformers.
pub fn places(layout: &Layout) -> BTreeMap<String, Place> {
    let mut places = BTreeMap::from([
        ("model.embed_tokens.weight".into(), Place::Matrix(layout.embedding, None)),
        ("model.norm.weight".into(), Place::Vector(layout.final_norm.weight)),
    ]);
    if !layout.description.head.tied {
        places.insert("lm_head.weight".into(), Place::Matrix(layout.output, None));
    }
    for (index, layer) in layout.layers.iter().enumerate() {
        let mut add = |name: &str, place| {
            places.insert(format!("model.layers.{index}.{name}"), place);
        };
        add("input_layernorm.weight", Place::Vector(layer.attention_norm.weight));
        attention_places(&layout.description, layer, &mut add);
        add("post_attention_layernorm.weight", Place::Vector(layer.mlp_norm.weight));
        match &layer.mlp {
            MlpWeights::Dense(mlp) => mlp_places("mlp", mlp, Some(layer.mlp_norm.weight), &mut add),
            MlpWeights::Experts(mixture) => {
                add("mlp.gate.weight", Place::Matrix(mixture.router, None));
                // The router and all experts read one norm, so none can rescale it for itself.
                for (index, expert) in mixture.experts.iter().enumerate() {
                    mlp_places(&format!("mlp.experts.{index}"), expert, None, &mut add);
                }
            }
        }
    }
    places
}

fn attention_places(model: &Description, layer: &LayerWeights, add: &mut impl FnMut(&str, Place)) {
    let AttentionWeights { qkv, qkv_bias, qk_norms, out, .. } = layer.attention;
    let mut start = 0;
    for (name, rows) in
        [("q", model.query_width()), ("k", model.kv_width()), ("v", model.kv_width())]
    {
        let weight = part(qkv, start, rows, Some(layer.attention_norm.weight));
        add(&format!("self_attn.{name}_proj.weight"), weight);
        if qkv_bias.len > 0 {
            add(&format!("self_attn.{name}_proj.bias"), Place::Vector(qkv_bias.part(start, rows)));
        }
        start += rows;
    }
    if let Some([query, key]) = qk_norms {
        add("self_attn.q_norm.weight", Place::Vector(query.weight));
        add("self_attn.k_norm.weight", Place::Vector(key.weight));
    }
    add("self_attn.o_proj.weight", Place::Matrix(out, None));
}

fn mlp_places(name: &str, mlp: &DenseMlp, norm: Option<Vector>, add: &mut impl FnMut(&str, Place)) {
    let rows = mlp.down.columns;
    add(&format!("{name}.gate_proj.weight"), part(mlp.gate_up, 0, rows, norm));
    add(&format!("{name}.up_proj.weight"), part(mlp.gate_up, rows, rows, norm));
    add(&format!("{name}.down_proj.weight"), Place::Matrix(mlp.down, None));
}

/// Some rows of a fused matrix. At 4 bits its columns are balanced against the `norm` before it.
fn part(whole: Matrix, start: usize, rows: usize, norm: Option<Vector>) -> Place {
    let norm = norm.filter(|_| whole.format.number == NumberFormat::Q4);
    Place::Matrix(
        whole.part(start, rows),
        norm.map(|norm_weight| SharedNorm { norm_weight, rows: whole.rows }),
    )
}

pub struct Packer<'a> {
    weights: &'a mut [u8],
    /// `None` once filled.
    places: BTreeMap<String, Option<Place>>,
    balancer: Balancer,
}

impl<'a> Packer<'a> {
    pub fn new(layout: &Layout, weights: &'a mut [u8]) -> Self {
        layout.write_header(weights);
        let places = places(layout).into_iter().map(|(name, place)| (name, Some(place))).collect();
        Self { weights, places, balancer: Balancer::default() }
    }

    /// Consumes the tensor's bytes.
    pub fn read(
        &mut self,
        archive: &mut impl Read,
        file: &str,
        tensor: &Tensor,
    ) -> Result<(), LoadError> {
        let fault =
            |fault: &str| LoadError::Tensor { name: tensor.name.clone(), fault: fault.into() };
        let place = match self.places.get_mut(&tensor.name) {
            Some(place) => place.take().ok_or_else(|| fault("appears twice"))?,
            // Copies of what the config and a tied embedding already give.
            None if tensor.name == "lm_head.weight" || tensor.name.ends_with(".inv_freq") => {
                return skip(archive, file, tensor.bytes);
            }
            None => return Err(fault("is no part of the architecture in config.json")),
        };
        let source = match tensor.dtype.as_str() {
            "BF16" => Source::Bf16,
            "F16" => Source::F16,
            "F32" => Source::F32,
            other => return Err(fault(&format!("has type {other}, not BF16, F16 or F32"))),
        };
        let shape = place.shape();
        if tensor.shape != shape {
            return Err(fault(&format!(
                "has shape {:?}, but config.json implies {shape:?}",
                tensor.shape
            )));
        }
        if tensor.bytes != shape.iter().product::<u64>() * source.bytes() as u64 {
            return Err(fault("has a size that does not match its shape"));
        }

        let (rows, columns) = match place {
            Place::Vector(vector) => (1, vector.len),
            Place::Matrix(matrix, _) => (matrix.rows, matrix.columns),
        };
        let (mut bytes, mut values) = (Vec::new(), vec![0.0; columns]);
        let mut held = Vec::new();
        if let Place::Matrix(_, Some(_)) = place {
            let bytes = tensor.bytes as usize;
            held.try_reserve_exact(bytes)
                .map_err(|error| LoadError::Memory { bytes, cause: error.into() })?;
        }
        for (index, start) in (0..rows).step_by(PANEL).enumerate() {
            bytes.resize(PANEL.min(rows - start) * columns * source.bytes(), 0);
            read_exact(archive, file, &mut bytes)?;
            for (row, bytes) in bytes.chunks_exact(columns * source.bytes()).enumerate() {
                if !source.widen(bytes, &mut values) {
                    return Err(fault("holds NaN, infinity or a value beyond 65504"));
                }
                match place {
                    Place::Vector(vector) => vector.write(self.weights, &values),
                    Place::Matrix(_, Some(_)) => held.extend_from_slice(bytes),
                    Place::Matrix(matrix, None) => {
                        let panel = &mut self.weights[matrix.panel(index)];
                        panel::pack_row(matrix.format, panel, row, &values);
                    }
                }
            }
        }
        if let Place::Matrix(matrix, Some(norm)) = place {
            self.balancer.add(norm, Part { matrix, source, bytes: held }, self.weights);
        }
        Ok(())
    }

    pub fn finish(self) -> Result<(), LoadError> {
        self.balancer.finish(self.weights);
        let missing = self.places.into_iter().find(|(_, place)| place.is_some());
        missing.map_or(Ok(()), |(name, _)| Err(LoadError::MissingTensor(name)))
    }
}

/// By plain reads: `io::copy` may try system calls that the sandbox forbids.
fn skip(archive: &mut impl Read, file: &str, mut left: u64) -> Result<(), LoadError> {
    let mut bytes = vec![0; 1 << 16];
    while left > 0 {
        bytes.truncate(left as usize);
        read_exact(archive, file, &mut bytes)?;
        left -= bytes.len() as u64;
    }
    Ok(())
}
