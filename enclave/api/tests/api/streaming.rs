use anchorite_api::Route;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn a_reply_has_openais_shape() {
    let server = Server::chat("smollm2");
    let prompt = server.job(&json!({})).prompt.len();
    let expected = json!({
        "id": "chatcmpl-07070707070707070707070707070707",
        "object": "chat.completion",
        "created": CONTEXT.created,
        "model": "org/tiny",
        "choices": [{
            "index": 0,
            "message": {"role": "assistant", "content": "12", "refusal": null},
            "logprobs": null,
            "finish_reason": "stop",
        }],
        "usage": {
            "prompt_tokens": prompt,
            "completion_tokens": 3,
            "total_tokens": prompt + 3,
            "prompt_tokens_details": {"cached_tokens": 2},
            "completion_tokens_details": {"reasoning_tokens": 0},
        },
    });
    assert_eq!(server.say(&json!({}), "12").0, [expected]);
}

#[test]
fn characters_that_span_tokens_arrive_whole() {
    let server = Server::chat("smollm2");
    let text = "🦭 鱻 𓅓";
    assert_eq!(server.answer(&json!({}), text).text(), (text, "stop"));
    for (limit, expected) in [(3, "\u{fffd}"), (4, "🦭"), (7, "🦭 \u{fffd}")] {
        assert_eq!(server.answer(&json!({"max_tokens": limit}), text).text(), (expected, "length"));
    }
}

#[test]
fn any_tokens_read_as_the_tokenizer_decodes_them() {
    let server = Server::chat("smollm2");
    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..300 {
        let tokens: Vec<_> = (0..rng.usize(..40)).map(|_| rng.u32(..server.id("<s>"))).collect();
        let reply = server.script(&json!({"stream": rng.bool()}), &tokens);
        assert_eq!(reply.answer(0).content, server.decode(&tokens));
    }
}

#[test]
fn sentencepiece_replies_lose_only_their_padding() {
    let text = model_metadata("pieces", Some(template("mistral")));
    let reply = Server::new(&text, Route::Chat).say(&json!({}), "the 🦭  tide\n");
    assert_eq!(reply.answer(0).content, "the 🦭  tide\n");
    let reply = Server::new(&text, Route::Completions).say(&json!({}), "the tide");
    assert_eq!(reply.answer(0).content, " the tide");
}

#[test]
fn no_part_of_a_stop_string_is_sent() {
    let server = Server::chat("smollm2");
    for (stop, said, expected) in [
        (json!(["4, 5, 6"]), "3, 4, 5, 6, 7", "3, "),
        (json!("4, 5, 6"), "3, 4, 5, 7", "3, 4, 5, 7"),
        (json!("4, 5, 6"), "3, 4, 5", "3, 4, 5"),
        (json!("aab"), "aaaab", "aa"),
        (json!(["res", "Br"]), "at Brest", "at "),
        (json!("🦭"), "🦀🦭", "🦀"),
        (json!("a"), "a", ""),
    ] {
        assert_eq!(server.answer(&json!({"stop": stop}), said).text(), (expected, "stop"));
    }
    let cut = server.answer(&json!({"stop": "123", "max_tokens": 2}), "123");
    assert_eq!(cut.text(), ("12", "length"));
    let last = server.answer(&json!({"stop": "23", "max_tokens": 3}), "123");
    assert_eq!(last.text(), ("1", "stop"));
    assert_eq!(server.say(&json!({"stop": "2"}), "1234").usage()["completion_tokens"], 2);
}

#[test]
fn any_stop_string_cuts_where_it_first_occurs() {
    let server = Server::chat("smollm2");
    let mut rng = fastrand::Rng::with_seed(3);
    let mut word =
        |most| (0..rng.usize(1..most)).map(|_| rng.choice(['a', 't', ' ', 'ö']).unwrap()).collect();
    for _ in 0..300 {
        let (text, stop): (String, String) = (word(30), word(5));
        let expected = text.split(&stop).next().unwrap();
        assert_eq!(server.answer(&json!({"stop": stop}), &text).content, expected);
    }
}

