//! Each family that gives vectors or scores, against transformers. See `tests/reference/README.md`.

use anchorite_loader::testing::{random_encoder, random_model, with_pooling};
use serde_json::{Value, json};

use crate::support::{Plan, Rig, post};

#[tokio::test]
async fn vectors_and_scores_match_transformers_in_any_batch() {
    let expected: Value = serde_json::from_str(include_str!("../reference/encoders.json")).unwrap();
    let (models, text) =
        (expected["models"].as_array().unwrap(), expected["text"].as_str().unwrap());
    let (mut rig, seed) = (Rig::prepare(Plan::default()), expected["seed"].as_u64().unwrap());
    for model in models {
        let (name, config) = (model["name"].as_str().unwrap(), &model["config"]);
        rig.add_model(
            name,
            &match name {
                "score" => random_encoder(config, seed),
                "lasttoken" => with_pooling(random_model(config, seed, "BF16", 1), name),
                _ => with_pooling(random_encoder(config, seed), name),
            },
        );
    }
    rig.start();
    let client = rig.client(0);
    let answer = async |name: &Value, texts: &[&str]| -> Vec<f64> {
        if name == "score" {
            let request = json!({"model": name, "query": expected["query"], "documents": texts});
            let ranked = post(&client, "/v1/rerank", &request).await.1["results"].take();
            let own = ranked.as_array().unwrap().iter().find(|it| it["index"] == texts.len() - 1);
            let score = own.unwrap()["relevance_score"].as_f64().unwrap();
            return vec![(score / (1.0 - score)).ln()];
        }
        let frame = |text: &&str| {
            [vec![1], text.bytes().map(|byte| u32::from(byte) + 3).collect(), vec![2]].concat()
        };
        let request = json!({"model": name, "input": Vec::from_iter(texts.iter().map(frame)), "normalize": false});
        let mut reply = post(&client, "/v1/embeddings", &request).await.1;
        serde_json::from_value(reply["data"][texts.len() - 1]["embedding"].take()).unwrap()
    };
    assert_eq!(models.len(), 5);
    for model in models {
        let theirs: Vec<f64> = serde_json::from_value(model["values"].clone()).unwrap();
        let error =
            |ours: &[f64]| ours.iter().zip(&theirs).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
        let (name, long) = (&model["name"], text.repeat(4));
        let ours = answer(name, &[text]).await;
        assert!(ours.len() == theirs.len() && error(&ours) < 0.003, "{name}: {}", error(&ours));
        assert_eq!(answer(name, &[&long, "a", text]).await, ours, "{name}");
        assert!(error(&answer(name, &["Low water."]).await) > 0.006, "the control, for {name}");
    }
}
