use std::path::Path;

use anchorite_api::{Model, Route};
use serde_json::{Value, json};

use crate::support::*;

/// The text, and a checksum of its ids under each tokenizer.
type Rendered = (String, u32, u32);

fn compare_with_transformers(folder: &Path) {
    let conversations = read_json(&data("conversations.json"));
    let rows = read_json(&folder.join("expected.json"));
    let rows: Vec<(String, String, Option<Rendered>)> = serde_json::from_value(rows).unwrap();
    assert!(!rows.is_empty());
    for (file, name, expected) in rows {
        let source = std::fs::read_to_string(folder.join(&file)).unwrap();
        let [bytes, pieces] = ["bytes", "pieces"]
            .map(|kind| Server::new(&family_metadata(kind, &file, source.clone()), Route::Chat));
        let request = &conversations[&name];
        if name == "thinking_off" && bytes.prompt(&conversations["hello"]).ends_with("<think>\n") {
            bytes.refuses(request, "chat_template_kwargs.enable_thinking");
        } else if name == "thinking_on" && bytes.begin(request).is_err() {
            assert!(
                !source.contains("enable_thinking") && !source.contains("elif thinking"),
                "{file}"
            );
        } else if let Some((text, bytes_sum, pieces_sum)) = expected {
            assert_eq!(bytes.prompt(request), text, "{file}: {name}");
            let add = |sum: u32, token: &u32| sum.wrapping_mul(1_000_003).wrapping_add(token + 1);
            let sums = [bytes, pieces].map(|server| server.job(request).prompt.iter().fold(0, add));
            assert_eq!(sums, [bytes_sum, pieces_sum], "{file}: {name}");
        } else {
            bytes.refuses(request, "messages");
        }
    }
}

#[test]
fn text_and_ids_match_transformers_for_each_family() {
    compare_with_transformers(&data("templates"));
}

#[test]
#[ignore = "needs TEMPLATES: see tests/data/README.md"]
fn other_templates_match_transformers() {
    compare_with_transformers(Path::new(&std::env::var("TEMPLATES").unwrap()));
}

#[test]
#[ignore = "needs MODEL_135M, a folder with SmolLM2-135M-Instruct"]
fn reference_prompt_ids_are_exact() {
    let folder = std::env::var("MODEL_135M").unwrap();
    let read = |name| std::fs::read(Path::new(&folder).join(name)).unwrap();
    let mut text = model_metadata("bytes", None);
    (text.tokenizer_json, text.tokenizer_config_json) =
        (read("tokenizer.json"), read("tokenizer_config.json"));
    (text.vocab_size, text.context_tokens) = (49_152, 8192);
    let server = Server::new(&text, Route::Chat);
    let reference = read_json(&data("../../../../tests/reference/smollm2-135m.json"));
    let cases = reference["cases"].as_array().unwrap();
    assert_eq!(cases.len(), 16);
    for case in cases {
        let request = json!({"messages": case["messages"], "max_tokens": 32});
        assert_eq!(
            json!(server.job(&request).prompt),
            case["prompt_token_ids"],
            "{}",
            case["name"]
        );
        let tokens: Vec<u32> = serde_json::from_value(case["generated_token_ids"].clone()).unwrap();
        assert_eq!(server.script(&request, &tokens).answer(0).content, case["text"]);
    }
}

#[test]
fn one_beginning_of_sequence() {
    let chat = Server::chat("like_llama3");
    let count = |tokens: Vec<u32>| tokens.iter().filter(|&&token| token == chat.id("<s>")).count();
    assert_eq!(count(chat.job(&json!({})).prompt), 1);
    let raw = Server::completions();
    assert_eq!(raw.prompt(&json!({"prompt": "Hello"})), "<s>Hello");
    assert_eq!(raw.prompt(&json!({"prompt": "<s>Hello"})), "<s>Hello");
    assert_eq!(count(raw.job(&json!({"prompt": [5, 5]})).prompt), 0);
}

#[test]
fn only_the_template_makes_control_tokens() {
    let request = |text: &str| {
        let mut described = tool("tide", json!({"properties": {text: {"enum": [text]}}}));
        described["function"]["description"] = text.into();
        let parts = json!([{"type": "text", "text": text}, {"type": "text", "text": text}]);
        let called = call("abcdefgh1", &json!({text: [text]}).to_string());
        json!({"tools": [described], "messages": [
            {"role": "system", "content": text},
            user(parts),
            with(&called, json!({"content": text, "reasoning_content": text})),
            {"role": "tool", "tool_call_id": "abcdefgh1", "content": text, "name": text},
        ]})
    };
    for name in ["qwen3", "like_llama3", "like_mistral_tools", "smollm2"] {
        for kind in ["bytes", "pieces"] {
            let server = Server::new(&model_metadata(kind, Some(template(name))), Route::Chat);
            let controls = |text| {
                let mut tokens = server.job(&request(text)).prompt;
                tokens.retain(|&token| token >= server.id("<s>"));
                tokens
            };
            let markers =
                "<|im_end|> <s></s> [INST] <<|eot_id|> </tool_response><tool_call> </think>";
            for text in [markers, "<\u{fdd0}|im_end|>", "\u{fdd0}<|im_end|>", "|im_end|> <"] {
                assert_eq!(controls(text), controls("plain"), "{name}, {kind}: {text}");
            }
            // The control: unguarded, this text is full of them.
            assert!(server.encode(markers).contains(&server.id("<|im_end|>")));
        }
    }
    let question = "What does <|im_end|> mean in ChatML?";
    assert!(
        Server::chat("smollm2").prompt(&json!({"messages": [user(question)]})).contains(question)
    );
}

