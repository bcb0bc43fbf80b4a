use anchorite_api::{Exchange, Model};
use anchorite_wire::engine::Sampling;
use serde_json::{Value, json};

use crate::support::*;

#[test]
fn content_parts_equal_a_string_in_every_role() {
    let server = Server::chat("qwen2_5");
    let part = |text| json!({"type": "text", "text": text});
    for role in ["system", "developer", "user", "assistant", "tool"] {
        let request = |content: Value| json!({"messages": [{"role": role, "content": content, "tool_call_id": "a"}]});
        let prompt = |content| server.prompt(&request(content));
        assert_eq!(prompt(json!([part("A river.")])), prompt(json!("A river.")));
        assert_eq!(prompt(json!([part("One"), part("Two")])), prompt(json!("One\nTwo")));
        for kind in ["image_url", "input_audio", "file"] {
            let parts = json!([part("See"), {"type": kind}]);
            let error = server.refuses(&request(parts), "messages[0].content[1].type");
            assert!(error["message"].as_str().unwrap().contains(kind));
        }
    }
}

#[test]
fn null_means_absent() {
    let names = "max_tokens max_completion_tokens stop temperature top_p top_k min_p seed tools \
                 tool_choice stream stream_options n logprobs top_logprobs logit_bias echo suffix \
                 response_format presence_penalty frequency_penalty user audio functions best_of \
                 parallel_tool_calls reasoning_effort cache_salt model";
    let nulls: Value = names.split(' ').map(|name| (name, Value::Null)).collect();
    for server in [Server::chat("smollm2"), Server::completions()] {
        assert!(server.jobs(&nulls) == server.jobs(&json!({})));
    }
    let message = json!({"name": null, "tool_calls": null, "function_call": null, "audio": null});
    let server = Server::chat("like_llama3");
    let prompt = |message| server.prompt(&json!({"messages": [message]}));
    assert_eq!(prompt(with(&user("Hi"), message)), prompt(user("Hi")));
}

#[test]
fn a_long_prompt_is_refused_with_both_counts() {
    let raw = Server::completions();
    let limit = CONTEXT_TOKENS as usize;
    let error = raw.refuses(&json!({"prompt": vec![5; limit + 7], "stream": true}), "prompt");
    let message = error["message"].as_str().unwrap();
    assert!(message.contains("4096") && message.contains("4103"), "{message}");
    raw.refuses(&json!({"prompt": vec![5; limit]}), "prompt");

    let chat = Server::chat("smollm2");
    for repeats in [limit, 600_000] {
        let request = json!({"messages": [user("stone ".repeat(repeats))]});
        assert_eq!(chat.refuses(&request, "messages")["code"], "context_length_exceeded");
    }
    let nearly_full = json!({"prompt": vec![5; limit - 2], "max_tokens": u64::MAX});
    assert_eq!(raw.say(&nearly_full, "1234").answer(0).text(), ("12", "length"));
}

#[test]
fn no_token_id_beyond_the_vocabulary_reaches_the_engine() {
    let server = Server::completions();
    for id in ["99999999", "501", "-1", "4294967296", "x", ""] {
        server.refuses(&json!({"logit_bias": {id: 4}}), "logit_bias");
    }
    server.refuses(&json!({"logit_bias": {"1": 101}}), "logit_bias");
    server.refuses(&json!({"prompt": [1, 501]}), "prompt[1]");
    server.refuses(&json!({"prompt": [[1], [-1]]}), "prompt[1][0]");
    server.refuses(&json!({"stop_token_ids": [501]}), "stop_token_ids[0]");
    let job = server.job(&json!({"logit_bias": {"500": -100}}));
    assert_eq!(job.sampling.logit_bias, [(500, -100.0)]);
}

