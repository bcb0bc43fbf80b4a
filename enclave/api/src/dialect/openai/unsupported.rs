//! Fields of OpenAI and of other servers that would change the reply, and that we cannot honour.

use super::Kind;
use crate::{
    ApiError,
    dialect::fields::{self, Table},
    json::Field,
};

const EVERYWHERE: Table = &[
    ("add_generation_prompt", &["true"]),
    ("allowed_token_ids", &[]),
    ("audio", &[]),
    ("bad_words", &["[]"]),
    ("chat_template", &[]),
    ("continue_final_message", &["false"]),
    ("documents", &["[]"]),
    ("function_call", &["\"none\""]),
    ("functions", &["[]"]),
    ("grammar", &["\"\""]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("include_stop_str_in_output", &["false"]),
    ("json_schema", &[]),
    ("length_penalty", &["1", "1.0"]),
    ("min_tokens", &["0"]),
    ("mirostat", &["0"]),
    ("modalities", &["[\"text\"]"]),
    ("moderation", &[]),
    ("prediction", &[]),
    ("prompt_cache_retention", &["\"in_memory\"", "\"in-memory\""]),
    ("prompt_logprobs", &[]),
    ("service_tier", &["\"auto\"", "\"default\""]),
    ("skip_special_tokens", &["true"]),
    ("store", &["false"]),
    ("structured_outputs", &[]),
    ("suffix", &["\"\""]),
    ("truncate_prompt_tokens", &[]),
    ("typical_p", &["1", "1.0"]),
    ("use_beam_search", &["false"]),
    ("verbosity", &["\"medium\""]),
    ("web_search_options", &[]),
];

const IN_CHAT: Table = &[("add_special_tokens", &["false"]), ("echo", &["false"]), ("prompt", &[])];

const IN_COMPLETIONS: Table = &[
    ("add_special_tokens", &["true"]),
    ("chat_template_kwargs", &["{}"]),
    ("messages", &[]),
    ("reasoning_effort", &[]),
    ("response_format", &["{\"type\":\"text\"}"]),
    ("tool_choice", &["\"none\""]),
    ("tools", &["[]"]),
    ("top_logprobs", &[]),
];

pub fn refuse(body: &Field, kind: Kind) -> Result<(), ApiError> {
    let here = match kind {
        Kind::Chat => IN_CHAT,
        Kind::Text => IN_COMPLETIONS,
    };
    fields::refuse(body, EVERYWHERE, "is not supported")?;
    fields::refuse(body, here, "is not supported here")
}
