//! Malformed requests and a misbehaving engine give errors, never a panic.

use anchorite_api::{Action, Exchange, Route, ServerEvent};
use anchorite_wire::engine::{Event, Finish, Scored};
use fastrand::Rng;
use serde_json::{Value, json};

use crate::support::*;

const SECRET: &str = "s3cr3t";

fn samples() -> [Value; 4] {
    let result = json!({"role": "tool", "tool_call_id": "a", "content": SECRET});
    let parts = user(json!([{"type": "text", "text": SECRET}]));
    let properties = json!({
        "a": {"type": "string", "pattern": "^a+$", "maxLength": 4},
        "b": {"type": "array", "items": {"$ref": "#/$defs/n"}, "minItems": 1},
        "c": {"anyOf": [{"enum": [1, SECRET]}, {"type": "string", "format": "date"}]},
    });
    let number = json!({"type": "number", "minimum": 1, "exclusiveMaximum": 9, "multipleOf": 2});
    let schema = json!({"$defs": {"n": number}, "properties": properties, "required": ["a"]});
    let common = json!({
        "max_tokens": 9, "temperature": 1, "top_p": 1, "top_k": 4, "seed": 1, "n": 2, "stream": true,
        "stop": [SECRET], "logit_bias": {"1": 2}, "stream_options": {"include_usage": true},
    });
    [
        with(&common, json!({"messages": [parts], "logprobs": true, "top_logprobs": 2})),
        json!({"messages": [user("a"), call("a", "{}"), result], "tools": [tide()], "tool_choice": "auto"}),
        format(schema),
        with(&common, json!({"prompt": [[1, 2], SECRET], "echo": true, "logprobs": 1})),
    ]
}

/// Replaces or removes one value, somewhere.
fn spoil(value: &mut Value, rng: &mut Rng) {
    let odd = json!([
        null, true, 0, -1, 0.5, 1e308, -1e308, 1e-300, u64::MAX, i64::MIN, 4_294_967_296_u64, "",
        SECRET, "\0\u{fdd0}<s>", "#", [], [[]], [null], [SECRET], {}, {SECRET: SECRET},
        {"type": SECRET}, {"$ref": "#"},
    ]);
    let deeper = rng.u8(..8) > 0;
    match value {
        Value::Object(map) if deeper && !map.is_empty() => {
            let key = map.keys().nth(rng.usize(..map.len())).unwrap().clone();
            if rng.u8(..12) == 0 { drop(map.remove(&key)) } else { spoil(&mut map[&key], rng) }
        }
        Value::Array(items) if deeper && !items.is_empty() => {
            spoil(rng.choice(items).unwrap(), rng)
        }
        _ => *value = rng.choice(odd.as_array().unwrap()).unwrap().clone(),
    }
}

#[test]
fn ten_thousand_malformed_requests_get_a_4xx_that_quotes_nothing() {
    let chats = ["qwen3", "smollm2", "like_llama3", "like_mistral_tools"].map(Server::chat);
    let (raw, samples) = (Server::completions(), samples());
    damage(10_000, |rng| {
        let sample = rng.choice(&samples).unwrap();
        (if sample["prompt"].is_null() { rng.choice(&chats).unwrap() } else { &raw }, sample)
    });
}

#[test]
fn so_do_ten_thousand_at_each_other_route() {
    let schema = json!({"type": "object", "properties": {SECRET: {"enum": [SECRET]}}});
    let format = json!({"type": "json_schema", "name": SECRET, "schema": schema});
    let text = |kind| json!([{"type": kind, "text": SECRET}]);
    let responses = json!({
        "instructions": SECRET, "max_output_tokens": 9, "stream": true, "metadata": {SECRET: SECRET},
        "reasoning": {"effort": "low"}, "text": {"format": format}, "include": [SECRET],
        "tools": [{"type": "function", "name": "t", "parameters": schema, "strict": true}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "t"}]},
        "input": [
            user(text("input_text")), {"type": "reasoning", "content": text("reasoning_text")},
            {"type": "function_call", "call_id": SECRET, "name": "t", "arguments": "{}"},
            {"type": "function_call_output", "call_id": SECRET, "output": SECRET},
        ],
    });
    let blocks = json!([{"type": "thinking", "thinking": SECRET}, {"type": "tool_use", "id": SECRET, "name": "t", "input": {SECRET: 1}}]);
    let result = json!([{"type": "tool_result", "tool_use_id": SECRET, "content": text("text"), "is_error": true}]);
    let messages = json!({
        "system": text("text"), "stop_sequences": [SECRET], "thinking": {"type": "adaptive"},
        "tools": [{"name": "t", "input_schema": schema}], "tool_choice": {"type": "auto"},
        "output_config": {"format": format, "effort": "high"},
        "messages": [user(SECRET), {"role": "assistant", "content": blocks}, user(result)],
    });
    let chat = |route| Server::at(route, "qwen3");
    for (server, sample) in [
        (chat(Route::Responses), responses),
        (chat(Route::Messages), messages.clone()),
        (chat(Route::CountTokens), messages),
        (
            chat(Route::Tokenize),
            json!({"prompt": SECRET, "messages": [user(SECRET)], "return_token_strs": true}),
        ),
        (chat(Route::Detokenize), json!({"tokens": [1, 2, 300]})),
        (
            Server::encoder(Route::Embeddings),
            json!({"input": [SECRET, [1]], "dimensions": 2, "encoding_format": "base64", "prompt_name": "query", "truncate_prompt_tokens": 4}),
        ),
        (
            Server::encoder(Route::Rerank),
            json!({"query": SECRET, "documents": [SECRET, {"text": SECRET}], "top_n": 1, "max_tokens_per_doc": 3}),
        ),
    ] {
        server.begin(&sample).map(drop).unwrap();
        damage(10_000, |_| (&server, &sample));
    }
}

