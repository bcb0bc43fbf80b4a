//! Adapters as PEFT saves them, against PEFT. See `tests/reference/README.md`.

use anchorite_cpu::{Cpu, Isa, MAX_ROWS};
use anchorite_loader::{
    adapter::Plan,
    testing::{self, Checkpoint, SavedAdapter, adapted_logits_at, tiny_adapter},
};
use anchorite_model::{
    Backend, Description,
    adapter::{Adapter, shapes},
    layout::Layout,
};
use anchorite_protocol::{Device, Precision};
use serde_json::{Value, json};

const TOLERANCE: f32 = 0.01;

fn run(
    model: &Checkpoint,
    weights: &[u8],
    adapter: &SavedAdapter,
    isa: Isa,
    chunk: usize,
) -> Vec<f32> {
    let mut cpu = Cpu::new(weights, isa, 2, 1 << 24).unwrap();
    cpu.add_adapter(7, adapter.pack(cpu.description()).unwrap()).unwrap();
    adapted_logits_at(Some(7), &model.tokens, &model.positions, chunk, |batch| {
        cpu.forward(batch, &mut || 2).unwrap().to_vec()
    })
}

fn distance(got: &[f32], expected: &[f32]) -> f32 {
    assert!(got.len() == expected.len() && got.iter().all(|logit| logit.is_finite()));
    got.iter().zip(expected).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max)
}

fn tiny() -> Description {
    testing::layout_for_cuda(&testing::tiny_config(), Precision::Bf16).description
}

fn with(mut adapter: SavedAdapter, settings: Value) -> SavedAdapter {
    adapter.config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    adapter
}

#[track_caller]
fn assert_refused(adapter: &SavedAdapter, model: &Description, cause: &str) {
    let said = adapter.pack(model).err().map(|error| error.to_string()).unwrap_or_default();
    assert!(said.contains(cause) && !said.contains("s3cr3t"), "{cause}: {said}");
}

#[test]
fn logits_match_peft_and_no_bit_depends_on_the_chunks_or_on_the_width_of_vectors() {
    for (name, adapter, expected) in SavedAdapter::by_peft() {
        let model = Checkpoint::named(name);
        let weights = model.pack(Precision::Bf16, Device::Cpu).unwrap();
        let got = run(&model, &weights, &adapter, Isa::without_avx512(), MAX_ROWS);
        assert!(distance(&got, &expected) < TOLERANCE, "{name}: {}", distance(&got, &expected));
        assert!(distance(&model.logits, &expected) > 10.0 * TOLERANCE, "the control: {name}");
        assert!(
            distance(&run(&model, &weights, &adapter, Isa::PORTABLE, 50), &expected) < TOLERANCE
        );
        for isa in Isa::each_avx512() {
            assert_eq!(run(&model, &weights, &adapter, isa, 7), got, "{name}");
        }
    }
}

/// The control for the test above.
#[test]
fn the_comparison_notices_each_setting() {
    let reordered = json!({"up_proj": 9, r"1\.mlp\.(gate|up)_proj": 2.5});
    for (index, setting) in [
        (0, json!({"lora_alpha": 5})),
        (0, json!({"alpha_pattern": null})),
        (0, json!({"alpha_pattern": reordered})),
        (1, json!({"use_rslora": false})),
    ] {
        let (name, adapter, expected) = SavedAdapter::by_peft().swap_remove(index);
        let model = Checkpoint::named(name);
        let weights = model.pack(Precision::Bf16, Device::Cpu).unwrap();
        let got = run(&model, &weights, &with(adapter, setting.clone()), Isa::detect(), MAX_ROWS);
        assert!(distance(&got, &expected) > 2.0 * TOLERANCE, "{setting}");
    }
}

#[test]
fn in_q4_an_adapter_sees_its_input_as_it_was_before_the_columns_were_balanced() {
    // Uneven columns get large factors, and small weights leave 4 bits little to spoil.
    let mut files = testing::random_model(&testing::tiny_config(), 1, "F32", 1);
    let file = &mut files.last_mut().unwrap().1;
    let start = 8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&file[8..start]).unwrap();
    for (_, tensor) in
        header.as_object().unwrap().iter().filter(|it| it.0.ends_with("_proj.weight"))
    {
        let [from, to] =
            [0, 1].map(|at| start + tensor["data_offsets"][at].as_u64().unwrap() as usize);
        for (at, bytes) in file[from..to].as_chunks_mut().0.iter_mut().enumerate() {
            *bytes = (f32::from_le_bytes(*bytes) / [64.0, 512.0][at % 2]).to_le_bytes();
        }
    }
    let model = Checkpoint {
        config: testing::tiny_config(),
        safetensors: file.clone(),
        ..Checkpoint::named("granite")
    };
    let logits =
        |weights: &[u8]| run(&model, weights, &tiny_adapter(8, 1), Isa::detect(), MAX_ROWS);
    let [exact, mut q4] =
        [Precision::Q8, Precision::Q4].map(|it| model.pack(it, Device::Cpu).unwrap());
    // The embedding too has 4 bits, which is most of what is left.
    let error = distance(&logits(&q4), &logits(&exact));
    for layer in Layout::read(&q4).unwrap().layers {
        [layer.attention_norm, layer.mlp_norm]
            .iter()
            .for_each(|it| it.balance.write(&mut q4, &[1.0; 64]));
    }
    let without = distance(&logits(&q4), &logits(&exact));
    assert!(without > 3.0 * error, "the control: {without} and {error}");
}

