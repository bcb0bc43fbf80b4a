//! OpenAI's Responses.

use anchorite_api::Route;
use serde_json::{Value, json};

use crate::support::*;

fn server() -> Server {
    Server::at(Route::Responses, "qwen3")
}

fn tools() -> Value {
    json!({"tools": [with(&described_tide()["function"], json!({"type": "function"}))]})
}

#[test]
fn items_make_the_prompt_that_the_same_chat_makes() {
    let system = json!({"role": "system", "content": "Be brief."});
    let result = json!({"role": "tool", "tool_call_id": "a", "content": "4 m"});
    let chat = json!({"messages": [system, user("Tide?"), call("a", "{}"), result], "tools": [described_tide()]});
    let input = json!([
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Tide?"}]},
        {"type": "function_call", "call_id": "a", "name": "tide", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "4 m"},
    ]);
    let request = with(&tools(), json!({"instructions": "Be brief.", "input": input}));
    assert_eq!(server().prompt(&request), Server::chat("qwen3").prompt(&chat));
}

#[test]
fn a_reply_is_items_which_can_be_sent_back() {
    let response = server().say(&tools(), THINKS_AND_CALLS).0.remove(0);
    let [reasoning, message, call] = &response["output"].as_array().unwrap()[..] else {
        panic!("{response}")
    };
    assert_eq!(reasoning["content"][0]["text"].as_str().unwrap().trim(), "Hm.");
    assert_eq!(message["content"][0]["text"].as_str().unwrap().trim(), "One moment.");
    assert_eq!([&call["name"], &call["arguments"]], ["tide", "{\"port\": \"Cork\"}"]);
    assert_eq!(response["status"], "completed");
    assert!(response["usage"]["output_tokens_details"]["reasoning_tokens"].as_u64() > Some(0));

    let result =
        json!({"type": "function_call_output", "call_id": call["call_id"], "output": "4 m"});
    let prompt = server().prompt(&with(
        &tools(),
        json!({"input": [user("Tide?"), reasoning, message, call, result]}),
    ));
    assert!(prompt.contains(THINKS_AND_CALLS), "{prompt}");
}

#[test]
fn events_are_numbered_and_build_the_same_response() {
    let whole = server().say(&tools(), THINKS_AND_CALLS).0.remove(0);
    let events = server().say(&with(&tools(), json!({"stream": true})), THINKS_AND_CALLS).0;
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    assert_eq!(events.last().unwrap()["response"], whole);
    let mut names: Vec<_> =
        events.iter().map(|event| &event["type"].as_str().unwrap()["response.".len()..]).collect();
    names.dedup();
    assert_eq!(
        names.join(" "),
        "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed"
    );
    for item in whole["output"].as_array().unwrap() {
        let own = events.iter().filter(|event| event["item_id"] == item["id"]);
        let joined: String = own.filter_map(|event| event["delta"].as_str()).collect();
        assert_eq!(joined, *item.get("arguments").unwrap_or(&item["content"][0]["text"]));
    }
}

#[test]
fn a_reply_that_is_cut_short_is_incomplete() {
    let last = server()
        .say(&json!({"max_output_tokens": 2, "stream": true}), "Seine, Nile, Elbe")
        .0
        .pop()
        .unwrap();
    let response = &last["response"];
    assert_eq!(
        [
            &last["type"],
            &response["incomplete_details"]["reason"],
            &response["output"][0]["status"]
        ],
        ["response.incomplete", "max_output_tokens", "incomplete"]
    );
}

#[test]
fn a_format_is_enforced() {
    let request = json!({"text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "boolean"}}}});
    assert!(server().permits(&request, "true") && !server().permits(&request, "1"));
}

#[test]
fn what_needs_stored_state_says_what_to_send() {
    for (fields, param, advice) in [
        (
            json!({"previous_response_id": "resp_1"}),
            "previous_response_id",
            "whole conversation in `input`",
        ),
        (json!({"conversation": "c"}), "conversation", "whole conversation in `input`"),
        (
            json!({"input": [{"type": "item_reference", "id": "msg_1"}]}),
            "input[0]",
            "send the item itself",
        ),
        (json!({"tools": [{"type": "web_search"}]}), "tools[0].type", "function"),
    ] {
        let error = server().refuses(&fields, param);
        assert!(error["message"].as_str().unwrap().contains(advice), "{error}");
    }
    assert_eq!(
        server().say(&json!({"store": true, "previous_response_id": null}), "a").0[0]["store"],
        false
    );
}
