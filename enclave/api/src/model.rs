//! What a cell knows of its model. It is shared between requests, and so holds no tenant text.

use std::sync::OnceLock;

use anchorite_wire::model::ModelMetadata;
use llguidance::ParserFactory;
use serde_json::Value;

use crate::{ApiError, ModelError, template::Template, tokenizer::Tokenizer};

pub struct Model {
    pub(crate) name: String,
    pub(crate) tokenizer: Tokenizer,
    /// Base models have none, and serve only completions.
    pub(crate) template: Option<Template>,
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) context_tokens: u32,
    pub(crate) vocab_size: u32,
    pub(crate) think_tokens: Option<ThinkTokens>,
    /// Tokens that mark tool calls. Replies need their text even if they are special.
    call_tokens: Vec<u32>,
    /// Built on first use: most cells never see a constrained request.
    pub(crate) grammars: OnceLock<Option<ParserFactory>>,
}

pub(crate) const THINK_OPEN: &str = "<think>";
pub(crate) const THINK_CLOSE: &str = "</think>";

/// The tokens around a reasoning model's thinking.
#[derive(Clone, Copy)]
pub(crate) struct ThinkTokens {
    pub open: u32,
    pub close: u32,
}

impl Model {
    pub fn load(name: &str, metadata: &ModelMetadata) -> Result<Self, ModelError> {
        let tokenizer = Tokenizer::load(&metadata.tokenizer_json, metadata.vocab_size)?;
        let config = match metadata.tokenizer_config_json.as_slice() {
            [] => Value::Null,
            json => serde_json::from_slice(json).map_err(ModelError::TokenizerConfig)?,
        };
        let template = Template::load(metadata.chat_template.as_deref(), &config)?;

        // Some models name the token that ends a turn only in the tokenizer's config.
        let eos = Template::special_token(&config, "eos_token").and_then(|eos| tokenizer.id(eos));
        let mut stop_tokens = metadata.stop_tokens.clone();
        stop_tokens.extend(eos.filter(|eos| !metadata.stop_tokens.contains(eos)));
        stop_tokens.retain(|&token| token < metadata.vocab_size);
        if stop_tokens.is_empty() {
            return Err(ModelError::NoStopToken);
        }

        let think_tokens = tokenizer
            .id(THINK_OPEN)
            .zip(tokenizer.id(THINK_CLOSE))
            .map(|(open, close)| ThinkTokens { open, close });
        let call_tokens = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"];
        Ok(Self {
            name: name.to_owned(),
            call_tokens: call_tokens.iter().filter_map(|token| tokenizer.id(token)).collect(),
            tokenizer,
            template,
            stop_tokens,
            context_tokens: metadata.context_tokens,
            vocab_size: metadata.vocab_size,
            think_tokens,
            grammars: OnceLock::new(),
        })
    }

    /// What a token adds to a reply: nothing, if it is a control token.
    pub(crate) fn visible_bytes(&self, token: u32) -> Vec<u8> {
        if self.tokenizer.is_special(token) && !self.call_tokens.contains(&token) {
            return Vec::new();
        }
        self.tokenizer.bytes(token)
    }
}

pub(crate) fn check_name(name: &str, requested: &str) -> Result<(), ApiError> {
    if requested == name {
        return Ok(());
    }
    let message = format!("No such model. This appliance serves `{name}`.");
    Err(ApiError::new(404, "model_not_found", message).at("model"))
}
