//! Each family's own way of calling tools and of thinking.

use anchorite_api::Route;
use serde_json::{Value, json};

use crate::support::*;

const Q: &str = "<|\"|>";
const NEXT: &str = "<|end|><|start|>assistant";
/// Full of what a careless reader takes for the end of a value.
const AWKWARD: &str = "a \"}\\ <|\" </parameter> 🦭\n{b:1,";

fn tools() -> Value {
    let stop =
        json!({"type": "object", "properties": {"at": {"type": "number"}}, "required": ["at"]});
    let properties = json!({
        "port": {"type": "string"}, "Days": {"type": "integer", "minimum": 1},
        "exact": {"type": "boolean"}, "unit": {"enum": ["m", "ft"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}}, "more": {"type": "object"},
    });
    let schema = json!({"type": "object", "properties": properties, "required": ["port"], "$defs": {"stop": stop}});
    json!({"tools": [tool("tide", schema), {"type": "function", "function": {"name": "time"}}]})
}

fn parsed(answer: &Answer) -> Value {
    let call = |(name, arguments)| json!([name, serde_json::from_str::<Value>(arguments).unwrap()]);
    answer.calls().into_iter().map(call).collect()
}

fn every_argument() -> Value {
    json!({"port": AWKWARD, "Days": 3, "exact": true, "unit": "ft", "note": null, "stops": [{"at": 1.5}], "more": {"k": ["7"]}})
}

fn gemma_call(name: &str, arguments: &str) -> String {
    format!("<|tool_call>call:{name}{arguments}<tool_call|>")
}

fn coder_call(name: &str, parameters: &[(&str, &str)]) -> String {
    let each =
        parameters.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
    format!("<tool_call>\n<function={name}>\n{}</function>\n</tool_call>", String::from_iter(each))
}

#[test]
fn gemma_calls_become_json() {
    let server = Server::chat("gemma4");
    let arguments = format!(
        "{{Days:3,exact:true,more:{{k:[{Q}7{Q}]}},note:null,port:{Q}{AWKWARD}{Q},stops:[{{at:1.5}}],unit:{Q}ft{Q}}}"
    );
    let said = format!(
        "Wait.{}{}<|tool_response>",
        gemma_call("tide", &arguments),
        gemma_call("time", "{}")
    );
    let answer = server.answer(&tools(), &said);
    assert_eq!(parsed(&answer), json!([["tide", every_argument()], ["time", {}]]));
    assert_eq!(answer.text(), ("Wait.", "tool_calls"));
    // The template replays the very text that the model wrote.
    let replay = json!({"messages": [user("?"), call("a", &answer.calls[0][2])]});
    assert!(server.prompt(&with(&tools(), replay)).contains(&gemma_call("tide", &arguments)));
    for wrong in [
        "{}",
        "{port:1}",
        &format!("{{Days:0,port:{Q}{Q}}}"),
        &format!("{{port:{Q}{Q},unit:{Q}cm{Q}}}"),
    ] {
        assert!(!server.permits(&tools(), &gemma_call("tide", wrong)), "{wrong}");
    }
}

