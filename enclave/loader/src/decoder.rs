//! The names of a decoder's tensors, and which of them is its output matrix.

use std::collections::{BTreeMap, BTreeSet};

use anchorite_model::{
    Format, Formats, Layer, Mlp, NumberFormat,
    layout::{
        AttentionWeights, DenseMlp, ExpertMlp, LayerWeights, Layout, Matrix, MlpWeights, Norm,
        Vector,
    },
};

use crate::{
    LoadError,
    balance::SharedNorm,
    family::{Decoder, ExpertTensors},
    place::{Order, Place},
    quantisation::Scheme,
};

const EMBEDDING: &str = "model.embed_tokens.weight";
pub const OUTPUT: &str = "lm_head.weight";

/// Of a multimodal model's other parts.
const NOT_FOR_TEXT: [&str; 5] =
    ["vision_tower.", "multi_modal_projector.", "embed_vision.", "audio_tower.", "embed_audio."];
/// They repeat the config, or serve to quantise activations or KV, which we keep wider.
const UNUSED_WHEN_QUANTISED: [&str; 8] = [
    "weight_shape",
    "input_scale",
    "input_zero_point",
    "input_scale_ub",
    "activation_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
];

/// A name within the language model, or `None` for one of a multimodal model's other parts.
pub fn bare_name(mut name: &str) -> Option<&str> {
    // A model that was saved without its head has no prefix, and a multimodal one has more.
    for prefix in ["model.", "language_model.", "model."] {
        name = name.strip_prefix(prefix).unwrap_or(name);
    }
    NOT_FOR_TEXT.iter().all(|part| !name.starts_with(part)).then_some(name)
}

impl Decoder {
    /// A tensor's name in [`Self::places`], or `None` for one that is not used.
    pub fn place_name(&self, name: &str) -> Option<String> {
        let name = bare_name(name)?;
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_unused = last == "inv_freq"
            || (self.quantisation.is_used() && UNUSED_WHEN_QUANTISED.contains(&last));
        // Despite its name, this scale multiplies too.
        let name = if last == "weight_scale_inv" { name.trim_end_matches("_inv") } else { name };
        (!is_unused).then(|| if name == OUTPUT { name.into() } else { format!("model.{name}") })
    }

    /// `format` is for the matrices that the checkpoint has not quantised.
    pub fn layout(&self, format: Format) -> Result<Layout, LoadError> {
        let mut formats =
            Formats { bf16_inputs: self.bf16_inputs, ..Formats::uniform(&self.model, format) };
        for (index, (layer, own)) in self.model.layers.iter().zip(&mut formats.layers).enumerate() {
            let matrices = [&mut own.qkv, &mut own.out, &mut own.gate_up, &mut own.down];
            for (number, modules) in matrices.into_iter().zip(self.modules(index, layer)) {
                let mut found = modules.iter().map(|it| self.scheme(index, it).map(Scheme::number));
                let first = found.next().flatten();
                if let Some(at) = found.position(|other| other != first) {
                    let (one, other) = (&modules[0], &modules[at + 1]);
                    return Err(LoadError::Unsupported(format!(
                        "in layer {index}, quantization_config treats {one} and {other} differently"
                    )));
                }
                *number = first.unwrap_or(*number);
            }
        }
        Layout::new(self.model.clone(), formats).map_err(LoadError::Unsupported)
    }