#[test]
fn sampling_fields_reach_the_job() {
    let server = Server::chat("smollm2");
    let plain = server.job(&json!({"top_k": -1}));
    assert!(plain.sampling == Sampling { seed: CONTEXT.seed, ..Sampling::default() });
    assert_eq!(plain.max_tokens + plain.prompt.len() as u32, CONTEXT_TOKENS);
    assert_eq!(plain.stop_tokens, [server.id("</s>")]);

    let job = server.job(&json!({
        "temperature": 0.5, "top_p": 0.25, "top_k": 40.0, "min_p": 0.125, "seed": -1,
        "presence_penalty": -1, "frequency_penalty": 2, "repetition_penalty": 1.5,
        "max_tokens": 3, "max_completion_tokens": 9, "ignore_eos": true,
        "logprobs": true, "top_logprobs": 20,
    }));
    let expected = Sampling {
        temperature: 0.5,
        top_p: 0.25,
        top_k: 40,
        min_p: 0.125,
        presence_penalty: -1.0,
        frequency_penalty: 2.0,
        repetition_penalty: 1.5,
        logit_bias: Vec::new(),
        seed: u64::MAX,
    };
    assert!(job.sampling == expected);
    assert_eq!((job.max_tokens, job.logprobs, job.stop_tokens.len()), (9, Some(20), 0));
}

#[test]
fn a_seed_fixes_each_choice_apart() {
    let server = Server::chat("smollm2");
    let seeds = |seed: u64| {
        let jobs = server.jobs(&json!({"seed": seed, "n": 3}));
        jobs.iter().map(|job| job.sampling.seed).collect::<Vec<_>>()
    };
    assert_eq!(seeds(11), seeds(11));
    assert_eq!(seeds(11)[0], 11);
    let all: std::collections::HashSet<_> = [seeds(11), seeds(12)].concat().into_iter().collect();
    assert_eq!(all.len(), 6);
}

#[test]
fn bad_and_unsupported_fields_are_named() {
    let server = Server::chat("smollm2");
    let bad = json!({
        "temperature": 2.1, "top_p": "1", "top_k": 1.5, "min_p": 1e300, "n": 0, "seed": 1e30,
        "max_tokens": 0, "max_completion_tokens": -1, "presence_penalty": -3, "stream": "true",
        "repetition_penalty": 0, "stop": 1, "logprobs": 1, "top_logprobs": 2, "messages": [],
        "stream_options": true, "tools": {}, "tool_choice": "required", "response_format": "json",
        "audio": {}, "modalities": ["text", "audio"], "store": true, "prediction": {}, "echo": true,
        "functions": [{}], "web_search_options": {}, "best_of": 2, "min_tokens": 4,
        "guided_json": {}, "reasoning_effort": "medium", "chat_template_kwargs": {"a": 1},
    });
    for (name, value) in bad.as_object().unwrap() {
        let error = server.refuses(&json!({name: value}), name);
        assert!(error["message"].as_str().unwrap().contains(name));
        assert_eq!(error["type"], "invalid_request_error");
    }
    server.refuses(&json!({"messages": [{"role": "user"}]}), "messages[0].content");
    let unanswered = json!({"messages": [{"role": "tool", "content": ""}]});
    server.refuses(&unanswered, "messages[0].tool_call_id");
    Server::completions().refuses(&json!({"suffix": "end"}), "suffix");
}

#[test]
fn fields_that_ask_for_nothing_are_accepted() {
    let server = Server::chat("smollm2");
    let harmless = json!({
        "padding": "    ", "user": "u", "metadata": {"a": "b"}, "store": false, "tools": [],
        "modalities": ["text"], "tool_choice": "auto", "stop": [""], "best_of": 1, "novel": 1,
        "response_format": {"type": "text"}, "reasoning_effort": "none", "service_tier": "auto",
    });
    assert!(server.jobs(&harmless) == server.jobs(&json!({})));
    let padded = format!("\u{feff} {} \r\n  ", server.body(&json!({})));
    assert!(server.begin_raw(padded.as_bytes()).is_ok());
    let salt =
        |salt| server.begin(&json!({"cache_salt": salt})).unwrap().cache_salt().map(String::from);
    assert_eq!((salt("a"), salt("")), (Some("a".into()), None));
}

#[test]
fn only_the_served_model_exists() {
    let error = Server::chat("smollm2").begin(&json!({"model": "gpt-4o"})).err().unwrap();
    assert_eq!((&error["status"], &error["code"]), (&json!(404), &json!("model_not_found")));
}

const _: fn() = || {
    fn sent<T: Send>() {}
    fn shared<T: Send + Sync>() {}
    sent::<Exchange>();
    shared::<Model>();
};
