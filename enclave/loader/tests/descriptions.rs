//! Descriptions that no family uses yet, against a plain transformer that follows their definition.

use anchorite_cpu::{Cpu, Isa, MAX_ROWS, panel};
use anchorite_loader::testing;
use anchorite_model::{
    AttentionKind, Batch, Description, Format, Heads, Mlp, NumberFormat,
    format::PANEL,
    layout::{DenseMlp, Layout, Matrix, MlpWeights, Norm},
};

const TOKENS: usize = 60;
/// What is left comes from keeping KV in 16 bits.
const TOLERANCE: f32 = 0.02;

fn tokens() -> Vec<u32> {
    (0..TOKENS as u32).map(|at| at * 37 % 259).collect()
}

fn pack(model: &Description, number: NumberFormat) -> Vec<u8> {
    let allocate = |bytes| Ok(vec![0; bytes]);
    testing::random_weights(model.clone(), Format::interleaved(number), 1, allocate).unwrap()
}

fn on_cpu(weights: &[u8], chunk: usize) -> Vec<f32> {
    let mut cpu = Cpu::new(weights, Isa::detect(), 2, 1 << 24).unwrap();
    let mut logits = Vec::new();
    for (index, tokens) in tokens().chunks(chunk).enumerate() {
        let mut batch = Batch::default();
        batch.push(tokens, index * chunk, &[3, 0, 2, 1], tokens.len());
        logits.extend(cpu.forward(&batch, &mut || 2).unwrap());
    }
    logits
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn add(sums: &mut [f32], values: &[f32], scale: f32) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

fn softmax(scores: &[f32]) -> Vec<f32> {
    let total: f32 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}

/// Takes from the layout only where each tensor lies, and all else from the description.
struct Plain<'a>(&'a [u8]);

impl Plain<'_> {
    fn row(&self, matrix: &Matrix, row: usize) -> Vec<f32> {
        let mut values = vec![0.0; matrix.columns];
        panel::unpack_row(
            matrix.format,
            &self.0[matrix.panel(row / PANEL)],
            row % PANEL,
            &mut values,
        );
        values
    }

    fn multiply(&self, matrix: &Matrix, input: &[f32]) -> Vec<f32> {
        (0..matrix.rows).map(|row| dot(&self.row(matrix, row), input)).collect()
    }

    fn norm(&self, norm: Norm, epsilon: f32, input: &[f32]) -> Vec<f32> {
        let size = (dot(input, input) / input.len() as f32 + epsilon).sqrt();
        input
            .iter()
            .zip(norm.weight.of(self.0))
            .map(|(value, weight)| value / size * weight)
            .collect()
    }

    fn mlp(&self, mlp: &DenseMlp, input: &[f32]) -> Vec<f32> {
        let both = self.multiply(&mlp.gate_up, input);
        let (gates, ups) = both.split_at(both.len() / 2);
        let inner = gates.iter().zip(ups).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up);
        self.multiply(&mlp.down, &Vec::from_iter(inner))
    }

    fn logits(&self) -> Vec<f32> {
        let layout = Layout::read(self.0).unwrap();
        let model = &layout.description;
        // For each layer and position, every query, key and value head.
        let mut seen = vec![Vec::<Vec<Vec<f32>>>::new(); model.layers.len()];
        let mut logits = Vec::new();
        for (position, token) in tokens().into_iter().enumerate() {
            let mut residual = self.row(&layout.embedding, token as usize);
            for ((layer, weights), seen) in model.layers.iter().zip(&layout.layers).zip(&mut seen) {
                let Heads { query: heads, kv: kv_heads, dim } = layer.attention.heads;
                let input =
                    self.norm(weights.attention_norm, layer.attention_norm.epsilon, &residual);
                let mut qkv = self.multiply(&weights.attention.qkv, &input);
                add(&mut qkv, weights.attention.qkv_bias.of(self.0), 1.0);
                let mut all: Vec<_> = qkv.chunks(dim).map(<[f32]>::to_vec).collect();
                for (index, head) in all.iter_mut().enumerate().take(heads + kv_heads) {
                    if let Some(norm) = layer.attention.qk_norm {
                        let weight =
                            weights.attention.qk_norms.unwrap()[usize::from(index >= heads)];
                        *head = self.norm(weight, norm.epsilon, head);
                    }
                    let frequencies =
                        layer.attention.rope.into_iter().flat_map(|it| it.frequencies(dim));
                    for (pair, frequency) in frequencies.enumerate() {
                        let (sin, cos) = (position as f32 * frequency).sin_cos();
                        let (low, high) = (head[pair], head[dim / 2 + pair]);
                        head[pair] = low * cos - high * sin;
                        head[dim / 2 + pair] = high * cos + low * sin;
                    }
                }
                seen.push(all.clone());
                let visible = match layer.attention.kind {
                    AttentionKind::Causal => &seen[..],
                    AttentionKind::Sliding { window } => &seen[seen.len().saturating_sub(window)..],
                };
                let mut attended = vec![0.0; heads * dim];
                for (head, out) in attended.chunks_mut(dim).enumerate() {
                    let key = heads + head / layer.attention.heads.group();
                    let score =
                        |other: &Vec<Vec<f32>>| dot(&all[head], &other[key]) / (dim as f32).sqrt();
                    let scores: Vec<_> = visible.iter().map(score).collect();
                    for (other, weight) in visible.iter().zip(softmax(&scores)) {
                        add(out, &other[key + kv_heads], weight);
                    }
                }
                add(&mut residual, &self.multiply(&weights.attention.out, &attended), 1.0);

                let input = self.norm(weights.mlp_norm, layer.mlp_norm.epsilon, &residual);
                match &weights.mlp {
                    MlpWeights::Dense(mlp) => add(&mut residual, &self.mlp(mlp, &input), 1.0),
                    MlpWeights::Experts(mixture) => {
                        let Mlp::Experts(described) = layer.mlp else { panic!("not as described") };
                        let scores = self.multiply(&mixture.router, &input);
                        let mut ranked: Vec<_> = scores.into_iter().zip(0..).collect();
                        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
                        let (scores, experts): (Vec<_>, Vec<_>) =
                            ranked.into_iter().take(described.active).unzip();
                        for (expert, weight) in experts.into_iter().zip(softmax(&scores)) {
                            add(&mut residual, &self.mlp(&mixture.expert(expert), &input), weight);
                        }
                    }
                }
            }
            let input = self.norm(layout.final_norm, model.head.norm.epsilon, &residual);
            logits.extend(self.multiply(&layout.output, &input));
        }
        logits
    }
}

