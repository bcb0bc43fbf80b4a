//! Tools, calls and results as ordinary messages, for a template that knows none of them.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use crate::{
    template::python::dumps,
    tool_syntax::{TAGGED, ToolSyntax},
};

const INSTRUCTIONS: &str = r#"You can call functions. For example, if there were a function "translate" and the user wrote "Say good morning in Italian", you would reply:
<tool_call>
{"name": "translate", "arguments": {"text": "good morning", "language": "Italian"}}
</tool_call>

These are the functions that you have:
"#;

pub fn spell_out(messages: Vec<Value>, tools: &[Value], has_system_role: bool) -> Vec<Value> {
    let mut spelled: Vec<Value> = Vec::new();
    let mut after_result = false;
    for mut message in messages {
        let is_result = message["role"] == "tool";
        if is_result {
            let result = message["content"].as_str().unwrap_or_default();
            let text = format!("<tool_response>\n{result}\n</tool_response>");
            // Many templates insist that user and assistant take turns.
            match spelled.last_mut() {
                Some(results) if after_result => append(results, "\n", &text),
                _ => spelled.push(json!({"role": "user", "content": text})),
            }
        } else {
            inline_calls(&mut message, &TAGGED);
            spelled.push(message);
        }
        after_result = is_result;
    }
    if !tools.is_empty() {
        let list: Vec<_> = tools.iter().map(|tool| describe(&tool["function"])).collect();
        let text = format!("{INSTRUCTIONS}{}", list.join("\n\n"));
        match spelled.first_mut() {
            Some(first) if first["role"] == "system" => append(first, "\n\n", &text),
            _ if has_system_role => spelled.insert(0, json!({"role": "system", "content": text})),
            Some(first) if first["role"] == "user" => {
                first["content"] =
                    format!("{text}\n\n{}", first["content"].as_str().unwrap_or_default()).into();
            }
            _ => spelled.insert(0, json!({"role": "user", "content": text})),
        }
    }
    spelled
}

/// Moves a message's calls into its text.
pub fn inline_calls(message: &mut Value, syntax: &ToolSyntax) {
    if let Some(Value::Array(calls)) =
        message.as_object_mut().and_then(|keys| keys.shift_remove("tool_calls"))
    {
        append(message, "\n", &syntax.write(&calls));
    }
}

fn append(message: &mut Value, separator: &str, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.push_str(if content.is_empty() { "" } else { separator });
        content.push_str(text);
    }
}

/// A list rather than JSON: shown a schema, small models copy it into their arguments.
fn describe(function: &Value) -> String {
    let mut text = format!("Function {}", function["name"].as_str().unwrap_or_default());
    text.extend(function["description"].as_str().map(|description| format!(": {description}")));
    let parameters = &function["parameters"];
    let required = parameters["required"].as_array().into_iter().flatten();
    let required: HashSet<_> = required.filter_map(Value::as_str).collect();
    for (name, schema) in parameters["properties"].as_object().into_iter().flatten() {
        let kind = schema["type"].as_str();
        text.push_str(&format!("\n- {name}: {}", kind.unwrap_or("value")));
        if !required.is_empty() && !required.contains(name.as_str()) {
            text.push_str(", optional");
        }
        text.extend(schema["description"].as_str().map(|description| format!(". {description}")));
        let said = ["title", "description", if kind.is_some() { "type" } else { "" }];
        text.extend(other_keywords(schema, &said).map(|keywords| format!(" {keywords}")));
    }
    let said = "$schema title description type properties required additionalProperties";
    let others = other_keywords(parameters, &Vec::from_iter(said.split(' ')));
    text.extend(others.map(|keywords| format!("\nThe schema also says: {keywords}")));
    text
}

fn other_keywords(schema: &Value, said: &[&str]) -> Option<String> {
    let mut others: Map<_, _> = schema.as_object()?.clone();
    others.retain(|keyword, _| !said.contains(&keyword.as_str()));
    (!others.is_empty()).then(|| dumps(&others.into()))
}