    /// Those that make up a layer's `qkv`, `out`, `gate_up` and `down`.
    fn modules(&self, index: usize, layer: &Layer) -> [Vec<String>; 4] {
        let mlps = match (layer.mlp, self.family.experts) {
            (Mlp::Dense { .. }, _) => vec!["mlp".into()],
            (Mlp::Experts(experts), ExpertTensors::Apart) => {
                (0..experts.count).map(|index| format!("mlp.experts.{index}")).collect()
            }
            (Mlp::Experts(_), _) => Vec::new(),
        };
        let each = |owners: &[String], parts: &[&str]| {
            let of = |owner| parts.iter().map(move |part| format!("{owner}.{part}_proj"));
            owners.iter().flat_map(of).collect::<Vec<_>>()
        };
        let (attention, count) =
            (["self_attn".into()], 3 - usize::from(layer.attention.keys_as_values));
        let (mut gate_up, mut down) = (each(&mlps, &["gate", "up"]), each(&mlps, &["down"]));
        // Only gpt-oss's stacked experts come quantised.
        if self.family.experts == ExpertTensors::Alternating {
            let names = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"];
            let stack =
                |name: &str| (self.scheme(index, name) == Some(Scheme::Mxfp4)).then(|| name.into());
            [gate_up, down] = names.map(|name| Vec::from_iter(stack(name)));
        }
        [each(&attention, &["q", "k", "v"][..count]), each(&attention, &["o"]), gate_up, down]
    }

    fn scheme(&self, layer: usize, module: &str) -> Option<Scheme> {
        self.quantisation.scheme(&format!("layers.{layer}.{module}"))
    }

    /// Every tensor that the model must have, by its name in transformers.
    pub fn places(&self, layout: &Layout) -> BTreeMap<String, Place> {
        let norm = Place::offset_vector(layout.final_norm.weight, self.family.norm_offset);
        let mut places = BTreeMap::from([
            (EMBEDDING.into(), Place::matrix(layout.embedding)),
            ("model.norm.weight".into(), norm),
        ]);
        if !layout.description.head.tied {
            places.insert(OUTPUT.into(), Place::matrix(layout.output));
        }
        for (layer, weights) in layout.layers.iter().enumerate() {
            LayerPlaces { decoder: self, layer, places: &mut places }.all(weights);
        }
        places
    }
}

/// A config that says "tied" may come with either matrix, or with both. Transformers ties them
/// unless both are there and differ. The tensors have been packed as `untied`, and `missing` lacked
/// one. Returns the layout that holds.
pub fn settle_tie<'a>(
    tied: &'a Layout,
    untied: &'a Layout,
    missing: &mut BTreeSet<String>,
    weights: &mut [u8],
) -> Result<&'a Layout, LoadError> {
    let (embedding, output) = (untied.embedding.bytes(), untied.output.bytes());
    match (missing.remove(EMBEDDING), missing.remove(OUTPUT)) {
        (true, true) => return Err(LoadError::MissingTensor(EMBEDDING.into())),
        (true, false) => weights.copy_within(output, embedding.start),
        (false, false) if weights[embedding] != weights[output] => return Ok(untied),
        (false, _) => {}
    }
    Ok(tied)
}

struct LayerPlaces<'a> {
    decoder: &'a Decoder,
    layer: usize,
    places: &'a mut BTreeMap<String, Place>,
}

