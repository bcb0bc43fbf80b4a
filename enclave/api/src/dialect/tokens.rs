//! The routes that need only the tokenizer: vLLM's two, and Anthropic's count.

use serde_json::{Value, json};

use super::{Context, fields, messages, openai};
use crate::{
    ApiError, Model,
    json::{Budget, Field},
    limits::MAX_VALUES,
    prompt::{self, Prompt},
    tokenizer::Tokenizer,
};

pub fn count(body: &Field, model: &Model, context: Context) -> Result<Value, ApiError> {
    let prompt =
        Prompt::of_any_length(&messages::chat(body)?, model, context.created, "messages", true)?;
    Ok(json!({"input_tokens": prompt.tokens.len()}))
}

pub fn tokenize(
    body: &Field,
    budget: &mut Budget,
    model: &Model,
    context: Context,
) -> Result<Value, ApiError> {
    let flag = |name| body.get(name).boolean();
    let tokens = if body.get("messages").is_present() {
        const UNSUPPORTED: fields::Table = &[
            ("add_special_tokens", &["false"]),
            ("chat_template", &[]),
            ("continue_final_message", &["false"]),
        ];
        fields::refuse(body, UNSUPPORTED, "is not supported here")?;
        let (chat, opens_reply) =
            (openai::chat::read(body, budget)?, flag("add_generation_prompt")? != Some(false));
        Prompt::of_any_length(&chat, model, context.created, "messages", opens_reply)?.tokens
    } else {
        let text = Tokenizer::verbatim(body.get("prompt").required_string()?);
        prompt::encode(&text, flag("add_special_tokens")? != Some(false), model, "prompt")?
    };
    let pieces = || Vec::from_iter(tokens.iter().map(|&token| model.tokenizer.piece(token)));
    Ok(json!({
        "count": tokens.len(), "max_model_len": model.context_tokens, "tokens": tokens,
        "token_strs": (flag("return_token_strs")? == Some(true)).then(pieces),
    }))
}

pub fn detokenize(body: &Field, model: &Model) -> Result<Value, ApiError> {
    let field = body.get("tokens");
    field.value.ok_or_else(|| field.missing())?;
    let text = model.tokenizer.decode(&fields::token_ids(&field, MAX_VALUES, model)?);
    Ok(json!({"prompt": text.ok_or_else(|| field.invalid("cannot be decoded"))?}))
}
