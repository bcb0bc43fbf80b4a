//! From a request to the token ids that the engine reads.

mod conversation;
mod harmony;
mod opening;
mod plain_tools;

use crate::{
    ApiError, Model,
    reply::{Framing, Thinking},
    request::{Chat, RawPrompt},
    tokenizer::Tokenizer,
};

pub struct Prompt {
    pub tokens: Vec<u32>,
    pub thinking: Thinking,
    pub framing: Framing,
}

impl Prompt {
    pub fn of_chat(chat: &Chat, model: &Model, now: u64, field: &str) -> Result<Self, ApiError> {
        let prompt = Self::of_any_length(chat, model, now, field, true)?;
        Ok(Self { tokens: fit(prompt.tokens, model, field)?, ..prompt })
    }

    /// For counting, so it need not fit the context. `opens_reply` adds what starts the assistant's turn.
    pub fn of_any_length(
        chat: &Chat,
        model: &Model,
        now: u64,
        field: &str,
        opens_reply: bool,
    ) -> Result<Self, ApiError> {
        let template = model.template(field)?;
        let mut variables = conversation::variables(chat, template, model);
        variables.insert("add_generation_prompt".into(), opens_reply.into());
        let mut text = template.render(variables, now, field)?;
        let (thinking, framing) = match opens_reply {
            true => opening::open(&mut text, chat, template, model)?,
            false => (Thinking::No, Framing::Plain),
        };
        if let Some(begun) = chat.messages.last().filter(|_| chat.continues) {
            text += &model.tokenizer.guard(&begun.content);
        }
        // The template writes beginning-of-sequence itself.
        Ok(Self { tokens: encode(&text, false, model, field)?, thinking, framing })
    }

    pub fn of_raw(prompt: &RawPrompt, model: &Model, field: &str) -> Result<Self, ApiError> {
        let tokens = match prompt {
            RawPrompt::Tokens(tokens) => tokens.clone(),
            RawPrompt::Text(text) => {
                let mut tokens = encode(&Tokenizer::verbatim(text), true, model, field)?;
                // The caller may have written the token that the tokenizer adds.
                if let [first, second, ..] = tokens[..]
                    && first == second
                    && model.tokenizer.encode("", true).is_some_and(|own| own.contains(&first))
                {
                    tokens.remove(0);
                }
                tokens
            }
        };
        Ok(Self {
            tokens: fit(tokens, model, field)?,
            thinking: Thinking::No,
            framing: Framing::Plain,
        })
    }
}

/// The tokenizer takes some hundred times its input in memory. So a long text is first counted
/// in pieces, and encoded whole only if it might fit.
pub fn encode(text: &str, framed: bool, model: &Model, field: &str) -> Result<Vec<u32>, ApiError> {
    const PIECE_BYTES: usize = 32 << 10;
    let encode = |text| {
        let tokens = model.tokenizer.encode(text, framed);
        tokens.ok_or_else(|| ApiError::invalid(field, "cannot be tokenized"))
    };
    if text.len() > 4 * PIECE_BYTES {
        let (mut rest, mut count) = (text, 0);
        while !rest.is_empty() {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            count += encode(piece)?.len();
            if count > 2 * model.context_tokens as usize {
                let estimate = count as u64 * text.len() as u64 / (text.len() - rest.len()) as u64;
                return Err(too_long(&format!("about {estimate}"), model, field));
            }
        }
    }
    encode(text)
}

fn fit(tokens: Vec<u32>, model: &Model, field: &str) -> Result<Vec<u32>, ApiError> {
    match tokens.len() {
        0 => Err(ApiError::invalid(field, "must not be empty")),
        count if count >= model.context_tokens as usize => {
            Err(too_long(&count.to_string(), model, field))
        }
        _ => Ok(tokens),
    }
}

fn too_long(count: &str, model: &Model, field: &str) -> ApiError {
    // Client libraries recognise the first sentence.
    let message = format!(
        "This model's maximum context length is {} tokens. The prompt has {count} tokens, \
         which leaves no room for a reply.",
        model.context_tokens
    );
    ApiError::new(400, "context_length_exceeded", message).at(field)
}
