//! Writing pages, and reading them.

use std::ops::Range;

use anchorite_cpu::vector;
use anchorite_model::Row;
use half::f16;

use super::*;

const LAYER: usize = 1;
/// Rows on, before and after a page's edge; several tiles and spans; decoding beside prompts.
const STEPS: [&[(usize, usize, usize)]; 4] = [
    &[(0, 1, 0), (15, 1, 0), (16, 1, 0), (64, 1, 0), (531, 1, 0)],
    &[(0, 16, 0), (15, 2, 0), (31, 1, 0), (130, 67, 0), (0, 3, 0)],
    &[(1000, 1, 0)],
    // More single rows than the decoding kernel takes.
    &[(2, 1, 0); crate::plan::MAX_OUTPUTS + 2],
];

/// Where each dimension of a token's key, and then of its value, lies in the cache.
fn places(config: &Uniform, batch: &Batch, row: &Row, position: usize, head: usize) -> Vec<usize> {
    let (block, dim) = (batch.tables()[row.table as usize + position / 16], config.head_dim);
    let page = ((block as usize * config.layers + LAYER) * config.kv_heads + head) * 32 * dim;
    let square = |k: usize, n: usize| n % 8 * 32 + k % 8 / 2 * 8 + n / 8 * 4 + k / 8 * 2 + k % 2;
    let keys = (0..dim).map(|at| page + at / 16 * 256 + square(at % 16, position % 16));
    let values =
        (0..dim).map(|at| page + 16 * dim + at / 16 * 256 + square(position % 16, at % 16));
    keys.chain(values).collect()
}

fn widen(halves: &[f16]) -> Vec<f32> {
    halves.iter().map(|half| half.to_f32()).collect()
}

#[test]
#[ignore = "needs a driver"]
fn qk_norm_rope_and_the_kv_write_match_the_cpu() {
    const UNTOUCHED: f32 = 1234.0;
    for (config, rig) in Rig::each_shape() {
        let Uniform { heads, kv_heads, head_dim: dim, .. } = config;
        let (batch, layer) =
            (batch_of(&[(13, 5, 0), (31, 1, 0), (32, 1, 0)]), &rig.layout.layers[LAYER].attention);
        let mut product = random(1, 7 * config.qkv_width(), 3.0);
        product[config.qkv_width() - 1] = -1e9;
        let mut cache = vec![UNTOUCHED; rig.buffers().cache.bytes / 2];
        rig.put(rig.buffers().cache, &vec![f16::from_f32(UNTOUCHED); cache.len()]);
        rig.embed(&batch);
        rig.put(rig.buffers().product, &product);
        rig.launch(&[Kernel::StoreKv], &batch, rig.attention_params(LAYER));

        let (rope_cos_sin, mut queries) =
            (rig.get::<f32>(rig.buffers().rope_cos_sin, 7 * dim), Vec::new());
        for (index, row) in batch.rows().iter().enumerate() {
            let projected = &mut product[index * config.qkv_width()..][..config.qkv_width()];
            vector::add_scaled(projected, layer.qkv_bias.of(&rig.weights), 1.0);
            for (head, values) in projected.chunks_mut(dim).take(heads + kv_heads).enumerate() {
                if let Some([query, key]) = layer.qk_norms {
                    let norm_weight = if head < heads { query.weight } else { key.weight };
                    vector::rms_norm(values, norm_weight.of(&rig.weights), config.norm_epsilon);
                }
                let (cosines, sines) = rope_cos_sin[index * dim..][..dim].split_at(dim / 2);
                vector::rotate(values, cosines, sines);
            }
            queries.extend_from_slice(&projected[..heads * dim]);
            let position = row.position as usize;
            for head in 0..kv_heads {
                let part = |first: usize| &projected[(first + head) * dim..][..dim];
                let written = part(heads).iter().chain(part(heads + kv_heads));
                for (place, value) in
                    places(&config, &batch, row, position, head).iter().zip(written)
                {
                    cache[*place] = value.max(-65504.0);
                }
                for unused in position + 1..(position + 1).next_multiple_of(16) {
                    let places = places(&config, &batch, row, unused, head);
                    places[dim..].iter().for_each(|&place| cache[place] = 0.0);
                }
            }
        }
        let got = |span, count| widen(&rig.get(span, count));
        let buffers = rig.buffers();
        assert_close("a query", &got(buffers.queries, queries.len()), &queries, F16_ROUNDING, 1e-5);
        assert_close("the cache", &got(buffers.cache, cache.len()), &cache, F16_ROUNDING, 1e-5);
    }
}

/// `seen` holds a key and a value for each token.
fn attend(query: &[f32], seen: &[Vec<f32>]) -> Vec<f32> {
    let dot = |pair: &Vec<f32>| pair.iter().zip(query).map(|(key, query)| key * query).sum();
    let mut weights: Vec<f32> = seen.iter().map(dot).collect();
    let most = weights.iter().copied().fold(f32::MIN, f32::max);
    let total = vector::exponentiate(&mut weights, most, (query.len() as f32).sqrt().recip());
    let mut out = vec![0.0; query.len()];
    for (pair, weight) in seen.iter().zip(weights) {
        vector::add_scaled(&mut out, &pair[query.len()..], weight / total);
    }
    out
}

#[test]
#[ignore = "needs a driver"]
fn prefill_and_decode_attention_match_the_cpu() {
    let halves = |values: Vec<f32>| values.into_iter().map(f16::from_f32).collect::<Vec<_>>();
    for (config, rig) in Rig::each_shape() {
        let cache = halves(random(1, rig.buffers().cache.bytes / 2, 1.0));
        rig.put(rig.buffers().cache, &cache);
        for batch in STEPS.map(batch_of) {
            // Large enough that one token too many or too few shows.
            let queries = halves(random(2, batch.rows().len() * config.query_width(), 6.0));
            rig.put(rig.buffers().queries, &queries);
            let kernels = [Kernel::Prefill, Kernel::Decode, Kernel::MergeSpans];
            rig.launch(&kernels, &batch, rig.attention_params(LAYER));

            let (queries, mut expected) = (widen(&queries), Vec::new());
            let mut queries = queries.chunks(config.head_dim);
            for row in batch.rows() {
                let end = row.position as usize + 1;
                let window: Range<usize> = end.saturating_sub(config.window)..end;
                for head in 0..config.kv_heads {
                    let pair = |position| {
                        let places = places(&config, &batch, row, position, head);
                        places.into_iter().map(|place| cache[place].to_f32()).collect()
                    };
                    let seen: Vec<_> = window.clone().map(pair).collect();
                    let group = queries.by_ref().take(config.group());
                    expected.extend(group.flat_map(|query| attend(query, &seen)));
                }
            }
            let got = rig.operand(expected.len());
            assert_close("attention", &got, &expected, BF16_ROUNDING, F16_ROUNDING);
        }
    }
}