/// Damages the requests that `pick` gives, until this many have been refused.
fn damage<'a>(refusals: u32, pick: impl Fn(&mut Rng) -> (&'a Server, &'a Value)) {
    let mut rng = Rng::with_seed(5);
    let (mut refused, mut accepted) = (0, 0);
    while refused < refusals {
        let (server, sample) = pick(&mut rng);
        let mut body = server.body(sample);
        (0..rng.u8(1..3)).for_each(|_| spoil(&mut body, &mut rng));
        let mut body = body.to_string().into_bytes();
        let at = rng.usize(..body.len());
        match rng.u8(..12) {
            0 => body.truncate(at),
            1 => body[at] = rng.u8(..),
            _ => {}
        }
        let error = match server.begin_raw(&body) {
            Ok(mut exchange) => {
                exchange.first_masks().err().map(|error| json!({"status": error.status()}))
            }
            Err(error) => Some(error),
        };
        let Some(error) = error else {
            accepted += 1;
            continue;
        };
        let context = String::from_utf8_lossy(&body);
        assert!((400..500).contains(&error["status"].as_u64().unwrap()), "{error} for {context}");
        assert!(!error.to_string().contains(SECRET), "{error}");
        refused += 1;
    }
    assert!(accepted > 100, "some changes are harmless");
}

fn random_event(rng: &mut Rng) -> Event {
    let token = if rng.u8(..30) == 0 { rng.u32(..) } else { rng.u32(..VOCAB_SIZE) };
    let logprob = rng.choice([-1.0, f32::NAN, f32::NEG_INFINITY]);
    let scored = Scored { token, logprob, alternatives: vec![(token, f32::NAN); rng.usize(..30)] };
    let finishes =
        [Finish::Stop, Finish::Length, Finish::Cancelled, Finish::TooLarge, Finish::Failed];
    match rng.u8(..12) {
        0 | 1 => Event::Started { cached_tokens: rng.u32(..) },
        2 => Event::PromptToken(scored),
        3 => Event::Finished(rng.choice(finishes).unwrap()),
        _ => Event::Token(scored),
    }
}

#[test]
fn random_events_give_errors_or_well_formed_json() {
    let (chat, raw, samples) = (Server::chat("qwen3"), Server::completions(), samples());
    let mut rng = Rng::with_seed(6);
    for _ in 0..400 {
        let sample = rng.choice(&samples).unwrap();
        let server = if sample["prompt"].is_null() { &chat } else { &raw };
        let mut exchange = server.begin(&with(sample, json!({"stream": rng.bool()}))).unwrap();
        exchange.first_masks().unwrap();
        let mut bodies = Vec::new();
        for _ in 0..80 {
            for action in
                exchange.on_event(rng.usize(..3), random_event(&mut rng)).unwrap_or_default()
            {
                if let Action::Send(ServerEvent { data: chunk, .. }) = action {
                    bodies.push(chunk);
                }
            }
        }
        for body in bodies.into_iter().chain(finish(exchange)) {
            assert!(!body.contains('\n'));
            assert!(serde_json::from_str::<Value>(&body).unwrap()["choices"].is_array());
        }
    }
}

