use anchorite_api::Route;
use serde_json::{Value, json};

use crate::support::*;

const BREST: &str = r#"{"port": "Brest"}"#;
/// Full of what a careless reader takes for the end of a call.
const AWKWARD: &str = r#"{"port": "}}\" </tool_call> \\ 🦭 \", \"arguments\": ]"}"#;

fn tagged(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

fn tools() -> Value {
    json!({"tools": [tide(), {"type": "function", "function": {"name": "time"}}]})
}

#[test]
fn several_calls_have_their_own_indices_and_ids() {
    let said = [tagged("tide", BREST), tagged("tide", AWKWARD), tagged("time", "{}")].join("\n");
    for name in ["qwen2_5", "qwen3", "smollm2"] {
        let answer = Server::chat(name).answer(&tools(), &said);
        assert_eq!(answer.calls(), [("tide", BREST), ("tide", AWKWARD), ("time", "{}")]);
        assert_eq!(answer.text(), ("", "tool_calls"));
    }
    let reply = Server::chat("qwen3").say(&with(&tools(), json!({"n": 2})), &said);
    let calls = (0..2).flat_map(|choice| reply.answer(choice).calls);
    assert_eq!(calls.map(|[id, ..]| id).collect::<std::collections::HashSet<_>>().len(), 6);
    assert_eq!(reply.0[0]["choices"][0]["message"]["content"], Value::Null);
}

#[test]
fn arguments_stream_as_they_come() {
    let request = with(&tools(), json!({"stream": true}));
    let reply = Server::chat("qwen3").say(&request, &tagged("tide", BREST));
    let calls: Vec<_> =
        reply.choices(0).filter_map(|one| one["delta"]["tool_calls"].get(0)).collect();
    assert!(calls.len() > 3 && calls.iter().all(|call| call["index"] == 0));
    assert_eq!(calls[0]["type"], "function");
}

#[test]
fn text_may_stand_alone_or_before_a_call() {
    let server = Server::chat("qwen3");
    for text in ["", "1 < 2 \n", " <tool_cal", "a <tool_ call> </tool_call>", "{\"name\": \"x\"}"] {
        assert_eq!(server.answer(&tools(), text).text(), (text, "stop"));
    }
    let answer = server.answer(&tools(), &format!("Let me <see>.\n\n{}", tagged("tide", BREST)));
    assert_eq!((answer.text(), answer.calls.len()), (("Let me <see>.", "tool_calls"), 1));

    let answer = server.answer(&tools(), &format!("{}\n\n", tagged("tide", BREST)));
    assert_eq!((answer.text(), answer.calls.len()), (("", "tool_calls"), 1));

    let mused = format!("<think>A <tool_call> then.</think>\n\n{}", tagged("time", "{}"));
    for choice in ["auto", "required"] {
        let answer = server.answer(&with(&tools(), json!({"tool_choice": choice})), &mused);
        assert_eq!(
            (&*answer.reasoning, answer.calls()),
            ("A <tool_call> then.", vec![("time", "{}")])
        );
    }
}

#[test]
fn a_call_is_held_to_its_tool() {
    let server = Server::chat("qwen2_5");
    let (one, other) = (tagged("tide", BREST), tagged("time", "{}"));
    let both = format!("{one}\n{other}");
    let permits = |fields, text: &str| server.permits(&with(&tools(), fields), text);
    for wrong in [tagged("wind", "{}"), tagged("tide", r#"{"port": 1}"#), tagged("time", BREST)] {
        assert!(!permits(json!({}), &wrong), "{wrong}");
    }
    assert!(!permits(json!({}), "<tool_call>"));
    let required = json!({"tool_choice": "required"});
    assert!(permits(required.clone(), &both) && !permits(required.clone(), "No."));
    assert!(!permits(required, ""));
    let named = json!({"tool_choice": {"type": "function", "function": {"name": "tide"}}});
    assert!(permits(named.clone(), &one));
    assert!(!permits(named.clone(), &other) && !permits(named, &format!("{one}\n{one}")));
    let single = json!({"parallel_tool_calls": false});
    assert!(permits(single.clone(), &one) && !permits(single, &both));

    let none = with(&tools(), json!({"tool_choice": "none"}));
    assert!(server.job(&none) == server.job(&json!({})));
}

#[test]
fn llama_calls_are_a_whole_answer() {
    let server = Server::chat("like_llama3");
    let call = format!("{{\"name\": \"tide\", \"parameters\": {AWKWARD}}}");
    for lead in ["", "<|python_tag|>", "\n\n"] {
        assert_eq!(server.answer(&tools(), &format!("{lead}{call}")).calls(), [("tide", AWKWARD)]);
    }
    for text in [format!("Like {call}"), format!("\n\n\n{call}"), "{\"a\": 1}".into(), "{".into()] {
        assert_eq!(server.answer(&tools(), &text).text(), (&*text, "stop"));
    }
}

#[test]
fn mistral_calls_are_a_list() {
    let calls = format!(
        "[{{\"name\": \"tide\", \"arguments\": {AWKWARD}}}, {{\"name\": \"time\", \"arguments\": {{}}}}]"
    );
    let expected = [("tide", AWKWARD), ("time", "{}")];
    let answer =
        Server::chat("like_mistral_tools").answer(&tools(), &format!("[TOOL_CALLS]{calls}"));
    assert_eq!(answer.calls(), expected);
    let pieces =
        Server::new(&model_metadata("pieces", Some(template("like_mistral_tools"))), Route::Chat);
    let reply = pieces.say(&tools(), &format!("[TOOL_CALLS] {calls}"));
    assert_eq!(reply.answer(0).calls(), expected);
}

#[test]
fn beside_a_format_the_answer_is_a_call_or_json() {
    let request = with(&tools(), json!({"response_format": {"type": "json_object"}}));
    let server = Server::chat("qwen3");
    assert_eq!(server.answer(&request, &tagged("time", "{}")).calls(), [("time", "{}")]);
    let json = r#"{"name": "<tool_call>"}"#;
    assert_eq!(server.answer(&request, json).text(), (json, "stop"));
    assert!(!server.permits(&request, "Words."));
    assert_eq!(Server::chat("like_llama3").answer(&request, json).text(), (json, "stop"));
}

#[test]
fn a_call_cut_short_ends_with_length_and_can_be_replayed() {
    let server = Server::chat("qwen3");
    let said = tagged("tide", BREST);
    let limit = server.encode(said.split("Brest").next().unwrap()).len();
    let answer = server.answer(&with(&tools(), json!({"max_tokens": limit})), &said);
    assert_eq!((answer.calls(), &*answer.finish), (vec![("tide", r#"{"port": ""#)], "length"));
    let replay = json!({"messages": [user("?"), call("a", &answer.calls[0][2])]});
    assert!(server.prompt(&replay).contains(r#""arguments": {"port": "}"#));
}

#[test]
fn history_is_spelled_out_for_a_template_without_tools() {
    let result = json!({"role": "tool", "tool_call_id": "call_1", "content": "4 m"});
    let messages = json!([user("Brest?"), call("call_1", BREST), result, result]);
    let request = json!({"messages": messages, "tools": [tide()]});
    let results = "<tool_response>\n4 m\n</tool_response>\n<tool_response>\n4 m\n</tool_response>";
    for name in ["smollm2", "mistral"] {
        let prompt = Server::chat(name).prompt(&request);
        assert!(prompt.contains("Function tide\n- port: string"));
        assert!(prompt.contains(&tagged("tide", BREST)) && prompt.contains(results), "{prompt}");
    }
    let port = json!({"type": "string", "description": "A name", "maxLength": 9});
    let properties = json!({"port": port, "day": {"$ref": "#/$defs/d"}});
    let rich =
        tool("t", json!({"properties": properties, "required": ["port"], "$defs": {"d": {}}}));
    let listed = r##"Function t
- port: string. A name {"maxLength": 9}
- day: value, optional {"$ref": "#/$defs/d"}
The schema also says: {"$defs": {"d": {}}}"##;
    assert!(Server::chat("smollm2").prompt(&json!({"tools": [rich]})).contains(listed));
    // Mistral's own template insists on short ids.
    let prompt = Server::chat("like_mistral_tools").prompt(&request);
    assert_eq!(prompt.matches("c00000000").count(), 3);
}

#[test]
fn only_a_strict_tool_needs_a_schema_that_can_be_enforced() {
    let server = Server::chat("qwen3");
    for schema in
        [json!({"not": {"const": 1}}), json!({"$ref": "#/nowhere"}), json!({"type": "text"})]
    {
        let mut loose = tool("tide", json!({"properties": {"port": schema}}));
        assert!(server.permits(&json!({"tools": [loose]}), &tagged("tide", BREST)));
        loose["function"]["strict"] = true.into();
        server.refuses(&json!({"tools": [loose]}), "tools[0].function.parameters");
    }
    server.refuses(&json!({"tools": [tide(), tide()]}), "tools[1].function.name");
    server.refuses(&json!({"tools": [tool("a\"b", json!({}))]}), "tools[0].function.name");
    server.refuses(&json!({"tools": [{"type": "custom"}]}), "tools[0].type");
    server.refuses(
        &with(&tools(), json!({"tool_choice": {"function": {"name": "x"}}})),
        "tool_choice",
    );
    server.refuses(&with(&tools(), json!({"ignore_eos": true})), "ignore_eos");
}

#[test]
fn whatever_the_masks_allow_reads_as_valid_calls() {
    let mut rng = fastrand::Rng::with_seed(4);
    let port = json!({"type": "string", "maxLength": 12});
    let tools = json!([
        tool("tide", json!({"properties": {"port": port}})),
        tool("tides", json!({"properties": {}}))
    ]);
    for name in ["qwen3", "like_llama3", "like_mistral_tools"] {
        for kind in ["bytes", "pieces"] {
            let server = Server::new(&model_metadata(kind, Some(template(name))), Route::Chat);
            for _ in 0..15 {
                let request =
                    json!({"tools": tools, "tool_choice": "required", "stream": rng.bool()});
                let reply = server.run(&request, |_, mask| {
                    let tokens =
                        mask.tokens().into_iter().filter(|&one| one != server.id("<think>"));
                    rng.choice(tokens.collect::<Vec<_>>()).unwrap()
                });
                let answer = reply.answer(0);
                assert_eq!(answer.text(), ("", "tool_calls"));
                for (name, arguments) in answer.calls() {
                    let arguments: Value = serde_json::from_str(arguments).unwrap();
                    assert!(["tide", "tides"].contains(&name) && arguments.is_object());
                }
            }
        }
    }
}