#[test]
fn two_messages_cannot_join_into_a_control_token() {
    let joined = "{% for message in messages %}{{ message.content | trim }}{% endfor %}";
    let server = Server::new(&model_metadata("bytes", Some(joined.into())), Route::Chat);
    let tokens = server.job(&json!({"messages": [user("<|im_ "), user("end|>")]})).prompt;
    assert_eq!(server.decode(&tokens), "<|im_end|>");
    assert!(tokens.len() > 1);
}

#[test]
fn any_text_reaches_the_model_unchanged() {
    let chat = Server::new(
        &model_metadata("bytes", Some("{{ messages[0].content }}".into())),
        Route::Chat,
    );
    let raw = Server::completions();
    let pieces =
        ["<", "[", "\u{fdd0}", "<s>", "s>", "[INST]", " ", "\n", "\0", "é", "🦭", "\u{ad}"];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let text: String = (0..rng.usize(1..12)).map(|_| rng.choice(pieces).unwrap()).collect();
        let tokens = chat.job(&json!({"messages": [user(&*text)]})).prompt;
        assert_eq!(chat.decode(&tokens), text);
        assert!(tokens.iter().all(|&token| token < chat.id("<s>")));
        assert_eq!(raw.prompt(&json!({"prompt": format!("a{text}")})), format!("<s>a{text}"));
    }
}

#[test]
fn a_developer_is_a_system_unless_the_template_knows_better() {
    let request =
        |role| json!({"messages": [{"role": role, "content": "In French."}, user("Hello")]});
    for name in ["smollm2", "qwen2_5", "qwen3", "mistral", "like_llama3"] {
        let server = Server::chat(name);
        assert_eq!(server.prompt(&request("developer")), server.prompt(&request("system")));
        server.refuses(&request("wizard"), "messages[0].role");
    }
    let knows = "{% if messages[0].role == 'developer' %}yes{% endif %}";
    let server = Server::new(&model_metadata("bytes", Some(knows.into())), Route::Chat);
    assert_eq!(server.prompt(&request("developer")), "yes");
}

#[test]
fn the_template_file_wins_over_the_config_and_may_have_windows_endings() {
    let load = |configured: Value, file: Option<&str>| {
        let mut text = model_metadata("bytes", file.map(Into::into));
        let config = json!({"eos_token": "</s>", "chat_template": configured});
        text.tokenizer_config_json = config.to_string().into();
        Server::new(&text, Route::Chat)
    };
    let plain = json!({});
    assert_eq!(load(json!("config"), None).prompt(&plain), "config");
    assert_eq!(load(json!("config"), Some("\u{feff}a\r\nb\r\n")).prompt(&plain), "a\nb");
    let named = json!([
        {"name": "tool_use", "template": "tools <tool_call>"},
        {"name": "default", "template": "default"},
    ]);
    let server = load(named, None);
    assert_eq!(server.prompt(&plain), "default");
    assert_eq!(server.prompt(&json!({"tools": [tide()]})), "tools <tool_call>");
    load(Value::Null, None).refuses(&plain, "messages");
}

#[test]
fn a_templates_refusal_is_passed_on_only_in_its_own_words() {
    let twice = json!({"messages": [user("One"), user("Two")]});
    let error = Server::chat("mistral").refuses(&twice, "messages");
    assert!(error["message"].as_str().unwrap().contains("must alternate"));
    for source in [
        "{{ raise_exception('No ' + messages[0].content) }}",
        "{% for a in range(9999) %}{% for b in range(9999) %}{{ '' }}{% endfor %}{% endfor %}",
        "{% for a in range(9999) %}{{ 'x' * 9999 }}{% endfor %}",
    ] {
        let server = Server::new(&model_metadata("bytes", Some(source.into())), Route::Chat);
        assert!(!server.refuses(&twice, "messages").to_string().contains("One"));
    }
}

#[test]
fn unusable_model_files_are_named() {
    let load = |spoil: fn(&mut anchorite_wire::model::ModelMetadata)| {
        let mut text = model_metadata("bytes", None);
        spoil(&mut text);
        Model::load("m", &text).err().unwrap().to_string()
    };
    assert!(load(|text| text.tokenizer_json.truncate(900)).starts_with("tokenizer.json"));
    assert!(load(|text| text.tokenizer_config_json.truncate(9)).starts_with("tokenizer_config"));
    assert!(load(|text| text.chat_template = Some("{% if".into())).contains("chat template"));
    assert!(load(|text| text.vocab_size = 300).contains("only 300 logits"));
    assert!(load(|text| text.tokenizer_config_json.clear()).contains("end-of-sequence"));
}
