//! The keywords that Zod and Pydantic write.

use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn assert_enforced(schema: Value, valid: &[&str], invalid: &[&str]) {
    let (server, request) = (Server::chat("smollm2"), format(schema));
    valid.iter().for_each(|text| assert!(server.permits(&request, text), "{text} is forbidden"));
    invalid.iter().for_each(|text| assert!(!server.permits(&request, text), "{text} is allowed"));
}

#[test]
fn case_format_not_empty() {
    assert_enforced(
        json!({"anyOf": [{"not": {}}, {"type": "boolean"}]}),
        &["true"],
        &["1", "null"],
    );
    assert_enforced(
        json!({"type": "object", "properties": {"a": {"not": {}}}}),
        &["{}"],
        &[r#"{"a": 1}"#],
    );
    assert_enforced(json!({"type": "integer", "not": false}), &["1"], &["true"]);
}

#[test]
fn case_format_property_names() {
    let record = |names| json!({"type": "object", "propertyNames": names, "additionalProperties": {"type": "boolean"}});
    assert_enforced(record(json!({"type": "string"})), &["{}", r#"{"x": true}"#], &[r#"{"x": 1}"#]);
    assert_enforced(
        record(json!({"type": "string", "enum": ["a", "b"]})),
        &[r#"{"b": true}"#],
        &[r#"{"x": true}"#, r#"{"a": 1}"#],
    );
}

#[test]
fn case_format_pattern_properties() {
    let server = Server::chat("smollm2");
    for pattern in ["^depth$", "^(depth)$", "^(?:depth|depth)$"] {
        let request = format(json!({
            "type": "object", "properties": {"depth": {"type": "boolean"}}, "required": ["depth"],
            "additionalProperties": false, "patternProperties": {pattern: {"type": "boolean"}},
        }));
        let (start, comma) = (server.encode(r#"{"depth": true"#), server.id(","));
        let reply = server.run(&request, |done, mask| {
            let wishes = [comma, server.id("}"), server.id("</s>")];
            start
                .get(done.len())
                .copied()
                .or(wishes.into_iter().find(|&token| mask.allows(token)))
                .unwrap()
        });
        assert_eq!(reply.answer(0).text(), (r#"{"depth": true}"#, "stop"), "{pattern}");
    }
}

#[test]
fn case_tool_lookahead_pattern() {
    let server = Server::chat("qwen3");
    for pattern in ["^(?!-)[a-z-]+$", r"^(a)\1$", "(?<=a)b"] {
        let properties = json!({"zone": {"enum": ["north"]}, "who": {"type": "string", "maxLength": 3, "pattern": pattern}});
        let parameters = json!({"type": "object", "properties": properties, "required": ["zone", "who"], "additionalProperties": false});
        let request = json!({"tools": [tool("book", parameters)], "tool_choice": "required"});
        let permits = |arguments| {
            server.permits(
                &request,
                &format!(
                    "<tool_call>\n{{\"name\": \"book\", \"arguments\": {arguments}}}\n</tool_call>"
                ),
            )
        };
        assert!(permits(r#"{"zone": "north", "who": "ada"}"#));
        assert!(
            ![r#"{"zone": "west", "who": "ada"}"#, r#"{"zone": "north", "who": "adam"}"#, "{}"]
                .into_iter()
                .any(permits)
        );
    }
}

#[test]
fn a_refusal_names_the_keyword() {
    let server = Server::chat("smollm2");
    for (keyword, value) in [
        ("uniqueItems", json!(true)),
        ("not", json!({"minLength": 2})),
        ("contains", json!({"const": 1})),
        ("pattern", json!("(?!a)b")),
    ] {
        let error = server
            .refuses(&format(json!({"properties": {"a": {keyword: value}}})), "response_format");
        assert!(error["message"].as_str().unwrap().contains(keyword), "{error}");
    }
}
