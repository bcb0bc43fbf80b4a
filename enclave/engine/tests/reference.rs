//! Real models against greedy float32 output from transformers. See `tests/reference/README.md`.

mod support;

use anchorite_loader::testing;
use anchorite_protocol::{Precision, model::BF16_INPUTS_FILE};
use anchorite_wire::engine::JobSpec;
use serde::Deserialize;
use support::*;

#[derive(Deserialize)]
struct Reference {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt_token_ids: Vec<u32>,
    generated_token_ids: Vec<u32>,
    logprobs: Vec<f32>,
    margins: Vec<f32>,
}

#[derive(Debug, Default)]
struct Errors {
    /// Of the reference tokens' log probabilities, with those tokens fed back.
    mean: f32,
    largest: f32,
    /// Cases whose greedy output is the reference's throughout.
    identical: usize,
    /// The largest margin at which greedy output first differs.
    margin: f32,
}

fn compare(variable: &str, file: &str, precision: Precision, switches: &[&str]) -> Errors {
    let dir = std::env::var(variable)
        .unwrap_or_else(|_| panic!("{variable} must name the model's folder"));
    let weights = load(testing::archive_folder_with(dir, switches).unwrap(), precision);
    let path = format!("{}/../../tests/reference/{file}", env!("CARGO_MANIFEST_DIR"));
    let Reference { cases } = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    assert_eq!(cases.len(), 16);
    let (generated, scored) = with_engine(&weights, ROOMY, |cell| {
        let scoring = |case: &Case| {
            let tokens = [&case.prompt_token_ids[..], &case.generated_token_ids].concat();
            JobSpec { score_prompt: true, ..greedy(tokens, 0) }
        };
        let scored = cell.run_all(cases.iter().map(scoring));
        (cell.run_all(cases.iter().map(|case| greedy(case.prompt_token_ids.clone(), 32))), scored)
    });

    let mut errors = Errors::default();
    for ((case, generated), scored) in cases.iter().zip(generated).zip(scored) {
        let scored = &scored.prompt[case.prompt_token_ids.len() - 1..];
        assert_eq!((generated.tokens.len(), scored.len()), (32, 32));
        for (choice, expected) in scored.iter().zip(&case.logprobs) {
            let error = (choice.1.unwrap() - expected).abs();
            errors.mean += error / (32 * cases.len()) as f32;
            errors.largest = errors.largest.max(error);
        }
        let same = (0..32)
            .take_while(|&step| generated.tokens[step].0 == case.generated_token_ids[step])
            .count();
        assert_eq!(generated.tokens[..same], scored[..same], "decoding and prefill must agree");
        match case.margins.get(same) {
            Some(&margin) => errors.margin = errors.margin.max(margin),
            None => errors.identical += 1,
        }
    }
    println!("{file} in {precision} {switches:?}: {errors:?}");
    errors
}

/// The bounds on the mean are llama.cpp's errors in Q8_0 and Q4_0, from `llama_error.py`.
macro_rules! model {
    ($name:ident, $variable:literal, $file:literal, $q8:literal, $q4:literal) => {
        mod $name {
            use super::*;

            #[test]
            #[ignore = "needs the model"]
            fn bf16_matches_transformers() {
                let errors = compare($variable, $file, Precision::Bf16, &[]);
                assert!(errors.largest < 0.05 && errors.margin < 0.12);
            }

            #[test]
            #[ignore = "needs the model"]
            fn bf16_inputs_match_transformers() {
                let errors = compare($variable, $file, Precision::Bf16, &[BF16_INPUTS_FILE]);
                // Rounded inputs cost accuracy, which is why they are a choice.
                assert!(errors.mean < 0.01 && errors.margin < 0.12);
            }

            #[test]
            #[ignore = "needs the model"]
            fn q8_errs_less_than_llama_cpp() {
                assert!(compare($variable, $file, Precision::Q8, &[]).mean < $q8);
            }

            #[test]
            #[ignore = "needs the model"]
            fn q4_errs_less_than_llama_cpp() {
                assert!(compare($variable, $file, Precision::Q4, &[]).mean < $q4);
            }
        }
    };
}

model!(smollm2_135m, "MODEL_135M", "smollm2-135m.json", 0.029, 0.32);
model!(smollm2_360m, "MODEL_360M", "smollm2-360m.json", 0.025, 0.225);
