use fastrand::Rng;
use serde_json::{Map, Value, json};

use crate::support::*;

fn ok_schema() -> Value {
    let properties = json!({"ok": {"type": "boolean"}});
    json!({"type": "object", "properties": properties, "required": ["ok"], "additionalProperties": false})
}

#[test]
fn a_model_that_prefers_whitespace_still_finishes() {
    let server = Server::chat("smollm2");
    for blanks in [["\n", " ", "\t"], [" ", "\n", "\r"], ["\t", "\n", " "]] {
        let blanks = blanks.map(|blank| server.encode(blank)[0]);
        let request = with(&format(ok_schema()), json!({"max_tokens": 200}));
        let reply = server.run(&request, |_, mask| {
            blanks.into_iter().find(|&blank| mask.allows(blank)).unwrap_or(mask.tokens()[0])
        });
        let answer = reply.answer(0);
        assert_eq!(answer.finish, "stop");
        assert!(valid(&ok_schema(), &serde_json::from_str(&answer.content).unwrap()));
    }
}

#[test]
fn costly_schemas_are_refused() {
    let server = Server::chat("smollm2");
    let chain: Value = (0..3000)
        .map(|i| (format!("d{i}"), json!({"$ref": format!("#/$defs/d{}", i + 1)})))
        .collect();
    let twice = |i: u32| {
        let next = json!({"$ref": format!("#/$defs/d{}", i + 1), "type": "object"});
        (format!("d{i}"), json!({"properties": {"a": next, "b": next}}))
    };
    let doubling: Value = (0..40).map(twice).chain([("d40".into(), json!({}))]).collect();
    let wide =
        |i| json!({"properties": (0..500).map(|j| (format!("p{i}_{j}"), true)).collect::<Value>()});
    let either =
        |i| json!({"anyOf": [{"required": [format!("a{i}")]}, {"required": [format!("b{i}")]}]});
    for schema in [
        json!({"$defs": chain, "$ref": "#/$defs/d0"}),
        json!({"allOf": (0..40).map(either).collect::<Value>()}),
        json!({"enum": (0..30_000).collect::<Value>()}),
        json!({"type": "array", "minItems": 1_000_000_000}),
        json!({"type": "string", "pattern": "a".repeat(30_000)}),
        json!({"$defs": doubling, "$ref": "#/$defs/d0"}),
        json!({"type": "integer", "multipleOf": 4_294_967_291_u64}),
        json!({"allOf": [{"multipleOf": 65_521}, {"multipleOf": 0.0003}]}),
        json!({"type": "integer", "minimum": 1e300}),
        json!({"const": [i64::MIN]}),
        json!({"allOf": (0..40).map(|i| json!({"pattern": format!("a.{{{i}}}b")})).collect::<Value>()}),
        json!({"anyOf": (0..55).map(wide).collect::<Value>()}),
        json!({"type": "string", "pattern": "("}),
        json!({"type": "integer", "minimum": 2, "maximum": 1}),
        json!({"$ref": "https://example.invalid/schema"}),
        json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}),
    ] {
        server.refuses(&format(schema), "response_format");
    }
}

#[test]
fn a_format_admits_only_its_own_json() {
    let server = Server::chat("qwen3");
    let any = json!({"response_format": {"type": "json_object"}});
    assert!(server.permits(&any, "{\n  \"a\": [1, {\"b\": null}]\n}"));
    for wrong in ["", "[]", "{", "{} and", "Sure: {}", "{\"a\": \"<|im_end|>\"}", "<think>Hm"] {
        assert!(!server.permits(&any, wrong), "{wrong}");
    }
    let answer =
        server.answer(&format(ok_schema()), "<think>\nSay {no}.\n</think>\n\n{\"ok\": false}");
    assert_eq!((&*answer.reasoning, answer.text()), ("Say {no}.", ("{\"ok\": false}", "stop")));
    let unthinking = with(&any, json!({"reasoning_effort": "none"}));
    assert!(!server.permits(&unthinking, "<think></think>{}"));

    let node = json!({"type": "array", "items": {"$ref": "#/$defs/node"}});
    let tree = format(json!({"$defs": {"node": node}, "$ref": "#/$defs/node"}));
    assert!(server.permits(&tree, "[[], [[]]]") && !server.permits(&tree, "[1]"));
    let wide = format(json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}));
    assert!(server.permits(&wide, "-12"));
    let price = format(json!({"type": "number", "multipleOf": 0.05}));
    assert!(server.permits(&price, "1.25") && !server.permits(&price, "1.26"));
}