#[test]
fn each_layer_follows_its_own_description() {
    let model = testing::varied_layers();
    let expected = Plain(&pack(&model, NumberFormat::Bf16)).logits();
    let error = |model: &Description| {
        let logits = on_cpu(&pack(model, NumberFormat::Bf16), MAX_ROWS);
        assert!(logits.len() == expected.len() && logits.iter().all(|logit| logit.is_finite()));
        logits.iter().zip(&expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
    };
    assert!(error(&model) < TOLERANCE, "{}", error(&model));

    // The controls: the comparison notices each difference.
    let changes: [fn(&mut Description); 6] = [
        |model| model.layers[1].attention.kind = AttentionKind::Sliding { window: 10 },
        |model| model.layers[1].attention.rope = model.layers[0].attention.rope,
        |model| model.layers[1].attention.qk_norm = Some(model.head.norm),
        |model| model.layers[3].attention.rope = model.layers[0].attention.rope,
        |model| model.layers[3].mlp_norm = model.head.norm,
        |model| {
            if let Mlp::Experts(experts) = &mut model.layers[2].mlp {
                experts.active = 3
            }
        },
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let mut changed = model.clone();
        change(&mut changed);
        assert!(error(&changed) > 2.0 * TOLERANCE, "change {index}: {}", error(&changed));
    }
}

#[test]
fn chunking_changes_no_bit_among_experts() {
    for number in [NumberFormat::Bf16, NumberFormat::Q8, NumberFormat::Q4] {
        let weights = pack(&testing::varied_layers(), number);
        let bits = |chunk| on_cpu(&weights, chunk).into_iter().map(f32::to_bits);
        assert!(bits(1).eq(bits(MAX_ROWS)) && bits(1).eq(bits(7)), "{number:?}");
    }
}