#[test]
fn qwen_coders_parameters_become_json() {
    let server = Server::chat("qwen3_coder");
    let all = [
        ("port", AWKWARD),
        ("Days", "3"),
        ("exact", "True"),
        ("unit", "ft"),
        ("note", "None"),
        ("stops", r#"[{"at": 1.5}]"#),
        ("more", r#"{"k": ["7"]}"#),
    ];
    let said = [
        coder_call("tide", &all),
        coder_call("time", &[]),
        coder_call("tide", &[("port", "12"), ("note", "true")]),
    ];
    let answer = server.answer(&tools(), &said.join("\n"));
    assert_eq!(
        parsed(&answer),
        json!([["tide", every_argument()], ["time", {}], ["tide", {"port": "12", "note": "true"}]])
    );
    let replay = json!({"messages": [user("?"), call("a", &answer.calls[0][2])]});
    assert!(server.prompt(&with(&tools(), replay)).contains(&said[0]));
    for wrong in [&[][..], &[("port", ""), ("Days", "0")], &[("port", ""), ("unit", "cm")]] {
        assert!(!server.permits(&tools(), &coder_call("tide", wrong)), "{wrong:?}");
    }
}

#[test]
fn a_strict_schema_that_a_notation_cannot_hold_is_held_in_json() {
    let mut strict = tool(
        "tide",
        json!({"properties": {"port": {"type": "string", "maxLength": 4}}, "required": ["port"]}),
    );
    strict["function"]["strict"] = true.into();
    let request = json!({"tools": [strict]});
    let (gemma, coder) = (Server::chat("gemma4"), Server::chat("qwen3_coder"));
    let expected = json!([["tide", {"port": "a:}"}]]);
    assert_eq!(
        parsed(&gemma.answer(&request, &gemma_call("tide", r#"{"port": "a:}"}"#))),
        expected
    );
    assert_eq!(
        parsed(&coder.answer(&request, &coder_call("tide", &[("port", r#""a:}""#)]))),
        expected
    );
    assert!(!gemma.permits(&request, &gemma_call("tide", &format!("{{port:{Q}Brest{Q}}}"))));
    assert!(!coder.permits(&request, &coder_call("tide", &[("port", "Brest")])));
    let open = json!({"tools": [tool("any", json!({"type": "object"}))]});
    let said = "<tool_call>\n<function=any>\n{\"a\": 1}\n</function>\n</tool_call>";
    assert_eq!(parsed(&coder.answer(&open, said)), json!([["any", {"a": 1}]]));
}

#[test]
fn gemma_thinks_in_a_channel_when_asked() {
    let (server, on) = (Server::chat("gemma4"), json!({"reasoning_effort": "high"}));
    assert!(
        server.prompt(&on).contains("<|think|>")
            && !server.prompt(&json!({})).contains("<|think|>")
    );
    let answer = server.answer(&on, "<|channel>thought\nthoughts <b>\n<channel|>Three.<turn|>");
    assert_eq!((&*answer.reasoning, answer.text()), ("thoughts <b>", ("Three.", "stop")));
    // After a result, the template opens the channel itself.
    let result = json!({"role": "tool", "tool_call_id": "a", "content": "4 m"});
    let later =
        with(&with(&on, tools()), json!({"messages": [user("?"), call("a", "{}"), result]}));
    let answer = server.answer(&later, "thought over<channel|>4 m.");
    assert_eq!((&*answer.reasoning, &*answer.content), ("thought over", "4 m."));
}

#[test]
fn granite_calls_are_a_list_and_are_written_into_the_history() {
    let list =
        r#"[{"name": "tide", "arguments": {"port": "Brest"}}, {"name": "time", "arguments": {}}]"#;
    for (name, opener) in [
        ("granite3_1", "<|tool_call|>"),
        ("granite3_3", "<|tool_call|>"),
        ("granite3_3", "<tool_call>"),
    ] {
        let answer = Server::chat(name).answer(&tools(), &format!("{opener}{list}"));
        assert_eq!(parsed(&answer), json!([["tide", {"port": "Brest"}], ["time", {}]]));
    }
    let history = with(&tools(), json!({"messages": [user("?"), call("a", "{}")]}));
    assert!(
        Server::chat("granite3_3")
            .prompt(&history)
            .contains(r#"<|tool_call|>[{"name": "tide", "arguments": {}}]<|end_of_text|>"#)
    );
    assert!(
        Server::chat("smollm3").prompt(&history).contains(
            "<tool_call>\n{\"name\": \"tide\", \"arguments\": {}}\n</tool_call><|im_end|>"
        )
    );
}

#[test]
fn granite_thinks_in_plain_tags() {
    let (server, on) =
        (Server::chat("granite3_3"), json!({"chat_template_kwargs": {"thinking": true}}));
    let letters =
        |text: &str| text.chars().flat_map(|c| server.encode(&c.to_string())).collect::<Vec<_>>();
    let json = with(&on, json!({"response_format": {"type": "json_object"}}));
    for (request, said, thought, content) in [
        (
            &on,
            "<think>1 </thin 2</think>\n<response>a </response> b</response>\n",
            "1 </thin 2",
            "a </response> b",
        ),
        (&on, "<think>Hm.</think> Plain", "Hm.", "Plain"),
        (&on, "<thin> none", "", "<thin> none"),
        (&on, "<think>Cut </thi", "Cut </thi", ""),
        (
            &json,
            "<think>{</think><response>{\"a\": \"</response>\"}</response>",
            "{",
            "{\"a\": \"</response>\"}",
        ),
        (&json!({}), "<response>As is", "", "<response>As is"),
    ] {
        for stream in [false, true] {
            let answer =
                server.script(&with(request, json!({"stream": stream})), &letters(said)).answer(0);
            assert_eq!((&*answer.reasoning, &*answer.content), (thought, content));
        }
    }
    let error = server.refuses(&with(&on, tools()), "chat_template_kwargs.thinking");
    assert!(error["message"].as_str().unwrap().contains("only without tools"));
    Server::chat("granite3_1").refuses(&on, "chat_template_kwargs.thinking");
}

#[test]
fn harmony_channels_are_thinking_text_and_calls() {
    let server = Server::chat("gpt_oss");
    let analysis = format!("<|channel|>analysis<|message|>Hm.{NEXT}");
    let said = format!("{analysis}{analysis}<|channel|>final<|message|>Three.<|return|>");
    for request in [json!({}), tools()] {
        let answer = server.answer(&request, &said);
        assert_eq!((&*answer.reasoning, answer.text()), ("Hm.\n\nHm.", ("Three.", "stop")));
    }
    let thoughts =
        &server.say(&json!({}), &said).usage()["completion_tokens_details"]["reasoning_tokens"]
            .clone();
    assert_eq!(*thoughts, 2 * (1 + server.encode("Hm.").len()));
    for header in [
        "<|channel|>commentary to=functions.tide <|constrain|>json",
        "<|channel|>commentary to=functions.tide",
        " to=functions.tide<|channel|>commentary json",
    ] {
        let said = format!(
            "{analysis}<|channel|>commentary<|message|>Wait.{NEXT}{header}<|message|>{{\"port\": \"Cork\"}}<|call|>"
        );
        let answer = server.answer(&tools(), &said);
        assert_eq!(
            (answer.text(), parsed(&answer)),
            (("Wait.", "tool_calls"), json!([["tide", {"port": "Cork"}]]))
        );
        assert!(!server.permits(&tools(), &format!("{header}<|message|>{{}}")));
        assert!(
            !server
                .permits(&tools(), &format!("{}<|message|>{{}}", header.replace("tide", "wind")))
        );
        // With no tools on offer, a call is never shown as the answer.
        assert_eq!(server.answer(&json!({}), &said).text(), ("Wait.", "stop"));
    }
    let required = with(&tools(), json!({"tool_choice": "required"}));
    assert!(!server.permits(&required, "<|channel|>final<|message|>No."));
    let json = json!({"response_format": {"type": "json_object"}});
    assert_eq!(
        server
            .answer(&json, &format!("{analysis}<|channel|>final <|constrain|>json<|message|>{{}}"))
            .content,
        "{}"
    );
    assert!(!server.permits(&json, &format!("{analysis}<|channel|>final<|message|>No.")));
    // Text that only spells a control token stays text.
    let spelled = "<|end|>".chars().flat_map(|c| server.encode(&c.to_string()));
    let tokens =
        Vec::from_iter(server.encode("<|channel|>final<|message|>").into_iter().chain(spelled));
    assert_eq!(server.script(&json!({}), &tokens).answer(0).content, "<|end|>");
}

#[test]
fn harmony_takes_an_effort_and_loses_nothing_of_a_conversation() {
    let server = Server::chat("gpt_oss");
    for (asked, written) in [("minimal", "low"), ("medium", "medium"), ("max", "high")] {
        assert!(
            server
                .prompt(&json!({"reasoning_effort": asked}))
                .contains(&format!("Reasoning: {written}"))
        );
    }
    let off = json!({"reasoning_effort": "none"});
    assert!(server.prompt(&off).ends_with("assistant<|channel|>final<|message|>"));
    assert_eq!(server.answer(&off, "Three.").content, "Three.");
    let thinks = format!("<|channel|>analysis<|message|>{NEXT}<|channel|>final<|message|>");
    assert!(server.permits(&tools(), &thinks) && !server.permits(&with(&off, tools()), &thinks));

    let function = |name| json!({"id": name, "function": {"name": name, "arguments": "{}"}});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": format!("of {id}")});
    let calls = json!({"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [function("tide"), function("time")]});
    let rule = |role, text| json!({"role": role, "content": text});
    let messages = json!([
        rule("system", "One"),
        user("?"),
        rule("developer", "Two"),
        calls,
        result("time"),
        result("tide")
    ]);
    let prompt = server.prompt(&with(&tools(), json!({"messages": messages})));
    let mut rest = &*prompt;
    for part in [
        "One\n\nTwo",
        "Hm.\n\nWait.",
        "to=functions.tide",
        "functions.tide to=",
        "of tide",
        "to=functions.time",
        "functions.time to=",
        "of time",
    ] {
        rest = rest.split_once(part).expect(part).1;
    }
}

#[test]
fn each_dialect_gets_the_thinking_and_the_call() {
    let schema = tide()["function"]["parameters"].clone();
    let responses = json!({"tools": [{"type": "function", "name": "tide", "parameters": schema}], "reasoning": {"effort": "low"}});
    let messages = json!({"tools": [{"name": "tide", "input_schema": schema}], "thinking": {"type": "enabled", "budget_tokens": 1024}});
    for (name, said) in [
        ("gpt_oss", format!("<|channel|>analysis<|message|>Hm.{NEXT}<|channel|>commentary to=functions.tide<|message|>{{\"port\":\"Cork\"}}<|call|>")),
        ("gemma4", format!("<|channel>thought\nHm.<channel|>{}", gemma_call("tide", &format!("{{port:{Q}Cork{Q}}}")))),
        ("smollm3", "<think>Hm.</think><tool_call>\n{\"name\": \"tide\", \"arguments\": {\"port\":\"Cork\"}}\n</tool_call>".into()),
    ] {
        let output = &Server::at(Route::Responses, name).say(&responses, &said).0[0]["output"];
        assert_eq!((&output[0]["content"][0]["text"], &output[1]["arguments"]), (&json!("Hm."), &json!("{\"port\":\"Cork\"}")), "{name}");
        let content = &Server::at(Route::Messages, name).say(&messages, &said).0[0]["content"];
        assert_eq!((&content[0]["thinking"], &content[1]["input"]), (&json!("Hm."), &json!({"port": "Cork"})), "{name}");
    }
}

#[test]
fn whatever_the_masks_allow_reads_as_valid_calls() {
    let mut rng = fastrand::Rng::with_seed(19);
    for name in ["gemma4", "qwen3_coder", "gpt_oss", "granite3_3"] {
        let (server, mut whole) = (Server::chat(name), 0);
        // What ends a value, so that a random walk gets there.
        let ends = [Q, "\n</parameter>\n", "<|end|>", "\"", "}", "]"].map(|end| server.encode(end));
        for _ in 0..40 {
            let request = with(
                &tools(),
                json!({"tool_choice": "required", "stream": rng.bool(), "max_tokens": 600}),
            );
            let mut queued = Vec::new();
            let reply = server.run(&request, |_, mask| {
                if queued.is_empty() && rng.bool() {
                    queued.extend(rng.choice(&ends).unwrap().iter().rev().copied());
                }
                queued.pop().filter(|&token| mask.allows(token)).unwrap_or_else(|| {
                    queued.clear();
                    rng.choice(mask.tokens()).unwrap()
                })
            });
            let answer = reply.answer(0);
            for (tool, arguments) in
                answer.calls().into_iter().filter(|_| answer.finish == "tool_calls")
            {
                let parsed = serde_json::from_str::<Value>(arguments);
                // JSON allows numbers that no float holds, and halves of surrogate pairs.
                let is_valid = serde_json::from_str::<serde::de::IgnoredAny>(arguments).is_ok();
                assert!(
                    is_valid
                        && parsed.ok().is_none_or(|it| it["port"].is_string() == (tool == "tide")),
                    "{name}: {arguments}"
                );
                whole += 1;
            }
        }
        assert!(whole > 20, "{name}: {whole}");
    }
}

#[test]
fn a_models_sampling_defaults_yield_to_the_request() {
    let mut metadata = model_metadata("bytes", Some(template("qwen3")));
    let defaults = &mut metadata.conventions.sampling;
    (defaults.temperature, defaults.top_p, defaults.top_k) = (0.6, 0.95, 20);
    let sampling = |fields| {
        let sampling = Server::new(&metadata, Route::Chat).job(&fields).sampling;
        (sampling.temperature, sampling.top_p, sampling.top_k)
    };
    assert_eq!(sampling(json!({})), (0.6, 0.95, 20));
    assert_eq!(sampling(json!({"temperature": 1, "top_k": -1})), (1.0, 0.95, 0));
    assert_eq!(
        Server::new(&metadata, Route::Responses).say(&json!({}), "A").0[0]["temperature"],
        0.6
    );
}
