//! Text to token ids and back, such that tenant text cannot spell a control token.
//!
//! [`Tokenizer::guard`] puts a noncharacter after each character that could start a control token.
//! The tokenizer looks for control tokens first, and only then does our normalizer remove the
//! guards. So guarded text gets the ids of plain text, whatever a template puts around it.

use std::cell::Cell;

use serde::{
    Deserialize, Deserializer,
    de::{Error, SeqAccess, Visitor},
};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizedString, Normalizer, NormalizerWrapper,
    PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
    models::bpe::{BPE, Vocab},
};

use crate::ModelError;

pub const GUARD: char = '\u{fdd0}';

pub struct Tokenizer {
    inner: TokenizerImpl<BPE, Unguard, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>,
    /// The characters with which control tokens begin.
    control_starts: Vec<char>,
    /// Tokens spell bytes as GPT-2 does, rather than as SentencePiece does.
    byte_level: bool,
}

impl Tokenizer {
    pub fn load(json: &[u8], vocab_size: u32) -> Result<Self, ModelError> {
        fn unusable(error: impl ToString) -> ModelError {
            ModelError::Tokenizer(error.to_string())
        }
        let mut file: File = serde_json::from_slice(json).map_err(unusable)?;
        let highest = file.model.vocab.values().copied().max();
        let mut inner = TokenizerImpl::new(file.model.build().map_err(unusable)?);
        inner.with_normalizer(Some(Unguard(file.normalizer))).map_err(unusable)?;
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

        let added = inner.get_added_vocabulary().get_vocab().values().copied();
        if let Some(token) = added.chain(highest).find(|&token| token >= vocab_size) {
            return Err(ModelError::Vocabulary { token, vocab_size });
        }
        let byte_level = file.decoder.is_some_and(|decoder| decoder.is_byte_level());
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
        let piece = self.inner.id_to_token(token).unwrap_or_default();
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

/// Qwen does not mark `<tool_call>` or `<think>` as special, but they steer it all the same.
fn is_control(token: &AddedToken) -> bool {
    token.special || token.content.starts_with(['<', '['])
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
struct Unguard(Option<NormalizerWrapper>);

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
        self.0.as_ref().map_or(Ok(()), |normalizer| normalizer.normalize(text))
    }
}

/// The library's own reader copies the vocabulary into a JSON tree, and turns its cache on.
#[derive(Deserialize)]
struct File {
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    normalizer: Option<NormalizerWrapper>,
    pre_tokenizer: Option<PreTokenizerWrapper>,
    post_processor: Option<PostProcessorWrapper>,
    decoder: Option<Decoder>,
    model: BpeFile,
}

/// As much of a decoder as says how tokens spell bytes.
#[derive(Deserialize)]
struct Decoder {
    #[serde(rename = "type")]
    kind: Option<String>,
    /// The steps of a `Sequence`.
    #[serde(default)]
    decoders: Vec<Decoder>,
}

impl Decoder {
    fn is_byte_level(&self) -> bool {
        self.kind.as_deref() == Some("ByteLevel") || self.decoders.iter().any(Self::is_byte_level)
    }
}

#[derive(Deserialize)]
struct BpeFile {
    #[serde(rename = "type")]
    _kind: Option<Kind>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    vocab: Vocab,
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
enum Kind {
    #[serde(rename = "BPE")]
    Bpe,
}

impl BpeFile {
    fn build(self) -> tokenizers::Result<BPE> {
        let affixes = [self.continuing_subword_prefix, self.end_of_word_suffix];
        if affixes.iter().flatten().any(|affix| !affix.is_empty()) {
            return Err("subword prefixes and suffixes are not supported".into());
        }
        // The library panics on such a merge.
        let longest = self.vocab.keys().map(String::len).max().unwrap_or(0);
        if self.merges.iter().any(|Merge(left, right)| left.len() + right.len() > longest) {
            return Err("a merge is not in the vocabulary".into());
        }
        let merges = self.merges.into_iter().map(|Merge(left, right)| (left, right)).collect();
        let mut builder = BPE::builder()
            // The cache would keep tenants' words.
            .cache_capacity(0)
            .vocab_and_merges(self.vocab, merges)
            .fuse_unk(self.fuse_unk == Some(true))
            .byte_fallback(self.byte_fallback == Some(true))
            .ignore_merges(self.ignore_merges == Some(true));
        if let Some(token) = self.unk_token {
            builder = builder.unk_token(token);
        }
        builder.build()
    }
}

/// Written as `"left right"` or as `["left", "right"]`.
struct Merge(String, String);

impl<'de> Deserialize<'de> for Merge {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = Merge;

            fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str("a pair of tokens")
            }

            fn visit_str<E: Error>(self, pair: &str) -> Result<Merge, E> {
                let (left, right) = pair.split_once(' ').ok_or_else(no_pair)?;
                Ok(Merge(left.into(), right.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<Merge, A::Error> {
                let mut next = || pair.next_element()?.ok_or_else(no_pair);
                Ok(Merge(next()?, next()?))
            }
        }
        fn no_pair<E: Error>() -> E {
            E::custom("a merge needs two tokens")
        }
        deserializer.deserialize_any(Either)
    }
}
