//! Each family, loaded and run, against transformers. See `tests/reference/README.md`.

use anchorite_cpu::{Cpu, Isa, MAX_ROWS};
use anchorite_loader::testing;
use anchorite_model::Batch;
use anchorite_protocol::{Device, Precision};
use serde::Deserialize;
use serde_json::{Value, json};

/// Logits spread over a few units. What is left comes from keeping KV in 16 bits.
const TOLERANCE: f32 = 0.02;

#[derive(Deserialize)]
struct Expected {
    seed: u64,
    tokens: Vec<u32>,
    positions: Vec<usize>,
    models: Vec<Model>,
}

#[derive(Deserialize)]
struct Model {
    name: String,
    config: Value,
    logits: Vec<Vec<f32>>,
}

impl Expected {
    fn read() -> Self {
        serde_json::from_str(include_str!("../../../tests/reference/architectures.json")).unwrap()
    }

    fn pack(&self, config: &Value, precision: Precision, dtype: &str, shards: usize) -> Vec<u8> {
        let archive = testing::archive(&testing::random_model(config, self.seed, dtype, shards));
        anchorite_loader::load(&mut &archive[..], precision, Device::Cpu, |bytes| {
            Ok(vec![0; bytes])
        })
        .unwrap()
        .0
    }

    /// The logits at each position, computing `chunk` tokens at a time.
    fn run(&self, weights: &[u8], isa: Isa, chunk: usize) -> Vec<f32> {
        let mut cpu = Cpu::new(weights, isa, 2, 1 << 24).unwrap();
        let forward = |batch: &Batch| cpu.forward(batch, &mut || 2).unwrap().to_vec();
        testing::logits_at(&self.tokens, &self.positions, chunk, forward)
    }

    fn error(&self, model: &Model, config: &Value, precision: Precision, isa: Isa) -> f32 {
        let logits = self.run(&self.pack(config, precision, "BF16", 1), isa, MAX_ROWS);
        distance(&logits, &model.logits.concat())
    }
}

fn distance(ours: &[f32], theirs: &[f32]) -> f32 {
    assert_eq!(ours.len(), theirs.len());
    assert!(ours.iter().all(|logit| logit.is_finite()));
    ours.iter().zip(theirs).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

#[test]
fn logits_match_transformers() {
    let expected = Expected::read();
    assert_eq!(expected.models.len(), 7);
    for model in &expected.models {
        for isa in [Isa::detect(), Isa::PORTABLE] {
            let error = expected.error(model, &model.config, Precision::Bf16, isa);
            assert!(error < TOLERANCE, "{} on {}: {error}", model.name, isa.name());
        }
        let error = expected.error(model, &model.config, Precision::Q8, Isa::detect());
        assert!(error < 20.0 * TOLERANCE, "{} in q8: {error}", model.name);
    }
}

/// The control for the test above.
#[test]
fn the_comparison_notices_a_missing_feature() {
    let expected = Expected::read();
    for (name, setting, value) in [
        ("llama-linear", "rope_scaling", json!(null)),
        ("llama3", "rope_scaling", json!(null)),
        ("mistral", "sliding_window", json!(38)),
        ("mistral-no-window", "rms_norm_eps", json!(null)),
        ("qwen2", "model_type", json!("llama")),
        ("qwen3", "model_type", json!("llama")),
        ("qwen3", "rope_parameters", json!(null)),
    ] {
        let model = expected.models.iter().find(|model| model.name == name).unwrap();
        let mut config = model.config.clone();
        config[setting] = value;
        let error = expected.error(model, &config, Precision::Bf16, Isa::detect());
        assert!(error > 2.0 * TOLERANCE, "{name} without {setting}: {error}");
    }
}

#[test]
fn chunking_changes_no_bit() {
    let expected = Expected::read();
    for (model, precision) in
        expected.models.iter().zip([Precision::Bf16, Precision::Q8, Precision::Q4].iter().cycle())
    {
        let weights = expected.pack(&model.config, *precision, "BF16", 1);
        let bits =
            |chunk| expected.run(&weights, Isa::detect(), chunk).into_iter().map(f32::to_bits);
        assert!(bits(1).eq(bits(MAX_ROWS)) && bits(5).eq(bits(53)), "{}", model.name);
    }
}

#[test]
fn source_type_and_sharding_change_no_byte() {
    let expected = Expected::read();
    for model in &expected.models {
        for precision in [Precision::Bf16, Precision::Q8, Precision::Q4] {
            let whole = expected.pack(&model.config, precision, "BF16", 1);
            for (dtype, shards) in [("F16", 3), ("F32", 2)] {
                assert!(expected.pack(&model.config, precision, dtype, shards) == whole);
            }
        }
    }
}