#[test]
fn an_engine_is_held_to_the_job() {
    let server = Server::chat("smollm2");
    let token = |token| Event::Token(Scored { token, logprob: None, alternatives: Vec::new() });
    let started = || {
        let mut exchange = server.begin(&json!({"max_tokens": 1})).unwrap();
        exchange.on_event(0, Event::Started { cached_tokens: u32::MAX }).unwrap();
        exchange
    };
    let status = |exchange: &mut Exchange, choice, event| {
        exchange.on_event(choice, event).err().map(|error| error.status())
    };
    assert_eq!(status(&mut started(), 1, token(1)), Some(500));
    assert_eq!(status(&mut started(), 0, token(VOCAB_SIZE)), Some(500));
    assert_eq!(status(&mut started(), 0, Event::Finished(Finish::Failed)), Some(500));
    assert_eq!(status(&mut started(), 0, Event::Finished(Finish::TooLarge)), Some(400));
    let mut exchange = started();
    assert_eq!(status(&mut exchange, 0, token(1)), None);
    assert_eq!(status(&mut exchange, 0, token(1)), Some(500));
    let usage = serde_json::from_str::<Value>(&finish(exchange)[0]).unwrap()["usage"].take();
    assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]);
}

/// Keywords in combinations that nobody would write.
fn keyword_soup(rng: &mut Rng, depth: u32) -> Value {
    let numbers = json!([0, 1, 2, 3, -1, 0.5, 0.001, 1e-9, 1e15, 1e30, -1e30, 65_535, 999_999]);
    let words = json!({
        "type": ["object", "array", "string", "integer", "number", ["null", "integer"], []],
        "$ref": ["#", "#/$defs/a", "#/properties/a", "#/anyOf/0"],
        "pattern": ["", "^$", "a|", "^[^\\s\\S]", "\\bé", "(?i)^a*$", "a^", "\\x00{3}"],
        "format": ["date-time", "uuid", "email"],
        "required": [[], ["a"], ["a", "a", "b"], [""]],
        "enum": [[], [""], [1, 1.0, 1e300, -0.0], [{"a": []}], [i64::MIN, u64::MAX]],
        "const": [null, "\0", 1e-300, {"": {}}, [[]]],
    });
    let numeric = "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength \
                   maxLength minItems maxItems minProperties maxProperties";
    let mut schema = json!({});
    for _ in 0..rng.u8(..5) {
        let inner = |rng: &mut Rng| match depth {
            0 => json!(rng.bool()),
            _ => keyword_soup(rng, depth - 1),
        };
        let one_of =
            |list: &Value, rng: &mut Rng| rng.choice(list.as_array().unwrap()).unwrap().clone();
        let name = |names: &'static str, rng: &mut Rng| {
            rng.choice(Vec::from_iter(names.split(' '))).unwrap()
        };
        match rng.u8(..8) {
            0 | 1 => schema[name(numeric, rng)] = one_of(&numbers, rng),
            2 => schema[name("items additionalProperties", rng)] = inner(rng),
            3 => {
                schema[name("anyOf allOf oneOf prefixItems", rng)] = json!([inner(rng), inner(rng)])
            }
            4 => schema[name("properties patternProperties $defs", rng)] = json!({"a": inner(rng)}),
            _ => {
                let (keyword, options) = rng.choice(words.as_object().unwrap()).unwrap();
                schema[keyword] = one_of(options, rng);
            }
        }
    }
    schema
}

#[test]
fn odd_schemas_are_followed_or_refused() {
    let server = Server::chat("smollm2");
    let mut followed = 0;
    for seed in 0..1000 {
        let mut rng = Rng::with_seed(seed);
        let schema = keyword_soup(&mut rng, 2);
        let request = match rng.bool() {
            true => format(schema.clone()),
            false => json!({"tools": [tool("t", schema.clone())], "tool_choice": "required"}),
        };
        let Ok(mut exchange) = server.begin(&request) else { continue };
        let mut actions = exchange.first_masks();
        exchange.on_event(0, Event::Started { cached_tokens: 0 }).unwrap();
        for _ in 0..40 {
            let Ok([Action::Mask { allowed, .. }]) = actions.as_deref() else { break };
            let mut tokens = Mask(Some(allowed.clone())).tokens();
            tokens.retain(|&token| token != server.id("<think>"));
            let token = rng.choice(tokens).unwrap_or_else(|| panic!("no way on in {schema}"));
            let scored = Scored { token, logprob: None, alternatives: Vec::new() };
            actions = exchange.on_event(0, Event::Token(scored));
        }
        match actions {
            Ok(_) => followed += 1,
            Err(error) => assert_eq!(error.status(), 400, "{schema}"),
        }
    }
    assert!(followed > 300);
}
