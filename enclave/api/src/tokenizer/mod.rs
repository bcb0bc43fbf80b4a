//! Text to token ids and back, such that tenant text cannot spell a control token.
//!
//! [`Tokenizer::guard`] puts a noncharacter after each character that could start a control token.
//! The tokenizer looks for control tokens first, and only then does our normalizer remove the
//! guards. So guarded text gets the ids of plain text, whatever a template puts around it.

mod config;
mod file;
mod tables;
mod words;

use std::cell::Cell;

use serde_json::Value;
use tokenizers::{
    AddedToken, DecoderWrapper, Encoding, Model, NormalizedString, Normalizer, NormalizerWrapper,
    PostProcessor, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};

pub use self::{config::named_tokens, tables::SharedBytes};
use self::{
    file::File,
    words::{Rules, Words},
};
use crate::ModelError;

pub const GUARD: char = '\u{fdd0}';

pub struct Tokenizer {
    inner: TokenizerImpl<Words, Unguard, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>,
    /// The characters with which control tokens begin.
    control_starts: Vec<char>,
    /// Tokens spell bytes as GPT-2 does, rather than as SentencePiece does.
    byte_level: bool,
}

impl Tokenizer {
    /// Does the work that cells need not repeat. `config` is `tokenizer_config.json`. Returns a
    /// small JSON file and the tables, for [`Self::open`].
    pub fn pack(
        json: &[u8],
        config: &Value,
        vocab_size: u32,
    ) -> Result<(Vec<u8>, Vec<u8>), ModelError> {
        let mut file: File = serde_json::from_slice(json).map_err(unusable)?;
        config::apply(config, &mut file);
        let highest = file.model.drop_beyond(vocab_size, &file.added_tokens);
        if let Some(token) = highest.filter(|&token| token >= vocab_size) {
            return Err(ModelError::Vocabulary { token, vocab_size });
        }
        let File { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, model } = file;
        let (model, tables) = model.pack().map_err(unusable)?;
        let file = File { added_tokens, normalizer, pre_tokenizer, post_processor, decoder, model };
        Ok((serde_json::to_vec(&file).map_err(unusable)?, tables))
    }

    pub fn open(
        json: &[u8],
        tables: SharedBytes,
        vocab_size: u32,
        lowercase: bool,
    ) -> Result<Self, ModelError> {
        let mut file: File<Rules> = serde_json::from_slice(json).map_err(unusable)?;
        let model = Words { rules: file.model, tables };
        // A token that was added without growing the model, as padding often is, stays plain text.
        let mut next_id = model.get_vocab_size();
        file.added_tokens.retain(|token| {
            let is_new = model.token_to_id(&token.content).is_none();
            next_id += usize::from(is_new);
            !is_new || next_id <= vocab_size as usize
        });
        let mut inner = TokenizerImpl::new(model);
        inner
            .with_normalizer(Some(Unguard { own: file.normalizer, lowercase }))
            .map_err(unusable)?;
        inner.with_pre_tokenizer(file.pre_tokenizer).with_post_processor(file.post_processor);

        let mut control_starts = Vec::new();
        for token in file.added_tokens.iter_mut().filter(|token| is_control(token)) {
            // Normalized tokens are looked for after the guards have gone.
            token.normalized = false;
            control_starts.extend(token.content.chars().next());
        }
        control_starts.sort_unstable();
        control_starts.dedup();
        inner.add_tokens(file.added_tokens).map_err(unusable)?;

        let mut added = inner.get_added_vocabulary().get_vocab().values().copied();
        if let Some(token) = added.find(|&token| token >= vocab_size) {
            return Err(ModelError::Vocabulary { token, vocab_size });
        }
        let byte_level = file.decoder.as_ref().is_some_and(is_byte_level);
        inner.with_decoder(file.decoder);
        Ok(Self { inner, control_starts, byte_level })
    }

    /// Prepares tenant text for [`Self::encode`] so that it yields no control token.
    pub fn guard(&self, text: &str) -> String {
        let mut guarded = String::with_capacity(text.len());
        for c in text.chars() {
            guarded.push(c);
            if c == GUARD || self.control_starts.contains(&c) {
                guarded.push(GUARD);
            }
        }
        guarded
    }

    /// Prepares text for [`Self::encode`], leaving its control tokens in force.
    pub fn verbatim(text: &str) -> String {
        text.replace(GUARD, &String::from_iter([GUARD; 2]))
    }

