//! What a cell knows of its model. It is shared between requests, and so holds no tenant text.

use std::sync::{Arc, OnceLock};

use anchorite_wire::{
    chat::{SamplingDefaults, ThinkFormat},
    model::{Embedding, ModelMetadata, Task},
};
use llguidance::ParserFactory;
use serde_json::Value;

use crate::{
    ApiError, ModelError,
    reply::{HarmonyTokens, ThinkTokens},
    template::Template,
    tokenizer::{SharedBytes, Tokenizer, named_tokens},
    tool_syntax::TAGGED,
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
    pub(crate) harmony: Option<HarmonyTokens>,
    pub(crate) sampling: SamplingDefaults,
    /// Tokens that mark tool calls. Replies need their text even if they are special.
    call_tokens: Vec<u32>,
    /// Built on first use: most cells never see a constrained request.
    pub(crate) grammars: OnceLock<Option<ParserFactory>>,
}

pub(crate) const THINK_OPEN: &str = "<think>";
pub(crate) const THINK_CLOSE: &str = "</think>";

impl Model {
    /// [`Self::pack`] and then [`Self::open`], for one process that does both.
    pub fn load(name: &str, metadata: &ModelMetadata) -> Result<Self, ModelError> {
        let mut metadata = metadata.clone();
        let tables = Self::pack(&mut metadata)?;
        Self::open(name, &metadata, Arc::new(tables))
    }

    /// Takes the vocabulary out of the metadata, and returns it as tables that cells can share.
    pub fn pack(metadata: &mut ModelMetadata) -> Result<Vec<u8>, ModelError> {
        let mut config = tokenizer_config(metadata)?;
        let (json, tables) =
            Tokenizer::pack(&metadata.tokenizer_json, &config, metadata.vocab_size)?;
        metadata.tokenizer_json = json;
        // It can be long, and is now among the tokenizer's own.
        config.as_object_mut().map(|keys| keys.shift_remove("added_tokens_decoder"));
        metadata.tokenizer_config_json = config.to_string().into();
        Ok(tables)
    }

    pub fn open(
        name: &str,
        metadata: &ModelMetadata,
        tables: SharedBytes,
    ) -> Result<Self, ModelError> {
        let config = tokenizer_config(metadata)?;
        let (generates, lowercase) = match &metadata.task {
            Task::Generate => (true, false),
            Task::Embed(Embedding { lowercase, .. }) | Task::Score { lowercase } => {
                (false, *lowercase)
            }
        };
        let tokenizer =
            Tokenizer::open(&metadata.tokenizer_json, tables, metadata.vocab_size, lowercase)?;
        let template = generates.then(|| Template::load(metadata, &config)).transpose()?.flatten();

        // Some models name the token that ends a turn only in the tokenizer's config.
        let eos = named_tokens(&config).find(|(name, _)| *name == "eos_token");
        let syntax = template.as_ref().map_or(&TAGGED, |template| template.tool_syntax);
        let named = eos.map(|(_, eos)| eos).into_iter().chain(syntax.stops.iter().copied());
        let mut stop_tokens = metadata.stop_tokens.clone();
        for token in named.filter_map(|name| tokenizer.id(name)) {
            stop_tokens.extend((!stop_tokens.contains(&token)).then_some(token));
        }
        stop_tokens.retain(|&token| token < metadata.vocab_size);
        if generates && stop_tokens.is_empty() {
            return Err(ModelError::NoStopToken);
        }

        let format = metadata.conventions.thinking;
        let think_marks = match format {
            ThinkFormat::Gemma => ["<|channel>", "thought", "<channel|>"],
            _ => [THINK_OPEN, "", THINK_CLOSE],
        };
        let call_tokens = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>"];
        Ok(Self {
            name: name.to_owned(),
            aliases: Vec::new(),
            task: metadata.task.clone(),
            call_tokens: call_tokens
                .iter()
                .chain(syntax.marks)
                .filter_map(|token| tokenizer.id(token))
                .collect(),
            think_tokens: ThinkTokens::of(&tokenizer, think_marks),
            harmony: HarmonyTokens::of(&tokenizer).filter(|_| format == ThinkFormat::Harmony),
            sampling: metadata.conventions.sampling,
            tokenizer,
            template,
            stop_tokens,
            context_tokens: metadata.context_tokens,
            vocab_size: metadata.vocab_size,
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

fn tokenizer_config(metadata: &ModelMetadata) -> Result<Value, ModelError> {
    match metadata.tokenizer_config_json.as_slice() {
        [] => Ok(Value::Null),
        json => serde_json::from_slice(json).map_err(ModelError::TokenizerConfig),
    }
}
