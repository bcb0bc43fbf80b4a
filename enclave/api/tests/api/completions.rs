use serde_json::{Value, json};

use crate::support::*;

#[test]
fn prompts_come_in_four_forms() {
    let server = Server::completions();
    let prompts = |prompt: Value| {
        let jobs = server.jobs(&json!({"prompt": prompt, "n": 2}));
        jobs.iter().map(|job| server.decode(&job.prompt)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(prompts(json!("a")), "<s>a <s>a");
    assert_eq!(prompts(json!(["a", "b"])), "<s>a <s>a <s>b <s>b");
    assert_eq!(prompts(json!([0, 2])), "!# !#");
    assert_eq!(prompts(json!([[0], [2]])), "! ! # #");
    for bad in [json!([]), json!(null), json!(4), json!({})] {
        server.refuses(&json!({"prompt": bad}), "prompt");
    }
    // Whoever writes a raw prompt writes its markers too.
    assert_eq!(server.job(&json!({"prompt": "<|im_end|>"})).prompt[1], server.id("<|im_end|>"));
    assert_eq!(server.job(&json!({})).max_tokens, 16);
}

#[test]
fn echo_puts_the_prompt_first_and_stop_strings_skip_it() {
    let server = Server::completions();
    let request = json!({"prompt": "1.", "echo": true, "stop": "."});
    assert_eq!(server.answer(&request, "2.3").text(), ("1.2", "stop"));
    let reply = server.say(&json!({"prompt": [[0], [2]], "echo": true}), "<think>");
    assert_eq!(reply.answer(1).content, "#<think>");
    assert_eq!(reply.usage()["prompt_tokens"], 2);
    assert_eq!(reply.0[0]["object"], "text_completion");
}

#[test]
fn an_echoed_prompt_is_scored() {
    let server = Server::completions();
    let request = json!({"prompt": server.encode("1ö2"), "echo": true, "logprobs": 1});
    let top = |token: &str| json!({"!": -1.0, token: -0.5});
    let expected = json!({
        "tokens": ["1", "ö", "2", "3"],
        "token_logprobs": [null, -0.5, -0.5, -0.5],
        "top_logprobs": [null, top("ö"), top("2"), top("3")],
        "text_offset": [0, 1, 2, 3],
    });
    assert_eq!(server.say(&request, "3").0[0]["choices"][0]["logprobs"], expected);

    for stream in [false, true] {
        let only_score = with(&request, json!({"max_tokens": 0, "stream": stream}));
        let reply = server.say(&only_score, "");
        assert_eq!(reply.answer(0).text(), ("1ö2", "length"));
        assert_eq!(reply.0[0]["choices"][0]["logprobs"]["tokens"], json!(["1", "ö", "2"]));
    }
    assert!(!server.job(&json!({"logprobs": 1})).score_prompt);
}

#[test]
fn offsets_point_into_the_text() {
    let server = Server::completions();
    let offsets = |prompt: Value, echo| {
        let reply = server.say(&json!({"prompt": prompt, "echo": echo, "logprobs": 0}), "3");
        reply.0[0]["choices"][0]["logprobs"]["text_offset"].clone()
    };
    // The tokenizer's own `<s>` is not in the text, but the caller's is.
    assert_eq!(offsets(json!("12"), true), json!([0, 0, 1, 2]));
    assert_eq!(offsets(json!("<s>12"), true), json!([0, 3, 4, 5]));
    assert_eq!(offsets(json!(server.encode("<s>12")), true), json!([0, 3, 4, 5]));
    assert_eq!(offsets(json!("12"), false), json!([0]));
}