#[test]
fn seeded_replies_meet_seeded_schemas() {
    let server = Server::chat("smollm2");
    let mut stopped = 0;
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let schema = random_schema(&mut rng, 3);
        let request =
            with(&format(schema.clone()), json!({"max_tokens": 600, "stream": rng.bool()}));
        let answer = server.run(&request, |_, mask| rng.choice(mask.tokens()).unwrap()).answer(0);
        if answer.finish == "stop" {
            let value = serde_json::from_str(&answer.content).unwrap();
            assert!(valid(&schema, &value), "seed {seed}: {value} against {schema}");
            stopped += 1;
        }
    }
    assert!(stopped >= 150, "only {stopped} finished");
    assert!(!valid(&ok_schema(), &json!({"ok": 1})) && !valid(&ok_schema(), &json!({})));
}

fn random_schema(rng: &mut Rng, depth: u32) -> Value {
    let low = rng.i64(0..3);
    let high = low + rng.i64(0..4);
    match if depth == 0 { rng.u8(..6) } else { rng.u8(4..11) } {
        0 => json!({"type": ["boolean", "null"]}),
        1 => json!({"type": "integer", "minimum": -low * 50, "maximum": high * 7}),
        2 => json!({"type": "number", "minimum": low, "maximum": high + 1}),
        3 => json!({"enum": ["é\"\n", 3, null, {"a": [true]}]}),
        4 | 5 => json!({"type": "string", "minLength": low, "maxLength": high * 3}),
        6 => json!({"anyOf": [random_schema(rng, depth - 1), random_schema(rng, depth - 1)]}),
        7 => {
            json!({"type": "array", "items": random_schema(rng, depth - 1), "minItems": low, "maxItems": high})
        }
        _ => {
            let names = &["a", "b ö", "c\"", "type", "$ref"][..high as usize];
            let properties: Map<_, _> =
                names.iter().map(|&name| (name.into(), random_schema(rng, depth - 1))).collect();
            let required: Vec<_> = names.iter().filter(|_| rng.bool()).collect();
            json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
        }
    }
}

/// Judges the keywords that `random_schema` writes.
fn valid(schema: &Value, value: &Value) -> bool {
    let size = match value {
        Value::String(text) => text.chars().count() as f64,
        Value::Array(items) => items.len() as f64,
        other => other.as_f64().unwrap_or(f64::NAN),
    };
    let is = |kind: &Value| match kind.as_str().unwrap() {
        "null" => value.is_null(),
        "boolean" => value.is_boolean(),
        "integer" => value.is_number() && size.fract() == 0.0,
        "number" => value.is_number(),
        "string" => value.is_string(),
        "array" => value.is_array(),
        _ => value.is_object(),
    };
    schema.as_object().unwrap().iter().all(|(keyword, rule)| {
        let mut list = rule.as_array().into_iter().flatten();
        let mut members = value.as_object().into_iter().flatten();
        match keyword.as_str() {
            "type" if rule.is_array() => list.any(is),
            "type" => is(rule),
            "enum" => list.any(|option| option == value),
            "anyOf" => list.any(|option| valid(option, value)),
            "minimum" | "minLength" | "minItems" => size >= rule.as_f64().unwrap(),
            "maximum" | "maxLength" | "maxItems" => size <= rule.as_f64().unwrap(),
            "items" => value.as_array().into_iter().flatten().all(|item| valid(rule, item)),
            "required" => list.all(|name| value.get(name.as_str().unwrap()).is_some()),
            "properties" => {
                members.all(|(name, member)| rule.get(name).is_none_or(|rule| valid(rule, member)))
            }
            "additionalProperties" => {
                members.all(|(name, _)| schema["properties"].get(name).is_some())
            }
            other => panic!("unknown keyword {other}"),
        }
    })
}
