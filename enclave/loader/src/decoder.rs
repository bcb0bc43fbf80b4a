//! The names of a decoder's tensors, and which of them is its output matrix.

use std::collections::{BTreeMap, BTreeSet};

use anchorite_model::{
    Description, NumberFormat,
    layout::{AttentionWeights, DenseMlp, LayerWeights, Layout, Matrix, MlpWeights, Vector},
};

use crate::{LoadError, balance::SharedNorm, tensors::Place};

const EMBEDDING: &str = "model.embed_tokens.weight";
pub const OUTPUT: &str = "lm_head.weight";

/// A tensor's name in [`places`], or `None` for one that only repeats the config.
pub fn place_name(name: &str) -> Option<String> {
    // A model that was saved without its head has no prefix.
    let is_bare = ["embed_tokens.", "layers.", "norm."].iter().any(|start| name.starts_with(start));
    (!name.ends_with(".inv_freq")).then(|| format!("{}{name}", if is_bare { "model." } else { "" }))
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
    let bytes = |matrix: Matrix| matrix.offset..matrix.panel(matrix.panels()).start;
    let (embedding, output) = (bytes(untied.embedding), bytes(untied.output));
    match (missing.remove(EMBEDDING), missing.remove(OUTPUT)) {
        (true, true) => return Err(LoadError::MissingTensor(EMBEDDING.into())),
        (true, false) => weights.copy_within(output, embedding.start),
        (false, false) if weights[embedding] != weights[output] => return Ok(untied),
        (false, _) => {}
    }
    Ok(tied)
}

/// Every tensor that the model must have, by its name in transformers.
pub fn places(layout: &Layout) -> BTreeMap<String, Place> {
    let mut places = BTreeMap::from([
        (EMBEDDING.into(), Place::Matrix(layout.embedding, None)),
        ("model.norm.weight".into(), Place::Vector(layout.final_norm.weight)),
    ]);
    if !layout.description.head.tied {
        places.insert(OUTPUT.into(), Place::Matrix(layout.output, None));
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
