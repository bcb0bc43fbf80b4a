//! A conversation in the shape that gpt-oss's template needs. It would drop or refuse the rest.

use serde_json::{Value, json};

/// The template reads only the first instructions, and only a message's first call. It names a
/// result after the call before it.
pub fn reshape(messages: Vec<Value>, tools: &mut [Value]) -> Vec<Value> {
    for function in tools.iter_mut().filter_map(|tool| tool["function"].as_object_mut()) {
        if !function.get("description").is_some_and(Value::is_string) {
            function.insert("description".into(), "".into());
        }
    }
    let is_instruction =
        |message: &Value| message["role"] == "system" || message["role"] == "developer";
    let (instructions, turns): (Vec<_>, Vec<_>) = messages.into_iter().partition(is_instruction);
    let instructions = paragraphs(instructions.iter().map(|message| &message["content"]));
    let mut reshaped = vec![json!({"role": "developer", "content": instructions})];
    let mut turns = turns.into_iter().peekable();
    while let Some(turn) = turns.next() {
        let Some(calls) = turn["tool_calls"].as_array() else {
            reshaped.push(turn);
            continue;
        };
        let mut results =
            Vec::from_iter(std::iter::from_fn(|| turns.next_if(|it| it["role"] == "tool")));
        let mut thinking = paragraphs([&turn["reasoning_content"], &turn["content"]].into_iter());
        for call in calls {
            let thinking = std::mem::take(&mut thinking);
            reshaped.push(json!({"role": "assistant", "thinking": thinking, "tool_calls": [call]}));
            reshaped.extend(results.extract_if(.., |result| result["tool_call_id"] == call["id"]));
        }
        reshaped.extend(results);
    }
    reshaped
}

fn paragraphs<'a>(texts: impl Iterator<Item = &'a Value>) -> String {
    Vec::from_iter(texts.filter_map(Value::as_str).filter(|text| !text.is_empty())).join("\n\n")
}

/// It was trained on three.
pub fn effort(asked: &'static str) -> &'static str {
    match asked {
        "none" | "minimal" | "low" => "low",
        "medium" => "medium",
        _ => "high",
    }
}
