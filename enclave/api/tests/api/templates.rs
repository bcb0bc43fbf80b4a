//! A template and a tokenizer mean what they mean to transformers.

use anchorite_api::Route;
use anchorite_wire::model::ModelMetadata;
use serde_json::{Value, json};

use crate::support::*;

const TURNS: &str = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}";

fn with_template(source: &str) -> Server {
    Server::new(&model_metadata("bytes", Some(source.into())), Route::Chat)
}

#[track_caller]
fn assert_renders(cases: &[(&str, &str)]) {
    for (expression, expected) in cases {
        let prompt = with_template(&format!("{TURNS}={{{{ {expression} }}}}")).prompt(&json!({}));
        assert_eq!(prompt.split_once("\n=").unwrap().1, *expected, "{expression}");
    }
}

#[test]
fn case_template_none_iterable() {
    assert_renders(&[
        ("tools is iterable", "False"),
        ("tools is none and documents is none", "True"),
        ("[none is sequence, none is mapping, 1 is iterable]", "[False, False, False]"),
        ("['a' is iterable, 'a' is sequence, {} is sequence]", "[True, True, True]"),
    ]);
}

#[test]
fn case_template_prints_dict() {
    assert_renders(&[
        ("{'b': none, 'a': [true, 1.0, 'x']}", "{'b': None, 'a': [True, 1.0, 'x']}"),
        (r#"["it's", 'a "b"', 'x\ny', 'é']"#, r#"["it's", 'a "b"', 'x\ny', 'é']"#),
        ("{'a': false} | string", "{'a': False}"),
        ("'' ~ messages[0] ~ true", "{'role': 'user', 'content': 'Name three rivers.'}True"),
        (
            "[none, messages[0]] | join('|')",
            "None|{'role': 'user', 'content': 'Name three rivers.'}",
        ),
        ("{'b': 'é<', 'a': none} | tojson", r#"{"b": "é<", "a": null}"#),
    ]);
}

#[test]
fn case_additional_chat_templates() {
    let for_tools = format!("{{{{ tools | tojson }}}} go in <tool_call> blocks. {TURNS}");
    let in_file = ModelMetadata {
        tool_template: Some(for_tools.clone()),
        ..model_metadata("bytes", Some(TURNS.into()))
    };
    let named = json!([{"name": "tool_use", "template": for_tools}, {"name": "default", "template": TURNS}]);
    let config = json!({"eos_token": "</s>", "chat_template": named}).to_string().into();
    let in_config =
        ModelMetadata { tokenizer_config_json: config, ..model_metadata("bytes", None) };
    for metadata in [in_file, in_config] {
        let server = Server::new(&metadata, Route::Chat);
        assert_eq!(server.prompt(&json!({})), "user: Name three rivers.\n");
        let prompt = server.prompt(&json!({"tools": [tide()]}));
        assert!(
            prompt.starts_with("[{\"type\": \"function\"")
                && prompt.ends_with("blocks. user: Name three rivers.\n"),
            "{prompt}"
        );
    }
}

#[test]
fn case_tools_without_system_role() {
    let refuses =
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}";
    let drops = "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}";
    for rule in [refuses, drops] {
        let prompt = with_template(&format!("{rule}{TURNS}")).prompt(&json!({"tools": [tide()]}));
        assert!(
            prompt.starts_with("user: ")
                && prompt.contains("Function tide")
                && prompt.ends_with("Name three rivers.\n"),
            "{prompt}"
        );
    }
}

#[test]
fn case_pad_token_beyond_vocabulary() {
    let mut tokenizer = read_json(&data("tokenizer_bytes.json"));
    let (known, added) = (
        tokenizers::Tokenizer::from_bytes(tokenizer.to_string()).unwrap(),
        &mut tokenizer["added_tokens"],
    );
    let (rows, like) = (known.get_vocab_size(true) as u32, added[0].clone());
    added.as_array_mut().unwrap().push(with(&like, json!({"id": rows, "content": "<pad>"})));
    let metadata = ModelMetadata {
        tokenizer_json: tokenizer.to_string().into(),
        vocab_size: rows,
        ..model_metadata("bytes", Some(TURNS.into()))
    };
    for (route, fields) in [
        (Route::Chat, json!({"messages": [user("a <pad>")]})),
        (Route::Completions, json!({"prompt": "a <pad>"})),
    ] {
        let server = Server::new(&metadata, route);
        let prompt = server.job(&fields).prompt;
        assert!(
            server.decode(&prompt).contains("a <pad>") && prompt.iter().all(|&token| token < rows)
        );
    }
    Server::new(&metadata, Route::Completions).refuses(&json!({"prompt": [rows]}), "prompt[0]");
}

#[test]
fn case_reasoning_effort() {
    let server =
        with_template(&format!("{TURNS}{{{{ enable_thinking }}}} {{{{ reasoning_effort }}}}"));
    for effort in ["minimal", "low", "medium", "high", "xhigh"] {
        let request = json!({"reasoning_effort": effort});
        assert!(server.prompt(&request).ends_with(&format!("True {effort}")));
        with_template(TURNS).refuses(&request, "reasoning_effort");
    }
    assert!(server.prompt(&json!({"reasoning_effort": "none"})).contains("False"));
}

#[test]
fn case_lone_surrogate() {
    let server = with_template(TURNS);
    for (escaped, text) in [
        (r"cut \ud83d", "cut \u{fffd}"),
        (r"\uDE00 on", "\u{fffd} on"),
        (r"\ud83d\ud83d\ude00", "\u{fffd}😀"),
        (r"\ud83d\n", "\u{fffd}\n"),
        (r"\\ud83d", r"\ud83d"),
    ] {
        let body = format!(r#"{{"messages": [{{"role": "user", "content": "{escaped}"}}]}}"#);
        let prompt = server.begin_raw(body.as_bytes()).unwrap().take_jobs().remove(0).prompt;
        assert_eq!(Value::from(server.decode(&prompt)), format!("user: {text}\n"));
    }
}
