//! The shared tables give the tokens that the library's own models give.

use anchorite_api::{Model, Route};
use anchorite_wire::model::ModelMetadata;
use serde_json::{Map, Value, json};

use crate::support::*;

const LETTERS: [&str; 6] = ["a", "b", "c", "é", "类", "🦭"];

fn text(rng: &mut fastrand::Rng, letters: &[&str], most: usize) -> String {
    (0..rng.usize(1..=most)).map(|_| *rng.choice(letters).unwrap()).collect()
}

/// Over few letters, so that pieces overlap, and without the last two, so that some are unknown.
fn random_model(rng: &mut fastrand::Rng, kind: usize) -> Value {
    let mut pieces: Vec<String> =
        ["</s>", "<unk>"].iter().chain(&LETTERS[..4]).map(|it| it.to_string()).collect();
    let mut merges = Vec::new();
    for _ in 0..25 {
        let pair = [0, 1].map(|_| pieces[rng.usize(2..pieces.len())].clone());
        pieces.extend((!pieces.contains(&pair.concat())).then(|| pair.concat()));
        merges.insert(rng.usize(..=merges.len()), pair);
    }
    let byte_fallback = rng.bool();
    pieces.extend((0..=255).filter(|_| byte_fallback).map(|byte| format!("<0x{byte:02X}>")));
    let numbered =
        |pieces: Vec<String>| Map::from_iter(pieces.into_iter().zip((0..).map(Value::from)));
    match kind {
        0 => json!({
            "type": "BPE", "vocab": numbered(pieces), "merges": merges, "byte_fallback": byte_fallback,
            "unk_token": rng.bool().then_some("<unk>"), "fuse_unk": rng.bool(), "ignore_merges": rng.bool(),
        }),
        1 => {
            let later: Vec<_> =
                pieces[3..20.min(pieces.len())].iter().map(|it| format!("##{it}")).collect();
            json!({
                "type": "WordPiece", "vocab": numbered([pieces, later].concat()), "unk_token": "<unk>",
                "continuing_subword_prefix": "##", "max_input_chars_per_word": 10,
            })
        }
        _ => {
            // Whole scores, so that readings tie.
            let scored: Vec<_> =
                pieces.into_iter().map(|it| json!([it, -f64::from(rng.u8(1..6))])).collect();
            json!({"type": "Unigram", "vocab": scored, "unk_id": 1, "byte_fallback": byte_fallback})
        }
    }
}

#[test]
fn each_kind_of_vocabulary_splits_words_as_the_library_does() {
    let mut rng = fastrand::Rng::with_seed(20);
    for round in 0..90 {
        let file = json!({"version": "1.0", "model": random_model(&mut rng, round % 3), "pre_tokenizer": {"type": "WhitespaceSplit"}});
        let metadata = ModelMetadata {
            tokenizer_json: file.to_string().into(),
            ..model_metadata("bytes", None)
        };
        let server = Server::new(&metadata, Route::Completions);
        for _ in 0..30 {
            let letters = &LETTERS[..rng.usize(2..=LETTERS.len())];
            let words =
                format!("a {} {}", text(&mut rng, letters, 12), text(&mut rng, letters, 40));
            assert_eq!(
                server.job(&json!({"prompt": words})).prompt,
                server.encode(&words),
                "{words} in {file}"
            );
        }
    }
}

#[test]
fn damaged_tables_never_panic_a_cell() {
    let mut rng = fastrand::Rng::with_seed(20);
    for round in 0..300 {
        let file = json!({"model": random_model(&mut rng, round % 3)});
        let mut metadata = ModelMetadata {
            tokenizer_json: file.to_string().into(),
            ..model_metadata("bytes", None)
        };
        let mut tables = Model::pack(&mut metadata).unwrap();
        for _ in 0..20 {
            let at = rng.usize(..tables.len().min(900));
            tables[at] = rng.u8(..40);
        }
        let Ok(model) = Model::open("m", &metadata, std::sync::Arc::new(tables)) else { continue };
        let body = json!({"prompt": text(&mut rng, &LETTERS, 30)}).to_string();
        let begun = anchorite_api::Exchange::begin(
            &model.into(),
            Route::Completions,
            body.as_bytes(),
            CONTEXT,
        );
        assert!(begun.err().is_none_or(|error| error.status() == 400));
    }
}
