//! What a cell knows of its model. It is shared between requests, and so holds no tenant text.

use std::sync::OnceLock;

use anchorite_wire::model::{Embedding, ModelMetadata, Task};
use llguidance::ParserFactory;
use serde_json::Value;

use crate::{
    ApiError, ModelError,
    template::Template,
    tokenizer::{Tokenizer, named_tokens},
};

pub struct Model {
    pub(crate) name: String,
    pub(crate) aliases: Vec<String>,
    pub(crate) task: Task,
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
        let config = match metadata.tokenizer_config_json.as_slice() {
            [] => Value::Null,
            json => serde_json::from_slice(json).map_err(ModelError::TokenizerConfig)?,
        };
        let (generates, lowercase) = match &metadata.task {
            Task::Generate => (true, false),
            Task::Embed(Embedding { lowercase, .. }) | Task::Score { lowercase } => {
                (false, *lowercase)
            }
        };
        let tokenizer =
            Tokenizer::load(&metadata.tokenizer_json, &config, metadata.vocab_size, lowercase)?;
        let template = generates.then(|| Template::load(metadata, &config)).transpose()?.flatten();

        // Some models name the token that ends a turn only in the tokenizer's config.
        let eos = named_tokens(&config).find(|(name, _)| *name == "eos_token");
        let eos = eos.and_then(|(_, eos)| tokenizer.id(eos));
        let mut stop_tokens = metadata.stop_tokens.clone();
        stop_tokens.extend(eos.filter(|eos| !metadata.stop_tokens.contains(eos)));
        stop_tokens.retain(|&token| token < metadata.vocab_size);
        if generates && stop_tokens.is_empty() {
            return Err(ModelError::NoStopToken);
        }

        let think_tokens = tokenizer
            .id(THINK_OPEN)
            .zip(tokenizer.id(THINK_CLOSE))
            .map(|(open, close)| ThinkTokens { open, close });
        let call_tokens = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"];
        Ok(Self {
            name: name.to_owned(),
            aliases: Vec::new(),
            task: metadata.task.clone(),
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

    /// Further names that a request may give it.
    pub fn with_aliases(self, aliases: Vec<String>) -> Self {
        Self { aliases, ..self }
    }

    /// `field` is the one that needs it.
    pub(crate) fn template(&self, field: &str) -> Result<&Template, ApiError> {
        let complaint = "need a chat template; use /v1/completions";
        self.template.as_ref().ok_or_else(|| ApiError::unsupported(field, complaint))
    }

    /// What a token adds to a reply: nothing, if it is a control token.
    pub(crate) fn visible_bytes(&self, token: u32) -> Vec<u8> {
        if self.tokenizer.is_special(token) && !self.call_tokens.contains(&token) {
            return Vec::new();
        }
        self.tokenizer.bytes(token)
    }
}
