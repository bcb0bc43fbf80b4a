//! Anthropic's Messages.

use anchorite_api::{Exchange, Route, error_body};
use serde_json::{Value, json};

use crate::support::*;

fn server() -> Server {
    Server::at(Route::Messages, "qwen3")
}

fn thinking_with_tools() -> Value {
    let tool = json!({"name": "tide", "description": "High water", "input_schema": tide()["function"]["parameters"]});
    json!({"tools": [tool], "thinking": {"type": "enabled", "budget_tokens": 1024}})
}

#[test]
fn blocks_make_the_prompt_that_the_same_chat_makes() {
    let system = json!({"role": "system", "content": "Be brief."});
    let result = json!({"role": "tool", "tool_call_id": "a", "content": "4 m"});
    let chat = json!({"messages": [system, user("Tide?"), call("a", "{}"), result], "tools": [described_tide()]});
    let messages = json!([
        user(json!([{"type": "text", "text": "Tide?", "cache_control": {"type": "ephemeral"}}])),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "tide", "input": {}}]},
        user(json!([{"type": "tool_result", "tool_use_id": "a", "content": "4 m"}])),
    ]);
    let request =
        with(&thinking_with_tools(), json!({"system": "Be brief.", "messages": messages}));
    assert_eq!(server().prompt(&request), Server::chat("qwen3").prompt(&chat));
}

#[test]
fn events_build_the_blocks_of_the_whole_reply() {
    let whole = server().say(&thinking_with_tools(), THINKS_AND_CALLS).0.remove(0);
    let blocks = whole["content"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(blocks.iter().map(|block| &block["type"])),
        ["thinking", "text", "tool_use"]
    );
    assert_eq!(
        (&blocks[2]["input"], &whole["stop_reason"]),
        (&json!({"port": "Cork"}), &json!("tool_use"))
    );

    let events =
        server().say(&with(&thinking_with_tools(), json!({"stream": true})), THINKS_AND_CALLS).0;
    let mut names: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    names.dedup();
    let block = "content_block_start content_block_delta content_block_stop ";
    assert_eq!(names.join(" "), format!("message_start {}message_delta", block.repeat(3)));
    let joined = |index: usize, key: &str| -> String {
        events
            .iter()
            .filter(|event| event["index"] == index)
            .filter_map(|event| event["delta"][key].as_str())
            .collect()
    };
    assert_eq!(
        [joined(0, "thinking"), joined(1, "text")].map(Value::from),
        [blocks[0]["thinking"].clone(), blocks[1]["text"].clone()]
    );
    assert_eq!(joined(2, "partial_json"), "{\"port\": \"Cork\"}");
    assert_eq!(events.last().unwrap()["usage"], whole["usage"]);
}

#[test]
fn each_ending_has_its_reason() {
    for (fields, reason, stop) in [
        (json!({}), "end_turn", json!(null)),
        (json!({"max_tokens": 1}), "max_tokens", json!(null)),
        (json!({"stop_sequences": ["?", "Nile"]}), "stop_sequence", json!("Nile")),
    ] {
        let reply = server().say(&fields, "Seine, Nile, Elbe").0.remove(0);
        assert_eq!((&reply["stop_reason"], &reply["stop_sequence"]), (&json!(reason), &stop));
    }
}

#[test]
fn a_last_message_of_the_assistant_is_continued() {
    let begun = json!({"role": "assistant", "content": "The Seine,"});
    for template in ["qwen3", "smollm2", "like_llama3"] {
        let prompt = Server::at(Route::Messages, template)
            .prompt(&json!({"messages": [user("Rivers?"), begun]}));
        assert!(prompt.ends_with("The Seine,"), "{prompt}");
    }
}

#[test]
fn a_format_is_enforced() {
    let request = json!({"output_config": {"format": {"type": "json_schema", "schema": {"type": "boolean"}}}});
    assert!(server().permits(&request, "true") && !server().permits(&request, "1"));
}

#[test]
fn an_error_has_anthropics_shape() {
    let body = json!({"messages": [user("a")]}).to_string();
    let error =
        Exchange::begin(&server().model, Route::Messages, body.as_bytes(), CONTEXT).err().unwrap();
    let body: Value = serde_json::from_str(&error_body("/v1/messages", &error)).unwrap();
    assert_eq!([&body["type"], &body["error"]["type"]], ["error", "invalid_request_error"]);
    assert!(body["error"]["message"].as_str().unwrap().contains("max_tokens"));
    let image = user(json!([{"type": "image", "source": {}}]));
    server().refuses(&json!({"messages": [image]}), "messages[0].content[0].type");
}