    /// `framed` adds the tokenizer's own tokens, such as beginning-of-sequence.
    pub fn encode(&self, prepared: &str, framed: bool) -> Option<Vec<u32>> {
        Some(self.inner.encode_fast(prepared, framed).ok()?.get_ids().to_vec())
    }

    /// The tokens of a text, unframed. Of a long one, they may stop anywhere past the first `enough`:
    /// the library takes some hundred times its input in memory.
    pub fn head(&self, text: &str, enough: usize) -> Option<Encoding> {
        /// Tokens before a cut that it may have changed.
        const MARGIN: usize = 128;
        let mut bytes = 8 * (enough + MARGIN);
        loop {
            let start = &text[..text.floor_char_boundary(bytes)];
            let encoding = self.inner.encode_fast(Self::verbatim(start), false).ok()?;
            if start.len() == text.len() || encoding.len() > enough + MARGIN {
                return Some(encoding);
            }
            bytes *= 2;
        }
    }

    /// Adds the tokenizer's own tokens to one text, or to a pair.
    pub fn frame(&self, first: Encoding, second: Option<Encoding>) -> Option<Encoding> {
        self.inner.post_process(first, second, true).ok()
    }

    /// How many tokens that adds.
    pub fn frame_tokens(&self, is_pair: bool) -> usize {
        self.inner.get_post_processor().map_or(0, |frame| frame.added_tokens(is_pair))
    }

    pub fn decode(&self, tokens: &[u32]) -> Option<String> {
        self.inner.decode(tokens, false).ok()
    }

    /// A token as the vocabulary writes it.
    pub fn piece(&self, token: u32) -> String {
        self.inner.id_to_token(token).unwrap_or_default()
    }

    pub fn id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    fn added(&self, token: u32) -> Option<&AddedToken> {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&token)
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.added(token).is_some_and(|token| token.special)
    }

    /// Whether a text's first word carries a space that is not part of the text.
    pub fn pads_first_word(&self) -> bool {
        !self.byte_level
    }

    /// What a token spells, which may be part of a character. Empty for an unused id.
    pub fn bytes(&self, token: u32) -> Vec<u8> {
        let piece = self.piece(token);
        if self.added(token).is_some() {
            piece.into_bytes()
        } else if self.byte_level {
            piece.chars().map(gpt2_byte).collect::<Option<_>>().unwrap_or_else(|| piece.into())
        } else {
            let hex = piece.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
            match hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
                Some(byte) => vec![byte],
                None => piece.replace('\u{2581}', " ").into_bytes(),
            }
        }
    }
}

fn unusable(error: impl ToString) -> ModelError {
    ModelError::Tokenizer(error.to_string())
}

/// Qwen does not mark `<tool_call>` or `<think>` as special, but they steer it all the same.
fn is_control(token: &AddedToken) -> bool {
    token.special || token.content.starts_with(['<', '['])
}

fn is_byte_level(decoder: &DecoderWrapper) -> bool {
    match decoder {
        DecoderWrapper::Sequence(steps) => steps.get_decoders().iter().any(is_byte_level),
        _ => matches!(decoder, DecoderWrapper::ByteLevel(_)),
    }
}

/// GPT-2 spells printable bytes as themselves, and numbers the others from U+0100.
fn gpt2_byte(c: char) -> Option<u8> {
    match u32::from(c) {
        printable @ 0..0x100 => Some(printable as u8),
        control @ 0x100..0x121 => Some((control - 0x100) as u8),
        high @ 0x121..0x143 => Some((high - 0x121) as u8 + 0x7f),
        0x143 => Some(0xad),
        _ => None,
    }
}

/// Removes guards, then runs the model's own normalizer.
struct Unguard {
    own: Option<NormalizerWrapper>,
    /// Sentence-transformers can ask for this before it.
    lowercase: bool,
}

impl Normalizer for Unguard {
    fn normalize(&self, text: &mut NormalizedString) -> tokenizers::Result<()> {
        if text.get().contains(GUARD) {
            // A tenant's own U+FDD0 was doubled, so every second one of a run stays.
            let dropped = Cell::new(false);
            text.filter(|c| {
                dropped.set(c == GUARD && !dropped.get());
                !dropped.get()
            });
        }
        if self.lowercase {
            text.lowercase();
        }
        self.own.as_ref().map_or(Ok(()), |normalizer| normalizer.normalize(text))
    }
}