#[test]
fn the_usage_chunk_comes_only_when_asked_for() {
    for server in [Server::chat("smollm2"), Server::completions()] {
        let has_choice = |chunk: &Value| chunk["choices"].as_array().unwrap().len() == 1;
        for options in [json!(null), json!({}), json!({"include_usage": false})] {
            let plain = server.say(&json!({"stream": true, "stream_options": options}), "12");
            assert!(plain.0.iter().all(|chunk| has_choice(chunk) && chunk.get("usage").is_none()));
        }
        let request = json!({"stream": true, "n": 2, "stream_options": {"include_usage": true}});
        let reply = server.say(&request, "12");
        let (last, others) = reply.0.split_last().unwrap();
        assert!(others.iter().all(|chunk| has_choice(chunk) && chunk["usage"].is_null()));
        assert_eq!(last["choices"], json!([]));
        assert_eq!(reply.usage(), server.say(&json!({"n": 2}), "12").usage());
        assert_eq!(reply.usage()["completion_tokens"], 6);
        assert_eq!(reply.usage()["prompt_tokens"], server.job(&json!({})).prompt.len());
        assert_eq!(reply.answer(1).text(), ("12", "stop"));
    }
}

#[test]
fn each_streamed_choice_opens_with_its_role() {
    let reply = Server::chat("smollm2").say(&json!({"stream": true, "n": 2}), "");
    for index in 0..2 {
        assert_eq!(reply.choices(index).next().unwrap()["delta"]["role"], "assistant");
    }
}

fn scores(reply: &Reply) -> Vec<Value> {
    let lists = reply.choices(0).filter_map(|choice| choice["logprobs"]["content"].as_array());
    lists.flatten().cloned().collect()
}

#[test]
fn log_probabilities_cover_the_content_and_no_more() {
    let server = Server::chat("smollm2");
    for stream in [false, true] {
        let request = json!({"logprobs": true, "top_logprobs": 1, "stop": "34", "stream": stream});
        let scores = scores(&server.say(&request, "1é3534"));
        let top = json!([{"token": "!", "logprob": -1.0, "bytes": [33]}]);
        assert_eq!(
            scores[0],
            json!({"token": "1", "logprob": -0.5, "bytes": [49], "top_logprobs": top})
        );
        let bytes: Vec<_> =
            scores.iter().map(|score| score["bytes"][0].as_u64().unwrap() as u8).collect();
        assert_eq!(bytes, "1é35".as_bytes());
    }
}

#[test]
fn ignore_eos_runs_past_the_end_and_scores_it() {
    let request = json!({"ignore_eos": true, "max_tokens": 3, "logprobs": true});
    let reply = Server::chat("smollm2").say(&request, "1</s>2");
    assert_eq!(reply.answer(0).text(), ("12", "length"));
    assert_eq!(scores(&reply)[1]["token"], "</s>");
}

#[test]
fn thinking_comes_back_apart_from_the_answer() {
    let server = Server::chat("qwen3");
    let said = "<think>\nIs it 4?\n\nYes.\n</think>\n\nIt is 4? No";
    let answer = server.answer(&json!({"stop": "?"}), said);
    assert_eq!((&*answer.reasoning, answer.text()), ("Is it 4?\n\nYes.", ("It is 4", "stop")));

    let cut = server.answer(&json!({"max_tokens": 3}), "<think>1🦭");
    assert_eq!((&*cut.reasoning, cut.text()), ("1\u{fffd}", ("", "length")));
    let usage = server.say(&json!({}), "<think>12</think>3").usage().clone();
    assert_eq!(usage["completion_tokens_details"]["reasoning_tokens"], 4);
    assert_eq!(server.answer(&json!({}), "Use <think>.").content, "Use <think>.");
    assert!(server.prompt(&json!({"reasoning_effort": "none"})).ends_with("</think>\n\n"));
    for effort in ["minimal", "low", "medium", "high", "xhigh"] {
        assert_eq!(server.prompt(&json!({"reasoning_effort": effort})), server.prompt(&json!({})));
    }
    server.refuses(&json!({"reasoning_effort": "hard"}), "reasoning_effort");
}

#[test]
fn a_template_may_open_the_thinking_itself() {
    let server = Server::new(&model_metadata("bytes", Some("Go<think>\n\n".into())), Route::Chat);
    let answer = server.answer(&json!({}), "Hm.</think>Yes");
    assert_eq!((&*answer.reasoning, &*answer.content), ("Hm.", "Yes"));
    server.refuses(&json!({"reasoning_effort": "none"}), "reasoning_effort");
}
