use anchorite_api::Route;
use anchorite_api::limits::*;
use serde_json::{Value, json};

use crate::support::*;

fn roomy(template_name: &str) -> Server {
    let mut text = model_metadata("bytes", Some(template(template_name)));
    text.context_tokens = 131_072;
    Server::new(&text, Route::Chat)
}

#[test]
fn each_limit_admits_its_number_and_refuses_one_more() {
    let server = roomy("qwen3");
    let check = |limit: usize, param: &str, request: &dyn Fn(usize) -> Value| {
        assert_eq!(server.begin(&request(limit)).err(), None, "{param}");
        server.refuses(&request(limit + 1), param);
    };
    let tools =
        |count| (0..count).map(|i| tool(&format!("t{i}"), ok_parameters())).collect::<Value>();
    let nested = |depth| (1..depth).fold(json!(0), |inner, _| json!([inner]));
    // "01" and "001" are one token, so a small vocabulary is enough.
    let biases = |count| (1..=count).map(|i| ("0".repeat(i), 1)).collect::<Value>();
    check(MAX_MESSAGES, "messages", &|n| json!({"messages": vec![user("a"); n]}));
    check(MAX_TOOLS, "tools", &|n| json!({"tools": tools(n)}));
    check(
        MAX_NAME_BYTES,
        "tools[0].function.name",
        &|n| json!({"tools": [tool(&"a".repeat(n), json!({}))]}),
    );
    check(MAX_STOPS, "stop", &|n| json!({"stop": vec!["a"; n]}));
    check(MAX_STOP_BYTES, "stop", &|n| json!({"stop": "a".repeat(n)}));
    check(MAX_LOGIT_BIASES, "logit_bias", &|n| json!({"logit_bias": biases(n)}));
    check(MAX_SALT_BYTES, "cache_salt", &|n| json!({"cache_salt": "a".repeat(n)}));
    check(MAX_CHOICES, "n", &|n| json!({"n": n}));
    check(MAX_NESTING, "body", &|n| json!({"metadata": nested(n)}));
    check(MAX_SCHEMA_VALUES, "response_format", &|n| format(json!({"examples": vec![0; n - 2]})));
    let properties = |count| (0..count).map(|i| (format!("^p{i}$"), true)).collect::<Value>();
    check(MAX_PROPERTIES, "response_format", &|n| format(json!({"properties": properties(n)})));
    check(MAX_PATTERN_PROPERTIES, "response_format", &|n| {
        format(json!({"patternProperties": properties(n)}))
    });
    check(MAX_PATTERNS, "response_format", &|n| {
        format(json!({"anyOf": vec![json!({"pattern": "a"}); n]}))
    });
    check(MAX_PATTERN_BYTES, "response_format", &|n| {
        format(json!({"pattern": format!("^{}", "a".repeat(n - 1))}))
    });
    check(MAX_SCHEMA_COUNT, "response_format", &|n| {
        format(json!({"type": "string", "minLength": n}))
    });
}

fn ok_parameters() -> Value {
    json!({"properties": {"a": {"type": "string"}, "b": {"type": "array", "items": {"type": "number"}}}})
}

#[test]
fn a_body_is_bounded_in_bytes_and_in_values() {
    let server = Server::chat("qwen3");
    let mut body = server.body(&json!({})).to_string().into_bytes();
    body.resize(MAX_BODY_BYTES, b' ');
    assert!(server.begin_raw(&body).is_ok());
    body.push(b' ');
    assert_eq!(server.begin_raw(&body).err().unwrap()["status"], 413);
    assert_eq!(server.begin_raw(&[b'['; 100_000]).err().unwrap()["code"], "limit_exceeded");
    server.refuses(&json!({"metadata": vec![0; MAX_VALUES]}), "body");
    assert!(server.begin(&json!({"padding": "[{,\\\"".repeat(MAX_VALUES)})).is_ok());

    // Arguments are JSON inside a string, and count too.
    let half = call("a", &json!(vec![0; MAX_VALUES / 2]).to_string());
    server.refuses(
        &json!({"messages": [half, half]}),
        "messages[1].tool_calls[0].function.arguments",
    );
    let deep = call("a", &"[".repeat(MAX_NESTING + 1));
    server.refuses(&json!({"messages": [deep]}), "messages[0].tool_calls[0].function.arguments");
}

#[test]
fn choices_cannot_multiply_memory_without_bound() {
    let server = roomy("smollm2");
    let scored = json!({"logprobs": true, "top_logprobs": 20, "n": 8});
    server.refuses(&scored, "n");
    assert!(server.begin(&with(&scored, json!({"max_tokens": 4096}))).is_ok());
    Server::completions().refuses(&json!({"prompt": ["a", "b"], "n": 65}), "n");
}

#[test]
fn the_deepest_schema_fits_a_small_stack() {
    let chain = |links: usize| {
        let link = |i| (format!("d{i}"), json!({"$ref": format!("#/$defs/d{}", i + 1)}));
        let mut definitions: Value = (0..links).map(link).collect();
        definitions[format!("d{links}")] = json!({"type": "null"});
        format(json!({"$defs": definitions, "$ref": "#/$defs/d0"}))
    };
    let check = move || {
        let server = Server::chat("smollm2");
        assert_eq!(server.begin(&chain(MAX_SCHEMA_NESTING - 4)).err(), None);
        server.refuses(&chain(MAX_SCHEMA_NESTING - 3), "response_format");
    };
    std::thread::Builder::new().stack_size(2 << 20).spawn(check).unwrap().join().unwrap();
}
