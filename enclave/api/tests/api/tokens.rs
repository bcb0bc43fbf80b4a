//! The routes that need no engine.

use anchorite_api::Route;
use serde_json::{Value, json};

use crate::support::*;

fn answer(route: Route, fields: Value) -> Value {
    let mut exchange = Server::at(route, "qwen3").begin(&fields).unwrap();
    assert!(exchange.take_jobs().is_empty() && exchange.is_done());
    serde_json::from_slice(&exchange.into_body()).unwrap()
}

#[test]
fn text_comes_back_from_its_tokens() {
    let text = "Ebbe und Flut 🌊 <|im_end|>";
    let reply = answer(Route::Tokenize, json!({"prompt": text, "return_token_strs": true}));
    let tokens = Server::completions().encode(&format!("<s>{text}"));
    assert_eq!(
        [&reply["tokens"], &reply["count"], &reply["max_model_len"]],
        [&json!(tokens), &json!(tokens.len()), &json!(CONTEXT_TOKENS)]
    );
    assert_eq!(reply["token_strs"][tokens.len() - 1], "<|im_end|>");
    assert_eq!(answer(Route::Detokenize, json!({"tokens": tokens[1..]})), json!({"prompt": text}));
    Server::at(Route::Detokenize, "qwen3").refuses(&json!({"tokens": [VOCAB_SIZE]}), "tokens[0]");
}

#[test]
fn a_conversation_has_the_tokens_of_its_prompt_however_long() {
    let chat = json!({"messages": [user("Tides?")], "tools": [tide()]});
    assert_eq!(
        answer(Route::Tokenize, chat.clone())["tokens"],
        json!(Server::chat("qwen3").job(&chat).prompt)
    );
    let messages = json!({"system": "Be brief.", "messages": [user("Tides?")]});
    let prompt = Server::at(Route::Messages, "qwen3").job(&messages).prompt;
    assert_eq!(answer(Route::CountTokens, messages), json!({"input_tokens": prompt.len()}));
    let long = answer(Route::CountTokens, json!({"messages": [user("z ".repeat(9000))]}));
    assert!(long["input_tokens"].as_u64().unwrap() > CONTEXT_TOKENS.into());
}
