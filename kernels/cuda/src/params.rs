//! Each operation's parameters, as its kernel takes them.

use anchorite_model::{
    Gate, Head, Heads, NumberFormat,
    adapter::Site,
    format::RUN,
    layout::{AttentionWeights, DenseMlp, ExpertMlp, Join, Matrix, Norm, Vector},
};

use crate::{
    abi::{
        self, AdapterOp, AttentionOp, BUNDLE, MlpOp, NormOp, OpParams, PRODUCT_WARPS, ProductOp,
    },
    stream::Span,
    weights::Weights,
};

/// A product is split among about this many warps, to keep the device's memory busy.
const WANTED_WARPS: usize = 2048;

/// What a product multiplies.
#[derive(Clone, Copy)]
pub enum Tokens {
    Rows,
    Outputs,
    /// The `active` picks of each row, by a matrix that holds `experts` in turn.
    Picks {
        experts: usize,
        active: usize,
        share_input: bool,
    },
}

impl OpParams {
    pub fn norm(weights: &Weights, join: &Join, norm: Norm) -> Self {
        let norm = NormOp {
            weight: weights.vector(norm.weight),
            bias: weights.vector(join.bias),
            result_weight: join.norm.map_or(0, |norm| weights.vector(norm.weight)),
            stream_scale: weights.vector(join.stream_scale),
            epsilon: norm.epsilon,
            result_epsilon: join.norm.map_or(0.0, |norm| norm.epsilon),
            result_scale: join.scale,
            padding: 0,
        };
        Self { norm, ..Self::default() }
    }

    pub fn attention(weights: &Weights, layer: &AttentionWeights) -> Self {
        let Heads { query, kv, dim } = layer.reach.heads;
        let norm_weight = |at: usize| layer.qk_norms.map_or(0, |it| weights.vector(it[at].weight));
        let attention = AttentionOp {
            bias: weights.vector(layer.qkv_bias),
            query_norm_weight: norm_weight(0),
            key_norm_weight: norm_weight(1),
            sinks: weights.vector(layer.sinks),
            heads: query as u32,
            kv_heads: kv as u32,
            head_dim: dim as u32,
            window: layer.reach.window as u32,
            reach: weights.layout.reaches.iter().take_while(|&&it| it != layer.reach).count()
                as u32,
            kv_at: layer.kv_at as u32,
            rope_at: layer.rope_at as u32,
            values_at: layer.values_at as u32,
            qkv_width: layer.qkv.rows as u32,
            score_scale: layer.score_scale,
            qk_epsilon: layer.qk_norms.map_or(0.0, |[query, _]| query.epsilon),
            value_epsilon: layer.value_norm.map_or(0.0, |norm| norm.epsilon),
        };
        Self { attention, ..Self::default() }
    }

    /// How the sums are split follows from the matrix alone, and so never from the batch.
    pub fn product(
        weights: &Weights,
        matrix: &Matrix,
        bias: Vector,
        tokens: Tokens,
        result: Span,
    ) -> Self {
        let (tokens, experts, active, share_input) = match tokens {
            Tokens::Rows => (abi::ROWS, 1, 1, false),
            Tokens::Outputs => (abi::OUTPUTS, 1, 1, false),
            Tokens::Picks { experts, active, share_input } => {
                (abi::PICKS, experts, active, share_input)
            }
        };
        let (panels, number) = (matrix.panels() / experts, matrix.format.number);
        let slices =
            (WANTED_WARPS / (panels * active)).clamp(1, PRODUCT_WARPS.min(matrix.columns / RUN));
        let product = ProductOp {
            weights: weights.matrix(matrix),
            bias: weights.vector(bias),
            result: result.address,
            number: match number {
                NumberFormat::Bf16 => 0,
                NumberFormat::Q8 => 1,
                NumberFormat::Q4 => 2,
                NumberFormat::Fp8 { .. } => 3,
                NumberFormat::Int4 { .. } => 4,
                NumberFormat::Mxfp4 => 5,
            },
            panels: panels as u32,
            columns: matrix.columns as u32,
            panel_bytes: matrix.panel_bytes() as u32,
            group_runs: (number.group() / RUN) as u32,
            slices: 1 << slices.ilog2(),
            tokens,
            tokens_per_input: if share_input { active as u32 } else { 1 },
        };
        Self { product, ..Self::default() }
    }

    pub fn adapter(weights: &Weights, site: Site, balance: Vector) -> Self {
        let [first, second, _] = site.rows.map(|rows| rows as u32);
        let adapter = AdapterOp {
            balance: weights.vector(balance),
            first: site.first as u32,
            parts: site.parts() as u32,
            columns: site.columns as u32,
            second: first,
            third: first + second,
            width: site.width() as u32,
        };
        Self { adapter, ..Self::default() }
    }

    pub fn dense(mlp: &DenseMlp) -> Self {
        let (gate, alpha, limit) = match mlp.gate {
            Gate::Silu => (0, 0.0, 0.0),
            Gate::GeluTanh => (1, 0.0, 0.0),
            Gate::Clamped { alpha, limit } => (2, alpha, limit),
        };
        let intermediate = mlp.down.columns as u32;
        let mlp = MlpOp { intermediate, active: 1, gate, alpha, limit, ..MlpOp::default() };
        Self { mlp, ..Self::default() }
    }

    /// In a step of up to `rows` rows.
    pub fn experts(ExpertMlp { experts, stack, .. }: &ExpertMlp, rows: usize) -> Self {
        let mlp = MlpOp {
            experts: experts.count as u32,
            active: experts.active as u32,
            softmax_of_all: experts.softmax_of_all.into(),
            bundles: max_bundles(experts.count, rows * experts.active) as u32,
            ..Self::dense(stack).mlp
        };
        Self { mlp, ..Self::default() }
    }

    pub fn logits(head: &Head) -> Self {
        Self { logit_scale: head.scale, logit_cap: head.cap.unwrap_or(0.0), ..Self::default() }
    }
}

/// However the picks fall. Each expert has at most one bundle that is not full.
pub fn max_bundles(experts: usize, picks: usize) -> usize {
    picks.min(picks / BUNDLE + experts)
}
