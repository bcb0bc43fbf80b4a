//! Checkpoints as their libraries save them, against transformers. See `tests/reference/README.md`.

use anchorite_cpu::{Cpu, Isa, MAX_ROWS};
use anchorite_loader::testing::{Checkpoint, logits_at};
use anchorite_model::layout::{Layout, MlpWeights};
use anchorite_protocol::{Device, Precision};
use serde_json::{Value, json};

/// Logits spread over a few units. What is left comes from keeping KV in 16 bits.
const TOLERANCE: f32 = 0.01;

fn run(model: &Checkpoint, precision: Precision, isa: Isa, chunk: usize) -> Vec<f32> {
    let weights = model
        .pack(precision, Device::Cpu)
        .unwrap_or_else(|error| panic!("{}: {error}", model.name));
    let mut cpu = Cpu::new(&weights, isa, 2, 1 << 24).unwrap();
    logits_at(&model.tokens, &model.positions, chunk, |batch| {
        cpu.forward(batch, &mut || 2).unwrap().to_vec()
    })
}

fn error(model: &Checkpoint, precision: Precision, isa: Isa) -> f32 {
    let logits = run(model, precision, isa, MAX_ROWS);
    assert!(logits.len() == model.logits.len() && logits.iter().all(|logit| logit.is_finite()));
    logits.iter().zip(&model.logits).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

/// `setting` is a JSON pointer, whose last part may be new.
fn changed(name: &str, setting: &str, value: Value) -> Checkpoint {
    let (mut model, (parent, key)) = (Checkpoint::named(name), setting.rsplit_once('/').unwrap());
    model.config.pointer_mut(parent).unwrap()[key] = value;
    model
}

#[test]
fn logits_match_transformers() {
    for model in Checkpoint::all() {
        for isa in [Isa::detect(), Isa::PORTABLE] {
            let error = error(&model, Precision::Bf16, isa);
            println!("{} on {}: {error}", model.name, isa.name());
            assert!(error < TOLERANCE, "{} on {}: {error}", model.name, isa.name());
        }
    }
}

/// The control for the test above.
#[test]
fn the_comparison_notices_each_setting() {
    for (name, setting, value) in [
        ("llama-yarn", "/rope_parameters/attention_factor", json!(1)),
        ("llama-yarn", "/rope_parameters/beta_slow", json!(4)),
        ("granite", "/embedding_multiplier", json!(1)),
        ("granite", "/attention_multiplier", json!(0.25)),
        ("granite", "/residual_multiplier", json!(1)),
        ("granite", "/logits_scaling", json!(1)),
        ("granitemoe", "/num_experts_per_tok", json!(3)),
        ("smollm3", "/no_rope_layers", json!([1, 1])),
        ("qwen3_moe", "/norm_topk_prob", json!(true)),
        ("gpt_oss", "/sliding_window", json!(24)),
        ("gpt_oss", "/swiglu_limit", json!(7)),
        ("gpt_oss", "/rope_parameters/truncate", json!(true)),
        ("gemma3", "/text_config/sliding_window", json!(24)),
        ("gemma3", "/text_config/query_pre_attn_scalar", json!(16)),
        ("gemma3", "/text_config/rope_parameters/full_attention/factor", json!(1)),
        ("gemma4", "/text_config/sliding_window", json!(24)),
        ("gemma4", "/text_config/final_logit_softcapping", json!(null)),
        ("gemma4", "/text_config/rope_parameters/full_attention/partial_rotary_factor", json!(1)),
    ] {
        let error = error(&changed(name, setting, value), Precision::Bf16, Isa::detect());
        assert!(error > 2.0 * TOLERANCE, "{name} with another {setting}: {error}");
    }
}

#[test]
fn chunking_changes_no_bit() {
    let precisions = [Precision::Bf16, Precision::Q8, Precision::Q4].into_iter().cycle();
    for (model, precision) in Checkpoint::all().iter().zip(precisions) {
        let bits =
            |chunk| run(model, precision, Isa::detect(), chunk).into_iter().map(f32::to_bits);
        assert!(bits(1).eq(bits(MAX_ROWS)) && bits(1).eq(bits(7)), "{}", model.name);
    }
}

/// So replicas on either share one cache, and blocks that AVX2 sealed restore.
#[test]
fn avx512_gives_the_bits_of_avx2() {
    let precisions = [Precision::Q4, Precision::Bf16, Precision::Q8].into_iter().cycle();
    for (model, precision) in Checkpoint::all().iter().zip(precisions) {
        let bits = |isa, chunk| {
            Vec::from_iter(run(model, precision, isa, chunk).into_iter().map(f32::to_bits))
        };
        let avx2 = bits(Isa::without_avx512(), MAX_ROWS);
        for isa in Isa::each_avx512() {
            assert!(bits(isa, 23) == avx2 && bits(isa, 41) == avx2, "{} on {isa:?}", model.name);
            assert_eq!(isa.name(), "avx2");
        }
    }
}

#[test]
fn bf16_inputs_stay_close_and_give_the_same_bits_in_any_chunks_on_any_x86() {
    for model in ["llama-yarn", "granite", "gemma3"].map(Checkpoint::named) {
        let rounding = Checkpoint { bf16_inputs: true, ..model.clone() };
        // Each input is rounded to 8 bits.
        assert!(
            error(&rounding, Precision::Bf16, Isa::detect()) < 10.0 * TOLERANCE,
            "{}",
            model.name
        );
        let avx2 = run(&rounding, Precision::Bf16, Isa::without_avx512(), 1);
        assert!(avx2 != run(&model, Precision::Bf16, Isa::without_avx512(), 1));
        for isa in Isa::each_avx512() {
            assert!(
                run(&rounding, Precision::Bf16, isa, MAX_ROWS) == avx2,
                "{} on {isa:?}",
                model.name
            );
        }
    }
}

#[test]
fn quantised_matrices_keep_their_width_and_their_bytes_at_any_precision() {
    let all = Checkpoint::all().into_iter();
    let quantised: Vec<_> = all.filter(|it| it.config["quantization_config"].is_object()).collect();
    assert_eq!(quantised.len(), 10);
    for model in quantised {
        let down = |precision, device| {
            let weights = model.pack(precision, device).unwrap();
            let down = match Layout::read(&weights).unwrap().layers[0].mlp {
                MlpWeights::Dense(mlp) => mlp.down,
                MlpWeights::Experts(mlp) => mlp.stack.down,
            };
            (weights[down.bytes()].to_vec(), down.rows * down.columns)
        };
        let (bytes, count) = down(Precision::Bf16, Device::Cpu);
        // At most one scale of 32 bits for every 32 weights.
        let bits = if model.name.contains("fp8") { 8 } else { 4 };
        assert!((bits * count..=(bits + 1) * count).contains(&(8 * bytes.len())), "{}", model.name);
        for device in [Device::Cpu, Device::Cuda] {
            assert!([Precision::Q8, Precision::Q4].iter().all(|&it| down(it, device).0 == bytes));
        }
    }
}

#[test]
fn a_setting_that_is_not_honoured_is_refused_by_name() {
    const WEIGHTS: &str = "/quantization_config/config_groups/group_0/weights";
    for (name, setting, value, reason) in [
        ("granite", "/attention_bias", json!(true), "attention_bias"),
        ("granitemoe", "/num_experts_per_tok", json!(4), "active experts is 4"),
        ("granitemoe", "/num_local_experts", json!(4), "but config.json implies [4, "),
        ("smollm3", "/use_sliding_window", json!(true), "use_sliding_window"),
        ("gpt_oss", "/layer_types", json!(["chunked_attention", "full_attention"]), "layer_types"),
        ("gemma3", "/text_config/attn_logit_softcapping", json!(50), "attn_logit_softcapping"),
        ("gemma4", "/text_config/hidden_size_per_layer_input", json!(256), "per_layer_input"),
        ("gemma4", "/text_config/num_kv_shared_layers", json!(1), "num_kv_shared_layers"),
        ("gemma4", "/text_config/enable_moe_block", json!(true), "enable_moe_block"),
        ("awq", "/quantization_config/quant_method", json!("gptq"), "quant_method to gptq"),
        ("awq", "/quantization_config/version", json!("gemv"), "version to \"gemv\""),
        ("awq", "/quantization_config/group_size", json!(16), "group_size to 16"),
        ("awq", "/quantization_config/modules_to_not_convert", json!(["k_proj"]), "differently"),
        ("fp8-block", "/quantization_config/scale_fmt", json!("ue8m0"), "scale_fmt"),
        ("fp8-block", "/quantization_config", json!(null), "config.json"),
        ("compressed-int4", &format!("{WEIGHTS}/actorder"), json!("group"), "actorder"),
        ("compressed-int4", &format!("{WEIGHTS}/num_bits"), json!(8), "8-bit int weights"),
        ("compressed-int4", "/quantization_config/ignore", json!(["re:(?!a)"]), "looks around"),
    ] {
        let refusal = changed(name, setting, value).pack(Precision::Q8, Device::Cpu).map(drop);
        let line = refusal.expect_err(setting).to_string();
        assert!(line.contains(reason), "{name} with {setting}: {line}");
    }
}

fn pointers(value: &Value, at: String, found: &mut Vec<String>) {
    match value {
        Value::Object(map) => {
            map.iter().for_each(|(key, it)| pointers(it, format!("{at}/{key}"), found))
        }
        Value::Array(items) => items
            .iter()
            .take(2)
            .enumerate()
            .for_each(|(key, it)| pointers(it, format!("{at}/{key}"), found)),
        _ => {}
    }
    found.push(at);
}

#[test]
fn no_setting_and_no_damage_panics_the_loader_or_the_engine() {
    let mut rng = fastrand::Rng::with_seed(19);
    let values = json!([
        null,
        true,
        -1,
        0,
        1,
        3,
        32,
        96,
        1e30,
        1e-30,
        u32::MAX,
        u64::MAX,
        "",
        "re:",
        [],
        [0, 0],
        {}
    ]);
    let (values, mut loaded) = (values.as_array().unwrap(), 0);
    for whole in Checkpoint::all() {
        let mut settings = Vec::new();
        pointers(&whole.config, String::new(), &mut settings);
        for round in 0..120 {
            let mut model = whole.clone();
            if round % 4 == 0 {
                model.safetensors[rng.usize(..whole.safetensors.len())] = rng.u8(..);
            } else {
                let setting = rng.choice(&settings).unwrap();
                *model.config.pointer_mut(setting).unwrap() = rng.choice(values).unwrap().clone();
            }
            let Ok(weights) = model.pack(Precision::Q4, Device::Cpu) else { continue };
            let mut cpu = Cpu::new(&weights, Isa::detect(), 1, 1 << 20).unwrap();
            logits_at(&[0], &[0], 1, |batch| cpu.forward(batch, &mut || 1).unwrap().to_vec());
            loaded += 1;
        }
    }
    assert!((400..1800).contains(&loaded), "{loaded}");
}
