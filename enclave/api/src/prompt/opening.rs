//! How a reply begins, given the end of its prompt and what the request asks of thinking.

use crate::{
    ApiError, Model,
    reply::{Framing, Harmony, Thinking, spelled::Spelled},
    request::Chat,
    template::Template,
};

/// Granite's template says this where it has switched thinking on. Guarded text cannot.
const ASKS_FOR_TAGS: &str = "<response></response>";
const FINAL_CHANNEL: &str = "<|channel|>final<|message|>";

/// May add to `text`, so that what comes next is the answer.
pub fn open(
    text: &mut String,
    chat: &Chat,
    template: &Template,
    model: &Model,
) -> Result<(Thinking, Framing), ApiError> {
    if let Some(tokens) = model.harmony {
        if chat.continues || (chat.forbids_thinking() && chat.tools.is_empty()) {
            text.push_str(FINAL_CHANNEL);
            return Ok((Thinking::No, Framing::Plain));
        }
        return Ok((Thinking::No, Framing::Harmony(Harmony::new(tokens, !chat.tools.is_empty()))));
    }
    if template.spells_thinking && text.contains(ASKS_FOR_TAGS) {
        return Ok((
            Thinking::No,
            if chat.continues { Framing::Plain } else { Framing::Spelled(Spelled::default()) },
        ));
    }
    let ends_with =
        |token, label| text.trim_end().ends_with(&(model.tokenizer.piece(token) + label));
    let thinking = match model.think_tokens {
        Some(tokens) if ends_with(tokens.open, tokens.label) => Thinking::Now(tokens),
        Some(tokens) if !ends_with(tokens.close, "") => Thinking::May(tokens),
        _ => Thinking::No,
    };
    if let Some(switch) = &chat.think_switch
        && let Some(asker) = &switch.field
        && !template.switches_thinking
        && !(template.takes_effort && switch.effort.is_some())
        && switch.on != matches!(thinking, Thinking::Now(_))
    {
        let complaint = match switch.on {
            true if template.spells_thinking => {
                "asks for thinking, which this model does only without tools and without a system message"
            }
            true => "asks for thinking, which cannot be switched on in this model; leave it out",
            false => "asks for no thinking, but this model always thinks; leave it out",
        };
        return Err(ApiError::unsupported(asker, complaint));
    }
    if let (true, Thinking::Now(tokens)) = (chat.continues, thinking) {
        text.push_str(&model.tokenizer.piece(tokens.close));
    }
    Ok((if chat.continues { Thinking::No } else { thinking }, Framing::Plain))
}
