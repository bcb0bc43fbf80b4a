//! Embeddings and reranking.

use anchorite_api::Route;
use anchorite_wire::engine::{Event, Finish};
use serde_json::{Value, json};

use crate::support::*;

const LONG: &str = "z q z q z q z q z q z q z q z q z q z q";

#[test]
fn every_form_of_input_becomes_one_job_each() {
    let server = Server::encoder(Route::Embeddings);
    let prompts = |fields: Value| {
        Vec::from_iter(server.jobs(&fields).iter().map(|job| server.decode(&job.prompt)))
    };
    assert_eq!(prompts(json!({"input": "sea"})), ["<s>sea</s>"]);
    assert_eq!(prompts(json!({"input": ["sea", ""]})), ["<s>sea</s>", "<s></s>"]);
    assert_eq!(prompts(json!({"input": "sea", "prompt_name": "query"})), ["<s>q: sea</s>"]);
    assert_eq!(prompts(json!({"input": [0, 1]})), ["!\""]);
    assert_eq!(prompts(json!({"input": [[0], [1]]})), ["!", "\""]);
    for (input, param) in [
        (json!(null), "input"),
        (json!([]), "input"),
        (json!(7), "input"),
        (json!([[]]), "input[0]"),
        (json!(["a", null]), "input[1]"),
        (json!([VOCAB_SIZE]), "input[0]"),
        (json!(vec!["a"; 2049]), "input"),
    ] {
        server.refuses(&json!({"input": input}), param);
    }
    server.refuses(&json!({"input": "a", "prompt_name": "other"}), "prompt_name");
}

#[test]
fn vectors_come_in_order_and_are_normalised_after_any_cut() {
    let server = Server::encoder(Route::Embeddings);
    let reply = |fields| {
        server.encoded(
            &with(&json!({"input": [[1], [2, 3]]}), fields),
            &[&[3.0, 4.0, 0.0, 0.0], &[-2.0, 0.0, 0.0, 2.0]],
        )
    };
    let whole = reply(json!({}));
    assert_eq!(
        whole["data"][0],
        json!({"object": "embedding", "index": 0, "embedding": [0.6, 0.8, 0.0, 0.0]})
    );
    assert_eq!(whole["usage"], json!({"prompt_tokens": 3, "total_tokens": 3}));
    let second = |fields| reply(fields)["data"][1]["embedding"].take();
    assert_eq!(second(json!({"dimensions": 2})), json!([-1.0, 0.0]));
    assert_eq!(second(json!({"normalize": false})), json!([-2.0, 0.0, 0.0, 2.0]));
    assert_eq!(second(json!({"dimensions": 1, "encoding_format": "base64"})), "AACAvw==");
    for (name, value) in
        [("dimensions", json!(0)), ("dimensions", json!(5)), ("encoding_format", json!("int8"))]
    {
        server.refuses(&json!({"input": "a", name: value}), name);
    }
}

#[test]
fn a_long_input_is_refused_unless_the_request_asks_to_truncate() {
    let server = Server::encoder(Route::Embeddings);
    let error = server.refuses(&json!({"input": ["a", LONG]}), "input[1]");
    assert_eq!(error["code"], "context_length_exceeded");
    server.refuses(&json!({"input": vec![1; 17]}), "input");
    assert_eq!(server.job(&json!({"input": vec![1; 16]})).prompt.len(), 16);
    for (name, value, length) in [
        ("truncate", json!(true), 16),
        ("truncate", json!("END"), 16),
        ("truncation", json!(true), 16),
        ("truncate_prompt_tokens", json!(-1), 16),
        ("truncate_prompt_tokens", json!(5), 5),
    ] {
        let prompt = server.job(&json!({"input": LONG, name: value})).prompt;
        assert_eq!((prompt.len(), prompt.last()), (length, Some(&server.id("</s>"))));
    }
}

#[test]
fn documents_are_ranked_by_the_sigmoid_of_their_logit() {
    let server = Server::encoder(Route::Rerank);
    let request = json!({"documents": ["a", {"text": "b"}, "c"]});
    let job = server.job(&request);
    assert_eq!(server.decode(&job.prompt), "<s>sea</s>a</s>");
    assert!(job.encoding.unwrap().token_types.ends_with(&[0, 1, 1]));
    let results = |fields| {
        server.encoded(&with(&request, fields), &[&[-900.0], &[900.0], &[0.0]])["results"].take()
    };
    let result = |index, score, text| json!({"index": index, "relevance_score": score, "document": {"text": text}});
    assert_eq!(
        results(json!({})),
        json!([result(1, 1.0, "b"), result(2, 0.5, "c"), result(0, 0.0, "a")])
    );
    assert_eq!(
        results(json!({"top_n": 1, "return_documents": false})),
        json!([{"index": 1, "relevance_score": 1.0}])
    );
    assert_eq!(results(json!({"top_n": 9})).as_array().unwrap().len(), 3);

    server.refuses(&json!({"documents": []}), "documents");
    server.refuses(&json!({"documents": ["a", LONG]}), "documents[1]");
    let cut = server.prompt(&json!({"documents": [LONG], "truncate": true}));
    assert!(cut.starts_with("<s>sea</s>z") && cut.ends_with("</s>"), "{cut}");
}

#[test]
fn a_model_of_another_kind_says_where_it_answers() {
    let error = Server::at(Route::Embeddings, "qwen3").refuses(&json!({"input": "a"}), "model");
    assert!(error["message"].as_str().unwrap().contains("/v1/chat/completions"));
    let mut server = Server::encoder(Route::Embeddings);
    server.route = Route::Chat;
    assert_eq!(server.refuses(&json!({}), "model")["code"], "wrong_model_kind");
}

#[test]
fn an_engine_is_held_to_one_finite_vector_of_the_right_width() {
    let server = Server::encoder(Route::Embeddings);
    for event in [
        Event::Vector(vec![0.0; 3]),
        Event::Vector(vec![f32::NAN; 4]),
        Event::Finished(Finish::Stop),
    ] {
        let mut exchange = server.begin(&json!({"input": "a"})).unwrap();
        exchange.on_event(0, Event::Started { cached_tokens: 0 }).unwrap();
        assert_eq!(exchange.on_event(0, event).err().map(|error| error.status()), Some(500));
    }
}