impl LayerPlaces<'_> {
    fn all(&mut self, weights: &LayerWeights) {
        let [after_attention, after_mlp] = weights.joins;
        self.norm("input_layernorm", weights.attention_norm);
        self.attention(&weights.attention, weights.attention_norm);
        self.vector("self_attn.o_proj.bias", after_attention.bias);
        self.norm("post_attention_layernorm", after_attention.norm.unwrap_or(weights.mlp_norm));
        if let Some(norm) = after_mlp.norm {
            self.norm("pre_feedforward_layernorm", weights.mlp_norm);
            self.norm("post_feedforward_layernorm", norm);
        }
        self.vector("layer_scalar", after_mlp.stream_scale);
        match &weights.mlp {
            MlpWeights::Dense(mlp) => self.mlp("mlp", mlp, Some(weights.mlp_norm)),
            MlpWeights::Experts(mlp) => self.experts(mlp),
        }
    }

    fn attention(&mut self, weights: &AttentionWeights, norm: Norm) {
        let AttentionWeights { qkv, qkv_bias, values_at, reach, .. } = *weights;
        let (queries, keys) = (reach.heads.query_width(), reach.heads.kv_width());
        let parts = [("q", 0, queries), ("k", queries, keys), ("v", values_at, keys)];
        for (name, start, rows) in parts.into_iter().take(if values_at == queries { 2 } else { 3 })
        {
            self.linear(&format!("self_attn.{name}_proj"), qkv, start, rows, Some(norm));
            self.vector(
                &format!("self_attn.{name}_proj.bias"),
                qkv_bias.part(start, rows.min(qkv_bias.len)),
            );
        }
        if let Some([query, key]) = weights.qk_norms {
            self.norm("self_attn.q_norm", query);
            self.norm("self_attn.k_norm", key);
        }
        self.vector("self_attn.sinks", weights.sinks);
        self.linear("self_attn.o_proj", weights.out, 0, weights.out.rows, None);
    }

    fn mlp(&mut self, name: &str, mlp: &DenseMlp, norm: Option<Norm>) {
        let rows = mlp.down.columns;
        self.linear(&format!("{name}.gate_proj"), mlp.gate_up, 0, rows, norm);
        self.linear(&format!("{name}.up_proj"), mlp.gate_up, rows, rows, norm);
        self.linear(&format!("{name}.down_proj"), mlp.down, 0, mlp.down.rows, None);
    }

    fn experts(&mut self, mlp: &ExpertMlp) {
        let (count, stack, router) = (mlp.experts.count, mlp.stack, Place::matrix(mlp.router));
        match self.decoder.family.experts {
            ExpertTensors::Apart => {
                self.add("mlp.gate.weight", router);
                for index in 0..count {
                    self.mlp(&format!("mlp.experts.{index}"), &mlp.expert(index), None);
                }
            }
            ExpertTensors::Stacked => {
                self.add("block_sparse_moe.router.layer.weight", router);
                for (name, matrix) in [("input", stack.gate_up), ("output", stack.down)] {
                    let place = Place::stacked(matrix, count, Order::Rows);
                    self.add(&format!("block_sparse_moe.{name}_linear.weight"), place);
                }
            }
            ExpertTensors::Alternating => {
                self.add("mlp.router.weight", router);
                self.vector("mlp.router.bias", mlp.router_bias);
                for (name, matrix, bias, alternating) in [
                    ("gate_up", stack.gate_up, stack.gate_up_bias, true),
                    ("down", stack.down, stack.down_bias, false),
                ] {
                    let mut tensors = vec![("_bias", Place::table(bias, bias.len / count))];
                    if matrix.format.number == NumberFormat::Mxfp4 {
                        tensors.extend(
                            ["_blocks", "_scales"]
                                .into_iter()
                                .zip(Place::stacked_mxfp4(matrix, count)),
                        );
                    } else {
                        tensors.push(("", Place::stacked(matrix, count, Order::Columns)));
                    }
                    for (end, place) in tensors {
                        self.add(
                            &format!("mlp.experts.{name}_proj{end}"),
                            Place { alternating, ..place },
                        );
                    }
                }
            }
        }
    }

    /// Some rows of a fused matrix. In `q4` its columns are balanced against the `norm` before it.
    fn linear(
        &mut self,
        module: &str,
        whole: Matrix,
        start: usize,
        rows: usize,
        norm: Option<Norm>,
    ) {
        let norm =
            norm.filter(|norm| norm.balance.len > 0).map(|Norm { weight, balance, .. }| {
                SharedNorm { norm_weight: weight, balance, rows: whole.rows }
            });
        let tensors = match self.decoder.scheme(self.layer, module) {
            Some(scheme) => Place::quantised(whole.part(start, rows), scheme),
            None => vec![("weight", Place::balanced(whole.part(start, rows), norm))],
        };
        tensors.into_iter().for_each(|(last, place)| self.add(&format!("{module}.{last}"), place));
    }

    fn norm(&mut self, module: &str, norm: Norm) {
        let place = Place::offset_vector(norm.weight, self.decoder.family.norm_offset);
        self.add(&format!("{module}.weight"), place);
    }

    /// If the architecture has it.
    fn vector(&mut self, name: &str, vector: Vector) {
        if vector.len > 0 {
            self.add(name, Place::vector(vector));
        }
    }

    fn add(&mut self, name: &str, place: Place) {
        self.places.insert(format!("model.layers.{}.{name}", self.layer), place);
    }
}