#[test]
fn each_setting_that_is_not_honoured_is_refused_by_name() {
    for (key, value) in [
        ("peft_type", json!("IA3")),
        ("task_type", json!("SEQ_CLS")),
        ("bias", json!("all")),
        ("init_lora_weights", json!("pissa_niter_4")),
        ("use_dora", json!(true)),
        ("lora_bias", json!(true)),
        ("fan_in_fan_out", json!(true)),
        ("modules_to_save", json!(["s3cr3t"])),
        ("trainable_token_indices", json!([1])),
        ("layer_replication", json!([[0, 1]])),
        ("alora_invocation_tokens", json!([1])),
        ("target_parameters", json!(["s3cr3t"])),
        ("a_later_setting", json!(0)),
        ("r", json!(257)),
        ("r", json!(0)),
        ("r", json!("s3cr3t")),
        ("lora_alpha", json!(1e30)),
        ("use_rslora", json!("s3cr3t")),
        ("rank_pattern", json!({"(?!s3cr3t)": 4})),
        ("rank_pattern", json!({"q_proj": 2.5})),
        ("alpha_pattern", json!({"(.{999}){999}s3cr3t": 4})),
        ("alpha_pattern", json!(["s3cr3t"])),
        ("target_modules", json!(["q_proj"])),
    ] {
        assert_refused(
            &with(tiny_adapter(4, 1), json!({key: value})),
            &tiny(),
            &format!("`{key}`"),
        );
    }
    assert_refused(&with(tiny_adapter(4, 1), json!({"my s3cr3t": 1})), &tiny(), "an unusual name");
    let harmless =
        json!({"a_later_setting": null, "lora_dropout": 0.1, "init_lora_weights": "gaussian"});
    assert!(with(tiny_adapter(256, 1), harmless).pack(&tiny()).is_ok());
}

#[test]
fn tensors_of_another_kind_or_shape_are_refused_by_name() {
    let (model, layer) = (tiny(), "base_model.model.model.layers");
    let changed = |name: &str, shape: Option<Vec<usize>>| {
        let mut shapes = SavedAdapter::shapes(&model, 4);
        shapes.remove(name);
        shapes.extend(shape.map(|shape| (name.into(), shape)));
        SavedAdapter::of_shapes(&shapes, 4, 1, "F16")
    };
    let query = format!("{layer}.0.self_attn.q_proj");
    for (name, shape, cause) in [
        (
            "base_model.model.lm_head.lora_A.weight",
            Some(vec![4, 64]),
            "lm_head.lora_A.weight`, and only",
        ),
        (
            "base_model.model.model.embed_tokens.lora_embedding_A",
            Some(vec![4, 259]),
            "lora_embedding_A`, and only",
        ),
        (&format!("{query}.lora_magnitude_vector"), Some(vec![64]), "magnitude_vector`, and only"),
        (&format!("{layer}.0.mlp.experts.0.up_proj.lora_A.weight"), Some(vec![4, 64]), "experts.0"),
        (&format!("{layer}.2.mlp.up_proj.lora_A.weight"), Some(vec![4, 64]), "no place for"),
        (&format!("{layer}.00.mlp.up_proj.lora_A.weight"), Some(vec![4, 64]), "appears twice"),
        (
            &format!("{query}.lora_A.weight"),
            Some(vec![4, 96]),
            "64 by 96 in the adapter, and 64 by 64",
        ),
        (&format!("{query}.lora_A.weight"), Some(vec![5, 64]), "lacks the rank of 4"),
        (&format!("{query}.lora_A.weight"), Some(vec![256]), "does not match its shape"),
        (&format!("{query}.lora_A.weight"), None, "lacks the other half"),
        ("a s3cr3t", Some(vec![1]), "an unusual name"),
    ] {
        assert_refused(&changed(name, shape), &model, cause);
    }
    let deeper = Description { layers: model.layers.repeat(2), ..model.clone() };
    assert_refused(&tiny_adapter(4, 1), &deeper, "another shape: it targets `model.layers.2.");
    let experts = testing::layout_for_cuda(&testing::tiny_experts_config(), Precision::Bf16);
    assert_refused(&tiny_adapter(4, 1), &experts.description, "no place for");
    assert_refused(
        &SavedAdapter::of_shapes(&SavedAdapter::shapes(&model, 4), 4, 1, "I32"),
        &model,
        "not in BF16",
    );

    let mut adapter = tiny_adapter(4, 1);
    *adapter.safetensors.last_chunk_mut().unwrap() = f32::NAN.to_le_bytes();
    assert_refused(&adapter, &model, "v_proj.lora_B.weight` holds NaN");
    let header = br#"{"a": {"shape": "s3cr3t"}}"#;
    adapter.safetensors = [&(header.len() as u64).to_le_bytes()[..], header].concat();
    assert_refused(&adapter, &model, "its header is malformed");
}

#[test]
fn no_changed_or_cut_adapter_panics_before_or_after_it_is_packed() {
    let (model, archive, mut rng) =
        (tiny(), tiny_adapter(1, 1).archive(), fastrand::Rng::with_seed(1));
    let pack = |mut archive: &[u8]| Plan::read(&mut archive, &shapes(&model))?.pack(&mut archive);
    let packed = pack(&archive).unwrap();
    for _ in 0..1500 {
        let mut changed = archive.clone();
        changed[rng.usize(..4500)] = [rng.u8(..), rng.u8(b'0'..=b'9')][rng.usize(..2)];
        assert!(pack(&changed).into_iter().all(|packed| Adapter::new(&model, packed).is_ok()));
        assert!(pack(&archive[..rng.usize(..archive.len())]).is_err());

        let mut changed = packed.clone();
        changed[rng.usize(..180)] = rng.u8(..);
        let modules = Adapter::new(&model, changed).map_or(Vec::new(), |it| it.modules);
        assert!(modules.iter().all(|module| module.b.end <= packed.len()));
        assert!(Adapter::new(&model, packed[..rng.usize(..packed.len())].into()).is_err());
    }
}
