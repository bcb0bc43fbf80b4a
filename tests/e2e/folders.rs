//! A model's folder means what it means to transformers, or else it is refused.

use std::fs;

use anchorite_loader::testing::{random_model, tiny_config, tiny_experts_config, write_folder};
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn case_tied_config_own_head() {
    let (mut rig, tied) =
        (Rig::prepare(Plan::default()), with(tiny_config(), json!({"tie_word_embeddings": true})));
    let mut own_head = random_model(&tiny_config(), 1, "BF16", 1);
    own_head[0].1 = tied.to_string().into();
    rig.add_model("own-head", &own_head);
    rig.add_model("no-head", &random_model(&tied, 1, "BF16", 1));
    rig.start();
    let client = rig.client(0);
    let answer = async |model| {
        ask(&client, &with(prompt("hi", 4), json!({"model": model}))).await["choices"].take()
    };
    assert_eq!(answer("own-head").await, answer("tiny").await);
    assert_ne!(answer("no-head").await, answer("tiny").await);
}

#[tokio::test]
async fn a_file_enters_the_digest_only_if_it_changes_an_answer() {
    let mut rig = Rig::prepare(Plan::default());
    let digest_with = |name: &str, content: &str| {
        write_folder(rig.path("tiny"), &vec![(name.into(), content.into())]).unwrap();
        anchorite(rig.folder.path(), "digest tiny")
    };
    let plain = digest_with("README.md", "A model.").stdout;
    assert_eq!(
        digest_with("special_tokens_map.json", r#"{"eos_token": "<|im_end|>"}"#).stdout,
        plain
    );
    let template = "{{ tools | length }} in <tool_call> blocks: {{ messages[0].content }}";
    let for_tools = digest_with("additional_chat_templates/tool_use.jinja", template);
    assert!(for_tools.status.success() && for_tools.stdout != plain);
    assert!(text(&digest_with("adapter_config.json", "{}").stderr).contains("adapter"));

    fs::remove_file(rig.path("tiny/adapter_config.json")).unwrap();
    rig.start();
    let tools = json!({"tools": [{"type": "function", "function": {"name": "tide"}}]});
    let reply =
        ask(&rig.client(0), &with(prompt("hi", 1), with(tools, json!({"ignore_eos": false}))))
            .await;
    assert_eq!(reply["usage"]["prompt_tokens"], "1 in <tool_call> blocks: hi".len());
}

#[tokio::test]
async fn bf16_inputs_change_the_last_digits_only_if_switched_on_and_then_change_the_digest() {
    let (mut rig, files) =
        (Rig::prepare(Plan::default()), random_model(&tiny_experts_config(), 1, "BF16", 1));
    rig.add_model("usual", &files);
    rig.add_model("rounding", &files);
    rig.plan.settings += "precision = 'bf16'\nbf16_inputs = true\n";
    rig.start();
    let client = rig.client(0);
    let logprob = async |model| {
        let request =
            with(prompt("hi", 1), json!({"model": model, "temperature": 0, "logprobs": true}));
        ask(&client, &request).await["choices"][0]["logprobs"]["content"][0]["logprob"]
            .as_f64()
            .unwrap()
    };
    let difference = (logprob("usual").await - logprob("rounding").await).abs();
    assert!(0.0 < difference && difference < 0.1, "{difference}");

    let digest = |arguments| anchorite(rig.folder.path(), &format!("digest {arguments}"));
    let [off, on] = ["rounding", "rounding --bf16-inputs"].map(|it| text(&digest(it).stdout));
    let policy = fs::read_to_string(rig.path("policy.toml")).unwrap();
    assert!(off != on && on.len() > 64 && policy.contains(on.trim()));
    let refusal = text(&digest("usual --bf16-inputs --precision q8").stderr);
    assert!(
        refusal.contains("bf16_inputs is only for a chat model in the precision bf16"),
        "{refusal}"
    );
}

#[tokio::test]
async fn sampling_defaults_apply_only_if_switched_on_and_then_change_the_digest() {
    let (mut rig, mut files) =
        (Rig::prepare(Plan::default()), random_model(&tiny_experts_config(), 1, "BF16", 1));
    files.push(("generation_config.json".into(), br#"{"temperature": 0.7, "top_k": 1}"#.into()));
    rig.add_model("usual", &files);
    rig.add_model("own", &files);
    rig.plan.settings += "sampling_defaults = true\n";
    rig.start();
    let client = rig.client(0);
    let answer = async |model, temperature: Option<u8>| {
        let request =
            with(prompt("hi", 12), json!({"model": model, "temperature": temperature, "seed": 1}));
        ask(&client, &request).await["choices"].take()
    };
    let greedy = answer("usual", Some(0)).await;
    assert_eq!(answer("own", None).await, greedy);
    assert_ne!(answer("usual", None).await, greedy);

    let digest = |arguments| anchorite(rig.folder.path(), &format!("digest {arguments}"));
    let [off, on] = ["own", "own --sampling-defaults"].map(|it| text(&digest(it).stdout));
    let policy = fs::read_to_string(rig.path("policy.toml")).unwrap();
    assert!(
        off != on && on.len() > 64 && policy.contains(off.trim()) && policy.contains(on.trim())
    );
    assert!(text(&digest("tiny --sampling-defaults").stderr).contains("no sampling defaults"));
    fs::write(rig.path("own/generation_config.json"), r#"{"temperature": 9}"#).unwrap();
    assert!(
        text(&digest("own --sampling-defaults").stderr).contains("temperature is outside 0 to 2")
    );
}
